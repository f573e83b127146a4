"""The benchmark of a service's requests: its checks and reporting. Nothing depends on a time."""

import http.client
import json
import sys
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import bench
from bench import publish
from bench.contestants import hercules_service as ours
from bench.model_server import model_server
from bench.plan import Plan
from bench.report import Report
from bench.sections import service
from bench.worker import service as jobs
from bench.worker import work
from hercules_trio import Agent

FULL = Plan((), quick=False, soak=False, progress=print)


@pytest.fixture(autouse=True)
def empty_call_log():
    work.call_log.sums.clear()


@pytest.fixture(scope="module")
def server():
    with model_server() as running:
        yield running


def test_the_model_server_streams_each_delta_as_a_chunk_and_notes_when(server):
    prompt = "speak 0 3 0.001 chunks"
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "stream": True})
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as client:
        client.request("POST", "/v1/chat/completions", body)
        *events, done = client.getresponse().read().decode().strip().split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    texts = [chunk["choices"][0]["delta"].get("content") for chunk in chunks]
    assert texts == ["", "w0", " w1", " w2", None]
    assert (usage["usage"]["total_tokens"], done) == (15, "data: [DONE]")
    assert len(server.take_write_times()[prompt]) == 3


def test_every_way_of_calling_does_the_work_with_and_without_a_store():
    samples = service.measure(FULL._replace(quick=True)).data
    assert len(samples) == 8
    for row in samples.values():
        assert min(row["long"] + row["whole"] + row["streamed"]) > 0
        assert 0 < row["median"][0] <= row["worst"][0]


@pytest.mark.parametrize(
    ("damage", "skips_tools", "message"),
    [
        (lambda deltas: deltas[:-1], False, "the answer was"),
        (lambda deltas: deltas[::-1], False, "the answer was"),
        (lambda deltas: deltas, True, "0 tool calls ran"),
    ],
)
async def test_a_wrong_stream_gives_no_figure(damage, skips_tools, message):
    async def stream(prompt, on_text):
        calls, deltas = map(int, prompt.split()[1:3])
        for turn in range(0 if skips_tools else calls):
            work.add(turn, turn)
        for delta in damage(work.spoken_deltas(deltas)):
            on_text(delta)

    @asynccontextmanager
    async def over_http(url):
        yield jobs.Client(None, stream)

    contestant = SimpleNamespace(over_http=over_http, LOOP=ours.LOOP)
    with pytest.raises(work.WrongWork, match=message):
        await jobs.streamed_cpu(contestant, "", at_once=2, deltas=5, gap=0)


async def test_an_account_that_is_not_charged_gives_no_figure(server):
    def without_accounts(*arguments, accounts, **settings):
        return Agent(*arguments, **settings)

    with pytest.raises(work.WrongWork, match="charged 0 of 60 tokens"):
        async with ours.async_client(without_accounts, ours.add, server.url, True) as client:
            await client.request(work.HTTP_QUESTION)


def test_a_delta_is_late_from_its_own_write_until_its_last_character_arrives():
    # The deltas are "w0", " w1", " w2" and " w3". Two come joined, and the last comes in halves.
    arrivals = [(1, 0), (2, 2), (25, 6), (31, 1), (34, 2)]
    assert list(service.delays([0, 10, 20, 30], arrivals)) == [2000, 15000, 5000, 4000]


def report():
    def row(long, whole, streamed):
        late = dict.fromkeys(("first delta", "median", "99th percentile", "worst"), long)
        return {"long": long, "whole": whole, "streamed": streamed} | late

    samples = {
        service.AIO: row([5, 10, 20], [1, 1, 1], [2, 2, 2]),
        service.AIO_STORED: row([10, 20, 25], [3, 3, 3], [3, 3, 3]),
        "streams well": row([50, 60, 100], [9, 9, 9], [4, 6, 8]),
        "far behind": row([400], [7, 7, 7], [20, 20, 20]),
        "cannot stream": {"whole": [8, 8, 8]},
    }
    sections = {"service": service.summarise(FULL, samples)}
    return Report("", "", "", [], quick=False, sections=sections)


def test_ratios_are_taken_round_by_round_and_with_each_peers_cheaper_way():
    notes = report().sections["service"].notes
    assert "streams well, takes 6.00 times (5.00 to 10.0) the CPU of `aio.Agent.stream`" in notes
    assert "4.00 times (3.00 to 5.00) as much when only hercules-trio has a store" in notes
    assert "streams well, takes 6.00 times (4.00 to 8.00) the CPU of `aio.Agent.handle`" in notes


def test_publishing_it_alone_rewrites_the_headline_and_its_chart(monkeypatch, tmp_path):
    # matplotlib is not among the tests' requirements.
    charts = SimpleNamespace(overhead=lambda report, path: path.write_text("drawn"))
    monkeypatch.setitem(sys.modules, "bench.charts", charts)
    monkeypatch.setattr(bench, "charts", charts, raising=False)
    page, readme = tmp_path / "docs" / "benchmarks.md", tmp_path / "README.md"
    page.parent.mkdir()
    others = "<!-- bench -->others<!-- /bench -->"
    page.write_text(f"<!-- bench service -->stale<!-- /bench service -->{others}")
    readme.write_text("<!-- bench -->stale<!-- /bench -->")
    chart = page.with_name("bench-overhead.svg")
    assert publish.publish(report(), tmp_path) == [page, chart, readme]
    assert page.read_text().endswith(others) and "## In a service" in page.read_text()
    headline = " ".join(readme.read_text().split())
    assert "**10 ms of CPU**" in headline and "an account it costs 20 ms" in headline
    assert "streams well, takes 6.00 times (5.00 to 10.0)" in headline
