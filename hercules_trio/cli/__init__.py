"""The command line. It is no library interface."""

import atexit
import os
import sys
import threading
from typing import NoReturn

from .._errors import ConfigError, leaves
from ._console import Status, say
from ._parser import build_parser

_THREAD_WAIT_SECONDS = 0.2


def main() -> NoReturn:
    try:
        arguments = build_parser().parse_args()
        status = arguments.command(arguments)
    except (Exception, BaseExceptionGroup, KeyboardInterrupt) as error:
        cause = leaves(error)[0]
        if isinstance(cause, ConfigError):
            say(f"error: {cause}")
            status = Status.USAGE
        elif isinstance(cause, KeyboardInterrupt):
            say("interrupted")
            status = Status.INTERRUPTED
        else:
            raise
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Exit in the usual way, but without waiting for threads that a tool left running."""

    def leave_now() -> None:
        atexit._run_exitfuncs()
        os._exit(status)

    watchdog = threading.Timer(_THREAD_WAIT_SECONDS, leave_now)
    watchdog.daemon = True
    watchdog.start()
    # Exit handlers run once the threads have ended, and the last one registered runs first.
    atexit.register(watchdog.cancel)
    sys.exit(status)
