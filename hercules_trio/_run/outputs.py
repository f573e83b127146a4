"""Cuts a tool's long result for the model, and keeps the whole for `read_output`.

A stored run keeps it as a file in the store, which is read only if the model asks for it. Any other
run keeps it in memory until the request ends. Either way it has been masked, and has passed the
hooks.
"""

from .._tool.tool import READ_OUTPUT
from .._types.errors import StoreError, ToolError
from .._util.text import cut, one_line
from .context import RunContext
from .records import OutputKept

# How many characters are kept of one result, from its two ends, and of all those of a request.
MAX_KEPT_CHARS = 4 * 2**20
MAX_KEPT_IN_ALL = 64 * 2**20
# A result of this length may have lost its middle for good.
NEARLY_FULL = MAX_KEPT_CHARS - 1000
# A script's results are not cut. These are the most characters in one result, and in the arguments
# and results of all the scripts in a request.
MAX_SCRIPT_RESULT_CHARS = 8 * 2**20
MAX_SCRIPT_CHARS = 128 * 2**20


def keeps_outputs(run: RunContext) -> bool:
    return READ_OUTPUT in run.setup.tools and run.setup.allows(READ_OUTPUT)


def too_long_for_a_script(run: RunContext, text: str) -> str | None:
    """Why a script cannot be given this result, if it cannot."""
    if len(text) > MAX_SCRIPT_RESULT_CHARS:
        return f"a script takes at most {MAX_SCRIPT_RESULT_CHARS} characters from one call"
    if run.journal.tree.script_chars + len(text) > MAX_SCRIPT_CHARS:
        return f"the scripts of a request take at most {MAX_SCRIPT_CHARS} characters in all"
    return None


def cut_and_keep(run: RunContext, text: str, call_id: str) -> str:
    """Return what the model reads of a result that is too long."""
    journal, longest = run.journal, run.setup.config.max_tool_output_chars
    if not keeps_outputs(run) or journal.tree.kept_chars >= MAX_KEPT_IN_ALL:
        return cut(text, longest)
    kept = (
        text
        if len(text) <= MAX_KEPT_CHARS + 1000
        else cut(text, MAX_KEPT_CHARS, tail=MAX_KEPT_CHARS // 2)
    )
    if journal.writer is None:
        journal.outputs[name := str(len(journal.outputs))] = kept
    else:
        name = journal.writer.keep_file(kept)
    run.commit(OutputKept(call_id, name, len(kept)))
    part = "them" if len(kept) < NEARLY_FULL else f"the first and the last {MAX_KEPT_CHARS // 2}"
    advice = f'; {READ_OUTPUT}(call="{call_id}") has {part}'
    # The end of a log tends to say as much as its start.
    return cut(text, longest, tail=longest // 2, advice=advice)


async def kept_output(run: RunContext, call_id: str) -> str:
    if (name := run.state.kept_outputs.get(call_id)) is None:
        known = ", ".join(list(run.state.kept_outputs)[-10:])
        raise ToolError(
            f"no output is kept for the call {one_line(call_id, 80)!r}. Only those that were cut "
            f"in this request are{f': {known}' if known else ', and none has been'}"
        )
    if (writer := run.journal.writer) is None:
        return run.journal.outputs[name]
    try:
        return await writer.read_text(name)
    except StoreError:
        raise ToolError("that output cannot be read from the store") from None
