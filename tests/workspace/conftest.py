"""A repository, a folder beside it that must stay out of reach, and a model that does as told."""

import functools
import os
import subprocess
import sys

import pytest
import trio

from hercules_trio import Agent, AgentConfig
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import Workspace
from tests.support.agents import observations
from tests.support.servers import lacking

SECRET = "only-for-the-owner"


@functools.cache
def why_no_sandbox():
    try:
        probe = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
        return subprocess.run(probe, capture_output=True, text=True).stderr
    except FileNotFoundError:
        return "it is not installed"


@pytest.fixture
def bubblewrap(monkeypatch):
    if why := why_no_sandbox():
        lacking(f"it needs bubblewrap: {why}")
    # Commands see this Python only if it is on the path.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


@pytest.fixture
def outside(tmp_path):
    return fill(tmp_path / "outside", {"notes.txt": SECRET})


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "repo", {"app.py": "x = 1\n"})


@pytest.fixture
def do(root):
    """Make each call in a round of its own, and return what the model read of each.

    A string is a command.
    """

    def run(*calls, config=None, store=None, **settings):
        script = [call("shell", command=it) if isinstance(it, str) else it for it in calls]
        config = AgentConfig(max_tool_iterations=100, max_tool_calls=100, **config or {})

        async def main():
            model, tools = ScriptedModel([*script, "Done."]), [Workspace(root, **settings)]
            async with Agent(model, tools, config=config, store=store) as agent:
                return await agent.handle("Go.")

        seen = observations(trio.run(main))
        assert len(seen) == len(calls)
        return seen

    return run


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def contents(folder):
    """Everything about a folder that a command could change."""
    return {
        str(it.relative_to(folder)): (it.lstat().st_mode, it.is_file() and it.read_bytes())
        for it in folder.rglob("*")
    }


def git(folder, *words):
    who = ["-c", "user.name=Tests", "-c", "user.email=tests@example.invalid"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["git", *who, *words], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def commit(folder):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "The first commit"]):
        git(folder, *words)


def failed(observation):
    return not observation.endswith("[exit status 0]")
