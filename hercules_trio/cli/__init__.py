"""The command line. It is no library interface."""

import os
import sys
from typing import NoReturn

from .._errors import ConfigError, leaves
from ._console import Status, say
from ._parser import build_parser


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
    """Python would wait at exit for any thread that a tool started and left running."""
    import atexit
    import threading

    if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
