"""`serve --http` as a real process, in a project folder whose model is a loopback provider."""

import itertools
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import openai
import trio

from hercules_trio import Store
from tests.support.commands import COMMAND, command_line
from tests.support.http_server import wait_until
from tests.support.provider import Reply, completion, delta, sse, tool_call

# Neither the names of the variables nor their values look like secrets.
KEYS = {"shop": "shop 5f1c9a77e2d04b3a", "oncall": "oncall 90be41d7c6a85f23"}
ENVIRONMENT = {"FOR_SHOP": KEYS["shop"], "FOR_ONCALL": KEYS["oncall"]}
KEY_TABLES = """
[http.keys.oncall]
key_env = "FOR_ONCALL"
operator = true

[http.keys.shop]
key_env = "FOR_SHOP"
"""
WEATHER = {"type": "function", "name": "weather"}
UNFINISHED = Reply(sse(delta(content="All ")), ending="hang")
TOOLS = '''
import trio
from hercules_trio import LoopContext, tool

async def whoami(ctx: LoopContext) -> str:
    """Say who is asking."""
    await trio.sleep(0.001)
    return f"the tenant is {ctx.metadata.get('tenant')}"

@tool(needs_approval=True)
def refund() -> str:
    """Pay money back."""
    with open("refunds", "a") as file:
        file.write("one\\n")
    return "refunded"
'''
OWN_TOOLS = '[agent]\ntools = ["own:whoami", "own:refund"]\n'


def obedient(body):
    """A model that calls the tool that the user names, with any JSON, and repeats the result."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        return completion(last["content"].partition("\n\n[Remaining")[0])
    name, _, arguments = last["content"].partition(" ")
    return (
        completion(None, tool_call(name, arguments or {})) if name.islower() else completion("Hi.")
    )


def approve(client, response):
    asked = response.output[-1]
    decision = {"type": "mcp_approval_response", "approval_request_id": asked.id, "approve": True}
    return client.responses.create(input=[decision], previous_response_id=response.id)


def open_stream(server, **more):
    events = server.openai().responses.create(input="Go.", stream=True, **more)
    next(event for event in events if event.type == "response.output_text.delta")
    return events


def command_after(code):
    """The command, in a process that runs some Python first."""
    return [
        sys.executable,
        "-W",
        "error",
        "-c",
        f"{code}\nfrom hercules_trio import cli; cli.main()",
    ]


class Process:
    """A command that keeps running. Both of its outputs go to one file."""

    def __init__(self, words, log, stack, **settings):
        self._log, self._stack = log, stack
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.popen = stack.enter_context(subprocess.Popen(words, **streams, **settings))
        stack.callback(self.popen.kill)

    def output(self):
        return self._log.read_text()

    def says(self, pattern):
        """Wait until the output has this pattern, and return the match."""
        wait_until(lambda: re.search(pattern, self.output()) or self.popen.poll() is not None, 90)
        found = re.search(pattern, self.output())
        assert found, self.output()
        return found

    def listening(self):
        self.url = self.says(r"listening on (\S+)\n")[1]
        return self

    def stop(self, number):
        """Send a signal, and return the exit status."""
        self.popen.send_signal(number)
        return self.popen.wait(60)

    def openai(self, key="shop", **options):
        settings = {"api_key": KEYS.get(key, key), "max_retries": 0, "timeout": 60} | options
        return self._stack.enter_context(openai.OpenAI(base_url=f"{self.url}/v1", **settings))

    def raw(self, key="shop"):
        headers = {"authorization": f"Bearer {KEYS.get(key, key)}"}
        client = httpx2.Client(base_url=self.url, headers=headers, timeout=60)
        return self._stack.enter_context(client)


class Project(ExitStack):
    """A folder with a configuration. Leaving it kills the processes that were started in it."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._numbers = folder, itertools.count()
        self.store = folder / ".hercules" / "runs.db"
        self.environment = os.environ | ENVIRONMENT

    def configure(self, provider, tables=KEY_TABLES, *, tools=""):
        """`tables` comes straight after the keys of `[model]`. `tools` is the module `own`."""
        model = f'[model]\nname = "m"\nbase_url = "{provider.url}"\n'
        (self.folder / "hercules.toml").write_text(model + tables)
        (self.folder / "own.py").write_text(tools)

    def start(self, *words, command=COMMAND, **settings):
        log = self.folder / f"{next(self._numbers)}.log"
        where = {"cwd": self.folder, "env": self.environment}
        return Process([*command, *words], log, self, **where, **settings)

    def serve(self, *flags):
        return self.start("serve", "--http", "0", *flags).listening()

    def do(self, *words):
        return command_line(*words, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL)

    def runs(self):
        return trio.run(Store(self.store).runs)

    def lines(self, name):
        """The lines that tools have written to a file of this folder."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []
