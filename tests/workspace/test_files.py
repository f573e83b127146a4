"""The file tools of a workspace. They run in the agent's process, and so need no sandbox."""

import codecs
import functools
import os

import pytest

from hercules_trio import ConfigError
from hercules_trio.testing import call
from hercules_trio.tools import Workspace
from tests.support.attachments import png
from tests.workspace.conftest import SECRET, contents, fill

TEXT = "naïve = 1\nsecond = 2\nthird = 3"


@pytest.fixture
def do(do):
    return functools.partial(do, sandbox=False)


def edit(old, new, path="file"):
    return call("edit_file", path=path, old=old, new=new)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "codec"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_an_edit_keeps_the_line_ends_the_encoding_and_the_mode(do, root, mark, codec, end):
    def saved(text):
        return mark + text.replace("\n", end).encode(codec)

    fill(root, {"file": saved(TEXT), "other": saved(TEXT)})
    (root / "file").chmod(0o750)
    seen = do(
        edit("1\nsecond", "0\nadded\nsecond"),
        call("read_file", path="file"),
        call("write_file", path="other", text="a\nb\n"),
    )
    assert (root / "file").read_bytes() == saved("naïve = 0\nadded\nsecond = 2\nthird = 3")
    assert (root / "file").stat().st_mode & 0o777 == 0o750
    assert seen[1].startswith("na\\xefve = 0\n" if codec == "cp1252" else "naïve = 0\nadded\n")
    assert (root / "other").read_bytes() == saved("a\nb\n")


def test_one_stray_line_end_does_not_spread(do, root):
    fill(root, {"file": "s/\r//\na\n", "other": "s/\r//\r\na\nb\n"})
    do(edit("s/", "new\ns/"), call("write_file", path="other", text="c\nd\n"))
    assert (root / "file").read_bytes() == b"new\ns/\r//\na\n"
    assert (root / "other").read_bytes() == b"c\nd\n"


def test_mixed_line_ends_stay_as_they_are(do, root):
    fill(root, {"file": "a\r\nb\nc\r\nd\n"})
    do(edit("c", "c\ne"), edit("b", "f\ng"))
    do(edit("g\nc\ne", "G\nc\nE"))
    assert (root / "file").read_bytes() == b"a\r\nf\nG\nc\r\nE\r\nd\n"


@pytest.mark.parametrize(
    ("content", "old", "new", "said"),
    [
        ("a\nb\na\n", "a", "", "2 times, at the lines 1, 3"),
        ("aaa", "aa", "", "2 times"),
        ("def f():\n\treturn 1\n", "def f():\n    return 1", "", "line 1:\ndef f():\n\treturn 1"),
        ("abc", "something else", "", "No line is like"),
        ("abc", "", "d", "old is empty"),
        ("a\r\n", "a\r\n", "a\n", "apart from line ends"),
        ("表".encode("shift-jis"), "\\", "/", "middle of a character"),
        (b"caf\xe9", "caf", "thé", "add only ASCII"),
        pytest.param(png(), "PNG", "", "not a text file", id="picture"),
    ],
)
def test_an_edit_that_is_refused_says_why_and_changes_nothing(do, root, content, old, new, said):
    before = contents(fill(root, {"file": content}))
    assert said in do(edit(old, new))[0] and contents(root) == before


def test_a_write_that_fails_leaves_the_old_file(do, root, monkeypatch):
    def fsync(descriptor):
        raise OSError(28, "No space left on device")

    before = contents(root)
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in do(edit("1", "2", "app.py"))[0] and contents(root) == before


def test_no_link_is_written_through(do, root, outside):
    (root / "soft").symlink_to("app.py")
    os.link(outside / "notes.txt", root / "hard")
    seen = do(edit("1", "2", "soft"), call("write_file", path="hard", text="new"))
    assert f"leads to {root}/app.py" in seen[0] and (root / "app.py").read_text() == "x = 1\n"
    assert (outside / "notes.txt").read_text() == SECRET


def test_reading_in_parts(do, root):
    fill(root, {"long": "".join(f"line {n}\n" for n in range(1, 5001)), "a.png": png(), "none": ""})
    os.mkfifo(root / "pipe")
    wanted = {
        "line 7\nline 8\n[lines 7 to 8 of 5000; read on with line=9]": {"line": 7, "lines": 2},
        "of 5000; read on with line=": {},
        "has only 5000 lines": {"line": 5001},
        "a.png\napp.py\nlong": {"path": "."},
        "[empty]": {"path": "none"},
        "is no file": {"path": "pipe"},
    }
    seen = do(*(call("read_file", **{"path": "long"} | it) for it in wanted.values()))
    assert [part for part, text in zip(wanted, seen, strict=True) if part not in text] == []


def test_a_new_file_gets_its_folders(do, root):
    assert do(call("write_file", path="a/b/c.txt", text="é\n")) == ["Created a/b/c.txt."]
    assert (root / "a/b/c.txt").read_bytes() == "é\n".encode()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"root": "~"}, "holds too much"),
        ({"root": "/"}, "holds too much"),
        ({"root": "missing"}, "does not exist"),
        ({"root": __file__}, "is not a folder"),
        ({"read": "docs"}, "must be a list"),
        ({"network": "false"}, "true or false"),
        ({"command_timeout_seconds": 0}, "command_timeout_seconds"),
    ],
)
def test_a_bad_setting_is_named(root, settings, said, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    with pytest.raises(ConfigError, match=said):
        Workspace(**{"root": root} | settings)
