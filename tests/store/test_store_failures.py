"""Stores that are full, locked, read-only, damaged, too new or not stores at all, and healthy ones.

A fault gives a clear error or `store_error`, overwrites nothing, and leaves the run resumable.
A full disk is simulated with a limit on file size, and a hung disk with a lock that is held.
"""

import gc
import os
import resource
import shutil
import signal
import sqlite3
import stat
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    BoundedExecutionOptions,
    ConfigError,
    Deny,
    Pause,
    Store,
    ToolError,
    tool,
)
from hercules_trio._store import sqlite_file, thread
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call
from tests.fixtures.processes import holdings, linux_only, until
from tests.support.agents import assert_valid, observations
from tests.support.provider import completion, failure, tool_call

pytestmark = linux_only

NOBODY = 65534
PAID = ["paid 1", "paid 2", "paid 3"]


class Desk:
    """An agent that pays three orders in turn. `during[n]` is called while it pays the nth."""

    def __init__(self, path, **settings):
        self.paid, self.during = [], {}
        self.store = Store(path)

        @tool
        async def pay(order: int) -> str:
            """Pay an order."""
            self.paid.append(order)
            self.during.pop(order, lambda: None)()
            return f"paid {order}"

        model = ScriptedModel([*(call("pay", order=order) for order in (1, 2, 3)), self._answer])
        config = AgentConfig(max_tool_iterations=9)
        self.agent = Agent(model, [pay], config=config, store=self.store, **settings)

    def _answer(self, request):
        self.during.pop("answer", lambda: None)()
        return "All paid."

    async def work(self, run_id="run", *, seconds=None, **keywords):
        async with self.agent:
            options = BoundedExecutionOptions(timeout_seconds=seconds)
            return await self.agent.handle("Pay.", options, run_id=run_id, **keywords)

    async def resume(self, decision):
        async with self.agent:
            return await self.agent.resume("run", decision)

    async def assert_finishes(self, *, may_not_know=None):
        result = await self.work()
        assert (result.answer, self.paid, result.usage.tool_calls) == ("All paid.", [1, 2, 3], 3)
        for order, (seen, paid) in enumerate(zip(observations(result), PAID, strict=True), 1):
            assert seen.startswith(paid) or (order == may_not_know and "outcome unknown" in seen)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(sqlite_file, "TIMEOUT_SECONDS", 0.3)


def assert_store_error(result, cause=""):
    assert (result.stop_reason, result.complete) == ("store_error", False)
    assert cause in result.error.message
    assert result.run_id == "run"
    assert result.answer
    assert_valid(result.messages)


def files_in(folder):
    """Do not call this while the store is open here: closing a file drops its locks."""
    return {
        file.relative_to(folder): (file.stat().st_mode, file.is_file() and file.read_bytes())
        for file in folder.rglob("*")
    }


def sql(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements][-1]


async def paused_in(path):
    """Store a run that has paid the first order and paused. Returns the decision it needs."""
    desk = Desk(path, policy=lambda call, ctx: Pause("sure?") if desk.paid == [1] else None)
    [pending] = (await desk.work()).pending
    return {pending.id: True}


# Full


