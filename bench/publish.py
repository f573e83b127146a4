"""Writes a report into docs/benchmarks.md and the README, for `--publish`.

Only the text between `<!-- bench -->` markers is replaced. A section that can be published alone
has its own markers, such as `<!-- bench stored -->`.
"""

import textwrap
from pathlib import Path

from .report import Report, Table, number
from .roster import BenchmarkError
from .sections import SEPARATE, service
from .spread import spread

# The sections that have a chart, and so need matplotlib to be published.
CHARTED = frozenset({"loop", "service"})

_MARK = "bench"
_OVERHEAD = "![CPU for a request with three tool calls, for each runtime]({}bench-overhead.svg)"
_TURNS = "![CPU for each turn as a request grows, for each runtime](bench-turns.svg)"


def publish(report: Report, root: Path) -> list[Path]:
    """Return the files that were written. A README without markers is left alone."""
    page, readme = root / "docs" / "benchmarks.md", root / "README.md"
    is_partial = report.sections.keys() <= SEPARATE.keys()
    # A whole run lists the package versions once, in the main block.
    source = _wrap(report.provenance(versions=is_partial))
    for name in report.sections.keys() & SEPARATE.keys():
        _fill(page, "\n\n".join([*_figures_of(report, name), source]), f"{_MARK} {name}")
    if not is_partial:
        _fill(page, figures(report), _MARK)
    written = [page]
    if CHARTED.isdisjoint(report.sections):
        return written
    from . import charts  # Imported late, because only the charts need matplotlib.

    if "loop" in report.sections:
        written.append(page.with_name("bench-turns.svg"))
        charts.turns(report, written[-1])
    if "service" in report.sections:
        written.append(page.with_name("bench-overhead.svg"))
        charts.overhead(report, written[-1])
        if rewrite(readme, headline(report)):
            written.append(readme)
    return written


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
    for name in report.sections:
        if name not in SEPARATE:
            blocks += _figures_of(report, name)
    return "\n\n".join(blocks)


def _figures_of(report: Report, name: str) -> list[str]:
    section = report.sections[name]
    chart = {"service": _OVERHEAD.format(""), "loop": _TURNS}.get(name)
    blocks = [f"## {section.title}", _wrap(section.method), *map(_markdown, section.tables)]
    return [block for block in (*blocks, _wrap(section.notes), chart) if block]


def headline(report: Report) -> str:
    """The summary of the service benchmark that appears in the README."""
    samples = report.sections["service"].data
    costs = service.long_costs(samples)
    ours, stored = spread(costs[service.AIO]), spread(costs[service.AIO_STORED])
    fastest, lead, _ = service.long_lead(samples)
    sentence = (
        f"Under asyncio, a request costs **{number(ours.median)} ms of CPU** when it makes "
        f"{service.workload()}. With a store and an account it costs {number(stored.median)} ms. "
        f"The fastest of the other runtimes, {fastest}, takes {lead.with_unit('times')} our CPU "
        f"when neither has a store. Each figure is the median of {len(costs[service.AIO])} "
        "interleaved rounds, with the range in brackets. "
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
