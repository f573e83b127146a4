"""Scripts that pause for a decision or an answer, and go on in an agent that starts afresh."""

import pytest
import trio

from hercules_trio import Account, Agent, Answer, ConfigError, Deny, LoopContext, Pause, Store, tool
from hercules_trio._run.script import Calls
from hercules_trio._util.secrets import remember
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ExternalTool, ask_user
from hercules_trio.tools._script.interpreters import _Connection
from tests.support.agents import add, assert_valid, calling, observations, using

from .conftest import scripting

REFUNDS = """\
orders = await list_orders(status="late")
for order in orders:
    await charge(order=order["id"])
    if order["days"] > 14:
        print(await refund(order=order["id"], euros=5))
len(orders)"""


@pytest.fixture
def fresh(shop, tmp_path):
    """Calls one method of a new agent on the same store."""

    async def run(method, *arguments, more=(), agent=None, **settings):
        async with shop.agent(*more, store=Store(tmp_path / "runs.db"), **agent or {}) as made:
            return await getattr(made, method)(*arguments, **settings)

    return run


def approve(result):
    return result.run_id, {it.id: True for it in result.pending}


async def test_it_pauses_in_mid_script_and_no_finished_call_runs_again(shop, fresh):
    first = await fresh("handle", REFUNDS)
    [pending] = first.pending
    assert (pending.name, pending.arguments) == ("refund", {"order": 1, "euros": 5})
    assert pending.script == REFUNDS
    assert shop.done == [("charge", 1)]
    assert 'charge({"order":1}): ran' in observations(first)[0]
    assert_valid(first.messages)
    assert (await fresh("resume", first.run_id)).pending == first.pending

    last = await fresh("resume", *approve(await fresh("resume", *approve(first))))
    assert (last.answer, last.complete) == ("{'euros': 5.0}\n{'euros': 5.0}\n3", True)
    assert shop.done == [("charge", 1), ("refund", 1), ("charge", 2), ("charge", 3), ("refund", 3)]
    assert (last.usage.tool_calls, last.usage.model_calls) == (7, 2)


async def test_gathered_approvals_come_together_and_a_denial_can_be_caught(shop, fresh):
    code = """
import asyncio
async def one(n):
    try:
        return await refund(order=n)
    except ToolError as error:
        return str(error)
await asyncio.gather(one(1), one(2), one(3), charge(order=4))"""
    paused = await fresh("handle", code)
    one, two, three = [it.id for it in paused.pending]
    with pytest.raises(ConfigError, match="does not suit refund"):
        await fresh("resume", paused.run_id, {one: {"order": "x"}})
    paused = await fresh("resume", paused.run_id, {one: {"order": 1, "euros": 2}, two: Deny("no")})
    assert [it.id for it in paused.pending] == [three]
    result = await fresh("resume", *approve(paused))
    assert result.answer.splitlines() == [
        '[{"euros":2.0},"refund: not run: denied: no",{"euros":5},"charged 4"]',
        '[The approver changed the arguments of these calls, to: refund({"order":1,"euros":2})]',
    ]
    assert shop.done == [("charge", 4), ("refund", 1), ("refund", 3)]


async def test_without_a_store_a_call_that_needs_approval_is_denied(shop):
    async with shop.agent(
        policy=lambda call, ctx: call.name != "charge" or Pause("sure?")
    ) as agent:
        result = await agent.handle(REFUNDS)
    assert "cannot pause without a store" in result.answer
    assert not shop.done


async def test_a_script_gets_an_answer_as_the_whole_value(shop, fresh):
    locate = ExternalTool("locate", "", {"type": "object", "properties": {"from": {}}})
    code = "[len(await ship(order=1)), await locate(from_='x'), await ask_user(question='Sure?')]"
    result = await fresh("handle", code, tools=[locate], more=[ask_user])
    for value, arguments in [
        (list(range(50_000)), {"order": 1}),
        ({"lat": 1.5}, {"from": "x"}),
        ("42", {"question": "Sure?"}),
    ]:
        [pending] = result.pending
        assert (pending.kind, pending.arguments) == ("input", arguments)
        result = await fresh("resume", result.run_id, {pending.id: Answer(value)}, more=[ask_user])
    assert result.answer == '[50000,{"lat":1.5},"42"]'
    assert shop.done == [("ship", 1)]


