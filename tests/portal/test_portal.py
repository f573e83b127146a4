"""The same guarantees, tested through each of `Agent`, `aio.Agent` and `sync.Agent`."""

import contextvars
import inspect
import threading

import pytest

import hercules_trio
from hercules_trio import (
    Account,
    AgentConfig,
    ConfigError,
    Deny,
    LoopContext,
    ModelReply,
    Skill,
    Store,
    TokenUsage,
    ToolError,
    aio,
    sync,
    tool,
)
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.config import load_agent
from hercules_trio.events import RunFinished, RunStarted, TextDelta
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import calculator, delegate, shell
from tests.support.agents import PATIENT, assert_valid, calling, hang, hanging, observations
from tests.support.portals import PlainDoor, through_every_door

customer = contextvars.ContextVar("customer")


@pytest.mark.parametrize("module", [aio, sync])
def test_each_door_has_the_cores_methods_and_arguments(module):
    names = [name for name in dir(hercules_trio.Agent) if name[0] != "_"]
    assert [name for name in dir(module.Agent) if name[0] != "_"] == sorted([*names, "wrapping"])
    view = module.Agent(calling("none"), store=Store(":memory:")).store
    methods = [name for name in names if callable(getattr(hercules_trio.Agent, name))]
    pairs = [(hercules_trio.Agent, module.Agent, name) for name in ["__init__", *methods]]
    pairs += [
        (Store, type(view), name)
        for name in dir(Store)
        if name[0] != "_" and name not in ("attach", "url")
    ]
    for core, door, name in pairs:
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]
            for method in (getattr(core, name), getattr(door, name))
        )
        assert ours == theirs, name


@through_every_door
async def test_a_request_runs_its_tools_with_the_callers_variables(door):
    @door.code
    async def whoami(ctx: LoopContext) -> str:
        await door.sleep(0)
        return f"{customer.get()} of {ctx.deps}"

    heard = []
    agent = door.Agent(calling("whoami"), [whoami])
    customer.set("acme")
    result = await door.done(
        agent.handle("Who?", deps="shop", on_event=lambda e: heard.append((e, customer.get())))
    )
    assert (result.answer, result.complete) == ("acme of shop", True)
    assert [type(heard[0][0]), type(heard[-1][0])] == [RunStarted, RunFinished]
    assert {name for _, name in heard} == {"acme"}


@through_every_door
async def test_a_deadline_stops_a_tool_and_keeps_the_work(door):
    @door.code
    async def wait() -> None:
        await door.hang()

    model = ScriptedModel([call("calculator", expression="6 * 7"), call("wait")])
    agent = door.Agent(model, [calculator, wait], config=PATIENT)
    result = await door.done(agent.handle("Go.", Options(timeout_seconds=0.5)))
    assert result.stop_reason == "timeout"
    assert observations(result) == ["42", "interrupted, outcome unknown"]
    assert result.abandoned == (["wait"] if isinstance(door, PlainDoor) else [])
    assert_valid(result.messages)


@through_every_door
async def test_a_tools_own_timeout_is_an_observation(door):
    @tool(timeout_seconds=0.05)
    @door.code
    async def wait() -> None:
        await door.hang()

    result = await door.done(door.Agent(calling("wait"), [wait]).handle("Go."))
    assert result.stop_reason == "answered"
    assert "wait timed out after 0.05 s" in result.answer


@through_every_door
async def test_a_deadline_stops_a_policy_and_a_handler(door):
    @door.code
    async def stuck(first, ctx):
        await door.hang()

    skills = [Skill("slow", triggers=["slowly"], handler=stuck)]
    model = calling("calculator", expression="1")
    agent = door.Agent(model, [calculator], policy=stuck, skills=skills)
    for text in ("Go.", "Go slowly."):
        result = await door.done(agent.handle(text, Options(timeout_seconds=0.1)))
        assert (result.stop_reason, result.usage.tool_calls) == ("timeout", 0)


