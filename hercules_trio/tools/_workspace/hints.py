"""Guesses from a command's errors what the sandbox has stopped, and names the setting for each.

Nothing tells us for certain, because a program sees only an ordinary error.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from ..._util.files import read_text
from .rules import Rules

_NO_NETWORK = re.compile(
    "Network is unreachable|Temporary failure in name resolution|Could not resolve|EAI_AGAIN"
    "|ENETUNREACH|ENOTFOUND|Name or service not known|no such host"
)
_REFUSED = re.compile("[Cc]onnection refused|ECONNREFUSED|Failed to connect")
_NOT_WRITABLE = re.compile(
    "Read-only file system|EROFS|Device or resource busy|EBUSY"
    r"|line \d+: \S*hercules\.toml: Is a directory"
)
# `git stash` fails without a word.
_STASHES = re.compile(r"\bgit stash\b(?! +(list|show))")
_GIT_LOCK = re.compile(r"\.git/.*(Read-only file system|read-only)")
_MISSING = re.compile("No such file|ENOENT|cannot access|not found")
_BAD_KEY = re.compile(r"\[(SSL|X509)|PEM routines|PEM file|Could not deserialize")
_PATH = re.compile(r"(?<![\w./:-])(?:/|\.\./)[\w./+@-]+")
_VARIABLE = re.compile(r"""\$\{?([A-Z_][A-Z0-9_]*)|['"]([A-Z][A-Z0-9_]{2,})['"]""")
_EDITABLE = re.compile(r'(?=.*"editable": *true).*"url": *"file://([^"]+)"')
_CHARS_AT_EACH_END = 20_000


def explain(
    command: str, output: str, rules: Rules, *, network: bool, withheld: set[str]
) -> Iterator[str]:
    if len(output) > 2 * _CHARS_AT_EACH_END:
        output = output[:_CHARS_AT_EACH_END] + output[-_CHARS_AT_EACH_END:]
    has_repository = (rules.root / ".git").exists()
    if _GIT_LOCK.search(output) or (has_repository and _STASHES.search(command)):
        yield (
            "The sandbox keeps .git read-only, so git has not added, committed, stashed or "
            "restored anything here. `git show HEAD:FILE` prints a file as it was."
        )
    elif _NOT_WRITABLE.search(output):
        yield (
            "The sandbox lets commands change only the workspace and /tmp, and never .git, secret "
            "files, the agent's own files, or packages and large files that have hard links "
            "outside. The user can add a folder with `write` in [workspace]."
        )
    if not network and _NO_NETWORK.search(output):
        yield "The sandbox has no network, unless the user sets `network = true` in [workspace]."
    elif not network and _REFUSED.search(output):
        yield (
            "A command reaches only the servers that it has started itself. If this needs one that "
            "runs outside the sandbox, the user can allow it with `network = true` in [workspace]."
        )
    lines = filter(_MISSING.search, output.splitlines())
    missing = islice((path for line in lines for path in _PATH.findall(line)), 20)
    if folder := next((it for it in _needed(output, rules) if not rules.mount_of(it)), None):
        yield f"This may need {folder}, which the user can show with `read` in [workspace]."
    elif any(rules.mount_of(Path(os.path.realpath(rules.on_host(it)))) is None for it in missing):
        yield (
            "The sandbox shows only the workspace and the installed programs. If that path exists "
            "outside, the user can add its folder with `read` in [workspace], or with `write`."
        )
    if _BAD_KEY.search(output) and any(it.suffix in (".pem", ".key") for it in rules.hidden):
        yield "The sandbox hides key files, unless the user lists them in files_allow in [agent]."
    named = {first or second for first, second in _VARIABLE.findall(f"{command}\n{output}")}
    if names := sorted(named & withheld):
        yield (
            f"The workspace does not pass on {', '.join(names[:5])}. The user can list a "
            "variable in `pass_env` in [workspace]."
        )


def _needed(output: str, rules: Rules) -> Iterator[Path]:
    """The folders around the root, or beside it, in which a program has looked in vain."""
    around = rules.root.parents
    if "not a git repository" in output.lower():
        yield from (it for it in around if os.path.exists(it / ".git"))
    if re.search("Cannot find (module|package)", output):
        yield from (it for it in around if os.path.exists(it / "node_modules"))
    if "No module named" in output:
        records = rules.root.glob("*venv/lib/*/site-packages/*.dist-info/direct_url.json")
        for record in filter(os.path.isfile, islice(records, 50)):
            with suppress(OSError, ValueError):
                if not record.is_symlink() and (found := _EDITABLE.match(read_text(record, 2**12))):
                    yield Path(unquote(found[1]))
