"""`run_batch`: its output, continuing a batch, stopping early, and the timeouts of rows."""

import csv
import json
import os
from dataclasses import dataclass

import pytest
import trio

from hercules_trio import (
    Agent,
    BoundedExecutionOptions,
    ConfigError,
    ModelError,
    Prices,
    RunInUse,
    Skill,
    Store,
    tool,
)
from hercules_trio.batch import run_batch
from hercules_trio.models import LocalModel, OpenAIModel, TextToolsModel
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import add, using
from tests.support.provider import completion


@tool(needs_approval=True)
async def pay(what: str) -> str:
    """Pay."""
    return "paid"


class Job:
    """A batch with its own store and files. Its model records each prompt, then calls `reply`."""

    def __init__(self, folder):
        self.store = Store(":memory:")
        self.source, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.asked, self.reports = [], []
        self.reply = self.shout

    async def shout(self, text):
        return text.upper()

    async def _step(self, request):
        if request.turn and request.messages[-1].content.startswith("paid"):
            return "done"
        self.asked.append(text := request.messages[-1].content)
        return call("pay", what=text) if text.startswith("pay") else await self.reply(text)

    def agent(self, *, name="m", most=None, prices=None, **settings):
        model = ScriptedModel([self._step], name=name, prices=prices)
        model.max_concurrency = most
        return Agent(model, [pay], store=self.store, **settings)

    def write(self, *rows):
        lines = (json.dumps(row if isinstance(row, dict) else {"input": row}) for row in rows)
        self.source.write_text("\n".join(lines), "utf-8")

    async def run(self, *rows, agent=None, **settings):
        if rows:
            self.write(*rows)
        self.asked.clear()
        settings.setdefault("on_progress", self.reports.append)
        return await run_batch(agent or self.agent(), self.source, self.out, **settings)

    async def approve(self, record):
        async with self.agent() as agent:
            return await agent.resume(record["run_id"], {record["pending"][0]["id"]: True})

    def records(self):
        return [json.loads(line) for line in self.out.read_text("utf-8").splitlines()]

    def column(self, name):
        return [record.get(name) for record in self.records()]

    def table(self, **dialect):
        with self.out.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file, **dialect))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def no_threads(monkeypatch):
    """Run thread work inline, since the virtual clock would jump ahead while a thread works."""

    async def in_place(function, *arguments, **unused):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", in_place)


def numbered(count):
    return [f"row {number}" for number in range(count)]


async def test_records_are_in_input_order_whenever_rows_end(job, autojump_clock, no_threads):
    async def reply(text):
        await trio.sleep(5 - len(text))
        return using(10, 2, text=f"{text}\u2028\x9b")

    job.reply = reply
    report = await job.run("a", {"id": "x", "input": "bb"}, {"input": 7}, {"id": 9, "input": "ccc"})
    first, _, bad, _ = job.records()
    assert list(first) == ["id", "run_id", "answer", "stop_reason", "complete", "output", "usage"]
    assert job.column("id") == [1, "x", 3, 9]
    assert job.column("answer") == ["a\u2028\x9b", "bb\u2028\x9b", None, "ccc\u2028\x9b"]
    assert job.out.read_bytes().isascii()
    assert (list(bad), bad["line"]) == (["id", "line", "error"], 3)
    assert (report.counts, report.total_tokens) == ({"answered": 3, "error": 1}, 36)
    assert [it.left for it in job.reports] == [3, 2, 1, 0, 0]
    assert (await job.store.result(first["run_id"])).answer == first["answer"]
    assert sorted(os.listdir(job.out.parent)) == ["in.jsonl", "out.jsonl"]


async def test_going_on_runs_only_new_and_edited_rows(job):
    await job.run(*numbered(250), "same", "same")
    assert len(job.asked) == len(set(job.column("run_id"))) == 252
    written = job.out.read_bytes()
    job.out.unlink()
    await job.run()
    assert (job.asked, job.out.read_bytes()) == ([], written)
    await job.run("new", "same", "edited", *numbered(250)[1:], "same", "same")
    assert sorted(job.asked) == ["edited", "new", "same"]


