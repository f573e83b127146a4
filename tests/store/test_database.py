"""The contract of `Database`, which every kind of database must meet."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hercules_trio._store.database import Claim, Progress, RunFilter, tags_of_labels
from hercules_trio._types.errors import StoreError
from tests.support.databases import GOING, add, batch, shared

FIRST, SECOND = Claim("run", "first", 1), Claim("run", "second", 1)


class Everything:
    def __contains__(self, claim):
        return True


ALL_LIVE = Everything()


def owning(database):
    with database.transaction(writes=True):
        add(database, "run", is_owned=True)
    return database


def contents(database):
    rows = database.rows(None, owned=False, before=None, limit=1000)
    return [(row, database.batches(row)) for row in rows]


def committed(database):
    with database.transaction(writes=False):
        return contents(database)


def listed(database, status=None, *, owned=False, before=None, limit=1000):
    return [row.run_id for row in database.rows(status, owned=owned, before=before, limit=limit)]


def let_time_pass():
    time.sleep(0.02)


# Rows


def test_it_begins_empty(database):
    assert database.row("run") is None
    assert contents(database) == []
    assert database.renew("first", ALL_LIVE) == {}


def test_its_clock_tells_unix_time(database):
    assert database.now() == pytest.approx(time.time(), abs=60)


def test_a_created_row_is_new_and_owned(database):
    earliest = database.now()
    database.create(FIRST, "its key", "earlier")
    row = database.row("run")
    assert (row.run_id, row.key, row.after, row.owner) == ("run", "its key", "earlier", "first")
    assert (row.stored_status, row.summary, row.batches, row.seconds) == ("new", b"", 0, 0)
    assert earliest <= row.created_at == row.updated_at == row.seen_at <= database.now()
    assert database.batches(row) == []


def test_creating_replaces_a_row_without_records_and_fences_its_owner(database):
    database.create(FIRST, "old", "earlier")
    database.create(SECOND, "fresh", None)
    assert database.append(FIRST, [batch(0)], GOING) is None
    [(row, batches)] = contents(database)
    assert (row.key, row.after, row.owner, batches) == ("fresh", None, "second", [])


def test_creating_never_replaces_records(connect):
    database = connect()
    with database.transaction(writes=True):
        add(database, "run")
    before = committed(database)
    with pytest.raises(StoreError), database.transaction(writes=True):
        database.create(SECOND, "key", None)
    assert committed(database) == before


def test_ids_are_exact_text(database):
    ids = ["run", "RUN", "run ", "r%", "r_n", "1", "01", "1.0", "it's; --", "é", "e\u0301", "🦀"]
    for run_id in ids:
        add(database, run_id)
    for run_id in ids:
        assert database.batches(database.row(run_id)) == [batch(0, run_id.encode())]


def test_no_number_is_used_twice(database):
    first, last = add(database, "a"), add(database, "b")
    database.remove_unless_needed(last)
    assert first.number < last.number < add(database, "b").number


# Appending


def test_appending_saves_batches_and_progress(database):
    created = add(database, "run", "new", is_owned=True)
    batches = [batch(0, bytes(range(256))), batch(1, b""), batch(2, b"x" * 2**22)]
    let_time_pass()
    assert database.append(FIRST, batches[:1], GOING).stored_status == "interrupted"
    assert (
        database.append(FIRST, batches[1:], Progress("paused", b"\0\xff", 2.25)).stored_status
        == "paused"
    )
    row = database.row("run")
    assert database.batches(row) == batches
    assert (row.stored_status, row.summary, row.seconds, row.batches) == (
        "paused",
        b"\0\xff",
        2.25,
        3,
    )
    assert row.created_at == created.created_at < min(row.updated_at, row.seen_at)
    assert row.owner == "first"


def test_a_batch_that_is_there_is_skipped(database):
    database.create(FIRST, "key", None)
    database.append(FIRST, [batch(0)], GOING)
    for _ in range(2):
        assert (
            database.append(FIRST, [batch(0, b"other"), batch(1)], GOING).stored_status
            == "interrupted"
        )
    [(row, batches)] = contents(database)
    assert (row.batches, batches) == (2, [batch(0), batch(1)])


def test_a_finished_run_takes_its_owners_last_records_and_stays_finished(database):
    add(database, "run", is_owned=True)
    database.finish("run", disown=False)
    assert database.append(FIRST, [batch(1)], GOING).stored_status == "finished"
    row = database.row("run")
    assert (row.stored_status, row.batches) == ("finished", 2)


# Owning


def test_taking_changes_only_the_owner(database):
    before = add(database, "run", "paused")
    let_time_pass()
    database.take(SECOND._replace(number=7))
    row = database.row("run")
    assert row.seen_at > before.seen_at
    assert row == before._replace(
        owner="second", claim=7, seen_at=row.seen_at, revision=before.revision + 1
    )


@pytest.mark.parametrize("latest", [SECOND, FIRST._replace(number=2)], ids=["other", "same owner"])
def test_only_the_latest_claim_writes(database, latest):
    add(database, "run", is_owned=True)
    database.take(latest)
    before = contents(database)
    assert database.append(FIRST, [batch(1, b"stale")], Progress("finished", b"", 9)) is None
    database.release(FIRST)
    assert contents(database) == before
    assert database.append(latest, [batch(1)], GOING).stored_status == "interrupted"
    assert database.batches(database.row("run"))[1:] == [batch(1)]


def test_a_stale_claim_stays_stale_once_its_successor_has_gone(database):
    add(database, "run", is_owned=True)
    database.take(SECOND)
    database.release(SECOND)
    assert database.append(FIRST, [batch(1)], GOING) is None


def test_releasing_ends_the_claim_and_keeps_the_run(database):
    before = add(database, "run", "paused", is_owned=True)
    for _ in range(2):
        database.release(FIRST)
        assert database.append(FIRST, [batch(1)], GOING) is None
        assert contents(database) == [
            (before._replace(owner=None, revision=before.revision + 1), [batch(0, b"run")])
        ]


def test_releasing_removes_a_new_row_only_for_its_owner(database):
    database.create(FIRST, "key", None)
    database.release(SECOND)
    assert listed(database) == ["run"]
    database.release(FIRST)
    assert listed(database) == []


def test_writing_to_an_absent_run_makes_none(database):
    database.take(FIRST)
    assert database.append(FIRST, [batch(0)], GOING) is None
    database.finish("run", disown=True)
    database.release(FIRST)
    assert contents(database) == []


@pytest.mark.parametrize(("disown", "owner"), [(True, None), (False, "first")])
def test_finishing(database, disown, owner):
    other, before = add(database, "other"), add(database, "run", is_owned=True)
    let_time_pass()
    database.finish("run", disown=disown)
    row = database.row("run")
    assert row.updated_at > before.updated_at
    assert row == before._replace(
        stored_status="finished",
        owner=owner,
        updated_at=row.updated_at,
        stop_reason="cancelled",
        revision=before.revision + 1,
    )
    assert database.row("other") == other
    assert (database.append(FIRST, [batch(1)], GOING) is None) == disown


# Heartbeats


def test_a_beat_gives_the_owners_runs_and_touches_no_others(database):
    for status in ("new", "interrupted", "finished"):
        add(database, status, status, is_owned=True)
    add(database, "released")
    add(database, "run", is_owned=True)
    database.take(SECOND)
    others = database.row("released"), database.row("run")
    let_time_pass()
    assert database.renew("first", ALL_LIVE) == {
        Claim(status, "first", 1): (status, 0, False)
        for status in ("new", "interrupted", "finished")
    }
    assert (database.row("released"), database.row("run")) == others


def test_beats_add_the_time_that_has_passed_once(database):
    began = time.monotonic()
    before = add(database, "run", is_owned=True)
    for _ in range(5):
        let_time_pass()
        database.renew("first", ALL_LIVE)
    row = database.row("run")
    assert 0.099 <= row.seconds - before.seconds <= time.monotonic() - began
    assert row.seen_at > before.seen_at
    assert row == before._replace(seconds=row.seconds, seen_at=row.seen_at)


def test_a_beat_leaves_alone_a_run_whose_claim_is_not_live(database):
    before = add(database, "run", is_owned=True)
    let_time_pass()
    assert database.renew("first", []) == {FIRST: (before.stored_status, 0, False)}
    assert database.row("run") == before


def test_the_time_between_two_owners_is_not_running_time(database):
    add(database, "run", is_owned=True)
    let_time_pass()
    database.take(SECOND)
    database.renew("second", ALL_LIVE)
    assert database.row("run").seconds == GOING.seconds


# Listing and removing


def test_pages_are_filtered_and_have_the_latest_first(database):
    add(database, "a", "paused")
    add(database, "b", "finished", is_owned=True)
    add(database, "c", "paused", is_owned=True)
    middle = add(database, "d", "interrupted")
    add(database, "e", "new", is_owned=True)
    add(database, "f", "paused")
    assert listed(database) == list("fedcba")
    assert listed(database, "paused") == list("fca")
    assert listed(database, "paused", limit=2) == list("fc")
    assert listed(database, owned=True) == list("ecb")
    assert listed(database, "paused", owned=True, limit=1) == ["c"]
    assert listed(database, before=middle, limit=2) == list("cb")
    assert listed(database, owned=True, before=middle) == list("cb")
    assert database.rows("interrupted", owned=False, before=None, limit=1) == [middle]


def test_a_run_is_removed_with_its_batches_once_none_needs_it(database):
    first, second = add(database, "a"), add(database, "b", after="a")
    other = add(database, "other")
    before = contents(database)
    assert not database.remove_unless_needed(first)
    assert contents(database) == before
    assert database.remove_unless_needed(second)
    assert database.remove_unless_needed(first)
    assert database.batches(first) == database.batches(second) == []
    assert contents(database) == [(other, [batch(0, b"other")])]


def test_a_file_is_kept_once_for_as_long_as_a_run_has_it(database):
    rows = [add(database, run_id, is_owned=True) for run_id in "ab"]
    for run_id in "aab":
        files = (("shared", b"\0\xff"), (run_id, b"own"))
        database.append(Claim(run_id, "first", 1), [batch(1)._replace(files=files)], GOING)
    database.remove_unless_needed(rows[0])
    assert [database.file(name) for name in ("shared", "a", "b")] == [b"\0\xff", None, b"own"]
    database.remove_unless_needed(rows[1])
    assert database.file("shared") is None


# Finding


def labelled(database, run_id, conversation=None, status="finished", reason="answered", **metadata):
    claim = Claim(run_id, "first", 1)
    database.create(claim, "key", None, conversation, metadata)
    database.append(claim, [batch(0)], Progress(status, b"", 0, reason))
    return database.row(run_id)


def test_rows_match_every_field_of_a_filter(database):
    labelled(database, "a", "c", user="1", team="x")
    labelled(database, "b", "c", "paused", "paused", user="1", team="y")
    let_time_pass()
    late = labelled(database, "c", "C", user="2", team="x")
    labelled(database, "d", reason="timeout", team="1")
    add(database, "e", after="a")
    database.release(Claim("a", "first", 1))

    def found(status=None, *, owned=False, before=None, limit=9, **fields):
        rows = database.rows(
            status, owned=owned, before=before, limit=limit, matching=RunFilter(**fields)
        )
        return "".join(row.run_id for row in rows)

    assert found(conversation="c") == found(metadata={"user": "1"}) == "ba"
    assert found(metadata={"team": "x"}) == "ca"
    assert found(metadata={"team": "x", "user": "1"}) == "a"
    assert found(metadata={"team": "x"}, conversation="C") == "c"
    assert found(metadata={"team": "x"}, owned=True) == "c"
    assert found(metadata={"team": "x"}, before=late) == "a"
    assert found(metadata={"team": "x"}, limit=1) == "c"
    assert found("paused", metadata={"user": "1"}) == found("paused", conversation="c") == "b"
    assert found(stop_reason="timeout") == "d"
    assert found(since=late.created_at) == "edc"
    assert found(after="a") == "e"
    for run_id in "abee":
        database.add_tags(run_id, tags_of_labels(["x"]))
    assert (found(label="x"), found("paused", label="x"), found(label="1")) == ("eba", "b", "")
    assert found(label="x", metadata={"team": "x"}) == "a"
    assert (found("interrupted", label="x"), found("interrupted", label="y")) == ("e", "")
    assert found(metadata={"user": "3"}) == found(metadata={"user1": ""}) == ""


def test_a_replaced_new_row_leaves_no_labels_behind(database):
    database.create(FIRST, "key", None, "old", {"user": "old"})
    database.create(SECOND, "key", None, None, {"user": "new"})
    for user, count in (("old", 0), ("new", 1)):
        matching = RunFilter(metadata={"user": user})
        assert (
            len(database.rows(None, owned=False, before=None, limit=9, matching=matching)) == count
        )
    assert (database.row("run").conversation, database.row("run").metadata) == (
        None,
        b'{"user":"new"}',
    )


@pytest.mark.parametrize(
    ("status", "reason", "kept"),
    [("paused", "paused", "cancelled"), ("finished", "answered", "answered")],
)
def test_a_cancelled_run_has_the_reason_of_a_final_ending_only(database, status, reason, kept):
    add(database, "run", is_owned=True)
    database.finish("run", disown=False)
    database.append(FIRST, [batch(1)], Progress(status, b"", 0, reason))
    database.finish("run", disown=True)
    assert database.row("run").stop_reason == kept


# Inboxes and watching


def test_an_inbox_keeps_its_order_is_signalled_and_goes_with_its_run(database):
    row, other = add(database, "run", is_owned=True), add(database, "other")
    items = [batch(0, b"\0\xff"), batch(1, b"x" * 2**20), batch(2, b"")]
    for item in items:
        database.add_to_inbox(row, item)
    database.add_to_inbox(other, batch(0))
    assert (database.inbox("run", 0), database.inbox("run", 2)) == (items, items[2:])
    assert database.row("run").inbox == database.append(FIRST, [batch(1)], GOING).inbox == 3
    assert database.renew("first", ALL_LIVE)[FIRST].inbox == 3
    database.remove_unless_needed(row)
    add(database, "run")
    assert (database.inbox("run", 0), database.inbox("other", 0)) == ([], [batch(0)])


def test_a_watched_run_is_signalled_to_every_later_owner(database):
    row = add(database, "run", is_owned=True)
    assert not database.append(FIRST, [batch(1)], GOING).watchers
    database.count_watchers(row.number, 1)
    assert database.renew("first", ALL_LIVE)[FIRST].watchers
    database.take(SECOND)
    assert database.append(SECOND, [batch(2)], GOING).watchers


def test_a_draft_is_fenced_and_lasts_until_the_next_batch(database):
    row = add(database, "run", is_owned=True)
    assert database.draft(row) is None
    for draft in (b"short", b"x" * 2**20):
        database.save_draft(FIRST, draft)
        database.save_draft(SECOND, b"stale")
        assert database.draft(row) == draft
    database.append(FIRST, [batch(1)], GOING)
    assert database.draft(row) is None


def test_a_revision_rises_with_what_a_watcher_must_see_and_not_with_a_heartbeat(database):
    row = add(database, "run", is_owned=True)
    seen = [database.revisions([row.number, row.number + 1])]
    database.renew("first", ALL_LIVE)
    assert seen == [database.revisions([row.number])] == [{row.number: row.revision}]
    for change in (
        lambda: database.save_draft(FIRST, b"draft"),
        lambda: database.append(FIRST, [batch(1)], GOING),
        lambda: database.release(FIRST),
        lambda: database.take(SECOND),
        lambda: database.finish("run", disown=False),
    ):
        change()
        seen.append(database.revisions([row.number]))
        assert seen[-1][row.number] > seen[-2][row.number]
    database.remove_unless_needed(row)
    assert database.revisions([row.number]) == database.revisions([]) == {}


# Transactions


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_transaction_that_fails_changes_nothing(connect, error):
    database = connect()
    with database.transaction(writes=True):
        add(database, "run", is_owned=True)
        other = add(database, "other")
    before = committed(database)
    with pytest.raises(error), database.transaction(writes=True):
        database.append(FIRST, [batch(1)], GOING)
        database.renew("first", ALL_LIVE)
        database.take(SECOND)
        database.finish("run", disown=True)
        database.remove_unless_needed(other)
        add(database, "third")
        raise error
    assert committed(database) == before
    with database.transaction(writes=True):
        assert database.append(FIRST, [batch(1)], GOING).stored_status == "interrupted"


@pytest.mark.parametrize("writes", [True, False])
def test_a_closed_database_fails_as_a_store(connect, writes):
    database = connect()
    database.close()
    with pytest.raises(StoreError), database.transaction(writes=writes):
        database.row("run")


@shared
def test_others_see_a_transaction_only_once_it_has_ended(connect):
    writer, reader = connect(), connect()
    with writer.transaction(writes=True):
        row = add(writer, "run")
        assert committed(reader) == []
    assert committed(reader) == [(row, [batch(0, b"run")])]
    writer.close()
    reader.close()
    assert committed(connect()) == [(row, [batch(0, b"run")])]


@shared
def test_a_reader_sees_a_row_and_its_batches_as_of_one_moment(connect):
    writer, reader = owning(connect()), connect()
    with reader.transaction(writes=False):
        row = reader.row("run")
        with writer.transaction(writes=True):
            writer.append(FIRST, [batch(1)], GOING)
        assert len(reader.batches(row)) == row.batches == 1


@shared
def test_a_claim_on_another_connection_fences(connect):
    first, second = owning(connect()), connect()
    with second.transaction(writes=True):
        second.take(SECOND)
    with first.transaction(writes=True):
        assert first.append(FIRST, [batch(1)], GOING) is None
        assert first.renew("first", ALL_LIVE) == {}


@shared
def test_a_row_that_a_writer_has_read_is_its_own_until_it_ends(connect):
    def extend(database, owner):
        for number in range(5):
            with database.transaction(writes=True):
                claim, row = Claim("run", owner, number), database.row("run")
                time.sleep(0.002)
                if row is None:
                    database.create(claim, "key", None)
                else:
                    database.take(claim)
                database.append(claim, [batch(row.batches if row else 0, owner.encode())], GOING)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(extend, [connect() for _ in "abc"], "abc"))
    [(_, batches)] = committed(connect())
    assert sorted(saved.data for saved in batches) == sorted([b"a", b"b", b"c"] * 5)


def test_the_latest_row_with_a_prefix(database):
    for run_id in ("a-z", "a-1", "a", "b-1", "A-2"):
        add(database, run_id)
    assert database.latest("a-").run_id == "a-1"
    assert database.latest("c-") is None
