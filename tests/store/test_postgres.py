"""What a store on PostgreSQL does beyond `test_database.py` and `test_account_tables.py`."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trio

from hercules_trio import (
    Account,
    Agent,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    RunInUse,
    Store,
    tool,
)
from hercules_trio._store import ownership
from hercules_trio._store.database import Claim, RunFilter
from hercules_trio._store.thread import InlineExecutor, Job
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import add, observations, using
from tests.support.commands import command_line
from tests.support.servers import lacking, new_database, sql, until

pytestmark = pytest.mark.servers

ADDING = [call("add", a=1, b=2), "It is 3."]
BUSY = "SELECT count(*) FROM hercules_runs WHERE batches > 1"
OURS = "FROM pg_stat_activity WHERE application_name = 'hercules-trio'"
OURS += " AND datname = current_database()"


@pytest.fixture
def connect(postgres_url):
    from hercules_trio._store.postgres import Postgres

    return lambda: closing(Postgres(postgres_url, "test"))


def python(script, *arguments):
    command = [sys.executable, "-W", "error", "-c", script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


async def test_a_run_pauses_resumes_and_is_pruned_with_its_attachments(postgres_url):
    def agent():
        model = ScriptedModel(ADDING)
        return Agent(model, [add], store=Store(postgres_url), needs_approval=["add"])

    note, store = Attachment(b"a note " * 2**16, "text/plain"), Store(postgres_url)
    async with agent() as first:
        paused = await first.handle("nul \0 and 🦀", run_id="100% 🦀", attachments=[note])
    async with agent() as second:
        result = await second.resume("100% 🦀", {paused.pending[0].id: True})
    assert (observations(result), result.messages[0]) == (["3"], paused.messages[0])
    assert await store.result("100% 🦀") == result
    assert await store.prune(0) == 1
    for table in ("runs", "batches", "files", "file_uses"):
        assert sql(postgres_url, f"SELECT count(*) FROM hercules_{table}") == [(0,)]


def test_a_search_begins_with_its_rarest_pair_even_without_statistics(connect, postgres_url):
    with connect() as database:
        for table in ("runs", "tags"):
            sql(postgres_url, f"ALTER TABLE hercules_{table} SET (autovacuum_enabled = false)")
        with database.transaction(writes=True):
            for number in range(3000):
                metadata = {"tenant": "shop", "user": str(number % 1000)}
                database.create(Claim(str(number), "owner", 1), "key", None, None, metadata)
    query = (
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class"
        " WHERE relname ^@ 'hercules_tags'"
    )
    with connect() as database, database.transaction(writes=False):
        matching = RunFilter(metadata={"tenant": "shop", "user": "7"})
        rows = database.rows(None, owned=False, before=None, limit=1000, matching=matching)
        [(tags_read,)] = database._run(query)
    assert [row.run_id for row in rows] == ["2007", "1007", "7"]
    assert 0 < tags_read < 500


async def test_hundreds_of_live_runs_use_one_connection(postgres_url):
    live, everyone, seen = [], trio.Event(), []

    @tool
    async def meet() -> None:
        """Wait for the others."""
        live.append(1)
        if len(live) == 300:
            seen.extend(sql(postgres_url, f"SELECT count(*) {OURS}"))
            everyone.set()
        await everyone.wait()

    store, model = Store(postgres_url), ScriptedModel([call("meet"), "ok"])
    async with Agent(model, [meet], store=store) as agent, trio.open_nursery() as nursery:
        for _ in range(300):
            nursery.start_soon(agent.handle, "go")
    assert (seen, len(await store.runs("finished"))) == ([(1,)], 300)


@pytest.mark.parametrize("job", ["create", "migrate"])
def test_many_can_make_or_migrate_the_tables_at_once(connect, postgres_url, monkeypatch, job):
    from hercules_trio._store import postgres_connection

    if job == "migrate":
        connect().thing.close()
        later = [*postgres_connection.MIGRATIONS, ["ALTER TABLE hercules_runs ADD later integer"]]
        monkeypatch.setattr(postgres_connection, "MIGRATIONS", later)
    together = threading.Barrier(8)

    def use(number):
        together.wait()
        with connect() as database, database.transaction(writes=True):
            database.create(Claim(str(number), "owner", 1), "key", None)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(8)))
    assert sql(postgres_url, "SELECT version FROM hercules_format") == [
        (len(postgres_connection.MIGRATIONS),)
    ]
    assert sql(postgres_url, "SELECT count(*) FROM hercules_runs") == [(8,)]


async def test_its_tables_stand_beside_others_and_each_schema_is_a_store(postgres_url):
    sql(postgres_url, "CREATE TABLE runs (mine text); CREATE SCHEMA other")
    other = Store(f"{postgres_url}?options=-csearch_path%3Dother")
    async with Agent(ScriptedModel(["ok"]), store=other) as agent:
        await agent.handle("go")
    assert (len(await other.runs()), await Store(postgres_url).runs()) == (1, [])
    assert sql(postgres_url, "TABLE runs") == []


async def test_a_newer_format_is_refused_and_left_untouched(postgres_url):
    async with Agent(ScriptedModel(["ok"]), store=Store(postgres_url)) as agent:
        sql(postgres_url, "UPDATE hercules_format SET version = 99")
        assert "format version 99" in (await agent.handle("go")).error.message
    with pytest.raises(ConfigError, match=r"cannot open .* format version 99.* upgrade"):
        await Store(postgres_url).runs()
    assert sql(
        postgres_url, "SELECT version, (SELECT count(*) FROM hercules_runs) FROM hercules_format"
    ) == [(99, 0)]


async def test_a_database_that_cannot_hold_any_text_is_refused(postgres):
    url = new_database(postgres, "ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(ConfigError, match="encoding is LATIN1"):
        await Store(url).runs()


async def test_leases_and_periods_go_by_the_databases_clock(connect, postgres_url, monkeypatch):
    with connect() as database, database.transaction(writes=True):
        database.create(Claim("theirs", "owner 1 elsewhere", 1), "key", None)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 400 * 24 * 3600)
    store, monthly = Store(postgres_url), Account("a", max_total_tokens=10**6, period="month")
    async with Agent(ScriptedModel([using(7, 3, text="ok")]), store=store) as agent:
        await agent.handle("go", accounts=[monthly])
        with pytest.raises(RunInUse):
            await agent.handle("go", run_id="theirs")
    query = "SELECT period = to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM'), tokens"
    assert sql(postgres_url, f"{query} FROM hercules_spending") == [(True, 10)]


async def test_a_run_goes_through_a_restart_of_the_database(postgres, postgres_url):
    @tool
    async def restart() -> None:
        """Restart."""
        await trio.to_thread.run_sync(postgres.stop)
        await trio.to_thread.run_sync(postgres.start)

    model = ScriptedModel([call("restart"), "Still here."])
    async with Agent(model, [restart], store=Store(postgres_url)) as agent:
        result = await agent.handle("go", run_id="r")
    assert (result.stop_reason, await Store(postgres_url).result("r")) == ("answered", result)


async def test_a_long_outage_stops_a_run_which_then_goes_on(postgres, postgres_url):
    @tool
    async def stop() -> str:
        """Stop."""
        await trio.to_thread.run_sync(postgres.stop)
        return "stopped"

    model = ScriptedModel([call("stop"), "Back."])
    async with Agent(model, [stop], store=Store(postgres_url)) as agent:
        try:
            failed = await agent.handle("go", run_id="r")
        finally:
            await trio.to_thread.run_sync(postgres.start)
        result = await agent.resume("r")
    assert (failed.stop_reason, observations(failed)) == ("store_error", ["stopped"])
    assert (result.answer, result.usage.tool_calls) == ("Back.", 1)
    assert postgres.password not in repr(failed)


@pytest.mark.parametrize("fault", ["cut off", "deadlock"])
def test_a_write_that_the_server_undoes_is_done_again(connect, postgres_url, fault):
    tries, together = [], threading.Barrier(2)

    def write(first, second):
        def work(database):
            tries.append(is_first := first not in tries and first)
            database.finish(first, disown=True)
            if is_first:
                together.wait()
                if fault == "cut off":
                    pid = database.account_tables._connection.run("SELECT pg_backend_pid()")[0][0]
                    sql(postgres_url, "SELECT pg_terminate_backend(%s, 5000)", pid)
            database.finish(second, disown=True)

        job = Job(work=work, writes=True, on_done=lambda job: None)
        with connect() as database:
            InlineExecutor(database).submit(job)
        return job.error

    with connect() as database, database.transaction(writes=True):
        for name in "abcd":
            database.create(Claim(name, "owner", 1), "key", None)
    with ThreadPoolExecutor(2) as pool:
        seconds = "ba" if fault == "deadlock" else "cd"
        assert list(pool.map(write, "ab", seconds)) == [None, None]
    assert len(tries) > 2


async def test_many_cancels_at_once_reach_runs_that_are_busy_writing(postgres_url):
    model = ScriptedModel([lambda request: call("add", a=len(request.messages), b=1)])
    options, results = BoundedExecutionOptions(max_iterations=10**6, max_tool_calls=10**6), []

    async def ask(run_id):
        results.append(await agent.handle("go", options, run_id=run_id))

    names, other = [str(number) for number in range(60)], Store(postgres_url)
    agent = Agent(model, [add], store=Store(postgres_url))
    async with agent, other, trio.open_nursery() as nursery:
        for name in names:
            nursery.start_soon(ask, name)
        await until(lambda: sql(postgres_url, BUSY) == [(60,)])
        for name in names:
            nursery.start_soon(other.cancel, name)
    assert [result.stop_reason for result in results] == ["cancelled"] * 60


FREEZER = """
import os, signal, sys
from hercules_trio._store.database import Claim
from hercules_trio._store.postgres import Postgres

