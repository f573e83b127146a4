"""Lists the contestants and their pinned versions, and installs the peers.

Each peer gets its own virtual environment in the user's cache folder, which later runs reuse.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
_OPENAI = "openai==3.76.1"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hercules-trio-bench"


class BenchmarkError(Exception):
    """The benchmark cannot continue, because a contestant failed or did the wrong work."""


class Contestant(NamedTuple):
    name: str
    # The adapter's module in `bench.contestants`.
    module: str
    # The statement that the import benchmark times.
    import_statement: str
    # Requirements for pip. A contestant with no pins runs in the current environment.
    pins: tuple[str, ...] = ()
    is_async: bool = True
    # A folder whose packages are imported in place of the installed ones.
    source: Path | None = None

    @property
    def python(self) -> str:
        return str(self.environment / "bin" / "python") if self.pins else sys.executable

    @property
    def environment(self) -> Path:
        """The virtual environment's folder. Its name depends on the pins and the interpreter."""
        key = hashlib.sha256(repr((self.pins, sys.version, sys.base_prefix)).encode()).hexdigest()
        return cache_folder() / f"{self.name}-{key[:12]}"


BARE_TRIO = Contestant("bare Trio", "bare_trio", "import trio, msgspec")
OURS = Contestant("hercules-trio", "hercules", "from hercules_trio import Agent")
FEATURES = OURS._replace(module="hercules_features")
PEERS = (
    Contestant("agno", "agno", "from agno.agent import Agent", ("agno==3.1.10", _OPENAI)),
    Contestant(
        "langgraph",
        "langgraph",
        "from langchain.agents import create_agent",
        ("langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11", _OPENAI),
    ),
    Contestant(
        "openai-agents",
        "openai_agents",
        "from agents import Agent",
        ("openai-agents==0.28.0", _OPENAI),
    ),
    Contestant(
        "pydantic-ai",
        "pydantic_ai",
        "from pydantic_ai import Agent",
        ("pydantic-ai-slim[openai]==2.82.0", _OPENAI),
    ),
    Contestant(
        "pydantic-ai-harness",
        "pydantic_ai_harness",
        "from pydantic_ai import Agent; from pydantic_ai_harness import WrapUpAtLimits",
        # The harness requires exactly this version of pydantic-ai.
        ("pydantic-ai-harness==0.81.0", "pydantic-ai-slim[openai]==2.81.0", _OPENAI),
    ),
    Contestant(
        "smolagents",
        "smolagents",
        "from smolagents import ToolCallingAgent",
        ("smolagents==1.26.0", _OPENAI),
        is_async=False,
    ),
)


def _peer(name: str) -> Contestant:
    return next(peer for peer in PEERS if peer.name == name)


def _variant(name: str, kind: str, *pins: str) -> Contestant:
    """A peer with another adapter and any extra packages that the adapter needs.

    Extra packages go into a separate environment, so that they cannot slow the plain peer.
    """
    peer = _peer(name)
    return peer._replace(module=f"{peer.module}_{kind}", pins=(*peer.pins, *pins))


PYDANTIC_AI, HARNESS = _peer("pydantic-ai"), _peer("pydantic-ai-harness")
OURS_AIO = OURS._replace(name="hercules-trio, asyncio", module="hercules_aio")
OURS_CAPPED = OURS._replace(module="hercules_capped")

_SQLALCHEMY = "sqlalchemy[asyncio]==2.1.10", "aiosqlite==0.22.1"
_CHECKPOINTER, _DBOS = "langgraph-checkpoint-sqlite==3.1.2", "dbos==3.9.0"
OURS_STORED = OURS._replace(module="hercules_stored")
STORED_PEERS = (
    _variant("langgraph", "stored", _CHECKPOINTER),
    _variant("pydantic-ai", "stored", _DBOS),
    _variant("pydantic-ai-harness", "stored"),
)
OURS_DURABLE = OURS._replace(module="hercules_durable")
# smolagents has no way to save a run.
DURABLE_PEERS = (
    _variant("agno", "durable", *_SQLALCHEMY),
    _variant("langgraph", "durable", _CHECKPOINTER),
    _variant("openai-agents", "durable"),
    _variant("pydantic-ai", "durable", _DBOS),
    _variant("pydantic-ai-harness", "durable", _DBOS),
)
HARNESS_SCRIPTS = _variant("pydantic-ai-harness", "scripts", "pydantic-monty==1.7.0")


def _as_installed(name: str) -> str:
    """A pin of the version that hercules-trio runs on here."""
    try:
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return name


_SERVER = (*map(_as_installed, ("uvicorn", "httptools", "uvloop")), "starlette==1.11.2")
_AG_UI = "ag-ui-protocol==1.0.0"
AGNO_HTTP = _variant(
    "agno", "http", "agno[os,agui]==3.1.10", "fastapi==0.170.9", *_SQLALCHEMY, _AG_UI, *_SERVER
)
PYDANTIC_AI_HTTP = _variant("pydantic-ai", "http", _AG_UI, *_SERVER)


def install(peer: Contestant) -> None:
    """Create the peer's virtual environment, unless an earlier run already completed it."""
    folder = peer.environment
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        command = [peer.python, "-m", "pip", "install", "--quiet", *peer.pins]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"{peer.name} could not be installed:\n{done.stderr.strip()}")
        (folder / "ready").touch()
