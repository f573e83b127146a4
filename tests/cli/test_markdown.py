"""Rendering must not change what an answer says."""

import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from hercules_trio.cli import _chat_view
from hercules_trio.cli._markdown import rendered, split_finished


def shown(text):
    console = Console(file=io.StringIO(), width=40)
    console.print(rendered(text))
    return console.file.getvalue().rstrip()


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "2**3 + 4**2 and (a+b)*c*(d)",
        "__init__.py and snake_case_name",
        r"\\server\share and \(x\)",
        "src/**/*.py or lib/**/*.js",
        "List<String> &amp; <div>",
        "one\ntwo",
        "42.",
        "The year was:\n\n1969.",
        "1984. Orwell\n2001. Clarke",
        "SELECT COUNT(*), SUM(*)",
        ".*foo.* and 50%*2*3",
        r"C:\temp\*.log",
        ">= 5",
        "| a | b |\n|-|-|\n| `ls | wc` | counts |",
        ">" * 16 + " deep",
    ],
)
def test_what_is_no_markup_stays(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("**Total**: *about* __two words__, ***both***", "Total: about two words, both"),
        (r"2 \* 3", "2 * 3"),
        ("答案是**四十二**。", "答案是四十二。"),
        ("1. (**a**)\n1. *b* **$5** **`c`**", " 1 (a)\n 2 b $5 c"),
        ("1. one\n2. two", " 1 one\n 2 two"),
        ("```python\nx = 1\n```", "x = 1"),
    ],
)
def test_markup_is_rendered(text, plain):
    assert shown(text) == plain


def test_a_long_list_is_not_parsed_for_every_frame_and_is_printed_once_it_ends(monkeypatch):
    """On this test's clocks, a frame takes 0.1 s and parsing takes 2 µs for each character."""
    parsed, now = [], [0.0]
    clocks = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: sum(parsed) * 2e-6)
    monkeypatch.setattr(_chat_view, "time", clocks)
    monkeypatch.setattr(
        _chat_view, "split_finished", lambda text: parsed.append(len(text)) or split_finished(text)
    )
    frames = _chat_view._TurnFrames(Console(file=io.StringIO(), width=80))
    printed = []
    for text in [f"- {'word ' * 100}\n"] * 100 + ["\nThe end.\n"] + [""] * 30:
        frames._reply += text
        now[0] += 0.1
        printed += frames.draw().permanent
    assert clocks.thread_time() < now[0] / 10
    assert len(printed) == 2 and frames._reply[frames._printed :] == "The end.\n"
