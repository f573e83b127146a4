"""Answer requests that arrive as JSON lines on standard input."""

import argparse

from .._errors import ConfigError
from ._flags import add_agent_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    raise ConfigError("serve is not available yet")