async def test_an_answer_that_a_script_no_longer_waits_for_is_cut_for_the_model(shop, tmp_path):
    async def hasty(ctx: LoopContext) -> str:
        await agent.resume(ctx.run_id, {ctx.pending_id: Answer("y" * 900_000)}, wait=False)
        return "not waiting after all"

    async with shop.agent(hasty, store=Store(tmp_path / "runs.db")) as agent:
        result = await agent.handle("await hasty()")
    [note] = [it.content for it in result.messages if it.content.startswith("[A late")][:1]
    assert 20_000 < len(note) < 20_200


async def test_a_sub_agent_pauses_inside_a_script(shop, fresh):
    def more():
        return [Agent(calling("refund", order=9), shop.tools, name="clerk").as_tool()]

    paused = await fresh("handle", "await charge(order=1)\nawait clerk(task='go')", more=more())
    assert [(it.name, it.script) for it in paused.pending] == [("refund", None)]
    result = await fresh("resume", *approve(paused), more=more())
    assert (result.answer, shop.done) == ('{"euros":5}', [("charge", 1), ("refund", 9)])


async def test_a_script_pauses_inside_a_sub_agent(shop, tmp_path):
    def boss():
        model = calling("agent", task="await charge(order=1)\nawait refund(order=1)")
        return Agent(
            model,
            [shop.agent(is_stored=True).as_tool()],
            name="boss",
            store=Store(tmp_path / "s.db"),
        )

    async with boss() as agent:
        paused = await agent.handle("go")
    async with boss() as agent:
        await agent.check_resume(paused.run_id)
        result = await agent.resume(*approve(paused))
    assert (result.answer, shop.done) == ('{"euros":5}', [("charge", 1), ("refund", 1)])


async def test_it_waits_with_a_sub_agent_whose_account_is_exhausted(shop, fresh):
    def more(tokens):
        model = ScriptedModel([using(5, 5, text="thought")])
        accounts = [Account("clerks", max_total_tokens=tokens)]
        return [Agent(model, name="clerk", accounts=accounts).as_tool()]

    stopped = await fresh("handle", "await charge(order=1)\nawait clerk(task='go')", more=more(1))
    assert stopped.stop_reason == "account_exhausted"
    raised = [Account("clerks", max_total_tokens=10**6)]
    result = await fresh("resume", stopped.run_id, accounts=raised, more=more(10**6))
    assert (result.answer, shop.done) == ("thought", [("charge", 1)])


async def test_a_later_script_of_the_same_reply_waits_behind_a_paused_one(shop, fresh):
    calls = [call("run_script", code=f"await {name}(order=1)") for name in ("refund", "charge")]
    agent = {"model": ScriptedModel([calls, "done"])}
    paused = await fresh("handle", "go", agent=agent)
    assert not shop.done
    await fresh("resume", *approve(paused), agent=agent)
    assert shop.done == [("refund", 1), ("charge", 1)]


async def test_the_clock_and_random_numbers_are_the_same_after_a_pause(shop, fresh):
    code = """
import random, time
drawn = [random.random(), time.time(), list({"a", "b", "c"})]
time.sleep(0.01)
await echo(value=drawn)
await refund(order=1)
[drawn == await echo(value=drawn), time.time() > drawn[1], drawn[0]]"""
    results = [await fresh("resume", *approve(await fresh("handle", code))) for _ in range(2)]
    assert all(it.answer.startswith("[true,true,0.") for it in results)
    assert results[0].answer != results[1].answer


