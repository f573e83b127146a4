"""How well the local model answers when what it must read is several times its window."""

import random
from statistics import mean
from typing import Any

import trio

from hercules_trio import Agent, AgentConfig, ToolError, tool
from hercules_trio.models import LocalModel

from ..plan import Plan
from ..report import Section, Table, Target, number

_WINDOW, _PAGES, _SENTENCES = 2048, 12, 40
_PLACES = ("harbour", "mill", "orchard", "bridge", "school", "market", "quarry", "library")
_WORK = ("swept the yard", "painted a fence", "mended the roof", "oiled the gates", "cut the grass")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_LARGE_WINDOW = 16_384
_QUESTION = "Then tell me the code of the safe."
# The model asks for all pages in one round where it can, and otherwise for one in each.
_BY_NUMBER, _IN_TURN = "pages by number", "one page after another"
_REQUESTS = {
    _BY_NUMBER: f"Read all {_PAGES} pages of the report with read_page. {_QUESTION}",
    _IN_TURN: f"Call next_page again and again until the report ends. {_QUESTION}",
}
# The last has room for it all, and shows what the model can do at best.
_SETTINGS = (("summarize", _WINDOW), ("trim", _WINDOW), ("off", _WINDOW), ("off", _LARGE_WINDOW))


def measure(plan: Plan) -> Section:
    places = plan.size((2, 5, 8, 11), (2,))
    data: dict[str, list[dict[str, Any]]] = {}
    for way in _REQUESTS:
        for compaction, window in _SETTINGS:
            plan.progress(name := f"{way}, `{compaction}`, {window:,}")
            data[name] = trio.run(_ask_each, way, compaction, window, places)
    rows = [
        [
            name,
            f"{sum(run['stop_reason'] == 'answered' for run in runs)} of {len(runs)}",
            f"{sum(run['is_right'] for run in runs)} of {len(runs)}",
            *(number(mean(run[key] for run in runs)) for key in ("pages_read", "compactions")),
        ]
        for name, runs in data.items()
    ]
    header = ["tool, compaction, window", "answered", "right", "pages read", "compactions"]
    unanswered = sum(
        run["stop_reason"] != "answered"
        for name, runs in data.items()
        for run in runs
        if "`off`" not in name
    )
    method = (
        f"The default local model is asked for a four-digit code that stands once in a generated "
        f"report of {_PAGES} pages and some 6,500 tokens. The code is on page "
        f"{', '.join(map(str, places))} in turn. An answer is right if it has the code. The last "
        "two columns are means."
    )
    target = Target("compacted requests with no answer", unanswered, 0, "", timed=False)
    return Section("Reading more than the window", method, [Table(header, rows)], [target], data)


async def _ask_each(
    way: str, compaction: str, window: int, places: tuple[int, ...]
) -> list[dict[str, Any]]:
    async with LocalModel(context_tokens=window) as model:
        return [await _ask(model, way, compaction, page) for page in places]


def _report(page_of_the_code: int) -> tuple[list[str], str]:
    dice = random.Random(page_of_the_code)
    code = str(dice.randrange(1000, 10_000))
    pages = []
    for page in range(1, _PAGES + 1):
        lines = [
            f"On {dice.choice(_DAYS)} the crew {dice.choice(_WORK)} at the {dice.choice(_PLACES)}."
            for _ in range(_SENTENCES)
        ]
        if page == page_of_the_code:
            lines[dice.randrange(_SENTENCES)] = f"The code of the safe is {code}."
        then = "The report goes on: read the next page." if page < _PAGES else "The end."
        pages.append(f"Page {page} of {_PAGES}. {' '.join(lines)} {then}")
    return pages, code


async def _ask(model: LocalModel, way: str, compaction: Any, page: int) -> dict[str, Any]:
    pages, code = _report(page)
    read: set[int] = set()

    @tool
    async def read_page(number: int) -> str:
        """Read one page of the report."""
        if not 1 <= number <= _PAGES:
            raise ToolError(f"the pages are 1 to {_PAGES}")
        read.add(number)
        return pages[number - 1]

    @tool
    async def next_page() -> str:
        """Read the next page of the report."""
        return await read_page(len(read) + 1) if len(read) < _PAGES else "The report has ended."

    config = AgentConfig(
        compaction=compaction, max_tool_iterations=_PAGES + 2, max_wall_clock_timeout_seconds=600
    )
    async with Agent(
        model, [read_page if way == _BY_NUMBER else next_page], config=config
    ) as agent:
        result = await agent.handle(_REQUESTS[way])
    return {
        "page": page,
        "stop_reason": result.stop_reason,
        "answer": result.answer,
        "is_right": result.stop_reason == "answered" and code in result.answer,
        "pages_read": len(read),
        "compactions": len(result.compactions),
    }
