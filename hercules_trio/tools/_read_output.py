"""`read_output`, with which the model reads what was cut from a long result.

`_run/outputs.py` keeps the results, and does so only for an agent that has this tool.
"""

import time
from itertools import islice
from typing import Annotated

import trio
from msgspec import Meta

from .._file_tools import room_for_text
from .._limits.context import current_context
from .._run.context import run_of
from .._run.outputs import NEARLY_FULL, kept_output
from .._schema.patterns import PatternError, compile_pattern
from .._tool.decorator import tool
from .._types.errors import ToolError
from .._util.text import counted

# A longer line counts as several, so that the model can reach any part of it.
_LONGEST_LINE = 2000
_SEARCH_SECONDS = 5.0
_LINES_AROUND = 2


@tool(repeatable=True)
async def read_output(
    call: str,
    pattern: Annotated[str, Meta(max_length=1000)] | None = None,
    line: Annotated[int, Meta(ge=1)] = 1,
) -> str:
    """Read or search the whole output of an earlier call, if that was cut.

    Args:
        call: The id in the note where the output was cut.
        pattern: A regular expression. Only the lines that match, and those near them, are shown.
        line: The line to start from.
    """
    if (run := run_of(current_context())) is None:
        raise ToolError("read_output works only inside a request")
    text, room = await kept_output(run, call), room_for_text()
    return await trio.to_thread.run_sync(
        _excerpt, text, pattern, line, room, abandon_on_cancel=True
    )


def _excerpt(text: str, pattern: str | None, start: int, room: int) -> str:
    width = max(1, min(_LONGEST_LINE, room - 10))
    lines = [
        whole[at : at + width]
        for whole in text.split("\n")
        for at in range(0, len(whole) or 1, width)
    ]
    if start > len(lines):
        raise ToolError(f"the output has only {counted(len(lines), 'line')}")
    wanted = (
        range(start - 1, len(lines)) if not pattern else _near_matches(lines, pattern, start, room)
    )
    shown: list[str] = []
    for index in wanted:
        row = f"{index + 1}: {lines[index]}"
        if (room := room - len(row) - 1) < 0 and shown:
            return "\n".join([*shown, f"[{len(lines)} lines in all; go on with line={index + 1}]"])
        shown.append(row)
    lost = " Its middle was too long to keep, so search it with a command." * (
        len(text) >= NEARLY_FULL
    )
    return "\n".join(shown) or f"No line matches, of {len(lines) - start + 1}.{lost}"


def _near_matches(lines: list[str], pattern: str, start: int, most: int) -> list[int]:
    end = time.monotonic() + _SEARCH_SECONDS
    try:
        search = compile_pattern(pattern).search
        indexes = range(start - 1, len(lines))
        matching = (
            it for it in indexes if search(lines[it], timeout=max(1e-9, end - time.monotonic()))
        )
        found = list(islice(matching, most))
    except PatternError as error:
        raise ToolError(str(error)) from None
    except TimeoutError:
        raise ToolError("the search took too long: give a simpler pattern") from None
    near = {it + offset for it in found for offset in range(-_LINES_AROUND, _LINES_AROUND + 1)}
    return sorted(it for it in near if it in indexes)
