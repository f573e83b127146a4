"""Jobs that only hercules-trio runs, for the `costs`, `deadlines` and `release` sections."""

import os
import shlex
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import hercules_trio
from hercules_trio import (
    Agent,
    AgentConfig,
    BoundedExecutionOptions,
    Event,
    ModelRequest,
    Skill,
    Tool,
    ToolCall,
    tool,
)
from hercules_trio.events import RunFinished
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import delegate, shell

from ..worker import hazards, trace, work
from ..worker.jobs import batch
from ..worker.work import QUESTION, require
from .hercules import LOOP as LOOP
from .hercules import add, answer_of, config_for, make_request, script


def process_id() -> int:
    """Give this process's id."""
    return os.getpid()


async def process_id_async() -> int:
    """Give this process's id."""
    return os.getpid()


def _repeat_result(request: ModelRequest) -> str:
    return request.messages[-1].content


async def _timed(agent: Agent, question: str, seconds: float) -> tuple[float, set[str]]:
    async with agent:
        request = make_request(agent, question)
        await request()
        cost, answers = await batch(request, seconds, time.perf_counter)
    return cost, set(answers)


async def one_call(kind: str, seconds: float) -> float:
    """Wall-clock microseconds for a request that makes one call of this kind."""
    kinds: dict[str, Tool] = {
        "coroutine": tool(name="process_id")(process_id_async),
        "thread": tool(process_id),
        "process": tool(isolation="process")(process_id),
    }
    agent = Agent(ScriptedModel([call("process_id"), _repeat_result]), [kinds[kind]])
    cost, answers = await _timed(agent, QUESTION, seconds)
    pid = answers.pop()
    require(not answers and pid.isdigit(), f"the {kind} tool did not run in one warm process")
    require((int(pid) != os.getpid()) == (kind == "process"), "a tool ran in the wrong process")
    return cost


async def one_level(seconds: float) -> float:
    """Wall-clock microseconds for a request that delegates once to a run that answers directly."""

    def first_turn(request: ModelRequest) -> ToolCall | str:
        if request.messages[0].content == QUESTION:
            return call("delegate", task="Go on.")
        return work.DIRECT_ANSWER

    agent = Agent(ScriptedModel([first_turn, _repeat_result]), [delegate])
    cost, answers = await _timed(agent, QUESTION, seconds)
    require(answers == {work.DIRECT_ANSWER}, f"the nested run gave {answers}")
    return cost


async def request_cpu(
    calls: int, seconds: float, nested: bool = False, listener: bool = False
) -> float:
    """CPU microseconds for a request, optionally through a sub-agent or with an event listener."""
    finished = 0

    def listen(event: Event) -> None:
        nonlocal finished
        finished += isinstance(event, RunFinished)

    async def request() -> str:
        return answer_of(await agent.handle(QUESTION, on_event=listen if listener else None))

    agent = Agent(script(calls), [add], config=config_for(calls))
    if nested:
        model = ScriptedModel([call("agent", task=QUESTION), _repeat_result])
        agent = Agent(model, [agent.as_tool()], config=config_for(calls + 1))
    async with agent:
        first = await request()
        cost, answers = await batch(request, seconds)
    answers.append(first)
    work.check_answers(answers, work.expected_answer(calls), calls)
    expected = len(answers) * (2 if nested else 1) if listener else 0
    require(
        finished == expected,
        f"the listener heard {finished} runs end, and {expected} were expected",
    )
    return cost


async def package_file() -> str:
    return hercules_trio.__file__


async def routed(skills: int, seconds: float) -> float:
    """Wall-clock microseconds for a whole request that one skill of many answers."""
    every = [
        Skill(f"skill-{n}", triggers=[f"topic{n}", f"order of part{n}"], answer=f"answer {n}")
        for n in range(skills)
    ]
    question = "I wrote last week and have heard nothing since then. " * 4
    question += f"Where is my order of part{skills - 1}?"
    agent = Agent(ScriptedModel(["not routed"]), skills=every)
    cost, answers = await _timed(agent, question, seconds)
    require(answers == {f"answer {skills - 1}"}, f"routing gave {answers}")
    return cost


