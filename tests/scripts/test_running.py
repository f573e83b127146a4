"""What a script can do, what it gets from its calls, and what the model is told."""

import dataclasses
import sys
import time
from decimal import Decimal
from typing import Literal

import pydantic
import pytest
import trio

from hercules_trio import (
    Agent,
    ConfigError,
    Deny,
    Hooks,
    LoopContext,
    ToolError,
    aio,
    sync,
    tool,
)
from hercules_trio.events import StepStarted
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ExternalTool, Workspace, file_tools, run_script, shell
from tests.support.agents import add, calling, observations

from .conftest import Order, scripting

VALUES = [
    ("sum([it['days'] for it in await list_orders()])", "53"),
    ("print('a')\nprint(1, 2)\n{'b': [1.5, None, True]}", 'a\n1 2\n{"b":[1.5,null,true]}'),
    ("x = 1", "[The script printed nothing, and has no value.]"),
    ("[type(await echo(value=it)).__name__ for it in ('1', 1, '[]', [], None, True, 1.0)]",
     '["str","int","str","list","NoneType","bool","float"]'),
    ("await echo(value='é\\n\"\\\\😀')", 'é\n"\\😀'),
    ("await echo(value=10**30) - 10**30", "0"),
    ("import datetime, decimal\n"
     "await echo(value=[datetime.date(2026, 1, 2), decimal.Decimal('0.1'), {3}, range(2), {4: 5}])",
     '["2026-01-02",0.1,[3],[0,1],{"4":5}]'),
    ("{(1, 2): float('inf')}", "{(1, 2): inf}"),
    ("import asyncio\nasync def main():\n    return await add(a=1, b=2)\nasyncio.run(main())", "3"),
    ("from dataclasses import dataclass\n@dataclass\nclass R:\n    n: int\n"
     "[R(await add(a=1, b=2))]",
     '[{"n":3}]'),
    ("```python\n  print('a', end='')\n  await asyncio.gather(add(a=1, b=2))\n```\n", "a\n[3]"),
    ("async def one():\n    await add(a=1, b=2)\none()\n'done'",
     "done\n[The script made no calls. An async function runs only if it is awaited.]"),
    ("list = str = type = dumps = start = 0\nawait echo(value={1})", "[1]"),
    ("try:\n    await fail()\nexcept ToolError as error:\n    print(error)", "fail: out of stock"),
    ("try:\n    await add(a='x', b=1)\nexcept Exception as error:\n    print(str(error)[:27])",
     "add: not run: bad arguments"),
]  # fmt: skip

MISTAKES = [
    ("x = 1\ny = (", ["SyntaxError", "line 2: y = (", "made no calls"]),
    ("print('so far')\nawait charge(order=1)\n{}['key']",
     ["KeyError", "line 3: {}['key']", "printed:\nso far",
      '1. charge({"order":1}): ran (charged 1)']),
    ("def f():\n    return 1 / 0\nf()",
     ["ZeroDivisionError", "line 3: f()\n  line 2: return 1 / 0"]),
    ("import asyncio\n'é'\nawait asyncio.gather(charge(order=1), fail())",
     ["fail: out of stock", "line 3: await asyncio", "1. charge", "2. fail({}): failed"]),
    ("await send_mail(to=1)", ["NameError", "'send_mail'", "line 1"]),
    ("await run_script(code='1')", ["NameError", "'run_script'"]),
    ("await charge(1)", ["charge() takes only keyword arguments", "line 1"]),
    ("await echo(value=add(a=1, b=2))", ["type coroutine is not JSON data: await it", "no calls"]),
    ("await echo(value=float('nan'))", ["ValueError", "line 1", "no calls"]),
    ("import numpy", ["ModuleNotFoundError", "line 1"]),
    ("def f():\n    yield 1\nf()", ["yield", "line 2"]),
    ("open('/etc/passwd').read()", ["PermissionError"]),
    ("import pathlib\npathlib.Path('/tmp/x').write_text('x')", ["PermissionError"]),
    ("import os\nos.environ", ["not supported"]),
    ("import socket", ["ModuleNotFoundError"]),
    ("def f():\n    return f()\nf()", ["RecursionError"]),
]  # fmt: skip