async def test_a_batch_is_known_by_its_output_under_any_name(job, tmp_path, monkeypatch):
    await job.run("a")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    for job.out, asked in (("./out.jsonl", []), ("link.jsonl", []), ("other.jsonl", ["a"])):
        await job.run()
        assert job.asked == asked
    assert (tmp_path / "link.jsonl").is_symlink()


async def test_an_edited_row_cancels_its_run_and_can_be_changed_back(job):
    report = await job.run("pay 1", "pay 2")
    old, kept = job.records()
    assert report.paused == (old["run_id"], kept["run_id"])
    await job.run("pay 10", "pay 2")
    assert job.asked == ["pay 10"]
    with pytest.raises(ConfigError, match="was cancelled"):
        await job.approve(old)
    assert (await job.approve(kept)).answer == "done"

    for asked in (["pay 1"], []):
        await job.run("pay 1", "pay 2")
        assert (job.asked, job.column("stop_reason")) == (asked, ["paused", "answered"])
    assert [run.run_id for run in await job.store.runs("paused")] == job.column("run_id")[:1]


async def test_an_interrupted_run_is_cancelled_with_its_row(job):
    job.reply = failing(ModelError("no"), lambda text: text == "a")
    await job.run("a")
    assert len(await job.store.runs("interrupted")) == 1
    await job.run("b")
    assert await job.store.runs("interrupted") == []


async def test_the_runs_of_others_are_left_alone(job):
    async with job.agent() as agent:
        await agent.handle("pay 0", run_id="mine")
    await job.run("pay 1")
    job.out = job.out.with_name("second.jsonl")
    await job.run("a")
    await job.run("b")
    assert len(await job.store.runs("paused")) == 2


async def test_a_row_that_was_cancelled_on_purpose_stays_so(job):
    await job.run("pay 1")
    await job.store.cancel(*job.column("run_id"))
    assert ((await job.run()).counts, job.asked) == ({"cancelled": 1}, [])


async def test_after_a_restart_the_batch_goes_on_from_the_restart(job):
    await job.run("a", "pay 1", "b", "c")
    with trio.CancelScope() as scope:
        await job.run(
            restart=True, concurrency=1, on_progress=lambda it: it.counts and scope.cancel()
        )
    assert job.asked == ["a"]
    assert await job.store.runs("paused") == []
    await job.run()
    assert sorted(job.asked) == ["b", "c", "pay 1"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "other"}, "the model or its settings have changed since 2 rows ran"),
        ({"instructions": "Be brief."}, "the instructions have changed since 2 rows ran"),
        ({"skills": [Skill("s", instructions="Be brief.")]}, "the instructions have changed"),
    ],
)
async def test_a_changed_agent_is_refused_until_the_user_chooses(job, change, words):
    await job.run("a", "b")
    before = job.out.read_bytes()
    with pytest.raises(ConfigError, match=f"{words}.*--restart.*--keep-answers"):
        await job.run("a", "b", "c", agent=job.agent(**change))
    assert (job.asked, job.out.read_bytes()) == ([], before)
    await job.run(agent=job.agent(**change), keep_answers=True)
    assert job.asked == ["c"]
    await job.run(agent=job.agent(**change), restart=True)
    assert len(job.asked) == 3
    await job.run(agent=job.agent(**change))
    assert job.asked == []


async def test_cancelling_writes_the_file_and_keeps_what_was_answered(job):
    await job.run("old")

    async def reply(text):
        if text == "slow":
            scope.cancel()
            await trio.sleep_forever()
        return text

    job.reply = reply
    with trio.CancelScope() as scope:
        await job.run("a", "slow", "b", "old", concurrency=1)
    assert job.column("stop_reason") == ["answered", "cancelled", "cancelled", "answered"]
    assert [usage["model_calls"] for usage in job.column("usage")] == [1, 1, 0, 1]
    assert (job.reports[-1].stopped_by, job.reports[-1].not_started) == ("cancelled", 1)
    job.reply = job.shout
    assert (await job.run()).counts == {"answered": 4}
    assert sorted(job.asked) == ["b", "slow"]