@through_every_door
async def test_a_cancel_scope_gives_a_result_and_starts_nothing_more(door):
    scope = door.CancelScope()

    @door.code
    async def stop() -> None:
        scope.cancel()

    model = ScriptedModel([call("stop"), call("calculator", expression="1"), "done"])
    agent = door.Agent(model, [stop, calculator])
    result = await door.done(agent.handle("Go.", cancel_scope=scope))
    assert (result.stop_reason, result.usage.model_calls) == ("cancelled", 1)

    early = door.CancelScope()
    early.cancel()
    result = await door.done(agent.handle("Go.", cancel_scope=early))
    assert (result.stop_reason, result.usage.tool_calls) == ("cancelled", 0)


@through_every_door
async def test_a_tool_can_flag_its_request(door):
    @door.code
    async def enough(ctx: LoopContext) -> str:
        ctx.request_cancellation()
        return "finished anyway"

    result = await door.done(door.Agent(calling("enough"), [enough]).handle("Go."))
    assert (result.stop_reason, observations(result)) == ("cancelled", ["finished anyway"])


@through_every_door
async def test_an_outer_cancellation_ends_the_request_first_and_leaves_its_run_open(door):
    started, heard, store = threading.Event(), [], Store(door.folder / "runs.db")

    async def ask():
        await door.done(agent.handle("Go.", run_id="r", on_event=heard.append))

    async with door.entered(door.Agent(hanging(started), store=store)) as agent:
        await door.interrupt(ask, started)
        assert heard[-1].stop_reason == "cancelled"
        (run,) = await door.done(door.store_of(agent, store).runs())
    assert run.status == "interrupted"


@through_every_door
async def test_leaving_the_agent_cancels_its_requests(door):
    started, results = threading.Event(), []
    agent = door.Agent(hanging(started))

    async def ask():
        results.append(await door.done(agent.handle("Go.")))

    async def stay():
        async with door.entered(agent):
            await door.until(started.is_set)

    await door.together(ask, stay)
    assert results[0].stop_reason == "cancelled"


@through_every_door
async def test_a_nested_handle_joins_the_request(door):
    @door.code
    async def again() -> str:
        return (await door.done(agent.handle("Again."))).answer

    agent = door.Agent(calling("again"), [again], config=AgentConfig(max_recursion_depth=2))
    result = await door.done(agent.handle("Go."))
    assert (result.usage.max_depth, result.usage.tool_calls) == (2, 3)
    assert "depth limit" in result.answer


@through_every_door
async def test_a_nested_run_shares_the_budget_unless_it_is_detached(door):
    helper = door.Agent(
        ScriptedModel([[call("calculator", expression="1")] * 5, "ok"]), [calculator]
    )

    @door.code
    async def ask(detached: bool) -> int:
        return (await door.done(helper.handle("Go.", detached=detached))).usage.tool_calls

    for detached, calls in ((False, "2"), (True, "5")):
        agent = door.Agent(calling("ask", detached=detached), [ask])
        assert (await door.done(agent.handle("Go.", Options(max_tool_calls=3)))).answer == calls


@through_every_door
async def test_a_deadline_reaches_a_nested_run(door):
    started, heard = threading.Event(), []
    helper = door.Agent(hanging(started))

    @door.code
    async def ask() -> None:
        await door.done(helper.handle("Go."))

    agent = door.Agent(calling("ask"), [ask], config=PATIENT)
    options = Options(timeout_seconds=0.5)
    result = await door.done(agent.handle("Go.", options, on_event=heard.append))
    assert [e.depth for e in heard if isinstance(e, RunFinished)] == [1, 0]
    assert result.stop_reason == "timeout"
    assert "running" not in [step.outcome for step in result.steps]


@through_every_door
async def test_call_tool_is_charged_checked_and_one_level_deeper(door):
    @door.code
    async def inner(n: int, ctx: LoopContext) -> list:
        return [n, ctx.recursion_depth, customer.get()]

    @door.code
    async def outer(ctx: LoopContext) -> list:
        with pytest.raises(ToolError, match="bad arguments"):
            await door.call_tool(ctx, "inner", n="1")
        customer.set("set in the tool")
        return await door.call_tool(ctx, "inner", n=1)

    result = await door.done(door.Agent(calling("outer"), [outer, inner]).handle("Go."))
    assert (result.answer, result.usage.tool_calls) == ('[1,1,"set in the tool"]', 2)