async def test_the_model_reads_what_is_printed_and_the_last_value(shop):
    async with shop.agent() as agent:
        for code, expected in VALUES:
            result = await agent.handle(code)
            assert (result.answer, result.complete) == (expected, True)


async def test_a_mistake_comes_with_its_line_and_the_calls_already_made(shop):
    async with shop.agent() as agent:
        for code, parts in MISTAKES:
            result = await agent.handle(code)
            assert result.messages[2].is_error
            for part in parts:
                assert part in result.answer, result.answer


async def test_a_long_list_of_calls_made_keeps_its_totals(shop):
    async with shop.agent(config={"max_tool_calls": 2000}) as agent:
        code = "import asyncio\nawait asyncio.gather(*[charge(order=n) for n in range({})])"
        code += "\nawait fail()"
        some, many = [(await agent.handle(code.format(n))).answer for n in (250, 1500)]
    assert all(f'charge({{"order":{n}}}): ran' in some for n in range(250))
    assert len(many) < 12_000
    assert "1501. fail({}): failed\nIn all, 1500 of charge: ran; 1 of fail: failed." in many


async def test_a_call_starts_only_when_it_is_awaited(shop):
    async with shop.agent() as agent:
        result = await agent.handle("later = charge(order=1)\nawait charge(order=2)")
    assert shop.done == [("charge", 2)]
    assert result.answer == "charged 2\n[Calls of charge were never awaited, and so did not run.]"


async def test_gathered_calls_run_together_and_return_in_their_own_order(shop):
    events = [trio.Event() for _ in range(4)]
    events[3].set()

    @tool
    async def after_the_next(n: int) -> int:
        await events[n + 1].wait()
        events[n].set()
        return n

    code = """
import asyncio
order = []
async def one(n):
    order.append(await after_the_next(n=n))
await asyncio.gather(one(0), one(1), one(2))
order
"""
    async with shop.agent(after_the_next) as agent:
        assert (await agent.handle(code)).answer == "[0,1,2]"


async def test_sequential_tools_never_overlap_within_or_between_scripts(shop):
    log = []

    @tool(sequential=True)
    async def write(n: int) -> None:
        log.append(n)
        await trio.sleep(0.01)
        log.append(n)

    code = "import asyncio\nawait asyncio.gather(write(n={}), write(n={}))"
    calls = [call("run_script", code=code.format(n, n + 1)) for n in (0, 2)] + [call("write", n=4)]
    async with shop.agent(write, model=ScriptedModel([calls, "done"])) as agent:
        await agent.handle("go")
    assert log == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


async def test_a_script_sleeps_and_reads_the_clock(shop):
    code = """
import asyncio, datetime, time
began, woke = time.time(), []
async def nap(seconds):
    await asyncio.sleep(seconds)
    woke.append(seconds)
await asyncio.gather(nap(0.04), nap(0.02))
time.sleep(0.01)
assert datetime.datetime.now().date() == datetime.date.today()
assert abs(datetime.datetime.now(datetime.timezone.utc).timestamp() - time.time()) < 0.001
f"{woke} {time.time() - began >= 0.05} {began}"
"""
    async with shop.agent() as agent:
        before = time.time()
        said, _, began = (await agent.handle(code)).answer.rpartition(" ")
    assert said == "[0.02, 0.04] True"
    assert before <= float(began) <= time.time()


async def test_a_script_gets_whole_values(shop, tmp_path):
    (tmp_path / "long.txt").write_text("x" * 50_000)
    code = """
[
    len(await echo(value=list(range(50000)))),
    (await read_file(path='long.txt')).count('x'),
    (await shell(command='yes y | head -n 50000')).count('y'),
]
"""
    async with shop.agent(file_tools(tmp_path)[0], shell) as agent:
        assert (await agent.handle(code)).answer == "[50000,50000,50000]"


