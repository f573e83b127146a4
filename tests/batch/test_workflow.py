"""A pilot, several outputs, a retry and a score, from each kind of program and as a command."""

import asyncio
import json
import threading

import pytest

from hercules_trio import (
    Agent,
    BoundedExecutionOptions,
    ConfigError,
    Skill,
    Store,
    aio,
    sync,
    tool,
)
from hercules_trio.batch import run_batch
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import echo
from tests.support.commands import command_line
from tests.support.provider import completion
from tests.support.workbooks import workbook

ONE_ROUND, MANY_ROUNDS = (BoundedExecutionOptions(max_iterations=n) for n in (1, 9))


class Desk:
    """A row such as `pay 2` makes the model call that tool twice, and any other is repeated."""

    def __init__(self, folder):
        self.folder, self.asked, self.done = folder, [], []

    def _step(self, request):
        text = request.messages[0].content
        self.asked.append(text)
        name, _, times = text.partition(" ")
        made = sum(it.role == "tool" and not it.is_error for it in request.messages)
        if times.isdigit() and made < int(times):
            return call(name, n=made) if request.tools_enabled else "I gave up"
        return request.system if text == "system" else text

    def agent(self, **settings):
        def named(name, **marks):
            return tool(lambda n: self.done.append((name, n)), name=name, **marks)

        tools = [named("pay"), named("look", repeatable=True), named("gate", needs_approval=True)]
        store = Store(self.folder / "runs.db")
        return Agent(ScriptedModel([self._step]), tools, store=store, **settings)

    async def run(self, *rows, out="out.jsonl", agent=None, **settings):
        if rows:
            (self.folder / "in.csv").write_text("\n".join(["text;label", *rows]), "utf-8")
        self.asked.clear()
        outputs = [self.folder / name for name in out.split()]
        source = self.folder / "in.csv"
        return await run_batch(agent or self.agent(), source, outputs, prompt="{text}", **settings)

    def column(self, name):
        lines = (self.folder / "out.jsonl").read_text("utf-8").splitlines()
        return [json.loads(line).get(name) for line in lines]

    def files(self):
        return sorted(it.name for it in self.folder.glob("*out*"))


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


async def test_a_pilot_runs_the_first_rows_and_they_are_not_paid_for_again(desk):
    report = await desk.run("a", "b", "a", "gate 1", limit=2)
    assert (report.rows, report.left_out, report.counts) == (2, 2, {"answered": 2})
    assert desk.column("answer") == sorted(desk.asked) == ["a", "b"]
    await desk.run()
    assert (sorted(desk.asked), desk.files()) == (["a", "gate 1"], ["out.jsonl"])
    # A later pilot leaves the runs of the other rows alone.
    await desk.run(limit=1)
    assert (await desk.run()).counts == {"answered": 3, "paused": 1}
    assert not desk.asked


async def test_more_formats_cost_nothing(desk):
    await desk.run("a", "b")
    await desk.run(out="out.jsonl out.csv out.xlsx")
    assert (desk.asked, desk.files()) == ([], ["out.csv", "out.jsonl", "out.xlsx"])
    assert (desk.folder / "out.csv").read_text("utf-8-sig").splitlines()[2] == "b,,b,answered,true"
    for out, words in [("out.csv out.csv", "only once"), ("out.jsonl in.csv", "the input")]:
        with pytest.raises(ConfigError, match=words):
            await desk.run(out=out)


async def test_a_skill_is_forced_on_every_row(desk):
    agent = desk.agent(skills=[Skill(name="terse", description="", instructions="Be terse.")])
    await desk.run("system", agent=agent, skill="terse")
    assert "Be terse." in desk.column("answer")[0]
    await desk.run(agent=agent)
    assert "Be terse." not in desk.column("answer")[0]
    with pytest.raises(ConfigError, match="terse"):
        await desk.run(agent=agent, skill="tesre")