@through_every_door
async def test_the_policy_sees_the_whole_tree_once(door):
    asked = []

    @door.code
    async def policy(request, ctx):
        await door.sleep(0)
        asked.append((request.name, ctx.recursion_depth, customer.get()))
        return Deny("not that") if request.name == "secret" else None

    @door.code
    async def secret() -> None:
        raise AssertionError("it ran")

    helper = door.Agent(calling("secret"), [secret], policy=policy, name="helper")
    agent = door.Agent(calling("helper", task="Go."), [helper.as_tool()], policy=policy)
    customer.set("acme")
    assert (await door.done(agent.handle("Go."))).answer == "not run: denied: not that"
    assert asked == [("helper", 0, "acme"), ("secret", 1, "acme")]


@through_every_door
async def test_a_policy_that_fails_denies(door):
    @door.code
    async def policy(request, ctx):
        raise KeyError

    agent = door.Agent(calling("calculator", expression="1"), [calculator], policy=policy)
    result = await door.done(agent.handle("Go."))
    assert "denied" in result.answer
    assert result.usage.tool_calls == 0


@through_every_door
async def test_blocks_narrow_what_runs_inside_them(door):
    busy = door.Agent(
        ScriptedModel([lambda r: call("calculator", expression=str(r.turn))]), [calculator]
    )
    stuck = door.Agent(ScriptedModel([hang]))

    @door.code
    async def narrow(ctx: LoopContext) -> list:
        with ctx.with_max_iterations(1):
            rounds = (await door.done(busy.handle("Go."))).usage.iterations
        with ctx.with_timeout(0.05) as block:
            await door.done(stuck.handle("Go."))
        with ctx.tick_recursion() as lower, lower.tick_recursion() as lowest:
            pass
        await door.sleep(0.001)
        return [rounds, block.is_wall_clock_expired, lowest.recursion_depth]

    result = await door.done(door.Agent(calling("narrow"), [narrow]).handle("Go."))
    assert (result.answer, result.usage.max_depth) == ("[1,true,2]", 2)


@through_every_door
async def test_requests_under_one_root_share_its_budget(door):
    agent = door.Agent(calling("calculator", expression="1"), [calculator])
    calls = []

    async def ask():
        calls.append((await door.done(agent.handle("Go."))).usage.tool_calls)

    with LoopContext.initial(options=Options(max_tool_calls=3)) as root:
        await door.together(*[ask] * 8)
    assert (sum(calls), root.remaining_tool_calls) == (3, 0)
    await ask()
    assert calls[-1] == 1


@through_every_door
async def test_skills_request_tools_and_built_in_tools(door):
    @door.code
    async def greet(text, ctx):
        await door.sleep(0)
        return f"Hello, {customer.get()}."

    @tool
    @door.code
    async def extra() -> str:
        await door.sleep(0)
        return "extra"

    def step(request):
        if request.messages[0].content == "below":
            return "delegated"
        return [call("extra"), call("shell", command="echo hi"), call("delegate", task="below")]

    customer.set("acme")
    skills = [Skill("greet", triggers=["hello"], handler=greet)]
    agent = door.Agent(ScriptedModel([step, "done"]), [shell, delegate], skills=skills)
    async with door.entered(agent):
        assert (await door.done(agent.process_message("hello"))).answer == "Hello, acme."
        assert (await door.done(agent.evaluate_skill("greet", "x"))).answer == "Hello, acme."
        result = await door.done(agent.handle("Go.", tools=[extra]))
    assert observations(result) == ["extra", "hi\n[exit status 0]", "delegated"]