database = Postgres(sys.argv[1], "test")
try:
    with database.transaction(writes=True):
        database.row("r")
        database.create(Claim("r", "owner 1 elsewhere", 1), "key", None)
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
except Exception as error:
    print(error)
database.close()
"""


async def test_a_process_frozen_in_a_transaction_holds_nobody_up_for_long(connect, postgres_url):
    with python(FREEZER, postgres_url) as frozen:
        try:
            frozen.stdout.readline()
            async with Agent(ScriptedModel(["ok"]), store=Store(postgres_url)) as agent:
                assert (await agent.handle("go", run_id="r")).stop_reason == "answered"
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert "cannot write to the store" in frozen.stdout.read()
    with connect() as database, database.transaction(writes=False):
        assert ownership.status_of(database, database.row("r")) == "finished"


SPENDER = """
import sys, trio
from hercules_trio import *

class Model:
    name, billed = "m", 0

    async def complete(self, request):
        await trio.sleep(0.01)
        used = TokenUsage(100, min(400, request.max_output_tokens))
        self.billed += used.input_tokens + used.output_tokens
        return ModelReply("ok", usage=used)

async def main():
    accounts = [Account(name, max_total_tokens=40_000) for name in sys.argv[2]]
    async with Agent(model, store=Store(sys.argv[1]), accounts=accounts) as agent:
        async def ask():
            while (result := await agent.handle("go")).stop_reason == "answered":
                pass
            assert result.stop_reason == "account_exhausted", result
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(ask)

