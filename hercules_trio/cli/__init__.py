"""The `hercules-trio` command. Nothing in this package is a library interface.

`main` parses the command line with `_parser.py`, imports the module of the chosen command, and
turns any exception into a one-line message and an exit status.

To follow a typical command, read `_run.py`. It builds an agent from the flags (`_flags.py`), runs
the request through a `Driver` (`_driver.py`), and prints the result (`_report.py`).
"""

import argparse
import atexit
import os
import sys
import threading
from typing import NoReturn

from .._types.errors import RunInUse
from .._util.errors import ConfigError, leaves
from .._util.log import logger
from ._console import Status, keep_standard_streams_open, say
from ._flags import with_flags
from ._imports import frozen_imports
from ._parser import build_parser, load_command

_THREAD_WAIT_SECONDS = 0.2


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit with its status."""
    keep_standard_streams_open()
    arguments = argparse.Namespace()
    try:
        arguments = build_parser().parse_args()
        with frozen_imports():
            command = load_command(arguments)
        status = command(arguments)
    except (Exception, BaseExceptionGroup, KeyboardInterrupt) as error:
        cause = leaves(error)[0]
        status = Status.USAGE
        if isinstance(cause, KeyboardInterrupt):
            say("interrupted")
            status = Status.INTERRUPTED
        elif isinstance(cause, RunInUse):
            say(f"error: {cause}")
            status = Status.IN_USE
        elif isinstance(cause, ConfigError):
            say(f"error: {with_flags(str(cause), arguments)}")
        else:
            # This is usually a bad path or stream, and Python's own message names it.
            say(f"error: {type(cause).__name__}: {cause}")
            logger.info("its traceback", exc_info=error)
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Exit in the usual way, but without waiting for threads that a tool left running."""

    def leave_now() -> None:
        atexit._run_exitfuncs()
        os._exit(status)

    watchdog = threading.Timer(_THREAD_WAIT_SECONDS, leave_now)
    watchdog.daemon = True
    watchdog.start()
    # Python runs the exit handlers once all threads have ended, in reverse order. A normal exit
    # therefore cancels the watchdog first, and the other handlers may take as long as they need.
    atexit.register(watchdog.cancel)
    sys.exit(status)
