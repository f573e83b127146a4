"""Requests in the background, and handing them from one process to the next."""

import pytest
import trio

from hercules_trio import (
    Agent,
    ConfigError,
    Hooks,
    LoopContext,
    ModelError,
    RunInUse,
    Store,
)
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import Recorder, after, calling, echo, hang, nap, observations


class Desk:
    """Its tool takes `seconds`, and notes each start and end."""

    def __init__(self):
        self.log = []

    async def pay(self, seconds: float) -> str:
        """Pay."""
        self.log.append(f"start {seconds:g}")
        await trio.sleep(seconds)
        self.log.append(f"end {seconds:g}")
        return "paid"


@pytest.fixture
def store():
    return Store(":memory:")


async def test_a_request_is_saved_before_its_caller_is_told_and_outlives_that_caller(tmp_path):
    go = trio.Event()

    async def reply(request):
        await go.wait()
        return '{"n": 1}'

    async with Agent(ScriptedModel([reply]), store=Store(tmp_path / "runs.db")) as agent:
        with trio.CancelScope() as caller:
            queued = await agent.handle("Go.", wait=False, output_type=dict[str, int])
            caller.cancel()
        assert (queued.stop_reason, queued.complete) == ("queued", False)
        assert (await Store(tmp_path / "runs.db").info(queued.run_id)).status == "running"
        with pytest.raises(RunInUse):
            await agent.handle("Go.", wait=False, run_id=queued.run_id, output_type=dict[str, int])
        go.set()
        assert (await agent.wait_for(queued.run_id, output_type=dict[str, int])).output == {"n": 1}
        assert (await agent.resume(queued.run_id, wait=False)).stop_reason == "answered"


async def test_a_store_that_fails_is_reported_and_not_queued(tmp_path):
    async with Agent(ScriptedModel(["ok"]), store=Store(tmp_path / "runs.db")) as agent:
        (tmp_path / "runs.db").unlink()
        assert (await agent.handle("Go.", wait=False)).stop_reason == "store_error"


async def test_a_request_in_the_background_keeps_its_deadline_and_its_cancel_scope(
    store, autojump_clock
):
    async with Agent(ScriptedModel([hang]), store=store) as agent:
        await agent.handle("Go.", run_id="slow", wait=False)
        await agent.handle(
            "Go.", run_id="cancelled", wait=False, cancel_scope=(scope := trio.CancelScope())
        )
        scope.cancel()
        assert (await agent.wait_for("cancelled")).stop_reason == "cancelled"
        assert ((await agent.wait_for("slow")).stop_reason, trio.current_time()) == ("timeout", 120)


async def test_closing_interrupts_it_and_ends_the_wait_for_it(store):
    results = []

    async def wait():
        results.append(await agent.wait_for("r"))

    async with (
        store,
        trio.open_nursery() as nursery,
        Agent(ScriptedModel([hang]), store=store) as agent,
    ):
        await agent.handle("Go.", run_id="r", wait=False)
        nursery.start_soon(wait)
        await trio.testing.wait_all_tasks_blocked()
    assert (results[0].stop_reason, (await store.info("r")).status) == ("cancelled", "interrupted")


async def test_it_cannot_escape_the_limits_of_a_tool_call_and_needs_a_store(store):
    async def spawn(detached: bool) -> str:
        """Start a request."""
        try:
            return (await other.handle("Go.", wait=False, detached=detached)).stop_reason
        except ConfigError as error:
            return str(error)

    script = [[call("spawn", detached=False), call("spawn", detached=True)], "ok"]
    async with Agent(ScriptedModel(["ok"]), store=store) as other:
        refused, started = observations(await Agent(ScriptedModel(script), [spawn]).handle("Go."))
    assert ("pass detached=True" in refused, started) == (True, "queued")
    with pytest.raises(ConfigError, match="wait=False needs a store"):
        await Agent(ScriptedModel(["ok"])).handle("Go.", wait=False)


@pytest.mark.parametrize("in_sub_agent", [False, True])
async def test_a_deploy_lets_calls_finish_starts_none_and_repeats_none(
    store, autojump_clock, in_sub_agent
):
    desk = Desk()

    def build():
        script = [[call("pay", seconds=3), call("pay", seconds=5)], call("pay", seconds=1), echo]
        if not in_sub_agent:
            return Agent(ScriptedModel(script), [desk.pay], store=store)
        inner = Agent(ScriptedModel(script), [desk.pay], name="inner")
        return Agent(calling("inner", task="Pay."), [inner.as_tool()], store=store)

    async with build() as old:
        await old.handle("Pay.", run_id="r", wait=False)
        await trio.sleep(1)
        await old.drain(60)
        assert trio.current_time() == pytest.approx(5, abs=0.05)
        assert sorted(desk.log) == ["end 3", "end 5", "start 3", "start 5"]
        assert ((await store.info("r")).status, await old.resume_all()) == ("interrupted", [])
    async with build() as new:
        assert await new.resume_all() == ["r"]
        assert await new.resume_all() == []
        result = await new.wait_for("r")
    assert (result.answer, result.complete, desk.log[4:]) == ("paid", True, ["start 1", "end 1"])