model = Model()
trio.run(main)
print(model.billed)
"""


async def test_processes_share_accounts_and_never_overshoot(postgres_url):
    spenders = [python(SPENDER, postgres_url, names) for names in ("ab", "ba", "ab")]
    billed = sum(int(spender.communicate()[0]) for spender in spenders)
    spent = await Store(postgres_url).spent(Account("a", max_total_tokens=1))
    assert 38_000 < billed == spent.total_tokens <= 40_000


def test_the_commands_use_it_and_never_show_its_password(
    postgres, postgres_url, provider, tmp_path
):
    from tests.support.provider import completion, tool_call

    server = provider(completion(None, tool_call("shell", {"command": "env"})), completion("Done."))
    (tmp_path / "hercules.toml").write_text(
        '[agent]\ntools = ["shell"]\nneeds_approval = ["shell"]\nshell_pass_env = ["DB"]\n'
        f'[model]\nname = "m"\nbase_url = "{server.url}"\n[store]\nurl_env = "DB"\n'
    )
    wrong = postgres_url.replace(postgres.password, "short")
    done = [
        command_line(*words, cwd=tmp_path, env=os.environ | {"DB": postgres_url})
        for words in (
            ["check"],
            ["run", "go", "--run-id", "r", "--store", postgres_url],
            ["resume", "r", "--approve", "all", "--json", "-v"],
            ["runs"],
            ["runs", "--store", wrong],
        )
    ]
    assert [one.returncode for one in done] == [0, 4, 0, 0, 2]
    shown = f"postgresql://hercules@127.0.0.1:{postgres.port}/"
    assert shown in done[0].stdout and shown in done[1].stderr and "finished" in done[3].stdout
    assert "password authentication failed" in done[4].stderr and "short" not in done[4].stderr
    assert postgres.password not in repr([(d.stdout, d.stderr) for d in done]) + repr(server.bodies)
    assert not (tmp_path / ".hercules").exists()


def through(port, url):
    parts = urlsplit(url)
    return url.replace(f"{parts.hostname}:{parts.port}", f"127.0.0.1:{port}")


@contextmanager
def slow_network(url, bits_a_second):
    """Yields a URL for the same database, throttled to that speed in each direction."""
    server = urlsplit(url)

    def carry(source, sink):
        with suppress(OSError):
            while data := source.recv(16384):
                time.sleep(len(data) * 8 / bits_a_second)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(near):
        with near, socket.create_connection((server.hostname, server.port)) as far:
            back = threading.Thread(target=carry, args=(far, near), daemon=True)
            back.start()
            carry(near, far)
            back.join()

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield through(listener.getsockname()[1], url)
        listener.shutdown(socket.SHUT_RDWR)


async def test_a_large_attachment_crosses_a_slow_network_and_holds_up_nobody(postgres_url):
    picture = Attachment(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(17 * 10**6), "image/png")
    text, neighbours = "A long request. " * 2**16, []

    async def neighbour():
        async with Agent(ScriptedModel(["Hi."]), store=Store(postgres_url)) as other:
            while True:
                quick = BoundedExecutionOptions(timeout_seconds=4)
                neighbours.append((await other.handle("Hi.", quick)).stop_reason)
                await trio.sleep(0.2)

    with slow_network(postgres_url, 20e6) as url:
        async with Agent(ScriptedModel(["A cat."]), store=Store(url)) as agent:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(neighbour)
                result = await agent.handle(text, attachments=[picture], run_id="run")
                nursery.cancel_scope.cancel()
            assert (result.stop_reason, result.error) == ("answered", None)
            assert (await agent.resume("run")).messages == result.messages
    assert set(neighbours) == {"answered"}
    assert sql(postgres_url, "SELECT count(*) FROM pg_largeobject_metadata") == [(0,)]


@pytest.fixture
def pooled_url(postgres_url):
    """The same database behind PgBouncer, with one connection that all transactions share."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        lacking("the program `pgbouncer` is not installed")
    server = urlsplit(postgres_url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    login = f"user={server.username}" + (f" password={server.password}" if server.password else "")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        (settings := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host={server.hostname} port={server.port} {login}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, settings], user=user, stderr=subprocess.PIPE) as pooler:
            try:
                assert any(b"process up" in line for line in pooler.stderr)
                yield through(port, postgres_url)
            finally:
                pooler.kill()


async def test_agents_share_a_pooler_in_transaction_mode(pooled_url):
    note, answers = Attachment(b"a note " * 2**16, "text/plain"), []

    async def work():
        account = Account("shared", max_total_tokens=10**9)
        store = Store(pooled_url)
        async with Agent(ScriptedModel(ADDING), [add], store=store, accounts=[account]) as agent:
            for _ in range(8):
                result = await agent.handle("go", attachments=[note])
                answers.append((await store.result(result.run_id)).answer)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(work)
    assert answers == ["It is 3."] * 24