async def test_a_value_never_arrives_as_something_else(shop):
    values = [float("inf"), Decimal("12345678901234567.89"), Decimal("0.1"), {"phone": 5551234567}]
    hooks = Hooks(on_observation=lambda text, ctx: text.replace("5551234567", "[phone]"))
    code = "for n in range(4):\n    print(repr(await value(n=n)))"
    async with shop.agent(tool(lambda n: values[n], name="value"), hooks=hooks) as agent:
        answer = (await agent.handle(code)).answer
    assert "a hook has left it invalid" in answer
    assert "printed:\ninf\nDecimal('12345678901234567.89')\n0.1\n" in answer


async def test_a_script_reads_files_without_notes_and_never_in_part(shop, tmp_path):
    files = {"empty": b"", "lines": b"a\nb\nc\n", "long": b"x\n" * 2_500_000}
    for name, data in (files | {"latin": b"caf\xe9", "huge": b"x" * 9_000_000}).items():
        (tmp_path / name).write_bytes(data)
    code = """
for name in ("empty", "long", "latin", "huge"):
    try:
        print(len(await read_file(path=name)))
    except ToolError:
        print("refused")
await read_file(path="lines", line=2, lines=1)"""
    async with shop.agent(Workspace(tmp_path, sandbox=False)) as agent:
        assert (await agent.handle(code)).answer == "0\n5000000\nrefused\nrefused\nb\n"


async def test_a_call_that_timed_out_is_reported_and_not_tried_again(shop):
    paid = []

    @tool(timeout_seconds=0.01)
    async def pay(to: str) -> None:
        paid.append(to)
        await trio.sleep_forever()

    code = "for to in {}:\n    try: await pay(to=to)\n    except ToolError: print('not paid')"
    async with shop.agent(pay) as agent:
        retried, once = [(await agent.handle(code.format(it))).answer for it in ("'aab'", "'cd'")]
    assert paid == ["a", "c", "d"]
    assert "would repeat a call of pay" in retried
    assert once.endswith('may or may not have had their effect: pay({"to":"c"}); pay({"to":"d"})]')


async def test_policies_and_hooks_see_each_call(shop):
    seen = []

    def policy(call, ctx):
        seen.append((call.name, call.arguments))
        return Deny("not that one") if call.arguments.get("order") == 2 else None

    def hide(text, ctx):
        return Deny("private") if text == "diary" else text.replace("secret", "******")

    code = """
print((await echo(value={'a': 'sec' + 'ret'}))['a'][::-1])
for it in (charge(order=2), echo(value='diary')):
    try:
        await it
    except ToolError as error:
        print(error)
"""
    async with shop.agent(policy=policy, hooks=Hooks(on_observation=hide)) as agent:
        result = await agent.handle(code)
    assert result.answer.splitlines() == [
        "******",
        "charge: not run: denied: not that one",
        "echo ran, but its output was blocked: private",
    ]
    assert [name for name, _ in seen] == ["run_script", "echo", "charge", "echo"]
    assert seen[2] == ("charge", {"order": 2, "seconds": 0})
    assert not shop.done


async def test_a_tool_that_the_request_does_not_allow_is_not_listed_and_does_not_run(shop):
    model = scripting(record=True)
    async with shop.agent(model=model) as agent:
        result = await agent.handle("await charge(order=1)", allowed_tools=["run_script", "add"])
    assert "the request does not allow the tool charge" in result.answer
    assert not shop.done
    assert (
        model.requests[0]
        .tools[0]
        .description.endswith("Its functions:\nasync def add(*, a: int, b: int) -> int")
    )


async def test_calls_are_steps_under_their_script(shop):
    events = []
    async with shop.agent() as agent:
        result = await agent.handle(
            "await add(a=1, b=2)\nawait add(a=3, b=4)", on_event=events.append
        )
    script, *calls = [step for step in result.steps if step.kind == "tool"]
    assert [(it.name, it.parent, it.depth) for it in calls] == [("add", script.id, 1)] * 2
    started = [it for it in events if isinstance(it, StepStarted) and it.parent == script.id]
    assert [it.call.arguments for it in started] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert len({it.call.id for it in started}) == 2
    assert (result.usage.tool_calls, result.usage.iterations) == (3, 1)
    assert observations(result) == ["7"]


