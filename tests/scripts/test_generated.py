"""Generated scripts, paused at every call and crashed at every commit, and some really killed.

`SCRIPT_SEEDS=200 pytest tests/scripts/test_generated.py` tries that many scripts.
"""

import ast
import asyncio
import json
import os
import random
import signal
import zlib
from collections import Counter
from itertools import count
from unittest.mock import patch

import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    Answer,
    LoopContext,
    Pause,
    Store,
    ToolError,
    Wait,
    tool,
)
from hercules_trio._store.sqlite import SQLite
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import run_script
from tests.fixtures.processes import linux_only
from tests.support.agents import assert_valid, echo

from .conftest import scripting

SEEDS = range(int(os.environ.get("SCRIPT_SEEDS", "3")))
TOOLS = ["look", "look", "pay", "pay", "approved", "waiting", "failing", "clerk"]
NOT_REPEATABLE = {"pay", "approved", "waiting", "failing"}


def script_of(seed):
    """Each call has a tag of its own. `got` has what each gave, and `order` depends on timing."""
    rng, numbers = random.Random(seed), count()

    def one_call(loops):
        name = rng.choice(TOOLS)
        tag = f"f'{next(numbers)}{''.join(f'-{{{it}}}' for it in loops)}'"
        return f"note({tag}, {name}({'task' if name == 'clerk' else 'tag'}={tag}))"

    def block(depth, loops):
        return [line for _ in range(rng.randint(1, 2)) for line in statement(depth, loops)]

    def inside(depth, loops):
        return [f"    {line}" for line in block(depth + 1, loops)]

    def statement(depth, loops):
        kind = rng.choice(["call", "gather", *["loop", "branch", "tasks", "sleep"] * (depth < 2)])
        name = f"v{next(numbers)}"
        if kind == "loop":
            return [f"for {name} in range(2):", *inside(depth, [*loops, name])]
        if kind == "branch":
            test = f"if await {one_call(loops)} % 2:"
            return [test, *inside(depth, loops), "else:", *inside(depth, loops)]
        if kind == "tasks":
            body = inside(depth, [*loops, name])
            return [f"async def f{name}({name}):", *body, f"await gather(f{name}(0), f{name}(1))"]
        if kind == "gather":
            return [f"await gather({one_call(loops)}, {one_call(loops)})"]
        return [f"await sleep({rng.choice([0, 0.001])})"] * (kind == "sleep") + [
            f"await {one_call(loops)}"
        ]

    start = """\
from asyncio import gather, sleep
got, order = {}, []
async def note(tag, result):
    try:
        got[tag] = int(await result)
    except ToolError:
        got[tag] = -1
    order.append(tag)
    return got[tag]"""
    # Crashing at every commit takes quadratic time, so the script must be short.
    while True:
        code = "\n".join([start, *block(0, []), *block(0, []), "[got, order]"])
        if 5 <= len(in_cpython(code)) <= 9:
            return code


def value_of(tag):
    return zlib.crc32(tag.encode()) % 100


