"""The public names, and the rules that the source is written to. None changes by accident."""

import ast
import graphlib
import importlib
import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import hercules_trio
from tests.support.paths import ROOT

PACKAGE = Path(hercules_trio.__file__).parent
LAYERS = [
    "_util",
    "_types",
    "_schema _context _limits events",
    "_repair _resource _process",
    "_history _model _output",
    "_tool",
    "_run",
    "_skills _file_tools _store",
    "_agent _fleet",
    "_portal",
    "__init__ aio sync tools models otel testing",
    "config",
    "server http",
    "batch",
    "cli __main__",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}

PUBLIC = {
    "": """Account Agent AgentConfig Answer Hooks Wait AssistantMessage Attachment
        BoundedExecutionOptions ConfigError Deny ErrorInfo
        Event EventStream Fleet Limits LoopContext Message Model ModelError ModelReply
        ModelRequest Pause PausedCall RunDetails
        PendingCall Policy Prices Result RunInUse RunInfo Skill Step StopReason Store SystemMessage
        FleetError StoreError TokenUsage
        Tool ToolCall ToolError ToolMessage ToolSpec Toolset Usage UserMessage dump_history
        load_history tool""",
    ".aio": "Agent AgentStore CancelScope EventStream",
    ".sync": "Agent AgentStore CancelScope EventStream call_tool",
    ".batch": "BatchReport Score run_batch",
    ".config": "load_agent load_skills",
    ".events": """ApprovalDecided Compacted Event Listener MessageAdded RunFinished RunStarted
        StepFinished StepStarted TextDelta TextWithdrawn UserData""",
    ".http": "App Caller app",
    ".models": "AnthropicModel LocalModel OpenAIModel OpenAIResponsesModel TextToolsModel",
    ".otel": "Tracing",
    ".testing": "Cassette ScriptedModel call context replay",
    ".tools": """CommandResult ExternalTool MCPServer Workspace ask_user calculator delegate
        file_tools list_files read_file read_output run_command run_script shell shell_tool""",
}
MEMBERS = {
    "Agent": """as_tool check_resume drain evaluate_skill handle has_hooks process_message
        requests_in_flight resume resume_all send store stream tool_names wait_for watch work""",
    "LoopContext": """call_id call_tool cancellation_requested deps elapsed idempotency_key initial
        is_recursion_exceeded is_wall_clock_expired max_iterations max_recursion_depth
        metadata pending_id recursion_depth remaining_cost_usd remaining_iterations
        remaining_seconds remaining_tokens remaining_tool_calls request_cancellation run_id
        start_time tick_recursion wall_clock_timeout with_max_iterations with_timeout""",
    "Result": """abandoned answer breaks compactions complete detail elapsed_seconds error exhausted
        forced_skill limits messages output pending run_id skill steps stop_reason usage version
        view""",
    "Store": "accounts attach cancel delete details info prompt prune result runs secret spent url",
    "Fleet": "attach",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(f"hercules_trio{name}")
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, exported) for exported in module.__all__)


@pytest.mark.parametrize("name", MEMBERS)
def test_the_public_members(name):
    members = [member for member in dir(getattr(hercules_trio, name)) if member[0] != "_"]
    assert members == MEMBERS[name].split()


def test_the_arguments_of_handle():
    names = "self text options history skill instructions deps on_event cancel_scope detached"
    parameters = inspect.signature(hercules_trio.Agent.handle).parameters
    assert list(parameters) == [
        *names.split(),
        "tools",
        "run_id",
        "after",
        "accounts",
        "attachments",
        "wait",
        "output_type",
        "conversation",
        "metadata",
        "allowed_tools",
        "ceiling",
        "max_output_tokens",
        "check_history",
        "user_data",
        "labels",
    ]


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


def found_in_source(is_fault):
    return [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {ast.unparse(node)[:60]}"
        for path in PACKAGE.rglob("*.py")
        for node in nodes_of(path)
        if is_fault(node)
    ]


