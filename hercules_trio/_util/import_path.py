"""Keeps a project's folders off `sys.path` until the command knows whether a model may write there.

`python -m` puts the working folder on the path, and an editable installation puts its source folder
there. Even the last folder on the path answers each import that is meant to fail, such as that of
`msvcrt` by `subprocess`. So a file that the model wrote in one run would be loaded as the next one
starts, long before its workspace opens.

The package imports this module first, which takes those folders off the path if this process is the
command. It must import only modules that Python has loaded already.
"""

import os
import sys

# The folders in which Python has looked for `sitecustomize`. It adds the first entry after that.
SEARCHED_AT_START = tuple(sys.path[0 if sys.flags.safe_path else 1 :])
# Each entry that has been taken off, by its position on the path.
set_aside: dict[int, str] = {}


def restore(writable: list[str]) -> None:
    """Put back the entries that are outside all of these folders."""
    folders = tuple(map(_as_folder, writable))
    for position, entry in sorted(set_aside.items()):
        if not _as_folder(entry).startswith(folders):
            sys.path.insert(position, set_aside.pop(position))


def _set_project_aside() -> None:
    # While `python -m` imports the package, it has not yet put a file's name in `sys.argv`.
    program, *words = sys.argv or [""]
    module = sys.orig_argv[-len(sys.argv)] if program == "-m" else ""
    # The module's name may be joined to the option, as in `-mhercules_trio`.
    is_module = (module.partition("m")[2] if module.startswith("-") else module) == "hercules_trio"
    if not (is_module or os.path.basename(program) == "hercules-trio"):
        return
    words = [part for word in words for part in word.split("=", 1)]
    named = [words[at + 1] for at, word in enumerate(words[:-1]) if word == "--workspace"]
    home = _as_folder(os.path.expanduser("~"))
    # A folder that holds the home folder is no project, and cannot be a workspace.
    projects = tuple(it for it in map(_as_folder, [".", *named]) if not home.startswith(it))
    installations = _as_folder(sys.prefix), _as_folder(sys.base_prefix)
    # The runtime's own dependencies may be in these.
    chosen = [_as_folder(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it]
    for position, entry in enumerate(sys.path):
        folder = _as_folder(entry)
        is_installed = folder.startswith(installations) or folder.endswith(f"-packages{os.sep}")
        is_source = folder.startswith(projects) and not is_installed and folder not in chosen
        if is_source or (position == 0 and is_module and not sys.flags.safe_path):
            set_aside[position] = entry
    sys.path[:] = [entry for position, entry in enumerate(sys.path) if position not in set_aside]


def _as_folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")


try:  # noqa: SIM105 (`contextlib` may not have been loaded)
    _set_project_aside()
except FileNotFoundError:
    pass  # The working folder has been deleted.