@contextmanager
def restoring_room():
    """Yields a function that limits the size of the files that this process writes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size=0: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def fill_up_during(path, moment):
    desk = Desk(path)
    async with desk.store:
        with restoring_room() as fill:
            desk.during[moment] = fill
            result = await desk.work()
            assert_store_error(result, f"cannot write to the store {path}")
            paid = PAID[: 3 if moment == "answer" else moment]
            assert [seen[:6] for seen in observations(result)][: len(paid)] == paid
            assert len(desk.paid) == len(paid)
            assert moment != "answer" or result.answer == "All paid."
            assert_store_error(await desk.work(), "cannot write")
            assert len(desk.paid) == len(paid)
        # The store has stayed open, so it now saves the records that failed earlier.
        await desk.assert_finishes()


@pytest.mark.parametrize("moment", [1, 3, "answer"])
def test_a_disk_that_fills_up_stops_the_run_and_loses_nothing(launch, path, moment):
    assert launch(fill_up_during, path, moment).outcome() is None


async def fill_up_at(path, size):
    """Returns how far the run got. The store is closed before the size limit is lifted."""
    desk = Desk(path)
    with restoring_room() as fill:
        fill(size)
        try:
            result = await desk.work()
        except ConfigError as error:
            assert f"cannot open the store {path}" in str(error)
            reached = "opening"
        else:
            if (reached := result.stop_reason) != "answered":
                assert_store_error(result, f"the store {path}")
    await desk.assert_finishes(may_not_know=len(desk.paid))
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    return reached


def test_a_run_goes_on_at_once_wherever_the_room_ran_out(launch, tmp_path):
    sizes = [0, 1, 5000, *range(30_000, 200_000, 12_000), 10**7]
    reached = [launch(fill_up_at, tmp_path / f"{size}.db", size).outcome() for size in sizes]
    assert set(reached) == {"opening", "store_error", "answered"}


# Locked


@contextmanager
def unlocking(path):
    """Yields a function that takes the store's write lock, as another program might."""
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as connection:
        yield lambda: connection.execute("BEGIN IMMEDIATE")


async def test_nothing_starts_in_a_locked_store_and_it_can_still_be_read(path, short_timeout):
    decision = await paused_in(path)
    desk, before = Desk(path), files_in(path.parent)
    with unlocking(path) as lock:
        lock()
        async with desk.store:
            assert_store_error(await desk.resume(decision), "locked")
            for run_id in ("another", None):
                result = await desk.work(run_id)
                assert (result.stop_reason, result.usage.model_calls) == ("store_error", 0)
            assert (await desk.work()).stop_reason == "paused"
            with pytest.raises(ConfigError, match="locked"):
                await desk.store.cancel("run")
            assert [run.status for run in await desk.store.runs()] == ["paused"]
        await until(lambda: not store_threads())
    assert desk.paid == []
    assert files_in(path.parent) == before


async def test_a_store_that_is_locked_against_readers_too_cannot_be_opened(path, short_timeout):
    await paused_in(path)
    before = files_in(path.parent)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.raises(ConfigError, match=r"cannot open the store .*locked"):
            await Desk(path).work()
    assert files_in(path.parent) == before


@pytest.mark.parametrize("moment", [1, "answer"])
async def test_a_lock_during_a_run_stops_it_and_loses_nothing(path, short_timeout, moment):
    desk = Desk(path)
    async with desk.store:
        with unlocking(path) as desk.during[moment]:
            result = await desk.work()
        assert_store_error(result, "locked")
        assert observations(result)[0].startswith("paid 1")
        assert desk.paid == ([1] if moment == 1 else [1, 2, 3])
        await desk.assert_finishes()


async def test_a_run_goes_on_at_once_after_its_store_was_closed_while_locked(path, short_timeout):
    desk = Desk(path)
    await desk.store.runs()
    with unlocking(path) as desk.during[1]:
        assert_store_error(await desk.work(), "locked")
        await until(lambda: not store_threads())
    await desk.assert_finishes(may_not_know=1)


async def test_a_lock_that_passes_is_waited_out_while_the_loop_runs(path, long_timeout):
    desk = Desk(path)
    async with desk.store, trio.open_nursery() as nursery:
        with unlocking(path) as desk.during[1]:
            nursery.start_soon(desk.assert_finishes)
            await until(lambda: desk.paid)
            # This task holds the lock, so an event loop that blocked on the lock would hang.
            for _ in range(20):
                await trio.sleep(0.01)
            assert desk.paid == [1]


