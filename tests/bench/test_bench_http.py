"""The `http` section's checks and its reporting. Nothing here depends on a time."""

import asyncio
import json
from collections import Counter

import pytest

from bench.http.load import Burst, Load, check_calls, check_history, checked_text
from bench.http.protocols import AG_UI, CHAT, RESPONSES
from bench.http.servers import served
from bench.model_server import model_server
from bench.plan import Plan
from bench.roster import OURS, PEERS, BenchmarkError
from bench.sections import http

FULL = Plan(PEERS, quick=False, soak=False, progress=print)
HISTORY = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]


def test_each_of_our_protocols_does_the_work_and_a_refusal_gives_no_figure():
    with model_server() as model, served(OURS, model.url) as server:
        for protocol in (RESPONSES, CHAT, AG_UI):
            load = Load(server, protocol, model)
            burst = asyncio.run(load.streams(at_once=2, deltas=3, gap=0.001))
            lengths = [sum(length for _, length in pieces) for pieces in burst.arrivals.values()]
            assert lengths == [len("w0 w1 w2")] * 2
            asyncio.run(load.turns(1, 2, HISTORY))
        with pytest.raises(BenchmarkError, match="/elsewhere gave 404"):
            asyncio.run(Load(server, CHAT._replace(path="/elsewhere"), model).turns(1, 0, []))


def stream_of(*texts, end="RUN_FINISHED"):
    events = [*({"type": "TEXT_MESSAGE_CONTENT", "delta": it} for it in texts), {"type": end}]
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def test_text_arrives_with_the_last_byte_of_its_event():
    data = stream_of("a", "b")
    cut = data.index(b'"b"')
    text = checked_text(AG_UI, [(1.0, data[:cut]), (2.0, data[cut:])], "ab", stream=True)
    assert text == [(1.0, "a"), (2.0, "b")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (stream_of("a"), "was 'a'"),
        (stream_of("a", "b", "b"), "was 'abb'"),
        (stream_of("a", "b", end="RUN_ERROR"), "RUN_ERROR"),
        (b"", "ended with"),
    ],
    ids=["short", "repeated", "failed", "empty"],
)
def test_an_answer_that_is_not_whole_gives_no_figure(data, message):
    with pytest.raises(BenchmarkError, match=message):
        checked_text(AG_UI, [(0.0, data)], "ab", stream=True)


@pytest.mark.parametrize("results", ["002", "00222", "0023"])
def test_a_call_that_is_missing_repeated_or_wrong_gives_no_figure(results):
    check_calls(Counter("0022"), requests=2, calls=2)
    with pytest.raises(BenchmarkError, match="gave the results"):
        check_calls(Counter(results), requests=2, calls=2)


def test_a_history_that_was_cut_gives_no_figure():
    question = {"role": "user", "content": "calls 0"}
    check_history([{"role": "system", "content": "Be brief."}, *HISTORY, question], HISTORY)
    with pytest.raises(BenchmarkError, match="whole history"):
        check_history([HISTORY[1], question], HISTORY)


def test_streams_that_did_not_overlap_are_a_failure():
    arrivals = {"a": [(0, 1), (2, 1)], "b": [(1, 1), (5, 1)], "c": [(3, 1), (4, 1)]}
    count = Burst(0, 0, arrivals).open_at_once()
    section = http.summarise(FULL._replace(peers=()), {"ours": {"open": [count]}})
    assert section.failures == ["ours: only 2 of 1000 streams were open at once"]


def test_each_request_is_compared_with_the_peer_that_is_fastest_at_it():
    ours = {"long": [2], "short": [2], "history": [2]}
    samples = {f"{OURS.name}, {it}": ours for it in ("Responses", "Chat Completions", "AG-UI")}
    samples["agno, AG-UI, no store"] = {"long": [10], "short": [9]}
    samples["pydantic-ai, AG-UI, no store"] = {"long": [20], "short": [1], "history": [6]}
    notes = http.summarise(FULL, samples).notes
    assert "long request the fastest peer is *agno, AG-UI, no store*. Its CPU is 5.00" in notes
    assert (
        "short request the fastest peer is *pydantic-ai, AG-UI, no store*. Its CPU is 0.5" in notes
    )
