"""How events and tool calls cross from the Trio thread to an asyncio loop."""

import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio import aio
from hercules_trio._util.asyncio_caller import LoopCaller
from hercules_trio._util.trio_thread import PortalCall
from hercules_trio.events import RunFinished, RunStarted, StepStarted
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import calling
from tests.support.portals import AsyncioDoor, has_trio_thread, on_asyncio

until = AsyncioDoor().until
request_id = contextvars.ContextVar("request_id", default=None)


@on_asyncio
async def test_many_events_share_one_wake_up():
    loop, wake_ups, events = asyncio.get_running_loop(), [], []
    wake = loop.call_soon_threadsafe
    loop.call_soon_threadsafe = lambda *args, **kwargs: wake_ups.append(wake(*args, **kwargs))
    agent = aio.Agent(ScriptedModel(["done"]))
    await asyncio.gather(*(agent.handle("Go.", on_event=events.append) for _ in range(100)))
    assert 0 < len(wake_ups) < len(events) / 5


@on_asyncio
async def test_a_listener_hears_of_a_call_before_an_async_tool_runs():
    events = []

    async def count():
        return sum(isinstance(event, StepStarted) and event.kind == "tool" for event in events)

    agent = aio.Agent(calling("count"), [count])
    for number in range(1, 31):
        assert (await agent.handle("Go.", on_event=events.append)).answer == str(number)


@on_asyncio
async def test_events_arrive_while_the_trio_thread_never_sleeps():
    is_spinning, has_answered = threading.Event(), threading.Event()

    async def spin():
        is_spinning.set()
        with trio.fail_after(30):
            while not has_answered.is_set():
                await trio.lowlevel.checkpoint()

    spinning, events = asyncio.create_task(LoopCaller().run(spin)), []
    await until(is_spinning.is_set)
    await aio.Agent(ScriptedModel(["done"])).handle("Go.", on_event=events.append)
    has_answered.set()
    await spinning
    assert isinstance(events[-1], RunFinished)


def test_loops_in_several_threads_each_get_their_own_events():
    async def where():
        return threading.get_ident()

    agent = aio.Agent(calling("where"), [where])

    async def ask(number):
        request_id.set(number)
        heard = []
        result = await agent.handle(
            "Go.", on_event=lambda it: heard.append((it, request_id.get(), threading.get_ident()))
        )
        assert result.answer == str(await where())
        assert {entry[1:] for entry in heard} == {(number, await where())}
        assert isinstance(heard[0][0], RunStarted) and isinstance(heard[-1][0], RunFinished)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda number: asyncio.run(ask(number)), range(60)))


@on_asyncio
async def test_a_task_factory_and_a_late_error_see_the_callers_context(caplog):
    seen = []

    async def clumsy():
        try:
            scope.cancel()
            await asyncio.sleep(3600)
        finally:
            raise KeyError("too late")

    def factory(loop, coroutine, **settings):
        seen.append(request_id.get())
        return asyncio.Task(coroutine, loop=loop, **settings)

    def note(record):
        if "once cancelled" in record.getMessage():
            seen.append(request_id.get())
        return True

    scope = aio.CancelScope()
    request_id.set("mine")
    caplog.handler.addFilter(note)
    asyncio.get_running_loop().set_task_factory(factory)
    try:
        await aio.Agent(calling("clumsy"), [clumsy]).handle("Go.", cancel_scope=scope)
    finally:
        caplog.handler.removeFilter(note)
    assert seen == ["mine", "mine"]


def test_a_wake_up_that_ctrl_c_drops_does_not_hang_the_loop():
    """Ctrl-C can strike after the loop has taken a callback and before that has begun."""
    loop, is_interrupted = asyncio.new_event_loop(), threading.Event()

    def interrupt():
        raise KeyboardInterrupt

    def wake_once_in_vain(*args, **kwargs):
        del loop.call_soon_threadsafe
        loop.call_soon_threadsafe(interrupt)

    def pause():
        is_interrupted.wait(30)

    loop.call_soon_threadsafe = wake_once_in_vain
    agent, events = aio.Agent(ScriptedModel([call("pause"), "done"]), [pause]), []
    task = loop.create_task(agent.handle("Go.", Options(timeout_seconds=5), on_event=events.append))
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(task)
    is_interrupted.set()
    loop.run_until_complete(asyncio.wait([task], timeout=10))
    loop.close()
    assert task.result().answer == "done" and isinstance(events[0], RunStarted)


def test_nothing_piles_up_for_a_loop_that_closed_with_a_wake_up_pending():
    async def new_caller():
        return LoopCaller()

    loop, posted = asyncio.new_event_loop(), weakref.WeakSet()
    caller = loop.run_until_complete(new_caller())

    async def post():
        for number in range(10):
            posted.add(callback := lambda: None)
            caller.post(callback)
            del callback
            await trio.sleep(0.005)
            if number == 0:
                loop.close()

    PortalCall(post, caller).start()
    asyncio.run(until(lambda: not has_trio_thread()))
    gc.collect()
    assert not posted
