"""Scripts with tools that run elsewhere, and as people see them: in a terminal and over HTTP."""

import json
import sys
from contextlib import closing

import pytest

from hercules_trio import Agent
from hercules_trio.testing import call
from hercules_trio.tools import MCPServer, run_script
from tests.support.agents import echo
from tests.support.commands import command_line
from tests.support.console import Operator, details_once, with_two_operators
from tests.support.http_server import Shop
from tests.support.provider import completion, tool_call

from .conftest import scripting

SERVER = """
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel

class Stock(BaseModel):
    bolts: int

server = MCPServer("shop")

@server.tool()
def stock() -> Stock:
    return Stock(bolts=6)

@server.tool(name="all-sizes")
def sizes() -> list[int]:
    return [3, 4]

@server.tool(structured_output=False)
def motto():
    return "[1]"

server.run()
"""
TOOLS = """
import os
from hercules_trio import tool

@tool(isolation="process")
def other_pid() -> dict[str, int]:
    return {"pid": os.getpid()}

@tool(needs_approval=True)
def pay(to: str) -> str:
    return f"paid {to}"
"""
CODE = "who = type((await other_pid())['pid']).__name__  # \x1b[2K<b>\nawait pay(to=who)"
SHOWN = "> who = type((await other_pid())['pid']).__name__  # \\u001b[2K<b>"


async def test_mcp_tools_give_their_structured_values():
    model = scripting(record=True)
    server = MCPServer("shop", command=[sys.executable, "-c", SERVER])
    async with Agent(model, [run_script, server]) as agent:
        result = await agent.handle("[await stock(), await all_sizes(), await motto()]")
    assert result.answer == '[{"bolts":6},[3,4],"[1]"]'
    assert model.requests[0].tools[0].description.splitlines()[-3:] == [
        'async def stock() -> {"bolts": int}',
        "async def all_sizes() -> list[int]",
        "async def motto() -> str",
    ]


@pytest.fixture
def scripted(provider, tmp_path):
    (tmp_path / "desk.py").write_text(TOOLS)
    tools = '["run_script", "desk:other_pid", "desk:pay"]'
    (tmp_path / "hercules.toml").write_text(f"[agent]\ntools = {tools}\n")
    return provider(completion(None, tool_call("run_script", {"code": CODE})), completion("Done."))


def test_the_commands_show_the_script_and_its_calls_under_it(scripted, tmp_path):
    model = "--base-url", scripted.url, "--model", "m"
    paused = command_line("run", "go", "--run-id", "r", *model, cwd=tmp_path)
    assert paused.returncode == 4, paused.stderr
    assert f"From this script:\n  │ {SHOWN}\n  │ > await pay(to=who)\n" in paused.stderr
    shown = command_line("show", "r", cwd=tmp_path).stdout
    assert SHOWN in shown
    script, inner = [line for line in shown.splitlines() if line.lstrip().startswith("tool ")][:2]
    assert script.startswith("tool run_script")
    assert inner.startswith("  tool other_pid")
    assert "\x1b" not in paused.stderr + shown
    assert command_line("resume", "r", "--approve", "all", cwd=tmp_path).stdout == "Done.\n"
    assert scripted.bodies[1]["messages"][-1]["content"].startswith("paid int\n")


def test_the_prompt_shows_the_script_before_the_call(scripted, terminal):
    run = terminal(scripted, "run", "go")
    run.shows(r"Approve pay\?$")
    assert f'│ {SHOWN}\n│ > await pay(to=who)\n\npay needs approval:\n│ "to": "int"' in run.text
    run.answer("y")
    assert run.status() == 0


def test_over_http_a_client_runs_its_tool_and_an_operator_approves(tmp_path):
    code = "euros = int(await price())  # <b>\nawait refund(order=1, euros=euros)"
    steps, path = [call("run_script", code=code), echo], tmp_path / "runs.db"
    with Shop(steps, path, tools=[run_script], authenticate=with_two_operators).open() as shop:
        client = shop.openai("ann")
        tools = [{"type": "function", "name": "price", "parameters": {"type": "object"}}]
        first = client.responses.create(model="agent", input="go", tools=tools)
        [asked] = first.output
        answer = {"type": "function_call_output", "call_id": asked.call_id, "output": "7"}
        second = client.responses.create(
            model="agent", input=[answer], previous_response_id=first.id, tools=tools
        )
        [approval] = second.output
        assert json.loads(approval.arguments) == {"order": 1, "euros": 7}
        assert "await" not in second.model_dump_json()
        [run] = shop.runs()
        with closing(Operator(shop.url)) as operator:
            page = operator.open("run", id=run.run_id)
            assert "2await refund(order=1, euros=euros)" in page.text
            assert "<b>" not in page.html
            operator.submit(page, "approve")
        details = details_once("finished", path, run.run_id)
    assert (details.answer, shop.effects) == ("refunded", [("refund", 1, 7)])
    levels = [(it.step.name, it.level) for it in details.steps if it.step.kind == "tool"]
    assert levels == [("run_script", 0), ("price", 1), ("refund", 1)]


def test_a_caller_who_is_shown_tools_gets_the_script_with_an_approval(tmp_path):
    code = "await refund(order=1, euros=2)"
    with Shop(
        [call("run_script", code=code)], tmp_path / "s.db", tools=[run_script]
    ).open() as shop:
        response = shop.openai("oncall").responses.create(model="agent", input="go")
    assert response.output[-1].script == code