def failing(error, when=lambda text: True):
    async def reply(text):
        if when(text):
            raise error
        return text

    return reply


@pytest.mark.parametrize(
    ("kind", "most_calls"),
    [("auth", 4), ("quota", 4), ("not_found", 4), ("connection", 17), ("bad_request", 17)],
)
async def test_a_failure_that_every_row_would_have_stops_the_batch(job, kind, most_calls):
    job.reply = failing(ModelError("no good", kind=kind))
    report = await job.run(*numbered(100), concurrency=4)
    assert len(job.asked) <= most_calls
    assert (report.stopped_by, report.not_started) == ("model_error", 100 - len(job.asked))
    assert "no good" in report.error
    assert job.column("stop_reason") == ["model_error"] * 100
    job.reply = job.shout
    assert (await job.run()).counts == {"answered": 100}


@pytest.mark.parametrize(
    "error",
    [
        ModelError("too long", kind="context_overflow"),
        ModelError("too large for a minute's tokens", kind="quota", status=413),
        ModelError("your input was flagged", kind="auth", status=403),
    ],
    ids=str,
)
async def test_the_failures_of_single_rows_stop_nothing(job, error):
    job.reply = failing(error, lambda text: text != "last")
    report = await job.run(*numbered(40), "last", concurrency=2)
    assert (report.counts, report.stopped_by) == ({"model_error": 40, "answered": 1}, None)


async def test_a_row_that_stops_the_batch_cannot_block_the_rest(job):
    job.reply = failing(ModelError("no", kind="auth"), lambda text: text == "bad")
    assert (await job.run("bad", "a", "b", concurrency=1)).not_started == 2
    assert (await job.run(concurrency=1)).counts == {"answered": 2, "model_error": 1}


@pytest.mark.parametrize(("most", "asked", "width"), [(3, None, 3), (3, 50, 3), (None, None, 8)])
async def test_no_row_waits_for_the_model_on_its_own_clock(
    job, autojump_clock, no_threads, most, asked, width
):
    slots = trio.Semaphore(width)

    async def reply(text):
        async with slots:
            await trio.sleep(1)
        return text

    job.reply, began = reply, trio.current_time()
    options = BoundedExecutionOptions(timeout_seconds=1.5)
    agent = job.agent(most=most)
    report = await job.run(*numbered(48), agent=agent, concurrency=asked, options=options)
    assert report.counts == {"answered": 48}
    assert trio.current_time() - began == pytest.approx(48 / width)


def test_the_built_in_models_say_how_many_calls_they_take():
    remote = OpenAIModel("m", base_url="http://localhost/v1", max_concurrency=5)
    models = LocalModel(), remote, TextToolsModel(remote)
    assert [model.max_concurrency for model in models] == [2, 5, 5]


async def test_a_row_has_its_own_settings_under_those_of_the_batch(job):
    await job.run(
        {"input": "a", "options": {"timeout_seconds": 99, "max_iterations": 1}},
        {"input": "b", "options": {"timeout_seconds": 20}},
        {"input": "c", "skill": "absent"},
        {"input": "[1]", "output_schema": {"type": "array"}},
        options=BoundedExecutionOptions(timeout_seconds=50),
    )
    one, two = [(await job.store.result(it)).limits for it in job.column("run_id")[:2]]
    assert (one.timeout_seconds, one.max_iterations, two.timeout_seconds) == (50, 1, 20)
    assert "absent" in job.records()[2]["error"]
    await job.run()
    assert (job.asked, job.column("output")) == ([], [None, None, None, [1]])


