"""Finish a stored run for good.

A run that is running stops within 2 s, and pending calls can no longer be approved.
"""

import argparse

import trio

from ._console import Output
from ._flags import add_store_flags, store_configuration_from
from ._stores import existing_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="ID")
    add_store_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    output, run_id = Output(), arguments.run_id
    status = trio.run(existing_store(store_configuration_from(arguments)).cancel, run_id)
    if status == "finished":
        output.text(f"The run {run_id!r} had already finished.")
    else:
        output.text(f"Cancelled the run {run_id!r}, which was {status}.")
    return 0