@pytest.fixture
def long_timeout(monkeypatch):
    """Waiting for the store now takes longer than `on_time` allows."""
    monkeypatch.setattr(sqlite_file, "TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(thread, "MAX_STALL_SECONDS", 60)


@contextmanager
def on_time():
    began = trio.current_time()
    yield
    assert trio.current_time() - began < 30


async def test_a_run_cancelled_in_the_store_says_so_while_its_last_commit_waits(path):
    @tool
    async def wait() -> None:
        """Wait to be cancelled."""
        nursery.start_soon(store.cancel, "run")
        try:
            await trio.sleep_forever()
        finally:
            lock()

    store = Store(path)
    async with Agent(ScriptedModel([call("wait")]), [wait], store=store) as agent:
        async with trio.open_nursery() as nursery:
            with unlocking(path) as lock:
                result = await agent.handle("go", run_id="run")
        saved = await agent.resume("run")
    assert (result.stop_reason, result.error) == ("cancelled", None)
    assert (saved.stop_reason, observations(saved)) == ("cancelled", observations(result))


@pytest.mark.parametrize("moment", ["before", 1, "answer"])
async def test_the_deadline_holds_while_the_store_is_locked(path, long_timeout, moment):
    desk = Desk(path)
    async with desk.store:
        with unlocking(path) as desk.during[moment], on_time():
            desk.during.pop("before", lambda: None)()
            result = await desk.work(seconds=1)
        assert_store_error(result, "did not answer in time")


async def test_cancelling_and_closing_do_not_wait_for_a_locked_store(path, long_timeout):
    desk, scope = Desk(path), trio.CancelScope()
    await desk.store.runs()
    with unlocking(path) as lock, on_time():
        desk.during[1] = lambda: (lock(), scope.cancel())
        assert_store_error(await desk.work(cancel_scope=scope), "did not answer in time")
    await until(lambda: not store_threads())
    assert (await desk.work()).stop_reason == "cancelled"
    assert desk.paid == [1]


async def test_a_store_that_stays_silent_fails_before_the_deadline(path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "TIMEOUT_SECONDS", 60)
    desk = Desk(path)
    async with desk.store:
        with unlocking(path) as lock, on_time():
            desk.during[1] = lambda: (lock(), monkeypatch.setattr(thread, "MAX_STALL_SECONDS", 0.2))
            assert_store_error(await desk.work(), "did not answer in time")
        monkeypatch.undo()
        await desk.assert_finishes()


# Read-only


async def lose_the_right_to_write(folder, part):
    path = folder / "runs.db"
    # Import all the modules now, since the other user may not be able to read them.
    await paused_in(":memory:")
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)
        os.setuid(NOBODY)
    decision, desk = await paused_in(path), Desk(path)
    target = path if part == "file" else folder
    mode = target.stat().st_mode
    target.chmod(mode & ~0o222)
    before = files_in(folder)
    with pytest.raises(ConfigError, match=r"cannot open the store .*read-?only"):
        await desk.work()
    assert (files_in(folder), desk.paid) == (before, [])
    target.chmod(mode)
    return (await desk.resume(decision)).answer, desk.paid


@pytest.mark.parametrize("part", ["file", "folder"])
def test_a_read_only_store_is_left_alone_and_works_once_it_is_writable(launch, part):
    # The other user could not enter `tmp_path`'s parents.
    with tempfile.TemporaryDirectory() as folder:
        outcome = launch(lose_the_right_to_write, Path(folder), part).outcome()
    assert outcome == ("All paid.", [2, 3])


# Too new, or not a store


UPGRADE = f"PRAGMA user_version = {len(sqlite_file.MIGRATIONS) + 1}"
NO_STORES = {
    "text": (lambda path: path.write_text("Dear diary,\n" * 100), "not a (database|store)"),
    "one byte": (lambda path: path.write_text("\n"), "not a store"),
    "zeros": (lambda path: path.write_bytes(bytes(8192)), "not a (database|store)"),
    "a database": (lambda path: sql(path, "CREATE TABLE runs (miles)"), "not a store"),
    "an empty database": (lambda path: sql(path, "PRAGMA application_id = 7"), "not a store"),
    "a database with a log": (
        lambda path: sql(path, "PRAGMA journal_mode = WAL", "CREATE TABLE runs (miles)"),
        "not a store",
    ),
    "a folder": (Path.mkdir, "not a file"),
    "a pipe": (os.mkfifo, "not a file"),
}


