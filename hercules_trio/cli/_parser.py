"""Defines every command: its help text, its arguments and the function that carries it out.

A command's module is imported only once that command has been chosen. It can therefore import
heavy libraries such as rich or sqlite3 at the top, without slowing down the other commands.
"""

import argparse
import inspect
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

from .._agent.runtime import DRAIN_SECONDS, WORKER_CONCURRENCY
from .._util.errors import ConfigError
from ..config._file import ServeTable
from ._flags import add_agent_flags, add_store_flags, flag_for

# A command takes the parsed arguments and returns the exit status.
Command = Callable[[argparse.Namespace], int]

_FLAG = re.compile(r"(?<![\w-])--?[a-zA-Z][\w-]*")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hercules-trio",
        description="Run LLM agents whose requests end on time, within budget, with a result.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, add_arguments, entry_point in (
        ("run", _run, "_run:main"),
        ("chat", _chat, "_chat:main"),
        ("resume", _resume, "_resume:main"),
        ("batch", _batch, "_batch:main"),
        ("replay", _replay, "_replay:main"),
        ("runs", _runs, "_store_commands:runs"),
        ("watch", _watch, "_watch:main"),
        ("send", _send, "_send:main"),
        ("cancel", _cancel, "_store_commands:cancel"),
        ("delete", _delete, "_store_commands:delete"),
        ("accounts", _accounts, "_store_commands:accounts"),
        ("check", _check, "_check:main"),
        ("show", _show, "_show:main"),
        ("serve", _serve, "_serve:main"),
        ("worker", _worker, "_worker:main"),
    ):
        summary, _, details = (inspect.getdoc(add_arguments) or "").partition("\n\n")
        command = commands.add_parser(name, help=summary, description=summary, epilog=details)
        add_arguments(command)
        command.set_defaults(entry_point=entry_point)
    return parser


def load_command(arguments: argparse.Namespace) -> Command:
    """Import and return the command that the parsed `arguments` ask for."""
    module, _, function = arguments.entry_point.partition(":")
    command: Command = getattr(import_module(f".{module}", __package__), function)
    return command


# Each function below adds the arguments of one command, and its docstring is that command's --help.


def _run(parser: argparse.ArgumentParser) -> None:
    """Answer one prompt.

    exit status: 0 complete, 1 model or store error, 2 bad usage or configuration,
    3 a limit or an account ran out, 4 paused for an approval or an answer,
    5 run or conversation in use, 6 blocked by a hook, 124 timeout, 130 interrupted

    examples:
      hercules-trio run "What is 17 * 23?" --timeout 30
      hercules-trio run "Who wrote Emma?" --schema person.json | jq .name
      hercules-trio run "And in euros?" --conversation c-42 --metadata user=u-7
      cat log | hercules-trio run "Explain" --attach -
      hercules-trio run "Sum up notes.txt" --tool read_file \\
          --base-url http://localhost:11434/v1 --model gemma4
    """
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="the request, or - to read standard input")
    add(
        "--attach",
        action="append",
        default=[],
        metavar="FILE",
        help="send a picture, a PDF or a text file with the prompt; - is standard input",
    )
    add("--encoding", metavar="NAME", help="for text that is not Unicode, such as cp1252")
    add("--schema", metavar="FILE", help="a JSON Schema for the answer, which is printed as JSON")
    add("--run-id", metavar="ID", help="store the run; repeating the command resumes it")
    add("--conversation", metavar="ID", help="store the run as this conversation's next turn")
    _add_metadata_flag(parser)
    _add_allowed_tools_flag(parser)
    add("--skill", metavar="NAME", help="force a skill")
    add("--drop-skill", action="store_true", help="do not keep the skill that was forced before")
    add("--history", metavar="FILE", help="go on from a saved result, with or without a prompt")
    _add_report_flags(parser)
    add_agent_flags(parser)


