"""The `run_script` tool: its description, its arguments, and the way to an interpreter."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from ..._limits.context import LoopContext, current_context
from ..._model import ToolSpec
from ..._run.context import run_of
from ..._run.script import run_rounds
from ..._tool.tool import Owner, ScriptTool, Tool
from ..._types.errors import ToolError
from ..._types.messages import RUN_SCRIPT
from .interpreters import Interpreters, Script, check_installed
from .signatures import python_names, signatures_of

MAX_CODE_CHARS = 100_000
# A script that computes without end is stopped while the model still has time to answer. It gets
# half of the time that is left, or this many seconds if that is more.
_LEAST_COMPUTE_SECONDS = 30.0

_FENCE = re.compile(r"(?<![^\n])[ \t]*+```\w*+(?=\s*+\Z)|\A(?:[ \t]*+\n)*+[ \t]*+```\w*+")
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python script."}},
    "required": ["code"],
    "additionalProperties": False,
}
_DESCRIPTION = """\
Run a Python script that calls your other tools, to do many calls in one round. You get only what \
it prints and the value of its last expression. Write `await name(key=value)` at the top level, \
and use `await asyncio.gather(*calls)` for calls in parallel. Results are JSON data: dicts, lists, \
text and numbers. A call that fails or is refused raises ToolError. Every call counts against your \
limit, and one that needs approval simply waits for it. No variable outlives the script.
It is a subset of Python 3, without files, network, yield, del, `async with`, subclasses of \
built-in types, Semaphore, wait_for or gather's return_exceptions. A generator expression is \
evaluated whole. The functions need no import. You may import only asyncio, base64, bisect, \
collections, copy, csv, dataclasses, datetime, decimal, functools, hashlib, itertools, json, math, \
random, re, statistics, time and typing. The clock is in UTC."""


class _RunScript(ScriptTool):
    def __init__(self, interpreters: Interpreters | None = None) -> None:
        self._interpreters = interpreters
        # A script may call sequential tools, which must not overlap those of another script.
        super().__init__(RUN_SCRIPT, _DESCRIPTION, _PARAMETERS, sequential=True)

    def spec_among(self, others: Sequence[Tool]) -> ToolSpec:
        functions = f"\nIts functions:\n{signatures_of(others)}" if others else ""
        return ToolSpec(self.name, self.description + functions, self.parameters)

    def attach(self, owner: Owner) -> Tool:
        check_installed()
        return _RunScript(owner.shared(Interpreters, Interpreters))

    def runs_as(self) -> str:
        return "a script"

    def bind(self, arguments: dict[str, Any]) -> str:
        code = arguments.get("code")
        if not isinstance(code, str) or not code.strip() or len(arguments) > 1:
            raise ToolError("bad arguments: give one argument, `code`, as text that is not empty")
        if len(code) > MAX_CODE_CHARS:
            raise ToolError(f"bad arguments: a script may have {MAX_CODE_CHARS} characters at most")
        # Models often fence or indent their code.
        return textwrap.dedent(_FENCE.sub("", code) if code.lstrip().startswith("```") else code)

    async def invoke(self, bound: str, ctx: LoopContext) -> str:
        context = current_context()
        run = run_of(context)
        opened = run.journal.tree.open_steps[context.step or 0] if run and context else None
        if run is None or context is None or opened is None or opened.call is None:
            raise ToolError(f"only a model can call {RUN_SCRIPT}")
        # A resumed script needs its earlier results, even from a tool that the agent now lacks.
        earlier = (call.name for it in opened.call.script_rounds or () for call in it.calls)
        allowed = [name for name in run.setup.tools if run.setup.allows(name)]
        tools = dict.fromkeys((*allowed, *run.setup.tools, *earlier))
        del tools[RUN_SCRIPT]
        words, functions = set(re.findall(r"\w+", bound)), {}
        for name, function in python_names(tools).items():
            if function in words:
                tool = run.setup.tools.get(name)
                keys = python_names(tool.parameters.get("properties") or () if tool else ())
                functions[function] = name, {new: key for key, new in keys.items() if new != key}
        seconds = max(_LEAST_COMPUTE_SECONDS, ctx.remaining_seconds / 2)
        script = Script(bound, functions, seed=ctx.idempotency_key, compute_seconds=seconds)
        # A tool that was given to one request has not been attached, and starts its own host.
        if (interpreters := self._interpreters) is None:
            check_installed(ToolError)
            interpreters = Interpreters()
        async with interpreters, interpreters.running(script, context.scope.depth) as advance:
            return await run_rounds(run, context, advance)


run_script: Tool = _RunScript()
