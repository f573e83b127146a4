"""Measures the overhead of hercules-trio and tests its bounds, beside other agent runtimes.

Runs the chosen benchmark sections, prints their tables, and can save or publish the results.
"""

import argparse
import datetime
import importlib.util
import signal
import sys
import time
from pathlib import Path

import msgspec

from . import machine, release, terminal
from .plan import Plan
from .publish import CHARTED, publish
from .report import Report
from .roster import PEERS, ROOT, BenchmarkError, install
from .sections import ON_REQUEST, SECTIONS, SEPARATE, peers_of, whole_run

_STATUS = (
    "Exit status: 1 if any work was wrong or failed, or a correctness check failed. "
    "`python -m bench tools` scores a model's tool calls, and has its own --help."
)
_PUBLISHABLE = (
    f"--publish needs a whole run, or only some of {', '.join(SEPARATE)}, "
    "with --peers if those sections measure peers, and without --quick or release"
)
_NO_CHARTS = '--publish needs matplotlib: pip install -e ".[bench]"'


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, epilog=_STATUS)
    add = parser.add_argument
    known = SECTIONS | ON_REQUEST
    add("sections", nargs="*", metavar="SECTION", help=f"run only these: {', '.join(known)}")
    add("--peers", action="store_true", help="add the other runtimes, installing them once")
    add("--soak", action="store_true", help="add 100,000 requests through serve")
    add("--quick", action="store_true", help="check that everything works, at small sizes")
    add("--against", metavar="COMMIT", help=f"the baseline for release (default: {release.COMMIT})")
    add("--json", type=Path, metavar="FILE", help="save the tables and their samples")
    add("--load", type=Path, metavar="FILE", help="use a saved run in place of measuring")
    add("--publish", action="store_true", help="rewrite the charts and the figures in the docs")
    options = parser.parse_args(argv)
    if unknown := set(options.sections) - set(known):
        parser.error(f"no section {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if options.load and (options.sections or options.peers or options.soak or options.quick):
        parser.error("--load measures nothing, so it takes only --json and --publish")
    if options.against is not None and "release" not in options.sections:
        parser.error("--against applies only to the release section")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if options.publish:
        sections = options.sections or whole_run(quick=options.quick)
        if not (options.load or _is_publishable(sections, options.quick, options.peers)):
            parser.error(_PUBLISHABLE)
        if not (options.load or _can_draw(sections)):
            parser.error(_NO_CHARTS)
    if not options.load and sys.platform != "linux":
        parser.error("the benchmark reads /proc, so it runs on Linux only")
    return options


def _measure(options: argparse.Namespace) -> Report:
    sections = list(dict.fromkeys(options.sections or whole_run(quick=options.quick)))
    peers = peers_of(sections) if options.peers else ()
    start, stage = time.monotonic(), "peers"

    def progress(step: str) -> None:
        line = f"[{time.monotonic() - start:3.0f} s] {stage}: {step}"
        # On a terminal, each progress line overwrites the previous line.
        in_place = sys.stderr.isatty()
        print(f"\x1b[K{line}\r" if in_place else f"{line}\n", end="", file=sys.stderr, flush=True)

    for peer in peers:
        progress(f"preparing {peer.environment}")
        install(peer)
    flags = [f"--{flag}" for flag in ("peers", "soak", "quick") if getattr(options, flag)]
    if options.against:
        flags += ["--against", options.against]
    report = Report(
        command=" ".join(["python -m bench", *options.sections, *flags]),
        date=datetime.date.today().isoformat(),
        machine=machine.describe(),
        versions=machine.versions(peers),
        quick=options.quick,
        sections={},
    )
    plan = Plan(
        PEERS if options.peers else (), options.quick, options.soak, progress, options.against
    )
    start = time.monotonic()
    for stage in sections:
        section = report.sections[stage] = (SECTIONS | ON_REQUEST)[stage](plan)
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
        terminal.show_section(section)
    report.seconds = time.monotonic() - start
    return report


def _load(path: Path) -> Report:
    try:
        report = msgspec.json.decode(path.read_bytes(), type=Report)
    except msgspec.DecodeError as error:
        raise BenchmarkError(f"{path} is not a saved run: {error}") from None
    for section in report.sections.values():
        terminal.show_section(section)
    return report


def _is_publishable(sections: list[str], quick: bool, peers: bool) -> bool:
    fits = set(sections) >= set(whole_run(quick=False)) or set(sections) <= SEPARATE.keys()
    return fits and not quick and "release" not in sections and (peers or not peers_of(sections))


def _can_draw(sections: list[str]) -> bool:
    return CHARTED.isdisjoint(sections) or importlib.util.find_spec("matplotlib") is not None


def main(argv: list[str]) -> int:
    try:
        if argv[:1] == ["tools"]:
            from .tools import score

            return score.main(argv[1:])
        options = _parse(argv)
        report = _load(options.load) if options.load else _measure(options)
        terminal.show_summary(report)
        if options.json:
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if failures := report.failures():
            raise BenchmarkError("\n  ".join(["these checks failed:", *failures]))
        if options.publish:
            had_peers = "--peers" in report.command.split()
            if not _is_publishable(list(report.sections), report.quick, had_peers):
                raise BenchmarkError(_PUBLISHABLE)
            if not _can_draw(list(report.sections)):
                raise BenchmarkError(_NO_CHARTS)
            for path in publish(report, ROOT):
                print(f"Wrote {path.relative_to(ROOT)}", file=sys.stderr)
    except (BenchmarkError, OSError) as error:
        print(f"\nbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    # Treat SIGTERM like Ctrl-C, so that child processes and temporary files are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