def _chat(parser: argparse.ArgumentParser) -> None:
    """Hold a conversation, with the limits applied to each turn.

    Ctrl-C stops a turn, Ctrl-D leaves, and /help lists the commands. With piped input,
    each line is one turn. If the agent asks a question, your next line answers it.

    exit status: 0 normal exit, 2 bad usage or configuration, 5 the conversation is in use,
    130 interrupted; with piped input, the status that `run` would give for the first
    turn that was not complete

    examples:
      hercules-trio chat --tool read_file --mcp-config .cursor/mcp.json
      hercules-trio chat --continue
    """
    add = parser.add_argument
    add(
        "--continue",
        dest="follows",
        nargs="?",
        const=True,
        metavar="ID",
        help="pick up the last conversation, or go on from any stored run, with its flags",
    )
    _add_metadata_flag(parser)
    _add_allowed_tools_flag(parser)
    add("--skill", metavar="NAME", help="force a skill for every turn")
    add("--drop-skill", action="store_true", help="do not keep the skill that was forced before")
    add("--no-progress", action="store_true", help="print plain lines, even on a terminal")
    add_agent_flags(parser)


def _resume(parser: argparse.ArgumentParser) -> None:
    """Continue a stored run after a pause or an interruption.

    The run continues in the folder where it began, with its own configuration and limits.
    It keeps the model and tool flags that it began with, unless you give others. If a paused
    run gets no decision, the command asks at the terminal, or without a terminal prints the
    pending calls again.

    exit status: as for run

    examples:
      hercules-trio resume ticket-7 --approve all
      hercules-trio resume ticket-7 --deny 1-3fa9c2 --reason "Too much."
      hercules-trio resume ticket-7 --answer "9c1d07e4b2a85f36=Monday at nine"
      hercules-trio resume --all
    """
    add = parser.add_argument
    add("run_id", nargs="?", metavar="ID")
    for flag, metavar, meaning in (
        ("--approve", "CALL", "let a pending call run; all is every call that needs approval now"),
        ("--answer", "CALL=TEXT", "answer a call that waits, even if the run is still running"),
        ("--deny", "CALL", "refuse a pending call, or all"),
        ("--reason", "TEXT", "what the model is told: one for all denials, or one for each"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=meaning)
    add("--all", action="store_true", help="go on with every interrupted run of this agent")
    add("--wait", action="store_true", help="wait for a run that the fleet has, and decide nothing")
    _add_report_flags(parser)
    add_agent_flags(parser, shows_limits=False)


def _batch(parser: argparse.ArgumentParser) -> None:
    """Run one stored request for each row of a file.

    Repeat the command to resume: finished rows cost nothing, and edited rows run again.

    exit status: 0 every row is complete, 1 stopped by a model or store error,
    2 bad usage or configuration, 3 some row is not complete or the score is too
    low, 4 the only such rows are paused, 5 another batch has the output,
    130 interrupted

    examples:
      hercules-trio batch reviews.csv --prompt "Classify: {text}" --out labelled.csv
      hercules-trio batch reviews.xlsx --prompt "Classify: {text}" --out labelled.xlsx --limit 20
      hercules-trio batch requests.jsonl --out answers.jsonl --total-cost-usd 5
    """
    add = parser.add_argument
    add("input", metavar="INPUT", help=".xlsx, CSV or JSON lines, or - to read standard input")
    add(
        "--out",
        action="append",
        required=True,
        metavar="FILE",
        help="an .xlsx or .csv file, or else JSON lines; repeatable, and the first names the batch",
    )
    add("--sheet", metavar="NAME", help="the workbook's sheet (default: the one with the columns)")
    add("--prompt", metavar="TEMPLATE", help='each row\'s request, as in "Classify: {text}"')
    add("--schema", metavar="FILE", help="a JSON Schema for the answers, whose fields are columns")
    add("--skill", metavar="NAME", help="use this skill for every row that names none")
    add("--limit", type=int, metavar="N", help="run only the first N rows, as a pilot")
    add(
        "--retry-failed", action="store_true", help="run incomplete rows again, with today's limits"
    )
    add(
        "--expect",
        action="append",
        default=[],
        metavar="FIELD=COLUMN",
        help="score a field of the typed answer, or `answer`, against a column; repeatable",
    )
    add("--min-score", type=float, metavar="X", help="exit with 3 below this fraction, as in 0.9")
    add("--concurrency", type=int, metavar="N", help="rows at once (default: the model's, or 8)")
    add("--total-cost-usd", type=float, metavar="N", help="US dollars for all rows and attempts")
    _add_metadata_flag(parser)
    add("--restart", action="store_true", help="run every row again, and pay for it again")
    add("--keep-answers", action="store_true", help="keep rows despite a new model or instructions")
    add("--encoding", metavar="NAME", help="the input's encoding, such as cp1252")
    add("--no-progress", action="store_true", help="show only the closing counts")
    add_agent_flags(parser)


def _replay(parser: argparse.ArgumentParser) -> None:
    """Ask saved requests again, with no tool running, and print what changed.

    A call that was recorded gets its recorded result, and any other call gets an error.
    No run is stored or changed, but the model calls are paid for. The flags that a run
    began with fill in only what neither your flags nor the configuration give.

    exit status: 0 all were replayed, 1 model or store error, 2 bad usage or configuration,
    3 an account ran out, or something changed under --fail-on-change, 5 a run is in use,
    130 interrupted

    examples:
      hercules-trio replay ticket-7 result.json --model gemma4
      hercules-trio replay --last 50 --instructions "$(cat prompt.txt)"
      hercules-trio runs --json --sort cost | head | hercules-trio replay -
    """
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="ID",
        help="a stored run, a saved result's file, or - to read ids or lines of `runs --json`",
    )
    add("--last", type=int, metavar="N", help="the turns of the latest N conversations")
    _add_selection_flags(parser)
    _add_filter_flags(parser)
    add("--concurrency", type=int, metavar="N", help="runs at once (default: the model's, or 8)")
    add("--json", action="store_true", help="print one object for each run")
    add(
        "--fail-on-change",
        choices=("any", "calls"),
        help="exit with 3 on any change, or with `calls` if more than an answer's text changed",
    )
    add_agent_flags(parser)