async def test_a_call_in_flight_keeps_the_calls_and_requests_that_it_needs(store, autojump_clock):
    helper = Agent(calling("nap", seconds=1), [nap])

    async def errand(ctx: LoopContext) -> str:
        """Do three things."""
        await trio.sleep(2)
        return await ctx.call_tool("nap", seconds=1) + (await helper.handle("Go.")).answer

    async with Agent(calling("errand"), [errand, nap], store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await trio.sleep(1)
        await agent.drain(60)
    assert observations(await store.result("r")) == ["restedrested"]


async def test_a_reply_in_flight_is_kept_and_an_answer_finishes_its_run(store, autojump_clock):
    step = after(
        3, lambda request: "done" if echo(request) == "Answer." else call("nap", seconds=0)
    )
    async with Agent(ScriptedModel([step]), [nap], store=store) as agent:
        for text in ("Answer.", "Call."):
            await agent.handle(text, run_id=text, wait=False)
        await trio.sleep(1)
        await agent.drain(60)
    assert (await store.result("Answer.")).answer == "done"
    usage = (await store.result("Call.")).usage
    assert (usage.model_calls, usage.tool_calls) == (1, 0)


async def test_a_call_that_outlasts_the_drain_is_cut_off_and_not_repeated(
    store, autojump_clock, caplog
):
    desk = Desk()
    async with Agent(calling("pay", seconds=50), [desk.pay], store=store) as agent:
        await agent.handle("Pay.", run_id="r", wait=False)
        await trio.sleep(1)
        await agent.drain(2)
        assert (trio.current_time(), (await store.info("r")).status) == (3, "interrupted")
    async with agent:
        await agent.resume_all()
        assert (await agent.wait_for("r")).answer.startswith("interrupted, outcome unknown")
    assert desk.log == ["start 50"]
    assert "cuts off a call of r" in caplog.text


async def test_a_request_that_comes_after_the_drain_is_saved_for_the_next_process(store):
    model = Recorder(["ok"])
    async with Agent(model, store=store) as agent:
        await agent.drain(1)
        assert (await agent.handle("Go.", run_id="r")).stop_reason == "cancelled"
        assert model.requests == []
    async with agent:
        await agent.resume_all()
        assert (await agent.wait_for("r")).answer == "ok"


async def test_a_request_without_a_store_drains_to_a_result(autojump_clock):
    desk = Desk()
    async with (
        Agent(calling("pay", seconds=3), [desk.pay]) as agent,
        trio.open_nursery() as nursery,
    ):

        async def deploy():
            await trio.sleep(1)
            await agent.drain(60)

        nursery.start_soon(deploy)
        result = await agent.handle("Pay.")
    assert (result.stop_reason, observations(result)) == ("cancelled", ["paid"])


async def test_resume_all_takes_only_this_agents_runs_that_were_cut_off(store, caplog):
    def down(request):
        raise ModelError("down")

    async with Agent(ScriptedModel([down]), store=store) as agent:
        await agent.handle("Go.", run_id="failed")
    async with Agent(ScriptedModel([hang]), store=store, name="other") as agent:
        await agent.handle("Go.", run_id="others", wait=False)
    async with Agent(ScriptedModel([hang]), store=store) as agent:
        await agent.handle("Go.", run_id="needs deps", deps=1, wait=False)
        await agent.handle("Go.", run_id="web", metadata={"via": "web"}, wait=False)
        await agent.handle("Go.", run_id="plain", wait=False)
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        assert await agent.resume_all(where={"via": "web"}) == ["web"]
        assert await agent.resume_all() == ["plain"]
        assert await agent.resume_all() == []
        assert caplog.text.count("'needs deps' is not resumed") == 1
        assert await agent.resume_all(deps=1) == ["needs deps"]


async def test_a_drain_waits_for_the_hook_that_checks_a_sub_agents_answer(store, autojump_clock):
    async def check(text, ctx):
        await trio.sleep(2)
        return text

    inner = Agent(ScriptedModel(["found"]), name="inner").as_tool()
    hooks = Hooks(on_observation=check)
    async with Agent(calling("inner", task="Look."), [inner], store=store, hooks=hooks) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await trio.sleep(1)
        await agent.drain(60)
    async with agent:
        assert await agent.resume_all() == ["r"]
        assert observations(await agent.wait_for("r")) == ["found"]