@through_every_door
async def test_a_sub_agents_pause_is_listed_approved_charged_and_cancelled(door):
    paid, daily = [], Account("acme", max_total_tokens=100_000)

    @tool(needs_approval=True)
    @door.code
    async def refund(euros: int) -> str:
        await door.sleep(0)
        paid.append(euros)
        return "paid"

    def make():
        helper = door.Agent(calling("refund", euros=5), [refund], name="desk")
        answer = ModelReply('{"ok": true}', usage=TokenUsage(7, 3))
        model, store = ScriptedModel([call("desk", task="Pay."), answer]), Store(door.folder / "db")
        agent = door.Agent(model, [helper.as_tool()], store=store)
        return agent, door.store_of(agent, store)

    agent, store = make()
    async with door.entered(agent):
        for run_id in "ab":
            paused = await door.done(agent.handle("Go.", run_id=run_id, accounts=[daily]))
    agent, store = make()
    assert [run.run_id for run in await door.done(store.runs("paused"))] == ["b", "a"]
    async with door.entered(agent):
        decisions = {paused.pending[0].id: True}
        result = await door.done(agent.resume("b", decisions, output_type=dict[str, bool]))
        assert await door.done(store.cancel("a")) == "paused"
        other = await door.done(store.result("a"))
        spent = await door.done(store.spent(daily))
        assert await door.done(store.prune(0)) == 2
    assert (result.output, paid, other.stop_reason) == ({"ok": True}, [5], "cancelled")
    usages = result.usage, other.usage
    assert spent.total_tokens >= sum(u.input_tokens + u.output_tokens for u in usages) > 0


@through_every_door
async def test_a_stream_gives_every_event_and_then_the_result(door):
    def chatty(request):
        for n in range(500):
            request.on_text(f"{n} ")
        return "".join(f"{n} " for n in range(500))

    heard, agent = [], door.Agent(ScriptedModel([chatty]))
    async with door.entered(agent.stream("Go.", on_event=heard.append)) as stream:
        await door.sleep(0.05)
        events = [event async for event in door.events(stream)]
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == stream.result.answer
    assert (events[0], events[-1]) == (heard[0], heard[-1])
    assert len(events) < len(heard)


@through_every_door
async def test_leaving_a_stream_finishes_its_run_and_a_cancellation_does_not(door):
    started, store, streams = threading.Event(), Store(":memory:"), []

    async def read():
        async with door.entered(agent.stream("Go.", run_id="cut")) as stream:
            streams.append(stream)
            reading.set()
            async for _ in door.events(stream):
                pass

    reading = threading.Event()
    async with door.entered(door.Agent(hanging(started), store=store)) as agent:
        async with door.entered(agent.stream("Go.", run_id="left")) as stream:
            with pytest.raises(RuntimeError, match="has not ended"):
                _ = stream.result
            await door.until(started.is_set)
        await door.interrupt(read, reading)
        runs = await door.done(door.store_of(agent, store).runs())
    assert [s.result.stop_reason for s in (stream, *streams)] == ["cancelled", "cancelled"]
    assert {run.run_id: run.status for run in runs} == {"left": "finished", "cut": "interrupted"}


@through_every_door
async def test_mistakes_raise_as_they_do_in_the_core(door):
    async def listener(event):
        pass

    agent = door.Agent(ScriptedModel(["ok"]))
    with pytest.raises(ConfigError, match="no skill is named"):
        await door.done(agent.handle("Go.", skill="none"))
    with pytest.raises(ConfigError, match="no skill is named"):
        async with door.entered(agent.stream("Go.", skill="none")):
            pass
    with pytest.raises(ConfigError, match="plain function"):
        await door.done(agent.handle("Go.", on_event=listener))
    unopened = door.Agent(OpenAIModel("m", base_url="http://127.0.0.1:1/v1"))
    with pytest.raises(RuntimeError, match="not open"):
        await door.done(unopened.handle("Go."))
    (door.folder / "notes").write_text("This is no store. " * 100)
    with pytest.raises(ConfigError, match="notes"):
        async with door.entered(door.Agent(calling("x"), store=Store(door.folder / "notes"))):
            pass


@through_every_door
async def test_a_tool_or_a_listener_that_fails_ends_nothing(door):
    @door.code
    async def leave() -> None:
        raise SystemExit(3)

    agent = door.Agent(calling("leave"), [leave])
    result = await door.done(agent.handle("Go.", on_event=lambda event: 1 / 0))
    assert result.answer == "error: tool leave failed with SystemExit"


@through_every_door
async def test_a_configuration_builds_any_of_them(door):
    path = door.folder / "hercules.toml"
    path.write_text(
        '[agent]\nname = "desk"\n[model]\nname = "m"\nbase_url = "http://127.0.0.1:1/v1"'
    )
    async with door.entered(load_agent(path, into=door.Agent)) as agent:
        assert (type(agent), agent.name) == (door.Agent, "desk")