def _runs(parser: argparse.ArgumentParser) -> None:
    """List the stored runs, the latest first, or remove old ones.

    It starts no model, imports no tool and creates no store.

    examples:
      hercules-trio runs --status paused
      hercules-trio runs --where user=u-7 --since 2d
      hercules-trio runs --incomplete --since 1d
      hercules-trio runs --since 1d --sort cost | head
      hercules-trio runs --prune 30
    """
    add = parser.add_argument
    add("--status", metavar="STATUS", help="only running, queued, paused, interrupted or finished")
    _add_selection_flags(parser)
    _add_filter_flags(parser)
    add("--sort", choices=("time", "cost"), help="the latest first (the default), or the dearest")
    add("--json", action="store_true", help="print one object a line")
    add("--prune", type=float, metavar="DAYS", help="remove runs that finished that long ago")
    add_store_flags(parser)


def _watch(parser: argparse.ArgumentParser) -> None:
    """Follow a stored run from its beginning, until it pauses or ends.

    Any process may be running it, and Ctrl-C leaves it running. This command starts
    no model and imports no tool.

    exit status: as for run

    examples:
      hercules-trio watch ticket-7
      hercules-trio watch ticket-7 --json --after 100663296
    """
    add = parser.add_argument
    add("run_id", metavar="ID")
    add("--json", action="store_true", help="print one event a line, and nothing else")
    add("--after", type=int, metavar="SEQ", help="with --json, go on after the event with this seq")
    add("--no-progress", action="store_true", help="print plain lines, even on a terminal")
    add_store_flags(parser)
    # `report` reads these flags of `run`.
    parser.set_defaults(save=None, strict=True)


def _send(parser: argparse.ArgumentParser) -> None:
    """Add a message to a stored run, which the model reads on its next turn.

    The message passes the hooks of the run's own configuration.

    exit status: 0 sent, 2 bad usage or the run has finished, 6 blocked by a hook

    example:
      hercules-trio send ticket-7 "Make it Tuesday instead."
    """
    parser.add_argument("run_id", metavar="ID")
    parser.add_argument("text", metavar="TEXT")
    add_agent_flags(parser, shows_limits=False)


