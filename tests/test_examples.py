"""The examples do what they say, and so does every Python and TOML block in the docs."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hercules_trio.config._build import build_model
from hercules_trio.config._file import read_configuration
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A Python block that begins with a file's name is a file for the reader to save.
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


def snippets(page):
    return [block for block in blocks(page, "python") if not FILE_NAME.match(block)]


def pages_where(has):
    chosen = [page for page in PAGES if has(page)]
    return pytest.mark.parametrize("page", chosen, ids=lambda p: p.relative_to(ROOT).as_posix())


def output_of(script):
    done = subprocess.run(
        [sys.executable, "-W", "error", script],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("embedded_service", ["order 13 -> [timeout]", "I looked: shipped", "has no order 1"]),
        ("nested_budgets", ["answered after 2 tool calls", "max_tool_calls after 0 tool calls"]),
        ("process_tool", ["find timed out after 1 s", '["aaa!"]']),
        ("late_orders", ["refund {'order': 7", "2 model calls", "Refunded [7, 12]"]),
        ("mcp_time", ["Asia/Tokyo"]),
    ],
)
def test_an_example(name, lines):
    output = output_of(f"examples/{name}.py")
    assert [line for line in lines if line not in output] == []


def assert_prints(command, shown, folder):
    """`shown` is all that a terminal would show, in which `…` stands for the rest of a line."""
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ
        | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "COLUMNS": "80",
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=90,
    )
    assert done.returncode == 0, done.stdout
    pattern = ".*".join(map(re.escape, shown.split("…")))
    assert re.fullmatch(pattern, done.stdout), f"$ {command}\n{done.stdout}"


@pages_where(lambda page: snippets(page) != blocks(page, "python"))
def test_a_reader_who_follows_a_page_sees_what_it_shows(page, tmp_path):
    """Saves each file and types each command, in the page's order, in an empty folder."""
    commands = 0
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)
    for language, block in fenced:
        if language == "python" and (name := FILE_NAME.match(block)):
            (tmp_path / name[1]).write_text(block, "utf-8")
        elif language == "console":
            for exchange in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, _, shown = exchange.partition("\n")
                assert_prints(command, shown, tmp_path)
                commands += 1
    assert commands > 0


@pages_where(snippets)
def test_the_python_of_a_page(page, tmp_path):
    """A page's blocks make one script. A statement with a bare `await` gets a Trio run."""
    script = ["import trio as _trio"]
    for statement in ast.parse("\n".join(snippets(page))).body:
        source = ast.unparse(statement)
        try:
            compile(source, "", "exec")
        except SyntaxError:
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code = f"compile({source!r}, {page.name!r}, 'exec', {flags})"
            source = f"async def _main(): await eval({code}, globals())\n_trio.run(_main)"
        script.append(source)
    (tmp_path / "page.py").write_text("\n".join([*script, "print('ran to the end')"]), "utf-8")
    assert output_of(tmp_path / "page.py").endswith("ran to the end\n")


@pages_where(lambda page: blocks(page, "toml"))
def test_the_toml_of_a_page(page, tmp_path, monkeypatch):
    for block in blocks(page, "toml"):
        for variable in re.findall(r"\b(?:\w+_API_KEY|AWS_BEARER\w+)\b", block):
            monkeypatch.setenv(variable, "not-a-real-key")
        (tmp_path / "hercules.toml").write_text(block, "utf-8")
        configuration = read_configuration(tmp_path / "hercules.toml")
        model = configuration.tables.model
        assert all(
            build_model(section, configuration).name for section in (model, *model.fallbacks)
        )


@pages_where(Path.exists)
def test_the_links_of_a_page(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
