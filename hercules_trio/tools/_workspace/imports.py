"""Keeps this process from importing what the model has written.

Python imports many modules on first use, and looks for them in every folder on `sys.path`. That
often has the working folder, or the folder of a script. If the model may write there, it can plant
a `sqlite3.py`, which the runtime then runs outside the sandbox.
"""

import os
import site
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import all_suffixes
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from ..._util import import_path
from .rules import is_within, real


def own_code(writable: Sequence[Path]) -> set[Path]:
    """The code in these folders that this process runs, and that workers or a resume would run."""
    found = {real(it) for it in (sys.prefix, sys.base_prefix)}
    for path in _loaded():
        if not is_within(path, found):
            found.add(path)
            if path.suffix == ".py":
                found.add(path.parent / "__pycache__")
    return {it for it in found if is_within(it, writable) and it not in writable}


def start_up_files(writable: Sequence[Path], protected: set[Path]) -> set[Path]:
    """The paths in these folders from which Python would run a module as it next starts.

    It does that before any of our code runs, so the model must not be able to create them.
    """
    names = ["sitecustomize", *["usercustomize"] * bool(site.ENABLE_USER_SITE)]
    folders = (real(it) for it in import_path.SEARCHED_AT_START if os.path.isdir(it))
    exposed = [it for it in folders if is_within(it, writable) and not is_within(it, protected)]
    endings = "", *all_suffixes()
    return {folder / f"{name}{end}" for folder in exposed for name in names for end in endings}


def _loaded() -> Iterator[Path]:
    """The files of the modules, and the folders of the packages, that have been imported."""
    for name, module in sorted(sys.modules.copy().items()):
        # A lazy module may import something as soon as it is asked for an attribute.
        attributes = getattr(module, "__dict__", {})
        if "." not in name:
            file = attributes.get("__file__")
            paths = attributes.get("__path__") or ([file] if isinstance(file, str) else ())
            yield from (real(it) for it in paths if isinstance(it, str) and os.path.exists(it))


def import_named(name: str, folder: Path, writable: Sequence[Path]) -> ModuleType:
    """Import a module that the user has named, and nothing else from the writable folders.

    Even at the end of `sys.path`, such a folder would answer every import that is meant to fail. So
    a module there is loaded from its own file, and only if none of that name is installed.
    """
    top, before = name.partition(".")[0], sys.path.copy()
    forget_folders(writable, own_code(writable))
    entries = *before, *import_path.set_aside.values()
    places = [folder, *(real(it or ".") for it in entries if it not in sys.path)]
    try:
        if top not in sys.modules and find_spec(top) is None:
            files = [it for at in places for it in (at / f"{top}.py", at / top / "__init__.py")]
            if len(files := list(dict.fromkeys(filter(Path.is_file, files)))) > 1:
                raise ImportError(f"it could be {files[0]} or {files[1]}, so remove one")
            if files and (spec := spec_from_file_location(top, files[0])) and spec.loader:
                sys.modules[top] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules[top])
        return import_module(name)
    except ModuleNotFoundError as error:
        if (folder / f"{error.name}.py").exists():
            error.msg += ". In a workspace, put modules that import each other in one package"
        raise
    finally:
        sys.path[:] = before


def forget_folders(writable: Sequence[Path], protected: set[Path]) -> None:
    """Take the writable folders off `sys.path` for good, since what is planted outlasts the run."""

    def is_safe(entry: str) -> bool:
        folder = real(entry or ".")
        return is_within(folder, protected) or not is_within(folder, writable)

    sys.path[:] = [entry for entry in sys.path if is_safe(os.fspath(entry))]