async def test_a_retry_runs_only_incomplete_rows_and_repeats_no_side_effect(desk):
    first = await desk.run("a", "look 2", "pay 3", "gate 1", options=ONE_ROUND)
    assert first.counts == {"answered": 1, "incomplete": 2, "paused": 1}
    assert (await desk.run(options=MANY_ROUNDS)).counts == first.counts
    assert not desk.asked

    second = await desk.run(options=ONE_ROUND, retry_failed=True)
    assert second.counts == first.counts
    last = await desk.run(options=MANY_ROUNDS, retry_failed=True)
    assert set(desk.asked) == {"look 2", "pay 3"}
    assert last.counts == {"answered": 3, "paused": 1}
    assert [n for name, n in desk.done if name == "pay"] == [0, 1, 2]
    assert [n for name, n in desk.done if name == "look"] == [0, 0, 0, 1]
    assert first.total_tokens < second.total_tokens < last.total_tokens

    for settings in ({}, {"retry_failed": True}):
        assert await desk.run(**settings) == last
        assert (desk.asked, desk.column("answer")[:3]) == ([], ["a", "look 2", "pay 3"])


async def test_a_retry_does_not_repeat_a_skills_handler(desk, caplog):
    async def refund(*_):
        desk.done.append("refund")

    agent = desk.agent(skills=[Skill(name="refund", description="", handler=refund)])
    for retry in (False, True):
        settings = {"skill": "refund", "options": ONE_ROUND, "retry_failed": retry}
        assert (await desk.run("look 2", agent=agent, **settings)).counts == {"incomplete": 1}
    assert desk.done == ["refund", ("look", 0)]
    assert "1 incomplete row will not run again" in caplog.text


async def test_a_number_cell_is_compared_by_what_it_holds(desk):
    def fill(book, sheet):
        sheet.write_column("B2", [1234, 1234], book.add_format({"num_format": "#,##0"}))

    source = desk.folder / "in.xlsx"
    source.write_bytes(workbook([["text", "label"], ["1234"], ["1.234"]], fill=fill))
    out, expect = desk.folder / "out.jsonl", {"answer": "label"}
    await run_batch(desk.agent(), source, out, prompt="{text}", expect=expect)
    assert desk.column("correct") == [True, False]


async def test_a_retry_that_pauses_is_continued_by_a_later_attempt(desk):
    await desk.run("pay 2", options=ONE_ROUND)
    await desk.run(retry_failed=True, agent=desk.agent(needs_approval=["pay"]))
    assert (await desk.run(retry_failed=True)).counts == {"paused": 1}
    [run_id], [[pending]] = desk.column("run_id"), desk.column("pending")
    async with desk.agent() as agent:
        await agent.resume(run_id, {pending["id"]: True})
    assert (await desk.run()).counts == {"answered": 1}
    assert desk.done == [("pay", 0), ("pay", 1)]


async def test_the_score_its_interval_and_the_commonest_mistakes(desk):
    rows = ["Yes.; yes", *["no;yes"] * 2, "007;7", "1,200;1200.0", "a;", "pay 9;pay 9", "gate 1;x"]
    score = (await desk.run(*rows, expect={"answer": "Label"})).score
    assert desk.column("correct") == [True, False, False, False, True, None, False, None]
    assert (score.correct, score.scored) == (2, 6)
    assert (score.low, score.high) == pytest.approx((0.0968, 0.7000), abs=1e-4)
    assert [(it.expected, it.given, it.count) for it in score.mistakes] == [
        ("yes", "no", 2),
        ("7", "007", 1),
        ("pay 9", "(incomplete)", 1),
    ]


