"""Run one stored request for each row of a file.

The same command again goes on: finished rows cost nothing, and edited ones run anew.

exit status: 0 every row is complete, 1 stopped by a model or store error,
2 bad usage or configuration, 3 some row is not complete, 4 the only such rows
are paused, 5 another batch has the output, 130 interrupted

examples:
  hercules-trio batch reviews.csv --prompt "Classify: {text}" --out labelled.csv
  hercules-trio batch requests.jsonl --out answers.jsonl --total-cost-usd 5
"""

import argparse
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio

from .._data.limits import check_amount, check_count
from ..config._build import build_agent
from ..config._store import build_store
from ._console import Status, log_to_stderr, say
from ._export import tracing_from_environment
from ._flags import add_agent_flags, configuration_from, has_fleet, options_from
from ._input import read_schema
from ._outputs import check_replaces_nothing
from ._remembered import to_remember
from ._signals import on_interrupt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="CSV or JSON lines, or - to read standard input")
    add("--out", metavar="FILE", required=True, help="a .csv file, or else JSON lines")
    add("--prompt", metavar="TEMPLATE", help='each row\'s request, as in "Classify: {text}"')
    add("--schema", metavar="FILE", help="a JSON Schema for the answers, whose fields are columns")
    add("--concurrency", type=int, metavar="N", help="rows at once (default: the model's, or 8)")
    add("--total-cost-usd", type=float, metavar="N", help="US dollars for all rows and attempts")
    add("--restart", action="store_true", help="run every row again, and pay for it again")
    add("--keep-answers", action="store_true", help="go on with another model or instructions")
    add("--encoding", metavar="NAME", help="read the input in this, such as cp1252")
    add("--no-progress", action="store_true", help="show only the closing counts")
    add_agent_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from ..batch import run_batch
    from ._batch_ending import conclude
    from ._batch_progress import Meter, showing

    log_to_stderr(verbose=arguments.verbose)
    if arguments.concurrency is not None:
        check_count("--concurrency", arguments.concurrency, least=1)
    if arguments.total_cost_usd is not None:
        check_amount("--total-cost-usd", arguments.total_cost_usd)
    configuration = configuration_from(arguments)
    check_replaces_nothing(arguments.out, arguments, configuration)
    schema = None if arguments.schema is None else read_schema(Path(arguments.schema))
    in_fleet = has_fleet(configuration, arguments)
    agent = build_agent(
        configuration,
        store=build_store(configuration),
        starts_model=not in_fleet,
        joins_fleet=in_fleet,
    )
    agent.save_with_runs(to_remember(arguments))
    meter = Meter()
    with tracing_from_environment() as tracing, showing(meter, is_wanted=not arguments.no_progress):
        batch = partial(
            run_batch,
            agent,
            arguments.input,
            arguments.out,
            prompt=arguments.prompt,
            output_type=schema,
            options=options_from(arguments),
            concurrency=arguments.concurrency,
            total_cost_usd=arguments.total_cost_usd,
            restart=arguments.restart,
            keep_answers=arguments.keep_answers,
            encoding=arguments.encoding,
            on_event=None if in_fleet else tracing,
            on_progress=meter.note,
        )
        trio.run(_until_interrupted, batch)
    if meter.report is None:
        say("interrupted before any row began")
        return Status.INTERRUPTED
    return conclude(meter.report, arguments, configuration)


async def _until_interrupted(batch: Callable[[], Awaitable[object]]) -> None:
    with trio.CancelScope() as scope, on_interrupt(scope.cancel):
        await batch()
