"""Times the tools of the `workspace` section, which no peer runs."""

import time
from statistics import median

import trio

from hercules_trio import Agent, AgentConfig, ToolMessage
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import Workspace

from ..worker.work import require
from .hercules import LOOP as LOOP

_CONFIG = AgentConfig(max_tool_iterations=500, max_tool_calls=500, max_repeated_calls=500)
_DONE = ("[exit status 0]", "Edited ", "line 1000\n")


async def timed(root: str, calls: int) -> dict[str, float]:
    plain, found = [await _timed(root, calls, sandbox=it) for it in (False, True)]
    command = "a command"
    added = {"a command without the sandbox": plain[command]}
    return added | {"**the sandbox adds**": found[command] - plain[command]} | found


async def _timed(root: str, calls: int, *, sandbox: bool) -> dict[str, float]:
    await trio.Path(root, "code.py").write_text("".join(f"line {it}\n" for it in range(2000)))
    script = [call("read_file", path="code.py", line=1001, lines=50)]
    for number in range(calls):
        script += (
            call("shell", command="true"),
            call("edit_file", path="code.py", old=f"line {number}\n", new="changed\n"),
            script[0],
        )
    workspace, began = Workspace(root, sandbox=sandbox), time.perf_counter()
    async with Agent(ScriptedModel([*script, "Done."]), [workspace], config=_CONFIG) as agent:
        opened = time.perf_counter()
        result = await agent.handle("Go.")
        ended = time.perf_counter()
        changes = workspace.changes()
        listed = time.perf_counter()
    seen = [it.content for it in result.messages if isinstance(it, ToolMessage)]
    require(result.complete and all(it.startswith(_DONE) for it in seen), "a call failed")
    require(changes == {"code.py": "changed"}, "the changes are wrong")
    first, *steps = (it.end - it.start for it in result.steps if it.kind == "tool")
    seconds = {
        "a command": median(steps[0::3]),
        "`edit_file`": median(steps[1::3]),
        "`read_file`": median(steps[2::3]),
        "opening the agent": opened - began,
        "a request's first call, which looks for secret files": first,
        "listing the changes": listed - ended,
    }
    return {name: value * 1000 for name, value in seconds.items()}