async def grace_ms() -> float:
    return AgentConfig().grace_seconds * 1000


@asynccontextmanager
async def _agent_with_fault(fault: str, url: str) -> AsyncIterator[Agent]:
    def use_tool(request: ModelRequest) -> ToolCall | str:
        path = request.messages[0].content
        if fault == "tree":
            return call("shell", command=shlex.join(hazards.tree_command(path)))
        return call(request.tools[0].name, trace=path)

    if fault in ("hang", "endless"):
        agent = Agent(OpenAIModel("bench", base_url=url))
    else:
        offered = shell if fault == "tree" else tool(hazards.function_for(fault, LOOP))
        agent = Agent(ScriptedModel([use_tool]), [offered])
    async with agent:
        yield agent


async def fault_overshoots(fault: str, url: str, seconds: float, repeats: int) -> list[float]:
    """Milliseconds from the deadline until the caller has its result, for each repeat."""
    late = []
    options = BoundedExecutionOptions(timeout_seconds=seconds)
    async with _agent_with_fault(fault, url) as agent:
        if fault in ("hang", "endless"):
            require((await agent.handle("ready")).complete, "the model server did not answer")
        for _ in range(repeats):
            path = os.path.join(tempfile.mkdtemp(), "trace")
            start = time.perf_counter()
            result = await agent.handle(fault if fault in ("hang", "endless") else path, options)
            late.append((time.perf_counter() - start - seconds) * 1000)
            require(result.stop_reason == "timeout", f"{fault}: {result.detail or result.answer}")
            _check_fault(fault, path, str(result.messages) + result.detail, len(result.abandoned))
    return late


async def shell_overshoot(calls: int, seconds: float) -> dict[str, float]:
    """Run many `shell` calls that share a deadline.

    Returns how many milliseconds `late` the last call was, and how many commands were `left` then.
    A request runs its `shell` calls one at a time, so each call has a request of its own.
    """

    def use_shell(request: ModelRequest) -> ToolCall:
        path = shlex.quote(request.messages[0].content)
        return call("shell", command=f"echo $$ > {path}; sleep {hazards.FAULT_SECONDS}")

    async def caller(path: Path) -> None:
        options = BoundedExecutionOptions(timeout_seconds=deadline - time.perf_counter())
        result = await agent.handle(str(path), options)
        late.append((time.perf_counter() - deadline) * 1000)
        require(result.stop_reason == "timeout", f"shell: {result.detail or result.answer}")

    late: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(number)) for number in range(calls)]
        async with Agent(ScriptedModel([use_shell]), [shell]) as agent:
            deadline = time.perf_counter() + seconds
            await LOOP.together([partial(caller, path) for path in paths])
            return {"late": max(late), "left": running_shells(paths)}


def running_shells(paths: list[Path]) -> int:
    pids = [path.read_text().strip() if path.exists() else "" for path in paths]
    require(all(pids), "a command did not start before the deadline")
    return sum(trace.start_time(int(pid)) is not None for pid in pids)


def _check_fault(fault: str, path: str, text: str, abandoned: int) -> None:
    if fault == "endless":
        require("and on" in text, "no text of the endless stream was kept")
    elif fault == "thread":
        require(trace.running(path) and abandoned == 1, "the thread was not left and reported")
    elif fault != "hang":
        survivors = trace.running(path) if fault == "tree" else {}
        if survivors:
            trace.kill_survivors(path)
        expected = hazards.TREE_ROLES if fault == "tree" else {"task"}
        require(trace.started(path) == expected, f"the {fault} did not start before the deadline")
        require(not (survivors or trace.running(path)), f"the {fault} outlived the request")
