"""The `replay` command."""

import json

import msgspec
import pytest

from hercules_trio import Store, sync
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import calculator
from tests.cli.projects import project
from tests.support.commands import command_line
from tests.support.provider import completion, failure, tool_call

KEY = "sk-replay-0a1b2c3d4e5f6a7b"


def model(body):
    """It makes another call, and gives another answer, if its instructions say so."""
    is_new = "NEW" in body["messages"][0]["content"]
    if body["messages"][-1]["role"] != "tool":
        return completion(None, tool_call("calculator", {"expression": "7" if is_new else "6*7"}))
    return completion(f"No\x1b[2J\nr: unchanged {KEY}" if is_new else "42.")


@pytest.fixture
def stored(tmp_path):
    """The conversations a, b and c, of which a has the first and the last turn."""
    script = ScriptedModel([call("calculator", expression="6*7"), "42."])
    (tmp_path / ".hercules").mkdir()
    with sync.Agent(script, [calculator], store=Store(tmp_path / ".hercules/runs.db")) as agent:
        for run_id in ("a1", "b1", "c1", "a2"):
            result = agent.handle("Sum?", run_id=run_id, conversation=run_id[0])
    (tmp_path / "a2.json").write_bytes(msgspec.json.encode(result))


def test_it_prints_what_changed_as_plain_text(stored, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAY_KEY", KEY)
    command = project(tmp_path, provider(model))
    flags = "--instructions", "NEW", "--api-key-env", "REPLAY_KEY", "--fail-on-change", "calls"
    done = command("replay", "-", "a2.json", *flags, input='{"run_id": "b1"}\n')
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (3, "")
    assert lines[0].startswith("b1: changed answer, calls (tokens ")
    assert lines[1:7] == [
        "  request: Sum?",
        "  calls: 0 made again, 1 missing, 1 new",
        '    - calculator {"expression": "6*7"}',
        '    + calculator {"expression": "7"}',
        "  answer:",
        "    - 42.",
    ]
    assert lines[8].startswith("    + r: unchanged ")
    assert lines[-1].startswith("2 runs: 0 unchanged, 2 changed (answer 2, calls 2); tokens ")
    assert KEY not in done.stdout
    assert "\x1b" not in done.stdout


def test_the_latest_conversations_as_json_and_bad_ids(stored, provider, tmp_path):
    command = project(tmp_path, server := provider(model))
    refused = command("replay", "a1", "a3")
    assert (refused.returncode, refused.stdout, server.bodies) == (2, "", [])
    done = command("replay", "--last", "2", "--json", "--fail-on-change", "any")
    found = [(it["id"], it["changed"]) for it in map(json.loads, done.stdout.splitlines())]
    assert (done.returncode, found) == (0, [("a1", []), ("c1", []), ("a2", [])])
    assert done.stderr.startswith("3 runs: 3 unchanged, 0 changed")


def test_saved_flags_fill_in_only_what_the_configuration_leaves_out(provider, tmp_path):
    old, new = provider(model), provider(failure(401, "no"))
    flags = "--base-url", old.url, "--model", "m", "--instructions", "OLD"
    command_line("run", "Sum?", "--run-id", "r", *flags, cwd=tmp_path, input="")
    (tmp_path / "hercules.toml").write_text('[agent]\ninstructions = "NEW"')
    done = command_line("replay", "r", cwd=tmp_path)
    assert (done.returncode, done.stdout[:10], len(old.bodies)) == (0, "r: changed", 4)
    assert "in place of the --instructions that 1 run began with" in done.stderr

    done = project(tmp_path, new)("replay", "r")
    assert (done.returncode, len(old.bodies)) == (1, 4)
    assert done.stdout.startswith("r: failed with model_error")
    assert new.bodies[0]["messages"][0]["content"].startswith("OLD")


def test_it_stops_at_the_cap_of_an_account(stored, provider, tmp_path):
    command = project(tmp_path, server := provider(model), "[accounts.all]\nmax_total_tokens = 5")
    done = command("replay", "--last", "9", "--concurrency", "1")
    assert (done.returncode, server.bodies) == (3, [])
    assert "1 failed, 3 not replayed" in done.stdout