def imports_of(path, root=PACKAGE.parent):
    package = ".".join(path.relative_to(root).parts[:-1])
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_only_go_down():
    upward = [
        f"{path.name} imports {name}"
        for path in PACKAGE.rglob("*.py")
        for name in imports_of(path)
        if name.startswith("hercules_trio.")
        and RANK.get(name.split(".")[1], RANK["__init__"])
        > RANK[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_the_http_application_uses_only_public_names():
    public = {
        f"hercules_trio{module}.{name}" for module in PUBLIC for name in PUBLIC[module].split()
    }
    used = {
        name
        for path in (PACKAGE / "http").rglob("*.py")
        for name in imports_of(path)
        if name.startswith("hercules_trio.") and not name.startswith("hercules_trio.http.")
    }
    assert used - public == {"hercules_trio.aio"}


def test_no_modules_import_each_other():
    """Imports inside functions count too, since those are how a cycle hides."""
    modules = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        modules[".".join(parts).removesuffix(".__init__")] = path
    graph = {
        name: {it if it in modules else it.rpartition(".")[0] for it in imports_of(path)} - {name}
        for name, path in modules.items()
    }
    assert "hercules_trio._fleet.remote" in graph["hercules_trio._agent.agent"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_imports_a_test_module():
    """A helper that several test modules need belongs in `tests/support`."""
    found = {
        (path.relative_to(ROOT).as_posix(), name)
        for path in (ROOT / "tests").rglob("*.py")
        for name in imports_of(path, ROOT)
        if any(part.startswith("test_") for part in name.split("."))
    }
    # The release check copies this script into the last release's tests, where it imports
    # `saved_files.py` under the name of that file's copy.
    assert found == {("tests/release/saved_stores.py", "test_saved_files.assert_whole")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# The standard library's documented names that begin with an underscore, and `atexit`'s one way
# to run its functions before `os._exit`.
STANDARD = {"_asdict", "_current_frames", "_exit", "_fields", "_replace", "_run_exitfuncs"}
BY_NAME = ("getattr", "setattr", "hasattr")


def private_members_used(source):
    """The private attributes that a module uses, but that none of its own classes defines."""
    own, used = set(STANDARD), []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.append(node.attr)
            elif isinstance(node.ctx, ast.Store):
                own.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                used.append(name.value)
    return [name for name in used if name not in own]


def test_no_module_uses_the_private_members_of_another():
    assert all(map(private_members_used, ["a._b", "self.a._b", "getattr(a, '_b')"]))
    assert not private_members_used("self._b = 1; a._b")
    found = {path: private_members_used(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    assert {path: names for path, names in found.items() if names} == {}


def test_no_call_has_more_than_five_positional_arguments():
    assert found_in_source(lambda node: isinstance(node, ast.Call) and len(node.args) > 5) == []


def test_the_state_its_records_and_the_choice_of_a_view_know_nothing_of_trio():
    run = PACKAGE / "_run"
    pure = [run / "state.py", run / "records.py", *(PACKAGE / "_context").glob("*.py")]
    allowed = ("__future__", "collections", "typing", "msgspec", "bisect", "itertools", "re")
    allowed += ("hashlib", "string", "zlib", "hercules_trio._run.state")
    allowed += tuple(f"hercules_trio.{name}" for name in ("_util", "_types", "_context"))
    assert [
        name for path in pure for name in imports_of(path) if not name.startswith(allowed)
    ] == []


def test_heavy_libraries_are_imported_only_when_used():
    script = "import sys, hercules_trio.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"httpx2", "jsonschema", "mcp", "numpy", "opentelemetry", "rich", "xllamacpp", "yaml"}
    heavy |= {"genai_prices", "pycurl", "sqlite3", "pypdf", "imagesize", "filetype"}
    heavy |= {"asyncio", "pydantic", "pydantic_core", "hercules_trio._schema.type_hints"}
    heavy |= {
        "prompt_toolkit",
        "markdown_it",
        "regex",
        "jsonschema_rs",
        "dotenv",
        "psycopg",
        "temporalio",
    }
    assert "trio" in loaded
    assert heavy.isdisjoint(loaded)
