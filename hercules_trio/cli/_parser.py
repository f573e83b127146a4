"""The commands, each of which adds its own arguments."""

import argparse
import re
from typing import Any, NoReturn

from .._data.errors import ConfigError
from . import (
    _accounts,
    _batch,
    _cancel,
    _chat,
    _check,
    _resume,
    _run,
    _runs,
    _serve,
    _show,
    _worker,
)

_COMMANDS = {
    "run": _run,
    "chat": _chat,
    "resume": _resume,
    "batch": _batch,
    "runs": _runs,
    "cancel": _cancel,
    "accounts": _accounts,
    "check": _check,
    "show": _show,
    "serve": _serve,
    "worker": _worker,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            # The value after an unknown flag, such as --api-key, may be a secret.
            flags = re.findall(r" (--?[a-zA-Z][\w-]*)", message)
            message = (
                f"unknown flag {flags[0]}" if flags else "too many arguments: quote the prompt"
            )
        raise ConfigError(f"{message} (see --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *ignored: Any, **unused: Any) -> None:
        from importlib.metadata import version

        print(f"hercules-trio {version('hercules-trio')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hercules-trio",
        description="Run LLM agents whose requests end on time, within budget, with a result.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary, _, details = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(name, help=summary, description=summary, epilog=details)
        module.add_arguments(command)
        command.set_defaults(command=module.main)
    return parser