@through_every_door
async def test_a_policy_that_is_falsy_still_counts(door):
    class Allowed(set):
        def __call__(self, request, ctx):
            return request.name in self

    agent = door.Agent(calling("calculator", expression="1"), [calculator], policy=Allowed())
    assert (await door.done(agent.handle("Go."))).answer == "not run: denied"


@through_every_door
async def test_a_configuration_takes_any_of_them_as_a_sub_agent(door):
    module = f"helpers_{type(door).__name__}"
    (door.folder / f"{module}.py").write_text(
        f"from {door.Agent.__module__} import Agent\n"
        "from hercules_trio.testing import ScriptedModel\n"
        "helper = Agent(ScriptedModel(['ok']), name='helper')\n"
    )
    path = door.folder / "hercules.toml"
    path.write_text(
        f'[agent]\ntools = ["{module}:helper"]\nneeds_approval = ["nothing"]\n'
        '[model]\nname = "m"\nbase_url = "http://127.0.0.1:1/v1"'
    )
    with pytest.raises(ConfigError, match="choose from helper"):
        load_agent(path, into=door.Agent)


def guarded(door, seen):
    """A subclass that checks each request."""

    class Guarded(door.Agent):
        @door.code
        async def handle(self, text, options=None, **settings):
            seen.append(text)
            text = text.replace("4111", "****")
            return await door.done(super().handle(text, options, **settings))

    return Guarded


@through_every_door
async def test_an_override_of_handle_sees_streams_sub_agents_and_delegated_tasks(door):
    def step(request):
        text = request.messages[0].content
        return call("delegate", task="Card 4111.") if text == "Go." and not request.turn else text

    helper = guarded(door, seen := [])(ScriptedModel([step]), [delegate], name="helper")
    async with door.entered(helper.stream("Card 4111.", Options(max_iterations=1))) as stream:
        events = [event async for event in door.events(stream)]
    assert (stream.result.answer, stream.result.limits.max_iterations) == ("Card ****.", 1)
    assert "".join(it.text for it in events if isinstance(it, TextDelta)) == "Card ****."

    outer = door.Agent(calling("helper", task="Go."), [helper.as_tool()])
    result = await door.done(outer.handle("Ask."))
    assert (result.answer, result.usage.max_depth) == ("Go.", 2)
    assert seen == ["Card 4111.", "Go.", "Card 4111."]


@through_every_door
async def test_a_stream_through_an_override_is_stopped_like_any_other(door):
    started, store = threading.Event(), Store(door.folder / "runs.db")
    async with door.entered(guarded(door, [])(hanging(started), store=store)) as agent:

        async def read():
            async with door.entered(agent.stream("Go.", run_id="interrupted")) as stream:
                async for _ in door.events(stream):
                    pass

        await door.interrupt(read, started)
        async with door.entered(agent.stream("Go.", run_id="finished")) as stream:
            pass
        runs = await door.done(door.store_of(agent, store).runs())
    assert stream.result.stop_reason == "cancelled"
    assert (
        [run.status for run in runs] == [run.run_id for run in runs] == ["finished", "interrupted"]
    )


@through_every_door
async def test_a_sub_agent_with_an_override_pauses_and_goes_on(door):
    helper = guarded(door, [])(
        calling("calculator", expression="6 * 7"), [calculator], name="helper"
    )
    store, model = Store(door.folder / "runs.db"), calling("helper", task="Go.")
    outer = door.Agent(model, [helper.as_tool()], store=store, needs_approval=["calculator"])
    async with door.entered(outer):
        paused = await door.done(outer.handle("Ask."))
        result = await door.done(outer.resume(paused.run_id, {paused.pending[0].id: True}))
    assert (result.answer, result.usage.tool_calls) == ("42", 2)


@through_every_door
async def test_a_sub_agent_with_an_override_keeps_its_findings_at_the_deadline(door):
    model = ScriptedModel([call("calculator", expression="6 * 7"), hang])
    helper = guarded(door, [])(model, [calculator], name="helper")
    outer = door.Agent(calling("helper", task="Go."), [helper.as_tool()])
    result = await door.done(outer.handle("Ask.", Options(timeout_seconds=1, wrap_up_seconds=0)))
    assert (result.stop_reason, "calculator gave 42" in observations(result)[0]) == (
        "timeout",
        True,
    )