def in_cpython(code):
    """What the calls give when Python itself runs the script."""

    async def plain(tag=None, task=None):
        return value_of(tag or task)

    async def failing(tag):
        raise ToolError

    names = dict.fromkeys(TOOLS, plain) | {"failing": failing, "ToolError": ToolError}
    asyncio.run(eval(compile(code, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    return names["got"]


class World:
    """The tools and the approver. They write what they do to a file, which outlasts a kill."""

    def __init__(self, folder):
        self.folder, self.is_dead, self.kill_at = folder, False, None

    def write(self, run_id, *words):
        with (self.folder / f"{run_id}.log").open("a") as log:
            print(*words, file=log)

    def log(self, run_id):
        path = self.folder / f"{run_id}.log"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def agent(self, most_calls=1000):
        """A run whose id starts with "unbroken" never waits, and one with "paused" always does."""

        async def act(name, tag, ctx):
            if self.is_dead:
                await trio.sleep_forever()
            self.write(ctx.run_id, "start", name, tag, ctx.idempotency_key)
            if self.kill_at == sum(it[0] == "start" for it in self.log(ctx.run_id)):
                os.kill(os.getpid(), signal.SIGKILL)
            await trio.sleep(random.Random(ctx.idempotency_key).random() / 1000)
            return value_of(tag)

        def tool_named(name):
            async def function(tag: str, ctx: LoopContext):
                value = await act(name, tag, ctx)
                if name == "failing":
                    raise ToolError("no")
                return Wait(tag) if name == "waiting" and "unbroken" not in ctx.run_id else value

            return tool(function, name=name, repeatable=name not in NOT_REPEATABLE)

        def policy(call, ctx):
            is_gated = call.name == "approved" or "paused" in ctx.run_id
            return Pause("?") if is_gated and "unbroken" not in ctx.run_id else None

        tools = [tool_named(name) for name in sorted(set(TOOLS) - {"clerk"})]
        steps = [lambda request: call("approved", tag=request.messages[0].content), echo]
        clerk = Agent(ScriptedModel(steps), tools, name="clerk")
        return Agent(
            scripting(),
            [run_script, *tools, clerk.as_tool()],
            policy=policy,
            config=AgentConfig(max_tool_calls=most_calls),
            store=Store(self.folder / "runs.db"),
        )

    async def finish(self, agent, code, run_id):
        """Start or continue a run, and decide on one pending call at a time until it ends."""
        result = await agent.handle(code, run_id=run_id)
        while result.pending:
            pending = random.Random(len(result.steps)).choice(result.pending)
            if is_approval := pending.kind == "approval":
                self.write(run_id, "yes", pending.name, pending.arguments.get("tag"))
            decision = is_approval or Answer(value_of(pending.reason))
            result = await agent.resume(run_id, {pending.id: decision})
        return result

    async def crash(self, agent, code, run_id, commit):
        """Lose this commit and all later ones. Return `False` if the run has fewer commits."""
        append, commits, token = SQLite.append, count(), trio.lowlevel.current_trio_token()

        def until_the_crash(*arguments, **keywords):
            if next(commits) < commit:
                return append(*arguments, **keywords)
            self.is_dead = True
            token.run_sync_soon(scope.cancel)

        with patch.object(SQLite, "append", until_the_crash), trio.CancelScope() as scope:
            await self.finish(agent, code, run_id)
        has_crashed, self.is_dead = self.is_dead, False
        return has_crashed

    def check(self, result, expected=None, most_calls=1000):
        """Return whether the script was stopped by a call whose outcome is unknown."""
        log = self.log(result.run_id)
        starts = [tuple(it[1:]) for it in log if it[0] == "start"]
        for (name, tag), times in Counter(it[:2] for it in starts).items():
            assert times == 1 or name not in NOT_REPEATABLE, (name, tag)
        assert len({it[:2] for it in starts}) == len(set(starts)), "a repeat had another key"
        for index, (what, name, tag, *_) in enumerate(log):
            if what == "start" and (name == "approved" or "paused" in result.run_id):
                assert ["yes", name, tag] in log[:index]
        assert len(starts) < result.usage.tool_calls <= most_calls
        assert result.usage.max_depth <= 2
        assert result.stop_reason == "answered"
        assert_valid(result.messages)
        if is_stopped := "was interrupted, and may or may not" in result.answer:
            # The model is told of every call that may have acted. A clerk's have its tag.
            for _, tag, _ in starts:
                assert any(f'"{tag}"}}): {it}' in result.answer for it in ("ran", "fail", "start"))
        elif expected is not None and not has_a_lost_clerk(result):
            assert result.answer == expected
        return is_stopped


def has_a_lost_clerk(result):
    """A sub-agent's model is told of its own interrupted call, and answers with that."""
    return any(
        it.depth == 2 and it.kind == "tool" and it.outcome == "cancelled" for it in result.steps
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_gives_the_same_value_however_it_is_paused_or_crashed(seed, tmp_path):
    code, world = script_of(seed), World(tmp_path)
    got = in_cpython(code)

    async def main():
        async with world.agent() as agent:
            unbroken = await world.finish(agent, code, "unbroken")
            assert json.loads(unbroken.answer)[0] == got
            assert not world.check(await world.finish(agent, code, "paused"), unbroken.answer)
            ends = Counter()
            for commit in count(1):
                if not await world.crash(agent, code, run_id := f"crashed-{commit}", commit):
                    break
                ends[world.check(await world.finish(agent, code, run_id), unbroken.answer)] += 1
            assert ends[False] >= 2

        most = max(2, unbroken.usage.tool_calls // 2)
        async with world.agent(most) as agent:
            for commit in range(1, 12, 4):
                await world.crash(agent, code, run_id := f"limited-{commit}", commit)
                world.check(await world.finish(agent, code, run_id), most_calls=most)

    trio.run(main)


async def work(folder, code, run_id, kill_at=None):
    world = World(folder)
    world.kill_at = kill_at
    async with world.agent() as agent:
        return await world.finish(agent, code, run_id)


@linux_only
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_real_kills(seed, launch, tmp_path):
    code, world = script_of(1000 + seed), World(tmp_path)
    expected = launch(work, tmp_path, code, "unbroken").outcome().answer
    calls = range(1, len(world.log("unbroken")) + 1)
    for kill_at in random.Random(seed).sample(calls, min(3, len(calls))):
        run_id = f"killed-{kill_at}"
        assert launch(work, tmp_path, code, run_id, kill_at).outcome() == signal.SIGKILL
        name = [it for it in world.log(run_id) if it[0] == "start"][-1][1]
        result = launch(work, tmp_path, code, run_id).outcome()
        is_stopped = world.check(result, expected)
        assert is_stopped or name not in NOT_REPEATABLE or has_a_lost_clerk(result)
