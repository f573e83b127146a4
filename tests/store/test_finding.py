"""`Store.runs` with its filters, and `Store.info`, on both databases."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
import trio

from hercules_trio import ConfigError, Store


@pytest.fixture
async def store(desk):
    """Has the runs a to f, of which d is paused, e was cancelled and f is running."""
    store = Store(desk.url)
    async with desk.agent(store) as agent:
        for run_id, text, conversation, metadata in (
            ("a", "Hello.", "one", {"user": "ann", "plan": "free"}),
            ("b", "Hello.", "two", {"user": "bob", "plan": "free"}),
            ("c", "Hello.", None, None),
            ("d", "Refund.", "one", {"topic": "money"}),
            ("e", "Refund.", None, {"user": "ann"}),
            ("f", "Write.", "two", None),
        ):
            labels = {"run_id": run_id, "conversation": conversation, "metadata": metadata}
            await agent.handle(text, wait=run_id != "f", **labels)
            await trio.sleep(0.02)
        await store.cancel("e")
        yield store


async def found(store, status=None, **filters):
    return "".join(run.run_id for run in await store.runs(status, **filters))


async def test_runs_are_found_by_metadata_that_they_have_or_inherit(store):
    assert await found(store, where={"user": "ann"}) == "eda"
    assert await found(store, where={"plan": "free"}) == "fdba"
    assert await found(store, where={"plan": "free", "user": "bob"}) == "fb"
    assert await found(store, where={"topic": "money"}) == "d"
    assert await found(store, where={}) == "fedcba"
    for where in ({"user": "Ann"}, {"user": "an%"}, {"user": ""}, {"plan": "ann"}):
        assert await found(store, where=where) == ""


async def test_filters_combine_with_each_other_and_with_a_status(store):
    assert await found(store, conversation="one") == "da"
    assert await found(store, conversation="one", where={"user": "bob"}) == ""
    assert await found(store, "paused", where={"user": "ann"}) == "d"
    assert await found(store, "finished", where={"user": "ann"}) == "ea"
    assert await found(store, "running", where={"user": "bob"}) == "f"
    assert await found(store, "running", conversation="one") == ""
    assert await found(store, "interrupted", conversation="two") == ""
    assert await found(store, stop_reason="answered", where={"plan": "free"}) == "ba"


async def test_a_running_run_has_no_stop_reason(store):
    assert await found(store, stop_reason="cancelled") == "e"
    assert await found(store, stop_reason="cancelled", limit=1) == "e"
    assert await found(store, stop_reason="paused") == "d"
    assert await found(store, "running", stop_reason="cancelled") == ""
    assert (await store.info("f")).stop_reason is None


async def test_since_takes_a_unix_time_or_a_datetime_in_any_zone(store):
    created = (await store.info("d")).created_at
    assert await found(store, since=created) == "fed"
    for zone in (UTC, timezone(timedelta(hours=9)), None):
        assert await found(store, since=datetime.fromtimestamp(created - 0.001, zone)) == "fed"
    assert await found(store, since=0) == "fedcba"
    assert await found(store, since=datetime.min) == "fedcba"
    assert await found(store, since=datetime.max) == ""


@pytest.mark.parametrize("limit", [1, 2, 3])
async def test_pages_miss_and_repeat_nothing(store, limit):
    for filters in (
        {"where": {"plan": "free"}},
        {"where": {"plan": "free"}, "status": "finished"},
        {"conversation": "two"},
        {"stop_reason": "answered"},
        {"since": 0},
    ):
        paged = []
        while page := await store.runs(limit=limit, before=paged[-1] if paged else None, **filters):
            assert len(page) <= limit
            paged += page
        assert "".join(run.run_id for run in paged) == await found(store, **filters) != ""


async def test_info_is_what_the_list_has(store):
    info = await store.info("d")
    assert [info] == await store.runs("paused")
    assert (info.conversation, info.stop_reason, len(info.pending)) == ("one", "paused", 1)
    assert info.metadata == {"user": "ann", "plan": "free", "topic": "money"}
    with pytest.raises(ConfigError, match="has no run 'z'"):
        await store.info("z")


async def test_any_valid_metadata_is_found_exactly(desk):
    values = ["", "nul \0", "it's; --", "🦀" * 4096, "é", "e\u0301", '","', "%s", "%(run)s"]
    store = Store(desk.url)
    async with desk.agent(store) as agent:
        for number, value in enumerate(values):
            await agent.handle("Hello.", run_id=str(number), metadata={"k %s'": value})
        for number, value in enumerate(values):
            [run] = await store.runs(where={"k %s'": value})
            assert (run.run_id, run.metadata) == (str(number), {"k %s'": value})
        most = {str(number): "x" for number in range(32)}
        await agent.handle("Hello.", run_id="most", metadata=most)
        assert await found(store, where=most) == "most"


MISTAKES = {
    "where as text": ({"where": "user=ann"}, "where must be a dict"),
    "a number": ({"where": {"user": 7}}, "'user' in where must be a string"),
    "no value": ({"where": {"user": None}}, "'user' in where must be a string"),
    "a surrogate": ({"where": {"user": "\ud800"}}, "not valid Unicode"),
    "too many": ({"where": {str(n): "" for n in range(33)}}, "32 pairs"),
    "an empty id": ({"conversation": ""}, "a conversation's id"),
    "a nul": ({"conversation": "a\0"}, "a conversation's id"),
    "a misspelling": ({"stop_reason": "canceled"}, "no stop reason 'canceled'.*cancelled"),
    "a list": ({"stop_reason": ["paused"]}, "no stop reason"),
    "a date as text": ({"since": "2026-01-01"}, "since"),
    "nan": ({"since": float("nan")}, "since"),
    "a flag": ({"since": True}, "since"),
}


@pytest.mark.parametrize(("filters", "message"), MISTAKES.values(), ids=MISTAKES)
async def test_a_bad_filter_is_refused(filters, message):
    with pytest.raises(ConfigError, match=message):
        await Store(":memory:").runs(**filters)
