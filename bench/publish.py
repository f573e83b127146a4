"""Writes a report into the manual and the README, between their markers."""

import textwrap
from pathlib import Path

from .report import Report, Section, Table, number
from .roster import FLOOR, OURS, BenchmarkError
from .sections import SEPARATE
from .spread import cheapest, ratio, spread

_MARK = "bench"
_OVERHEAD = "![CPU for a request with three tool calls, for each runtime]({}bench-overhead.svg)"
_TURNS = "![CPU for each turn as a request grows, for each runtime](bench-turns.svg)"


def publish(report: Report, root: Path) -> list[Path]:
    """The files that were written. The README is left alone if it has no markers."""
    page, readme = root / "docs" / "benchmarks.md", root / "README.md"
    for name in report.sections.keys() & SEPARATE.keys():
        blocks = [*_figures_of(report.sections[name]), _wrap(report.provenance())]
        _fill(page, "\n\n".join(blocks), f"{_MARK} {name}")
    if report.sections.keys() <= SEPARATE.keys():
        return [page]
    from . import charts  # Only they need matplotlib.

    overhead, turns = page.with_name("bench-overhead.svg"), page.with_name("bench-turns.svg")
    _fill(page, figures(report), _MARK)
    charts.overhead(report, overhead)
    charts.turns(report, turns)
    return [page, overhead, turns, *([readme] if rewrite(readme, headline(report)) else [])]


def _fill(page: Path, block: str, mark: str) -> None:
    if not rewrite(page, block, mark):
        raise BenchmarkError(f"{page} has no <!-- {mark} --> and <!-- /{mark} --> markers")


def rewrite(path: Path, block: str, mark: str = _MARK) -> bool:
    start, end = f"<!-- {mark} -->", f"<!-- /{mark} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if found:
        path.write_text(f"{before}{start}\n\n{block}\n\n{end}{after}", encoding="utf-8")
    return bool(found)


def figures(report: Report) -> str:
    blocks = [_wrap(report.provenance())]
    for name, section in report.sections.items():
        if name not in SEPARATE:
            blocks += _figures_of(section)
        if name == "loop":
            blocks += [_OVERHEAD.format(""), _TURNS]
    return "\n\n".join(blocks)


def _figures_of(section: Section) -> list[str]:
    return [f"## {section.title}", _wrap(section.method), *map(_markdown, section.all_tables())]


def headline(report: Report) -> str:
    costs = report.samples("loop", "3")
    ours, floor = costs.pop(OURS.name), costs.pop(FLOOR.name)
    fastest = cheapest(costs)
    sentence = (
        f"A request with three tool calls costs **{number(spread(ours).median)} µs of CPU**, with "
        f"an in-process model. That is {ratio(ours, floor).with_unit('times')} a bare Trio loop. "
        f"The fastest of {len(costs)} other runtimes, {fastest}, takes "
        f"{ratio(costs[fastest], ours).with_unit('times')} as much. Each figure is the median of "
        f"{len(ours)} interleaved rounds, with the range in brackets. "
        "[Benchmarks](docs/benchmarks.md) has the method and the machine, and shows whose "
        "bounds hold."
    )
    return f"{_wrap(sentence)}\n\n{_OVERHEAD.format('docs/')}"


def _wrap(text: str) -> str:
    wrapper = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False)
    return "\n\n".join(map(wrapper.fill, text.split("\n\n")))


def _markdown(table: Table) -> str:
    rule = ["---"] + ["--:" if table.numeric else "---"] * (len(table.header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (table.header, rule, *table.rows))