def _delete(parser: argparse.ArgumentParser) -> None:
    """Stop and erase stored runs, with their attachments, and print how many.

    This cannot be undone. `runs` takes the same flags, and lists what would be erased.

    exit status: 0 done, even if no run matched, 2 bad usage, no store, a store error,
    or a run that would stay continues one of them, 130 interrupted

    examples:
      hercules-trio delete ticket-7
      hercules-trio delete --where user=u-7
    """
    parser.add_argument("run_id", nargs="?", metavar="ID")
    _add_selection_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the count as an object")
    add_store_flags(parser)


def _cancel(parser: argparse.ArgumentParser) -> None:
    """Cancel a stored run permanently.

    A run that is running stops within 2 s, and pending calls can no longer be approved.
    """
    parser.add_argument("run_id", metavar="ID")
    add_store_flags(parser)


def _accounts(parser: argparse.ArgumentParser) -> None:
    """List the accounts, with their caps and what they have spent in the current period.

    It lists the configured accounts, and all others that the store has seen.
    It starts no model, imports no tool and creates no store.

    example:
      hercules-trio accounts --json
    """
    parser.add_argument("--json", action="store_true", help="print one object a line")
    add_store_flags(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    """Validate the configuration, skills, tools, MCP servers and store.

    It starts MCP servers and process workers, but calls no model. It prints the
    models' prices, the store, the accounts, what needs approval, how much of the window
    the tools take, each skill's limits with where each came from, and where PROMPT
    would be routed.

    exit status: 0 valid, 2 not
    """
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="show where this is routed")
    parser.add_argument("--skill", metavar="NAME", help="show this skill alone")
    add_agent_flags(parser)


def _show(parser: argparse.ArgumentParser) -> None:
    """Draw a stored run or a saved result as a timeline, or print a part of it.

    A stored run may still be running, and is never continued. A file is what `run --save`
    or `run --json` wrote, or one result line of `serve`.

    examples:
      hercules-trio show ticket-7
      hercules-trio show ticket-7 --request 2
      hercules-trio show result.json --svg timeline.svg
    """
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("source", nargs="?", metavar="ID|FILE", help="a file, if there is one")
    source.add_argument("--run-id", metavar="ID", help="a stored run, even if a file has its name")
    parser.add_argument(
        "--json", action="store_true", help="print the result, or the part, as JSON"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--request", type=int, metavar="N", help="print what model call N was sent, from 1")
    add("--transcript", action="store_true", help="print the conversation")
    add("--svg", metavar="FILE", help="also write the timeline as a picture")
    add_store_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    """Answer requests that arrive as JSON lines on standard input, or over HTTP.

    The limit flags set the defaults, which the options of a JSON line override.
    Over HTTP, a request can only lower them.

    exit status: 0 end of input or closed output, 2 bad usage or configuration,
    130 stopped by SIGINT or SIGTERM

    examples:
      echo '{"id": 1, "input": "What is 17 * 23?"}' | hercules-trio serve
      hercules-trio serve --timeout 30 < requests.jsonl > results.jsonl
      hercules-trio serve --mcp --config /path/to/hercules.toml
      hercules-trio serve --http 8000
    """
    add = parser.add_argument
    add("--http", metavar="[HOST:]PORT", help="serve the APIs and /console (host: 127.0.0.1)")
    add("--mcp", action="store_true", help="speak MCP instead, with the agent as the one tool")
    add("--description", metavar="TEXT", help="with --mcp, what the calling model reads about it")
    add("--schema", action="store_true", help="print the JSON Schema of the lines, and exit")
    for name, meaning in (
        ("max_in_flight", "requests that run at once; the rest queue, or with --http get a 429"),
        ("max_line_bytes", "the longest line of input"),
    ):
        default = getattr(ServeTable(), name)
        add(flag_for(name), type=int, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--drain-seconds",
        type=float,
        metavar="N",
        help=f"how long calls in flight get at shutdown (default: {ServeTable().drain_seconds:g})",
    )
    add_agent_flags(parser)


def _worker(parser: argparse.ArgumentParser) -> None:
    """Execute runs from the [temporal] fleet, until stopped.

    On SIGTERM or Ctrl-C it accepts no new runs, lets the calls in flight end, hands its
    runs over to other workers, and exits with 0.

    examples:
      hercules-trio worker --concurrency 50
      hercules-trio worker --config fleet.toml --deps services:connect
    """
    add = parser.add_argument
    add(
        "--concurrency", type=int, metavar="N", help=f"runs at once (default: {WORKER_CONCURRENCY})"
    )
    add(
        "--drain-seconds",
        type=float,
        default=DRAIN_SECONDS,
        metavar="N",
        help="how long calls in flight may take once it is stopped (default: %(default)g)",
    )
    add("--deps", metavar="MODULE:FUNCTION", help="a function whose result tools get as ctx.deps")
    add_agent_flags(parser, shows_limits=False)


def _add_metadata_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metadata",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="label each run, for tools, deps_from and --where; may be repeated",
    )


