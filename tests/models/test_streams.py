"""Replies that arrive a little at a time, which are polled, and replies that arrive in a flood."""

import contextvars
import itertools
import threading
import time
import tracemalloc

import pytest
import trio

from hercules_trio import Agent, AgentConfig
from hercules_trio.events import TextDelta
from hercules_trio.models import OpenAIModel
from tests.support.provider import Reply, completion, delta, sse

WORDS = [f"word{number} " for number in range(150)]
END = sse(delta("stop"), "[DONE]")


def drip(words=WORDS):
    for word in words:
        yield sse(delta(content=word))
        time.sleep(0.002)


def agent_for(server, config=None, **settings):
    return Agent(OpenAIModel("m", base_url=server.url, max_retries=0, **settings), config=config)


def dripping(*after, ending="end"):
    def pieces():
        yield from drip()
        yield from after

    return lambda body: Reply(pieces(), ending=ending)


async def test_frequent_deltas_are_joined_for_every_stream_in_its_own_context(provider):
    caller, heard = contextvars.ContextVar("caller"), {number: [] for number in range(8)}

    def listen(event):
        if isinstance(event, TextDelta):
            heard[caller.get()].append(event.text)

    async def ask(number):
        caller.set(number)
        assert (await agent.handle("go", on_event=listen)).complete

    server = provider(dripping(END))
    async with agent_for(server) as agent:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for number in heard:
                    nursery.start_soon(ask, number)
    for pieces in heard.values():
        assert "".join(pieces) == "".join(WORDS) * 2
        assert len(pieces) < 1.5 * len(WORDS)
    assert server.connections == len(heard)


async def test_no_delta_waits_for_a_later_one(provider):
    """The server goes on only when the listener has all the text so far, so none may be held."""
    heard, caught_up = [], threading.Semaphore(0)

    def pieces():
        for words in (["first "], WORDS, ["lone "], ["last"]):
            yield from drip([*words[:-1], words[-1] + "|"])
            if not caught_up.acquire(timeout=10):
                return
            time.sleep(0.2)
        yield END

    def listen(event):
        if isinstance(event, TextDelta):
            heard.append(event.text)
            if event.text.endswith("|"):
                caught_up.release()

    async with agent_for(provider(lambda body: Reply(pieces()))) as agent:
        result = await agent.handle("go", on_event=listen)
    assert (result.complete, heard[0], heard[-2:]) == (True, "first |", ["lone |", "last|"])


@pytest.mark.parametrize(
    ("reply", "settings", "kind"),
    [
        (dripping(ending="hang"), {"stall_timeout_seconds": 0.5}, "stalled"),
        (dripping(ending="cut"), {}, "connection"),
        (dripping(sse({"error": {"message": "busy", "code": 503}}), ending="hang"), {}, "server"),
        (dripping(sse({"choices": [7]}), ending="hang"), {}, "bad_reply"),
        (dripping(END), {"max_reply_bytes": 10_000}, "bad_reply"),
    ],
)
async def test_a_polled_stream_fails_alone(provider, reply, settings, kind):
    results = {}

    async def ask(name, server, **settings):
        async with agent_for(server, **settings) as agent:
            results[name] = await agent.handle("go")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, "other", provider(dripping(END)))
        await ask("failed", provider(reply), **settings)
    assert results["failed"].error.kind == kind
    assert results["other"].answer.split() == "".join(WORDS).split()


async def test_a_deadline_closes_a_polled_stream_and_keeps_its_text(provider):
    server = provider(lambda body: Reply(drip(itertools.repeat("on ")), ending="hang"))
    async with agent_for(server, AgentConfig(max_wall_clock_timeout_seconds=0.6)) as agent:
        result = await agent.handle("go")
        assert await trio.to_thread.run_sync(server.hung_up.wait, 10)
    assert result.stop_reason == "timeout"
    assert "on on" in result.detail


async def test_a_large_piece_in_a_polled_stream_is_read_whole(provider):
    large = "x" * 3_000_000
    async with agent_for(provider(dripping(sse(delta(content=large)), END))) as agent:
        assert (await agent.handle("go")).answer == "".join(WORDS) + large


async def test_a_flood_is_read_no_faster_than_it_is_parsed(provider):
    flood = Reply(sse(delta()) * 2000, ending="repeat")
    async with agent_for(
        provider(completion("ok"), flood), AgentConfig(max_wall_clock_timeout_seconds=1)
    ) as agent:
        await agent.handle("warm up")
        tracemalloc.start()
        try:
            assert (await agent.handle("go")).stop_reason == "timeout"
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()
