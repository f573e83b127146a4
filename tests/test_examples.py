"""The examples do what they say, and so does every Python and TOML block in the docs."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hercules_trio.config._file import read_configuration
from hercules_trio.config._models import build_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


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
        ("mcp_time", ["Asia/Tokyo"]),
    ],
)
def test_an_example(name, lines):
    output = output_of(f"examples/{name}.py")
    assert [line for line in lines if line not in output] == []


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_of_a_page(page, tmp_path):
    """A page's blocks make one script. A statement with a bare `await` gets a Trio run."""
    script = ["import trio as _trio"]
    for statement in ast.parse("\n".join(blocks(page, "python"))).body:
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


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.name)
def test_the_toml_of_a_page(page, tmp_path, monkeypatch):
    for block in blocks(page, "toml"):
        for variable in re.findall(r"\b\w+_API_KEY\b", block):
            monkeypatch.setenv(variable, "not-a-real-key")
        (tmp_path / "hercules.toml").write_text(block, "utf-8")
        configuration = read_configuration(tmp_path / "hercules.toml")
        model = configuration.tables.model
        assert all(
            build_model(section, configuration).name for section in (model, *model.fallbacks)
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_of_a_page(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
