"""Work of fifty windows: whether it overflows, how stable its prompts are, and what it costs."""

import time
from typing import Any

import trio

from hercules_trio import Agent, AgentConfig, ModelError, ModelReply, ModelRequest, TokenUsage, tool
from hercules_trio.testing import call

from ..plan import Plan
from ..report import Section, Table, Target, number
from ..roster import BenchmarkError
from ..spread import ratio, spread

_WINDOW, _CHARS_TO_A_TOKEN = 32_000, 4
_PAGE = "Then more was said. " * (_WINDOW * _CHARS_TO_A_TOKEN // 6 // 20 + 1)
_KNOWN, _STATED, _UNSTATED = "known", "named by the refusal", "never named"


class _Model:
    """Its summaries are as long as they may be, which leaves the least room."""

    def __init__(self, rounds: int, window: str) -> None:
        self.context_tokens = _WINDOW if window == _KNOWN else None
        self.overflows = self.extending = 0
        # The process's CPU time at each turn.
        self.clock: list[float] = []
        self._rounds, self._window = rounds, window
        self._last: tuple[Any, ...] | None = None

    async def complete(self, request: ModelRequest) -> ModelReply:
        chars = len(request.system) + sum(len(it.content) + 100 for it in request.messages)
        if (tokens := chars // _CHARS_TO_A_TOKEN) > _WINDOW:
            self.overflows += 1
            figures = f": {tokens} tokens > {_WINDOW} maximum" if self._window == _STATED else ""
            raise ModelError(f"prompt is too long{figures}", kind="context_overflow")
        if not request.tools:
            cap = request.max_output_tokens or 0
            return ModelReply("and " * cap, usage=TokenUsage(tokens, cap))
        self.clock.append(time.process_time())
        last, self._last = self._last, request.messages
        self.extending += last is not None and request.messages[: len(last)] == last
        if request.turn == self._rounds:
            return ModelReply("Done.", usage=TokenUsage(tokens, 1))
        return ModelReply("", (call("page", number=request.turn),), TokenUsage(tokens, 10))


@tool
async def page(number: int) -> str:
    """Read a page."""
    return f"Page {number}. {_PAGE}"


def measure(plan: Plan) -> Section:
    rounds, repeats = plan.size((300, 7), (60, 1))
    cases = {
        f"`{compaction}`, {window}": (compaction, window)
        for compaction in ("summarize", "trim")
        for window in (_KNOWN, _STATED, _UNSTATED)
    }
    requests: dict[str, list[_Model]] = {name: [] for name in cases}
    for name in plan.interleaved(cases, repeats, "long requests"):
        requests[name].append(trio.run(_read, *cases[name], rounds))
    rows, data = [], {}
    for name, models in requests.items():
        first, last = ([_microseconds(model, third) for model in models] for third in (0, 2))
        overflows, share = models[0].overflows, 100 * models[0].extending / rounds
        rows.append([name, number(overflows), number(share), str(spread(first)), str(spread(last))])
        data[name] = {"overflows": overflows, "extending": share, "first": first, "last": last}
    known = sum(row["overflows"] for name, row in data.items() if name.endswith(_KNOWN))
    most = max(row["overflows"] for row in data.values())
    stable = min(row["extending"] for row in data.values())
    growth = max(ratio(row["last"], row["first"]) for row in data.values())
    targets = [
        Target("overflows of a known window", known, 0, "", timed=False),
        Target("overflows of any other", most, 2, "", timed=False),
        Target("turns that only add to the prompt", stable, 66.7, "%", at_least=True, timed=False),
        growth.target("CPU for a round, the last third over the first", 1.2, "times"),
    ]
    header = ["compaction, window", "overflows", "% of turns that only add"]
    header += ["µs a round, first third", "last third"]
    method = (
        f"One request of {rounds} rounds, each of which reads a sixth of a window of {_WINDOW:,} "
        f"tokens. The model is in the process, counts {_CHARS_TO_A_TOKEN} characters to a token, "
        f"and writes the longest summaries that it may. Each row times {repeats} requests, and "
        "the target for CPU is on the worst row."
    )
    return Section("Long work in a small window", method, [Table(header, rows)], targets, data)


async def _read(compaction: Any, window: str, rounds: int) -> _Model:
    model = _Model(rounds, window)
    config = AgentConfig(
        compaction=compaction,
        max_tool_iterations=rounds + 1,
        max_tool_calls=rounds + 1,
        max_tool_output_chars=2 * len(_PAGE),
    )
    result = await Agent(model, [page], config=config).handle("Read all the pages.")
    if (result.answer, result.usage.tool_calls) != ("Done.", rounds):
        raise BenchmarkError(
            f"the request did not finish: {(result.detail or result.answer)[:200]}"
        )
    return model


def _microseconds(model: _Model, third: int) -> float:
    length = (len(model.clock) - 1) // 3
    return 1e6 * (model.clock[(third + 1) * length] - model.clock[third * length]) / length