async def test_a_row_that_is_in_use_is_waited_for(job, autojump_clock, no_threads):
    job.reply = failing(ModelError("no"))
    await job.run("a")

    async def reply(text):
        await trio.sleep(30)
        return "by another"

    job.reply = reply
    async with job.agent() as other, trio.open_nursery() as nursery:
        nursery.start_soon(other.resume, *job.column("run_id"))
        await trio.sleep(1)
        await job.run()
    assert (job.asked, job.column("answer")) == ([], ["by another"])


async def test_a_second_batch_on_the_same_output_is_refused(job):
    async def reply(text):
        with pytest.raises(RunInUse, match="another batch is writing"):
            await run_batch(job.agent(), job.source, job.out)
        return "alone"

    job.reply = reply
    await job.run("a")
    assert job.column("answer") == ["alone"]


@pytest.mark.parametrize(
    ("out", "settings", "words"),
    [
        ("in.jsonl", {}, "would replace the input"),
        ("twin.jsonl", {}, "would replace the input"),
        ("absent/out.jsonl", {}, "cannot write .*: No such file"),
        (".", {}, "not a writable file"),
        ("out.ods", {}, "name an .xlsx"),
        ("out.jsonl", {"prompt": "{absent}"}, "no column 'absent'"),
        ("out.jsonl", {"concurrency": 0}, "concurrency must be"),
        ("out.jsonl", {"output_type": {"type": 5}}, "not a JSON Schema"),
        ("out.jsonl", {"options": BoundedExecutionOptions(max_cost_usd=1)}, "needs prices"),
        ("out.jsonl", {"total_cost_usd": 1}, "needs prices"),
        ("out.jsonl", {"total_cost_usd": float("nan")}, "total_cost_usd must be"),
        ("out.jsonl", {"agent": Agent(ScriptedModel(["a"]))}, "needs a store"),
    ],
)
async def test_a_mistake_costs_nothing_and_changes_no_file(job, tmp_path, out, settings, words):
    await job.run("a")
    job.write("b")
    os.link(job.source, tmp_path / "twin.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    job.out = tmp_path / out
    with pytest.raises(ConfigError, match=words):
        await job.run(**settings)
    assert job.asked == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_an_output_that_cannot_be_finished_leaves_the_old_one(job, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    await job.run("a")
    job.out.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(ConfigError, match="No space left"):
            await job.run("a", "b")
    assert job.column("answer") == ["A"]
    await job.run()
    assert (job.asked, job.column("answer")) == ([], ["A", "B"])
    assert job.out.stat().st_mode & 0o777 == 0o600


async def test_an_output_that_the_batch_does_not_go_on_from_is_kept(job, caplog):
    def copies():
        return [path.read_text() for path in sorted(job.out.parent.glob("out.*.jsonl"))]

    expected = ["someone else's file"]
    job.out.write_text(expected[0])
    await job.run("a")
    assert "a copy of it is kept as out.1.jsonl" in caplog.text
    await job.run("a", "b")
    assert copies() == expected
    for rows, settings in ((["another input"], {}), ([], {"restart": True})):
        expected.append(job.out.read_text())
        await job.run(*rows, **settings)
    expected.append(job.out.read_text())
    job.store, job.reply = Store(":memory:"), failing(ModelError("no", kind="auth"))
    await job.run()
    assert copies() == expected


async def test_an_output_is_kept_when_its_answers_have_been_pruned(job):
    await job.run("a", "pay me")
    written = job.out.read_text()
    assert await job.store.prune(0) == 1
    await job.run()
    assert job.out.with_stem("out.1").read_text() == written


async def test_a_copy_that_fails_leaves_no_half(job, monkeypatch):
    def fill_the_disk(source, copy):
        copy.write_text("some")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shutil.copy2", fill_the_disk)
    job.out.write_text("someone else's file")
    with pytest.raises(ConfigError, match="No space left"):
        await job.run("a")
    assert sorted(os.listdir(job.out.parent)) == ["in.jsonl", "out.jsonl"]
    assert (job.asked, job.out.read_text()) == ([], "someone else's file")


async def test_a_server_that_hangs_stops_the_batch_and_costs_no_row(
    job, autojump_clock, no_threads
):
    async def reply(text):
        return text if text == "row 0" else await trio.sleep_forever()

    job.reply = reply
    report = await job.run(*numbered(100), concurrency=4)
    assert (report.stopped_by, report.counts["timeout"] <= 17) == ("model_error", True)
    assert "sent nothing before the timeout" in report.error
    job.reply = job.shout
    assert (await job.run()).counts == {"answered": 100}
    assert (len(job.asked), job.asked[-1] in numbered(18)) == (99, True)
    await job.run()
    assert job.asked == []


async def test_a_row_that_timed_out_after_a_reply_is_finished(job, autojump_clock, no_threads):
    async def reply(text):
        return call("absent") if text == "a" else await trio.sleep_forever()

    job.reply = reply
    for _ in range(2):
        assert (await job.run("a")).counts == {"timeout": 1}
    assert job.asked == []


@dataclass
class Label:
    answer: str
    score: float
    tags: list[str]
    sure: bool | None


async def test_a_table_has_the_inputs_columns_and_the_typed_fields(job):
    async def reply(text):
        return json.dumps({"answer": text, "score": -1.5, "tags": ["é"], "sure": None})

    job.reply, job.out = reply, job.out.with_suffix(".CSV")
    rows = {"id": "007", "text": 'a "b",\nc'}, {"id": "008"}
    for _ in range(2):
        await job.run(*rows, prompt="{text}", output_type=Label)
        header, good, bad = job.table()
        assert (
            " ".join(header) == "id text answer stop_reason complete answer_2 score tags sure error"
        )
        assert good[:2] + good[3:] == [
            *rows[0].values(),
            "answered",
            "true",
            good[1],
            "-1.5",
            '["é"]',
            "",
            "",
        ]
        assert (bad[0], bad[-1][:7], len(bad)) == ("008", "line 2:", len(header))
    assert job.asked == []


async def test_no_cell_of_a_table_is_a_formula(job):
    async def reply(text):
        return json.dumps({"=name": text})

    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " \n=1", "＝1", "-A1"]
    harmless = ["-5", "+1.5e3", "-1,50", "007", "a=b", "a;-5", "nice ;-)", "sad ;-(", "a;-5;b"]
    inner = ["a;=1+1", "a; =1", "a;@SUM(A1)", "a;-2+cmd|x", "a;\t=1", "a;＝1", "a;+A1", "a;-2+3"]
    job.reply, job.out = reply, job.out.with_suffix(".tsv")
    rows = [{"@text": text} for text in risky + harmless + inner]
    await job.run(*rows, prompt="{@text}", output_type={"type": "object"})
    header, *table = job.table(delimiter="\t")
    assert header == ["'@text", "answer", "stop_reason", "complete", "'=name"]
    expected = [f"'{text}" for text in risky] + harmless
    expected += [text.replace(";", ";'") for text in inner]
    assert [row[0] for row in table] == expected
    assert [row[4] for row in table] == [text.replace("'\r", "\\r") for text in expected]


async def test_a_model_cannot_steer_a_terminal_through_a_table(job):
    async def reply(text):
        return "\x1b[2Jhi\0\nthere"

    job.reply, job.out = reply, job.out.with_suffix(".csv")
    await job.run({"text": "a"}, prompt="{text}")
    assert job.table()[1] == ["a", "\\x1b[2Jhi\\x00\nthere", "answered", "true"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
async def test_a_key_in_the_input_is_not_copied_to_the_output(job, suffix):
    key = "sk-pasted-into-a-ticket-0123456789"
    OpenAIModel("m", base_url="http://localhost/v1", api_key=key)
    job.out = job.out.with_suffix(suffix)
    await job.run({"id": key, "text": "a"}, prompt="{text}")
    assert "[redacted]" in job.out.read_text() and key not in job.out.read_text()


async def test_another_schema_is_another_request(job):
    await job.run("1", output_type=int)
    await job.run(output_type=float)
    assert (job.asked, job.column("output")) == (["1"], [1.0])


async def for_a_dollar(text):
    await trio.sleep(1)
    return using(1000, 1, text=text)


# A call reserves a little over $1 at these prices.
PRICES = Prices(input=1000, output=0)


async def test_a_total_holds_over_all_attempts(job, autojump_clock, no_threads, caplog):
    job.reply, agent = for_a_dollar, job.agent(prices=PRICES)
    assert (await job.run("a", "b", agent=agent)).cost_usd == 2
    job.write("a", "b", *numbered(30))
    for total, spent in ((6.9, 6), (6.9, 6), (None, 6), (10.9, 10)):
        report = await job.run(agent=agent, total_cost_usd=total, concurrency=3)
        assert (report.cost_usd, report.counts["answered"]) == (spent, spent)
        assert (report.stopped_by, report.not_started >= 16) == ("account_exhausted", True)
        assert job.column("stop_reason").count("account_exhausted") == 32 - spent
    assert caplog.messages == [
        "the batch keeps its total of $6.9, until --total-cost-usd gives another"
    ]
    report = await job.run(agent=agent, total_cost_usd=40)
    assert (report.cost_usd, report.counts) == (32, {"answered": 32})


async def test_a_run_that_a_row_left_behind_still_counts(job, autojump_clock, no_threads):
    async def hang(text):
        await trio.sleep_forever()

    job.reply, agent = hang, job.agent(prices=Prices(input=1000, output=0))
    first = await job.run("a", agent=agent)
    assert first.counts == {"timeout": 1} and first.cost_usd > 0
    second = await job.run(agent=agent)
    assert (second.cost_usd, second.total_tokens) == (2 * first.cost_usd, 2 * first.total_tokens)
    stopped = await job.run(agent=agent, total_cost_usd=second.cost_usd)
    assert stopped.stopped_by == "account_exhausted"
    assert "has too little left: $0.0000," in job.column("detail")[0]


async def test_a_restart_does_not_refill_the_total(job, autojump_clock, no_threads):
    job.reply, agent = for_a_dollar, job.agent(prices=PRICES)
    await job.run("a", "b", agent=agent, total_cost_usd=3.9)
    await job.run(agent=agent, total_cost_usd=3.9, restart=True)
    assert len(job.asked) == 1


async def test_no_row_times_out_in_the_queue_for_a_total(job, autojump_clock, no_threads):
    async def reply(text):
        await trio.sleep(1)
        return using(10, 1, text=text)

    job.reply, options = reply, BoundedExecutionOptions(timeout_seconds=3)
    report = await job.run(
        *numbered(60),
        agent=job.agent(prices=PRICES),
        options=options,
        total_cost_usd=4,
        concurrency=30,
    )
    assert report.counts == {"answered": 60}


async def test_rows_share_a_total_that_one_call_could_use_up(job, autojump_clock, no_threads):
    async def reply(text):
        await trio.sleep(1)
        return using(10, 1, text=text)

    job.reply, agent = reply, job.agent(prices=Prices(input=1, output=1000))
    began = trio.current_time()
    report = await job.run(*numbered(80), agent=agent, total_cost_usd=2)
    assert report.counts == {"answered": 80}
    # One at a time, they would take 80 s.
    assert trio.current_time() - began < 30


async def test_a_row_that_ran_out_of_rounds_is_counted_apart(job):
    def step(request):
        is_long = request.messages[0].content == "long"
        return call("add", a=request.turn, b=1) if is_long and request.tools_enabled else "So far."

    agent = Agent(ScriptedModel([step]), [add], store=job.store)
    for _ in range(2):
        report = await job.run("short", "long", agent=agent)
        assert report.counts == {"answered": 1, "incomplete": 1}
        assert (job.column("complete"), report.exhausted) == ([True, False], ("max_iterations",))


def copies_of(job):
    return [path.read_bytes() for path in job.out.parent.glob(f"out.[0-9]*{job.out.suffix}")]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
@pytest.mark.parametrize("change", ["a corrected answer", "a note", "another program", "pruning"])
async def test_an_output_that_the_store_cannot_reproduce_is_copied(job, suffix, change):
    job.out, rows = job.out.with_suffix(suffix), [{"text": text} for text in ("first", "second")]
    await job.run(*rows, prompt="{text}")
    data = job.out.read_bytes()
    if change == "a corrected answer":
        data = data.replace(b"FIRST", b"SECOND")
    elif change == "a note":
        data = data.replace(b"}\n", b',"note":"check"}\n').replace(b"\r\n", b",note\r\n")
    elif change == "another program":
        data = data.decode().encode("utf-16")
    else:
        # A run that comes after the second row's run keeps that run from being pruned.
        async with job.agent() as agent:
            await agent.handle("pay", after=(await job.store.runs())[0].run_id)
        assert await job.store.prune(0) == 1
        job.reply = lambda text: job.shout(f"{text} again")
    job.out.write_bytes(data)
    await job.run(prompt="{text}")
    assert copies_of(job) == [data]
    await job.run(prompt="{text}")
    assert copies_of(job) == [data]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
async def test_a_batch_that_only_gets_further_makes_no_copy(job, suffix):
    job.out = job.out.with_suffix(suffix)
    rows = [{"id": text, "answer": text} for text in ("first", "pay 1", "third")]
    await job.run(*rows[:2], {"id": "third"}, prompt="{answer}")
    async with job.agent() as agent:
        [paused] = await job.store.runs("paused")
        await agent.resume(paused.run_id, {paused.pending[0].id: True})
    report = await job.run(
        {"id": "new", "answer": "new"}, *rows[:2], {"id": "third"}, prompt="{answer}"
    )
    assert (report.counts["answered"], copies_of(job)) == (3, [])


def openai_line(**body):
    return {"body": {"messages": [{"role": "user", "content": "hi"}], **body}}


async def test_a_line_that_asks_for_other_settings_than_the_models_is_refused(job, provider):
    server = provider(completion("Hello."))
    model = OpenAIModel("m", base_url=server.url, temperature=0, max_output_tokens=50)
    agent = Agent(model, store=job.store)
    agreeing = openai_line(model="m", temperature=0, max_tokens=50, user="someone")
    others = [openai_line(**it) for it in ({"model": "big"}, {"temperature": 1}, {"seed": 0})]
    with pytest.raises(ConfigError, match=r"no row can be run; line 1: `body.model` is 'big'"):
        await job.run(*others, agent=agent)
    report = await job.run(agreeing, *others, agent=agent)
    assert report.counts == {"answered": 1, "error": 3}
    assert "`body.temperature` is 1, and the batch's model has 0" in job.records()[2]["error"]
    assert [body["temperature"] for body in server.bodies] == [0]


@pytest.mark.parametrize(("line", "configured"), [(1, 0), (1, 1), (None, 1)])
async def test_an_old_answer_does_not_pass_for_one_with_other_settings(
    job, provider, line, configured
):
    def agent(temperature):
        model = OpenAIModel("m", base_url=server.url, temperature=temperature)
        return Agent(model, store=job.store)

    server = provider(completion("Hello."))
    await job.run(openai_line(temperature=0), agent=agent(0))
    with pytest.raises(ConfigError, match="its settings have changed since 1 row ran"):
        await job.run(openai_line(temperature=line), agent=agent(configured))
    assert len(server.bodies) == 1


async def test_a_corrected_field_that_is_named_like_our_column_is_copied(job):
    job.out, settings = job.out.with_suffix(".csv"), {"output_type": {"type": "object"}}
    job.reply = lambda text: answer_with('{"complete": true}')
    await job.run("a", **settings)
    data = job.out.read_bytes().replace(b"true,true", b"true,false")
    job.out.write_bytes(data)
    await job.run(**settings)
    assert copies_of(job) == [data]


async def answer_with(text):
    return text
