"""Draw a saved result as a timeline.

It reads what `run --save` or `run --json` wrote, one result line of `serve`,
or a stored run that is not running.
"""

import argparse
import io
import shutil
from pathlib import Path
from typing import Any

import msgspec
import trio

from .._data.errors import ConfigError
from .._data.history import MAX_SAVED_BYTES, check_version
from .._data.limits import check_limit
from .._data.result import Result
from .._data.user_files import check_is_other_file, read_text
from ._console import Output, say
from ._flags import add_store_flags, store_configuration_from
from ._outputs import check_replaces_nothing
from ._stores import existing_store

_SVG_COLUMNS = 110
# Black, red, green, yellow, blue, magenta, cyan and white.
_PALETTE = [
    (34, 38, 46),
    (255, 112, 105),
    (110, 200, 130),
    (240, 200, 90),
    (105, 165, 250),
    (200, 140, 230),
    (90, 200, 210),
    (222, 226, 232),
]
# Rich's own template fetches a font from the web and draws a window around the text.
_SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" xml:space="preserve">
<style>
.{unique_id}-matrix {{
  font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace;
  font-size: {char_height}px;
  white-space: pre;
}}
{styles}
</style>
<defs>{lines}</defs>
<rect width="100%" height="100%" rx="8" fill="#22262e"/>
<g transform="translate({terminal_x}, 24)" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("result", nargs="?", metavar="RESULT.json")
    source.add_argument("--run-id", metavar="ID", help="draw this stored run")
    parser.add_argument("--svg", metavar="FILE", help="also write the timeline as a picture")
    add_store_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.terminal_theme import TerminalTheme

    from ._timeline import LEAST_WIDTH, timeline

    if arguments.run_id is None:
        if arguments.svg:
            check_is_other_file(arguments.svg, arguments.result, "the result")
        result = _read(Path(arguments.result))
    else:
        configuration = store_configuration_from(arguments)
        check_replaces_nothing(arguments.svg, arguments, configuration)
        store = existing_store(configuration)
        saved = trio.run(store.saved, arguments.run_id)
        result = saved.result()
        if saved.row.rest == "interrupted":
            say("note: this run was interrupted, and `resume` goes on with it")
    if arguments.svg:
        picture = Console(file=io.StringIO(), record=True, width=_SVG_COLUMNS, no_color=False)
        for line in timeline(result, _SVG_COLUMNS):
            picture.print(line)
        theme = TerminalTheme((34, 38, 46), (222, 226, 232), _PALETTE)
        try:
            Path(arguments.svg).write_text(
                picture.export_svg(code_format=_SVG, theme=theme), "utf-8"
            )
        except OSError as error:
            raise ConfigError(f"cannot write {arguments.svg}: {error.strerror}") from None
    width = max(LEAST_WIDTH, min(120, shutil.get_terminal_size((_SVG_COLUMNS, 24)).columns))
    output, drawn = Output(), io.StringIO()
    console = Console(file=drawn, force_terminal=output.is_terminal, width=width)
    for line in timeline(result, width):
        console.print(line)
    output.write(drawn.getvalue())
    return 0


def _read(path: Path) -> Result[Any]:
    if not path.exists() and not path.suffix:
        raise ConfigError(f"{path}: No such file or directory; a stored run is shown by --run-id")
    text = read_text(path, MAX_SAVED_BYTES)
    try:
        check_version(text)
        result: Result[Any] = msgspec.json.decode(text, type=Result)
        check_limit("timeout_seconds", result.limits.timeout_seconds)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not a saved result: {error}") from None
    return result
