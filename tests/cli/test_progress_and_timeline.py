"""Live progress on a real terminal, and the timeline of a saved result."""

import contextlib
import json
import os
import pty
import re
import subprocess
from xml.etree import ElementTree

import msgspec
import pytest

from hercules_trio import Agent, Store
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import after, agent_of, busy, nap
from tests.support.commands import COMMAND, command_line
from tests.support.provider import Reply, completion, delta, sse, tool_call

HOSTILE = "\x1b]0;title\x07\x9b2J[bold]"


def on_a_terminal(server, folder, *flags, command=("run", "go"), **environment):
    master, slave = pty.openpty()
    arguments = [*command, "--base-url", server.url, "--model", "m", *flags]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "", **environment}
    screen = b""
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=folder, stdout=slave, stderr=slave, env=environment
    ):
        os.close(slave)
        with contextlib.suppress(OSError):
            while chunk := os.read(master, 65536):
                screen += chunk
    os.close(master)
    return screen.decode()


def test_a_terminal_shows_steps_text_and_budgets_but_no_foreign_escape(provider, tmp_path):
    (tmp_path / "mine.py").write_text("def echo(text: str):\n    print(text)\n    return text\n")
    server = provider(
        completion(None, tool_call("echo", {"text": HOSTILE})),
        Reply(sse(delta(content=f"So far {HOSTILE}")), ending="hang"),
    )
    screen = on_a_terminal(server, tmp_path, "--tool", "mine:echo", "--timeout", "1.5")
    assert "\x1b]" not in screen and "\x9b" not in screen and "\x07" not in screen
    assert "\x1b[32m" in screen
    plain = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen)
    assert re.search(r"tool echo .* → \\x1b\]0;title\\x07\\x9b2J\[bold\]", plain)
    assert re.search(
        r"\nSo far .*\nseconds .* of 1.5\r\nrounds .* 1 of 3\r\ntool calls .* 1 of 32", plain
    )
    assert "model m (timeout)" in plain


def test_a_compaction_has_its_place_among_the_steps(provider, tmp_path):
    history = [{"role": role, "content": "word " * 200} for role in ("user", "assistant") * 5]
    (tmp_path / "chat.json").write_text(json.dumps(history))
    server, flags = provider(completion("hi")), ("--history", "chat.json")
    screen = on_a_terminal(server, tmp_path, *flags, "--context-tokens", "2000", NO_COLOR="1")
    plain = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen)
    assert re.search(r"✓.* summary by m.*\n≡ +context summarized: .* tokens\r\n✓.* model m", plain)


def test_no_color_and_no_progress(provider, tmp_path):
    server = provider(completion("hi"))
    screen = on_a_terminal(server, tmp_path, NO_COLOR="1")
    assert "model m" in screen
    assert not re.search(r"\x1b\[(\d+;)*[349]\d", screen)
    assert on_a_terminal(server, tmp_path, "--no-progress") == "hi\r\n"


def test_the_budgets_of_a_resumed_run_count_all_of_it(provider, tmp_path):
    (tmp_path / "hercules.toml").write_text(
        '[agent]\ntools = ["delegate", "calculator"]\nneeds_approval = ["calculator"]\n'
    )
    server = provider(
        completion(None, tool_call("delegate", {"task": "sum"})),
        completion(None, tool_call("calculator", {"expression": "6 * 7"})),
        completion("42"),
    )
    screen = on_a_terminal(server, tmp_path, "--run-id", "r", NO_COLOR="1")
    assert re.search(r"‖.*tool delegate .* \(paused\)", screen)
    screen = on_a_terminal(server, tmp_path, "--approve", "all", command=("resume", "r"))
    plain = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen)
    assert re.search(r"✓.* tool delegate .*\n✓.*   tool calculator .* → 42", plain)
    assert re.search(r"rounds .* 1 of 3\r\ntool calls .* 2 of 32\r\ntokens +60\r\n42\r\n$", plain)


def shown(result, folder, *flags):
    (folder / "r.json").write_bytes(msgspec.json.encode(result))
    done = command_line("show", "r.json", *flags, cwd=folder, env={**os.environ, "COLUMNS": "97"})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


async def test_the_timeline_of_a_timeout(autojump_clock, tmp_path):
    helper = agent_of([call("nap", seconds=1), call("nap", seconds=99)]).as_tool("helper")
    agent = agent_of([call("helper", task="x")], helper)
    result = await agent.handle(f"<go> {HOSTILE}", Options(timeout_seconds=4))
    text = shown(result, tmp_path, "--svg", "r.svg")
    naps = [line[32:] for line in text.splitlines() if line.startswith("  tool nap")]
    assert naps == [
        "█" * 10 + " " * 30 + "│   1.00 s",
        " " * 10 + "▒" * 30 + "│   3.00 s ◀ cut off",
    ]
    assert "raise timeout_seconds from 4 (--timeout, or max_wall_clock_timeout_seconds" in text
    assert "\x1b" not in text
    picture = "".join(ElementTree.parse(tmp_path / "r.svg").getroot().itertext()).replace(
        "\xa0", " "
    )
    assert "<go>" in picture and "cut off" in picture


async def test_the_timeline_of_another_limit(tmp_path):
    text = shown(await agent_of([busy], max_tool_iterations=1).handle("[urgent] go"), tmp_path)
    assert text.startswith("[urgent] go\n")
    assert "1 call ◀ not run" in text
    assert "… deadline 120 s" in text
    assert "raise max_iterations from 1 (--max-iterations" in text


async def test_the_timeline_of_a_pause_in_a_sub_agent(autojump_clock, tmp_path):
    helper = agent_of([after(1, call("nap", seconds=2)), "rested"]).as_tool("helper")
    model = ScriptedModel([call("helper", task="x"), after(1, "done")])
    async with Agent(model, [helper], store=Store(":memory:"), needs_approval=[nap.name]) as agent:
        paused = await agent.handle("go", Options(timeout_seconds=4.0001))
        result = await agent.resume(paused.run_id, {paused.pending[0].id: True})
    text = shown(paused, tmp_path)
    assert re.search(
        r"tool helper .* ◀ paused\n(.*\n){3}tool nap .* 1 call ◀ pending\n\nPaused", text
    )

    result.breaks[0] = msgspec.structs.replace(result.breaks[0], seconds=9000)
    lines = shown(result, tmp_path).splitlines()
    at = lines.index(f"{'paused for approval':<42}{'◆':<30}│    2.5 h ◀ then resumed")
    assert lines[at - 2].startswith("  model") and lines[at + 1].startswith("  tool nap")
    assert lines[at + 1][32:] == " " * 10 + "█" * 20 + " " * 10 + "│   2.00 s"
    assert "Resumed 1 time. The 2.5 h of waiting did not count against the deadline." in lines


@pytest.mark.parametrize("content", ["", "[1]", '{"version": 1}', '{"version": 9}'])
def test_what_is_no_result_is_refused_in_one_line(tmp_path, content):
    (tmp_path / "r.json").write_text(content)
    done = command_line("show", "r.json", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), "r.json" in done.stderr) == (2, 1, True)