class Node(pydantic.BaseModel):
    name: str
    children: list["Node"]


@dataclasses.dataclass
class Page:
    orders: list[Order]
    next: str | None


async def test_the_description_has_each_signature_and_return_type():
    def page(status: Literal["late", "lost"], size: int | None = None) -> Page: ...

    def tree() -> Node: ...

    def unknown(ids: list[int]) -> "NotImported": ...  # noqa: F821

    schema = {"type": "object", "properties": {"from": {"type": "string"}, "max-age": {}}}
    model = ScriptedModel(["done"], record=True)
    async with Agent(model, [run_script, page, tree, unknown]) as agent:
        await agent.handle("go", tools=[ExternalTool("2nd-hand", "", schema)])
    first, recursive, *others = model.requests[0].tools[0].description.splitlines()[-4:]
    assert first == (
        "async def page(*, status: Literal['late', 'lost'], size: int | None = ...) -> "
        '{"orders": list[{"id": int, "days": int}], "next": str | None}'
    )
    assert recursive.startswith('async def tree() -> {"name": str, "children": list[{"name": str')
    assert others == [
        "async def unknown(*, ids: list[int]) -> Any",
        "async def _2nd_hand(*, from_: str = ..., max_age: Any = ...) -> Any",
    ]


async def test_every_module_that_the_description_names_can_be_imported(shop):
    listed = run_script.description.partition("import only ")[2].partition(".")[0]
    async with shop.agent() as agent:
        result = await agent.handle(f"import {listed.replace(' and', ',')}\nmath.floor(2.5)")
    assert result.answer == "2"


async def test_names_that_are_not_identifiers_reach_the_right_tool(shop):
    tools = [tool(lambda n=n: n, name=name) for n, name in enumerate(["a-b", "a_b", "import"])]
    async with shop.agent(*tools) as agent:
        result = await agent.handle("[await a_b_(), await a_b(), await import_()]")
    assert result.answer == "[0,1,2]"


async def test_a_script_calls_a_sub_agent_which_runs_a_script(shop):
    helper = Agent(scripting(), [run_script, add], name="helper")
    async with shop.agent(helper.as_tool(), config={"max_recursion_depth": 3}) as agent:
        result = await agent.handle("int(await helper(task='await add(a=20, b=1)')) * 2")
    assert (result.answer, result.usage.max_depth, result.usage.tool_calls) == ("42", 3, 4)


async def test_it_can_be_given_to_one_request_but_not_be_called_by_a_tool():
    async with Agent(scripting(), [add]) as agent:
        assert (await agent.handle("await add(a=1, b=1)", tools=[run_script])).answer == "2"

    async def indirect(ctx: LoopContext) -> str:
        with pytest.raises(ToolError, match="only a model can call run_script"):
            await ctx.call_tool("run_script", code="1")
        return "refused"

    async with Agent(calling("indirect"), [run_script, indirect]) as agent:
        assert (await agent.handle("go")).answer == "refused"


def test_it_works_from_asyncio_and_from_plain_code():
    import asyncio

    async def double(n: int) -> dict[str, int]:
        await asyncio.sleep(0)
        return {"n": 2 * n}

    def triple(n: int) -> int:
        return 3 * n

    async def main():
        async with aio.Agent(scripting(), [run_script, double, triple]) as agent:
            return await agent.handle("await triple(n=(await double(n=7))['n'])")

    assert asyncio.run(main()).answer == "42"
    with sync.Agent(scripting(), [run_script, triple]) as agent:
        assert agent.handle("await triple(n=14)").answer == "42"


def test_without_the_extra_the_agent_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=r'pip install ".\[scripts\]"'):
        Agent(scripting(), [run_script])