@pytest.mark.parametrize(
    ("value", "right", "wrong"),
    [
        (True, ["TRUE", "yes", "1"], ["false", "2"]),
        (1234.5, ["1234.50", "1,234.5", "1.234,5"], ["1234", "12345"]),
        (3, ["3.0", " 3 "], ["three", "30"]),
        (None, ["null"], ["0"]),
        (["a", "b"], ["B, a", '["A","b"]'], ["a", "a, a", '["b","a"]']),
        ([1.0, 2], ["2, 1", "[1,2]"], ["1, 3"]),
        (-0.5, ["-.5", "\N{MINUS SIGN}0,500"], ["0.5", "-"]),
        (500, ["500,0"], ["0,500"]),
        (1234567, ["1 234 567", "1 234 567,0"], ["12 34567"]),
        ("2026-03-04", ["2026-03-04 00:00:00"], ["2026-03-04 00:00:01"]),
    ],
)
async def test_a_typed_field_is_compared_by_its_type(desk, value, right, wrong):
    rows = [f"{json.dumps({'it': value})};{label}" for label in right + wrong]
    await desk.run(*rows, output_type={"properties": {"it": {}}}, expect={"it": "label"})
    assert desk.column("correct") == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"expect": {"answer": "lable"}}, "no column 'lable'.*label"),
        ({"expect": {"mood": "label"}}, "without --schema"),
        ({"expect": {"mod": "label"}, "output_type": {"properties": {"mood": {}}}}, "'mod'.*mood"),
        ({"expect": {"answer": "label"}, "limit": 1}, "no row to be run has a value"),
        ({"expect": ["answer=label"]}, "maps fields to columns"),
        ({"limit": 0}, "1 or more"),
        ({"sheet": "One"}, "this file is text"),
    ],
)
async def test_a_mistake_costs_nothing(desk, settings, words):
    with pytest.raises(ConfigError, match=words):
        await desk.run("a;", "b;b", **settings)
    assert (desk.asked, desk.files()) == ([], [])


async def test_a_whole_request_may_have_its_label(desk):
    (source := desk.folder / "in.jsonl").write_text('{"input": "5", "label": 5}\n')
    report = await run_batch(desk.agent(), source, desk.folder / "o", expect={"answer": "label"})
    assert report.score.fraction == 1


def test_from_asyncio_and_from_plain_code(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\na\nb\n")
    threads = set()

    def note(_):
        threads.add(threading.current_thread())

    async def on_the_loop() -> str:
        await asyncio.sleep(0)
        return "done"

    def settings(kind, *tools):
        model = ScriptedModel([*(call(it.__name__) for it in tools), echo])
        agent, out = kind(model, tools, store=Store(tmp_path / "runs.db")), kind.__module__
        return {"agent": agent, "source": source, "out": tmp_path / out, "prompt": "{text}"}

    callbacks = {"on_progress": note, "on_event": note}
    reports = [
        asyncio.run(run_batch(**settings(aio.Agent, on_the_loop), **callbacks)),
        run_batch(**settings(sync.Agent), **callbacks),
    ]
    assert [it.counts for it in reports] == [{"answered": 2}] * 2
    assert threads == {threading.current_thread()}
    assert '"answer":"done"' in (tmp_path / "hercules_trio.aio").read_text()


def test_the_command_pilots_scores_and_fails_below_the_minimum(provider, tmp_path):
    server = provider(*[completion("good")] * 4)
    (tmp_path / "in.csv").write_text("text,label\na,good\nb,good\nc,bad\x1b[2J\nd,good\n")
    command = ["batch", "in.csv", "--prompt", "{text}", "--base-url", server.url, "--model", "m"]
    command += ["--out", "out.xlsx", "--out", "out.csv", "--expect", "answer=label"]
    pilot = command_line(*command, "--limit", 2, "--min-score", 0.9, cwd=tmp_path)
    assert pilot.returncode == 0, pilot.stderr
    assert "add the other 2, and pay only for those: at this rate, 30 tokens." in pilot.stderr
    whole = command_line(*command, "--min-score", 0.9, cwd=tmp_path)
    assert (whole.returncode, len(server.bodies)) == (3, 4)
    assert whole.stderr.splitlines()[-5:-2] == [
        "Wrote 4 rows to out.xlsx and out.csv: 4 answered; 60 tokens.",
        "Score: 3 of 4 correct, 75.0% (95% interval 30.1% to 95.4%).",
        "The commonest mistakes:",
    ]
    assert "\x1b" not in whole.stderr
    assert command_line(*command, "--min-score", 90, cwd=tmp_path).returncode == 2
