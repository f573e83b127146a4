"""Prepares a command's imports: where they are found, and what the garbage collector does.

A library's classes live until exit, but the collector scans them repeatedly during the import, and
again when the interpreter shuts down. For the MCP SDK that is a third of a short command's CPU.
Freezing them prevents both. It must happen before the user's modules are imported, because a frozen
module is never finalized, and a file that it had left open would not be flushed.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from .._util import import_path
from ..config._file import Configuration


@contextmanager
def frozen_imports() -> Iterator[None]:
    """Collect no garbage during the block, and never scan what exists at its end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def preload_mcp(configuration: Configuration) -> None:
    """Import the MCP SDK if the agent will need it. Call this before any user code is imported."""
    tables = configuration.tables.mcp.values()
    if configuration.mcp_files() or any(not table.disabled for table in tables):
        # If the SDK is missing, opening the server will say how to install it.
        with frozen_imports(), suppress(ImportError):
            import_module("mcp")


def restore_import_path(configuration: Configuration) -> None:
    """Let the user's code import from the project, apart from the folders that the model changes.

    Call this with the configuration that the agent is about to be built from.
    """
    import_path.restore(list(map(str, configuration.writable_folders())))