async def assert_refused(path, cause, folder):
    before, desk = files_in(folder), Desk(path)
    for use in (desk.work, desk.store.runs, lambda: desk.store.prune(0)):
        with pytest.raises(ConfigError, match=f"cannot open the store .*runs.db: .*{cause}"):
            await use()
    assert files_in(folder) == before
    return desk


@pytest.mark.parametrize("kind", NO_STORES)
async def test_what_is_no_store_is_refused_and_left_untouched(path, kind):
    make, cause = NO_STORES[kind]
    make(path)
    desk = await assert_refused(path, cause, path.parent)
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    await desk.assert_finishes()


async def test_a_missing_folder_is_not_made(tmp_path):
    desk = await assert_refused(tmp_path / "missing" / "runs.db", "No such file", tmp_path)
    (tmp_path / "missing").mkdir()
    await desk.assert_finishes()


async def test_a_newer_store_is_refused_and_left_untouched(path):
    await paused_in(path)
    sql(path, UPGRADE)
    await assert_refused(path, "format version .*upgrade", path.parent)


async def crash_after(path, statement):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(f"PRAGMA journal_mode = WAL; {statement}")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("is_newer", [False, True], ids=["no store", "newer"])
async def test_the_log_that_a_refused_files_program_left_is_untouched(launch, path, is_newer):
    if is_newer:
        await paused_in(path)
    launch(crash_after, path, UPGRADE if is_newer else "CREATE TABLE runs (miles)").outcome()
    # The third file is only an index of the log, which any reader rebuilds.
    files = path, Path(f"{path}-wal")
    before = [file.read_bytes() for file in files]
    with pytest.raises(ConfigError, match="upgrade" if is_newer else "not a store"):
        await Desk(path).work()
    assert [file.read_bytes() for file in files] == before


async def test_a_store_that_a_newer_release_takes_over_is_written_no_more(path):
    desk = Desk(path)
    desk.during[1] = lambda: sql(path, UPGRADE)
    assert_store_error(await desk.work(), "format version")
    assert desk.paid == [1]