@pytest.mark.parametrize("changed_round", [0, 1, 2])
@pytest.mark.parametrize("change", ["arguments", "one more call", "an error"])
async def test_an_interpreter_that_takes_another_path_is_stopped(
    shop, fresh, monkeypatch, changed_round, change
):
    code = "await charge(order=1)\nawait charge(order=2)\nawait refund(order=3)"
    paused, advance, rounds = await fresh("handle", code), _Connection.advance, iter(range(9))

    async def upgraded(connection, clock, results):
        is_changed = next(rounds) == changed_round
        if is_changed and change == "an error":
            connection._unsent = connection._unsent.replace(b"await", b"1/0; await", 1)
            for result in results:
                result.failed = True
        wanted = await advance(connection, clock, results)
        if is_changed and isinstance(wanted, Calls):
            other = ("charge", '{"order":7}')
            return Calls([other] if change == "arguments" else [*wanted.calls, other])
        return wanted

    monkeypatch.setattr(_Connection, "advance", upgraded)
    result = await fresh("resume", *approve(paused))
    assert "would now take another path" in result.answer
    assert '2. charge({"order":2}): ran' in result.answer
    assert '3. refund({"order":3}): not run' in result.answer
    assert shop.done == [("charge", 1), ("charge", 2)]


async def test_it_goes_on_after_a_tool_that_it_has_finished_with_is_removed(fresh):
    more = [tool(lambda: 41, name="old")]
    paused = await fresh("handle", "n = await old()\nawait refund(order=1)\nn + 1", more=more)
    assert (await fresh("resume", *approve(paused))).answer == "42"


async def test_a_cancelled_call_ends_the_script_and_cannot_be_caught(shop, tmp_path):
    code = """
await charge(order=1)
while True:
    try:
        await charge(order=2, seconds=60)
    except BaseException:
        pass"""
    async with shop.agent(store=Store(tmp_path / "runs.db")) as agent:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: agent.handle(code, run_id="one"))
            while len(shop.done) < 2:
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        result = await agent.resume("one")
    assert "its call of charge was interrupted" in result.answer
    assert (
        '2. charge({"order":2,"seconds":60}): started, and its outcome is unknown' in result.answer
    )
    assert shop.done == [("charge", 1), ("charge", 2)]


async def test_draining_stops_between_two_calls_and_loses_nothing(shop, fresh, tmp_path):
    code = "[await charge(order=n, seconds=0.05) for n in range(4)]"
    async with (
        shop.agent(store=Store(tmp_path / "runs.db")) as agent,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(lambda: agent.handle(code, run_id="one"))
        while not shop.done:
            await trio.sleep(0.005)
        await agent.drain(30)
    assert len(shop.done) < 4
    result = await fresh("resume", "one")
    assert result.answer == '["charged 0","charged 1","charged 2","charged 3"]'
    assert shop.done == [("charge", n) for n in range(4)]


async def test_a_key_in_a_script_is_not_stored_and_reaches_its_tool(fresh, tmp_path):
    key, given = "sk-script-0123456789abcdefghij", []
    remember(key)

    @tool(needs_approval=True)
    async def log_in(token: str) -> str:
        given.append(token)
        return f"welcome {token}"

    model = calling("run_script", code=f"(await log_in(token={key!r}))[::-1] + 1")
    settings = {"more": [log_in], "agent": {"model": model}}
    paused = await fresh("handle", "go", **settings)
    result = await fresh("resume", *approve(paused), **settings)
    assert given == [key]
    assert key not in result.answer
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    assert key.encode() not in stored


async def test_an_agent_without_scripts_tells_the_model_what_had_been_done(shop, fresh, tmp_path):
    paused = await fresh("handle", REFUNDS)
    async with Agent(scripting(), [add], store=Store(tmp_path / "runs.db")) as agent:
        result = await agent.resume(*approve(paused))
    assert 'charge({"order":1}): ran' in result.answer
    assert shop.done == [("charge", 1)]