def _add_allowed_tools_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allowed-tools",
        action="append",
        metavar="NAMES",
        help='allow only these tools, separated by commas; "" allows none',
    )


def _add_selection_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `runs`, `replay` and `delete` share."""
    add = parser.add_argument
    add("--conversation", metavar="ID", help="only the runs of this conversation")
    add(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="only runs with this metadata; if repeated, all must match",
    )


def _add_filter_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `runs` and `replay` share, and `delete` lacks."""
    add = parser.add_argument
    add("--stop-reason", metavar="REASON", help="only runs that stopped so, such as timeout")
    add("--incomplete", action="store_true", help="only runs that stopped short of a full answer")
    add("--since", metavar="TIME", help="only runs begun since a date, or an age: 30m, 12h, 7d")
    add("--until", metavar="TIME", help="only runs begun before a date or an age")


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `run` and `resume` share."""
    add = parser.add_argument
    add("--json", action="store_true", help="print the whole result as JSON")
    add("--save", metavar="FILE", help="save the result, with its transcript")
    add("--events", metavar="FILE", help="write each event as a JSON line, as it happens")
    add(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="exit with 3 if a limit ran out, even with an answer (the default)",
    )
    add("--no-progress", action="store_true", help="show no live progress on a terminal")
    add("--detach", action="store_true", help="hand the run to the fleet, and print only its id")


class _Parser(argparse.ArgumentParser):
    """A parser that raises `ConfigError` instead of exiting, and accepts no abbreviated flags."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown arguments here, in the command's own parser.

        argparse would leave that to the top-level parser, which cannot suggest the command's flags.
        """
        arguments, rest = super().parse_known_args(args, namespace)
        if rest:
            raise ConfigError(self._about_unknown(rest))
        return arguments, rest

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see --help)")

    def _about_unknown(self, words: list[str]) -> str:
        """Describe the mistake without quoting a value, which might be a key after `--api-key`."""
        from difflib import get_close_matches

        usage = self.format_usage()
        if not (flags := [found[0] for word in words if (found := _FLAG.match(word))]):
            remedy = ": quote the prompt" if "[PROMPT]" in usage else ""
            remedy = ": quote the text" if re.search(r"ID\s+TEXT", usage) else remedy
            return f"too many arguments{remedy} (see --help)"
        # Commands such as `resume` take the id as a positional argument.
        if flags[0] == "--run-id" and re.search(
            r"(?<!--continue)(?<!--conversation) \[?ID\b", usage
        ):
            return "unknown flag --run-id: give the id alone (see --help)"
        # The closest spelling, --max-cost-usd, caps each request and so would allow far more.
        if flags[0] == "--total-cost-usd" and "--max-cost-usd" in usage:
            return (
                "unknown flag --total-cost-usd, which only batch takes: to cap all requests "
                "together, add [accounts.NAME] with max_cost_usd to the configuration"
            )
        close = get_close_matches(flags[0], _FLAG.findall(usage), n=1, cutoff=0.7)
        return f"unknown flag {flags[0]} (see --help)" + "".join(
            f"; did you mean {it}?" for it in close
        )


class _Version(argparse.Action):
    """Looks the version up only when asked, because `importlib.metadata` is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *ignored: Any, **unused: Any) -> None:
        from importlib.metadata import version

        print(f"hercules-trio {version('hercules-trio')}")
        parser.exit()