# Damaged


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def overwrite_table(path, name):
    [(page,)] = sql(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
    [(size,)] = sql(path, "PRAGMA page_size")
    overwrite(path, (page - 1) * size, b"\xa5" * size)


def flip_a_byte(path):
    path.write_bytes(path.read_bytes().replace(b"paid 1", b"paid 0"))


DAMAGE = {
    "cut in its header": lambda path: os.truncate(path, 50),
    "cut in half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "header": lambda path: overwrite(path, 0, b"\xa5" * 16),
    "schema": lambda path: overwrite(path, 100, b"\xa5" * 3000),
    "page of runs": lambda path: overwrite_table(path, "runs"),
    "page of records": lambda path: overwrite_table(path, "batches"),
    "flipped byte": flip_a_byte,
    "first batch": lambda path: sql(path, "DELETE FROM batches WHERE position = 0"),
    "middle batch": lambda path: sql(path, "DELETE FROM batches WHERE position = 2"),
    "last batch": lambda path: sql(
        path, "DELETE FROM batches WHERE position = (SELECT max(position) FROM batches)"
    ),
    "count of batches": lambda path: sql(path, "UPDATE runs SET batches = 0"),
    "status": lambda path: sql(path, "UPDATE runs SET rest = 'new'"),
    "table": lambda path: sql(path, "DROP TABLE batches"),
}
SAYS_DAMAGED = "damaged|malformed|not a (database|store)|no such table"


@pytest.mark.parametrize("kind", DAMAGE)
async def test_damage_runs_nothing_and_overwrites_nothing(path, kind):
    decision, desk = await paused_in(path), Desk(path)
    sound = path.read_bytes()
    DAMAGE[kind](path)
    before = files_in(path.parent)

    async def raising(request):
        result = await request
        assert (result.stop_reason, result.usage.model_calls) == ("store_error", 0)
        raise ConfigError(result.error.message)

    for use in (desk.work, lambda: desk.resume(decision), lambda: desk.work("next", after="run")):
        with pytest.raises(ConfigError, match=SAYS_DAMAGED):
            await raising(use())
    with pytest.raises(ConfigError, match=SAYS_DAMAGED):
        await desk.store.result("run")
    assert desk.paid == []
    assert files_in(path.parent) == before
    path.write_bytes(sound)
    assert ((await desk.resume(decision)).answer, desk.paid) == ("All paid.", [2, 3])


async def test_a_damaged_run_harms_no_other_and_can_be_removed(path):
    await paused_in(path)
    flip_a_byte(path)
    desk = Desk(path)
    assert (await desk.work("another")).answer == "All paid."
    assert [run.status for run in await desk.store.runs()] == ["finished", "paused"]
    assert await desk.store.cancel("run") == "paused"
    assert await desk.store.prune(0) == 2


# A healthy store


async def modes_while_open(path, made_by):
    os.umask(0)
    if made_by == "touch":
        path.touch()
    elif made_by == "link":
        path.symlink_to("elsewhere.db")
    desk = Desk(path)
    async with desk.store:
        await desk.assert_finishes()
        files = [file for file in path.parent.iterdir() if not file.is_symlink()]
        return {file.suffix: stat.S_IMODE(file.stat().st_mode) for file in files}


@pytest.mark.parametrize("made_by", ["store", "touch", "link"])
def test_its_files_are_private(launch, path, made_by):
    modes = launch(modes_while_open, path, made_by).outcome()
    assert modes == {".db": 0o600, ".db-wal": 0o600, ".db-shm": 0o600}


async def test_no_key_reaches_the_file(path, provider):
    key = "sk-stored/0123456789abcdef"

    @tool
    async def echo(text: str) -> str:
        """Repeat a text, with the key."""
        if text == "fail":
            raise ToolError(f"error-mark {key}")
        return f"observation-mark {key}"

    def policy(call, ctx):
        return Pause(f"reason-mark {key}") if call.arguments["text"] == "ask" else None

    texts = [f"argument-mark {key}", "fail", "ask", "ask"]
    calls = [tool_call("echo", {"text": text}, f"c{n}") for n, text in enumerate(texts)]
    server = provider(
        completion(f"reply-mark {key}", *calls),
        failure(400, f"failure-mark {key}"),
        completion(f"answer-mark {key}"),
    )
    model = OpenAIModel("m", base_url=server.url, api_key=key)
    async with Agent(model, [echo], policy=policy, store=Store(path)) as agent:
        text, instructions = f"request-mark {key}", f"instructions-mark {key}"
        paused = await agent.handle(text, run_id="run", instructions=instructions)
        first, second = (pending.id for pending in paused.pending)
        decisions = {first: Deny(f"denial-mark {key}"), second: {"text": f"correction-mark {key}"}}
        assert (await agent.resume("run", decisions)).stop_reason == "model_error"
        assert (await agent.handle(text, run_id="run", instructions=instructions)).complete
        # The log has every version of every page.
        written = Path(f"{path}-wal").read_bytes()
    written += path.read_bytes()
    assert b"0123456789abcdef" not in written
    for place in (
        *("request", "instructions", "reply", "argument", "observation", "error"),
        *("reason", "denial", "correction", "failure", "answer"),
    ):
        assert f"{place}-mark [redacted]".encode() in written


def store_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hercules-trio store"]


async def test_closing_leaves_no_thread_descriptor_or_file(path, tmp_path, request):
    gc.disable()
    request.addfinalizer(gc.enable)

    def new():
        # Trio keeps its idle workers for a while, to use them again.
        return [held for held in holdings() - before if "Trio thread" not in str(held)]

    before, desk = holdings(), Desk(path)
    async with desk.store:
        await desk.assert_finishes()
        assert {held[0] for held in new()} == {"thread", "descriptor"}
    await desk.store.runs()
    for steps in range(8):
        with trio.move_on_after(steps / 1000):
            await desk.store.runs()
    (tmp_path / "text").write_text("Dear diary,\n" * 100)
    with pytest.raises(ConfigError):
        await Store(tmp_path / "text").runs()
    await until(lambda: not new())
    assert sorted(os.listdir(tmp_path)) == ["runs.db", "text"]
