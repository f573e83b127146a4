"""`allowed_tools`, several listeners, and models that wrap other models."""

import dataclasses

import pytest
import trio

from hercules_trio import (
    Agent,
    BoundedExecutionOptions,
    ConfigError,
    ModelError,
    Prices,
    Skill,
    Store,
)
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import Recorder, add, calling, echo, nap, observations, using
from tests.support.provider import completion, failure


async def test_allowed_tools_narrows_the_whole_tree_and_is_saved():
    inner = Recorder([[call("add", a=1, b=2), call("nap", seconds=0)], echo])
    below = Agent(inner, [add, nap], name="inner").as_tool()
    outer = Recorder(
        [call("inner", task="Go."), [call("nap", seconds=0), call("add", a=1, b=1)], "ok"]
    )
    async with Agent(
        outer, [below, add, nap], store=Store(":memory:"), needs_approval=["inner"]
    ) as agent:
        paused = await agent.handle("Go.", allowed_tools=["inner", "add"])
        result = await agent.resume(paused.run_id, {paused.pending[0].id: True})
    refusal = "not run: the request does not allow the tool nap"
    assert observations(result) == [refusal, refusal, "2"]
    offered = {spec.name for model in (inner, outer) for it in model.requests for spec in it.tools}
    assert offered == {"inner", "add"}


async def test_neither_a_skill_nor_a_nested_request_widens_allowed_tools():
    async def ask() -> str:
        """Ask another agent."""
        return (
            await Agent(calling("nap", seconds=0), [nap]).handle("Go.", allowed_tools=["nap"])
        ).answer

    skill = Skill("rest", allowed_tools=["ask", "nap"])
    agent = Agent(
        ScriptedModel([[call("nap", seconds=0), call("ask")], "ok"]), [ask, nap], skills=[skill]
    )
    result = await agent.handle("Go.", skill="rest", allowed_tools=["ask"])
    assert observations(result) == ["not run: the request does not allow the tool nap"] * 2


async def test_an_empty_list_allows_no_tool_and_a_wrong_one_is_refused():
    agent = Agent(model := Recorder(["ok"]), [add])
    await agent.handle("Go.", allowed_tools=[])
    await agent.handle("Go.")
    assert [len(request.tools) for request in model.requests] == [0, 1]
    for given, words in ((["ad"], "did you mean 'add'"), ("add", "must be a list")):
        with pytest.raises(ConfigError, match=words):
            await agent.handle("Go.", allowed_tools=given)


async def test_each_listener_gets_each_event_once_even_if_another_raises():
    first, second = [], []
    inner = Agent(ScriptedModel(["fine"]))

    async def ask() -> str:
        """Ask another agent."""
        return (await inner.handle("Go.", on_event=[second.append])).answer

    listeners = [lambda event: 1 / 0, first.append, second.append]
    async with Agent(calling("ask"), [ask]).stream("Go.", on_event=listeners) as stream:
        assert [event async for event in stream] == first
    del first[:], second[:]
    await Agent(calling("ask"), [ask]).handle("Go.", on_event=listeners)
    assert first == second
    for wrong in ([print, "print"], "print", [trio.sleep]):
        with pytest.raises(ConfigError, match="on_event must be"):
            await inner.handle("Go.", on_event=wrong)


class Logged:
    def __init__(self, inner):
        self._inner = inner

    async def complete(self, request):
        return await self._inner.complete(request)


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object

    async def complete(self, request):
        return await self.inner.complete(request)


@pytest.mark.parametrize(
    "wrap", [Logged, Slotted, lambda it: Logged(Slotted(it))], ids=["plain", "slots", "twice"]
)
async def test_a_wrapper_keeps_the_prices_and_retries_of_its_model(wrap):
    failures = [ModelError("busy", retryable=True, retry_after=0)]

    def step(request):
        if failures:
            raise failures.pop()
        return using(1000, 1000, text="ok")

    inner = ScriptedModel([step], name="inner", prices=Prices(input=1, output=2))
    inner.max_retries = 1
    result = await Agent(wrap(inner)).handle("Go.", BoundedExecutionOptions(max_cost_usd=1))
    assert (result.answer, result.usage.cost_usd, result.steps[0].name) == ("ok", 0.003, "inner")


async def test_a_wrappers_own_settings_win_and_a_router_inherits_nothing():
    cheap = ScriptedModel([using(1000, 1000, text="ok")], prices=Prices(input=1, output=2))
    dearer, router = Logged(cheap), Logged(cheap)
    dearer.prices, router.other = Prices(input=2, output=4), ScriptedModel(["other"])
    assert (await Agent(dearer).handle("Go.")).usage.cost_usd == 0.006
    assert (await Agent(router).handle("Go.")).usage.cost_usd is None


async def test_the_agent_opens_a_wrapped_http_model(provider):
    server = provider(failure(503, "busy", {"retry-after": "0"}), completion("ok"))
    model = OpenAIModel("m", base_url=server.url, prices=Prices(input=1, output=2))
    async with Agent(Logged(model)) as agent:
        result = await agent.handle("Go.")
    assert (result.answer, result.usage.model_calls) == ("ok", 2)
    assert result.usage.cost_usd > 0


async def test_a_wrapped_model_that_is_opened_by_hand_needs_no_open_agent(provider):
    async with OpenAIModel("m", base_url=provider(completion("ok")).url) as model:
        assert (await Agent(Logged(model)).handle("Go.")).answer == "ok"
