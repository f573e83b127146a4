"""Which files can be attached, how they are counted, and how they travel through the runtime."""

import io
import json
import logging
import sqlite3
import subprocess
import tomllib
from base64 import b64encode
from contextlib import closing

import msgspec
import pypdf
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from hercules_trio import (
    Account,
    Agent,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    LoopContext,
    Store,
    UserMessage,
    dump_history,
    load_history,
    tool,
)
from hercules_trio.batch import run_batch
from hercules_trio.models import OpenAIModel
from hercules_trio.otel import Tracing
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import file_tools
from tests.support.agents import Recorder, agent_of, assert_valid, observations, using
from tests.support.attachments import document, pdf, picture, png
from tests.support.commands import command_line
from tests.support.paths import ROOT
from tests.support.provider import completion
from tests.support.serve_client import LOOKUP, serving
from tests.support.serve_client import agent_of as served_agent

SHOT = picture()
ZIP = b"PK\x03\x04" + bytes(60)


def giving(value):
    @tool
    async def look():
        """Look."""
        return value

    return look


async def observation_of(value):
    return (await agent_of([call("look"), "ok"], giving(value)).handle("go")).messages[2]


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (png(), "image/png"),
        (b"\xff\xd8\xff\xe0" + bytes(40), "image/jpeg"),
        (b"GIF89a\x01\0\x01\0" + bytes(30), "image/gif"),
        (b"RIFF\x24\0\0\0WEBPVP8 " + bytes(30), "image/webp"),
        (pdf(), "application/pdf"),
        (b"%PDF-1.4\n1 0 obj\n<<>>\nendobj\n%%EOF\n", "application/pdf"),
        (b"BMW sales rose.", "text/plain"),
        (b"GIF files are old.", "text/plain"),
    ],
    ids=lambda value: repr(value[:10]),
)
def test_the_type_comes_from_the_content_and_not_the_name(tmp_path, data, media_type):
    (tmp_path / "file.jpg").write_bytes(data)
    assert Attachment.from_path(tmp_path / "file.jpg") == Attachment(data, media_type, "file.jpg")


@pytest.mark.parametrize("data", [b"\r\n" + pdf(), b"\xef\xbb\xbf" + pdf(), pdf() + b" " * 3000])
def test_a_pdf_may_have_something_around_it(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    found = Attachment.from_path(tmp_path / "a")
    assert (found.media_type, found.data[:5]) == ("application/pdf", b"%PDF-")


@pytest.mark.parametrize("line", ["Größe überschritten\n", "Нет места\n", "容量が不足\n"])
def test_a_stray_byte_is_refused_with_its_line(line):
    with pytest.raises(ConfigError, match="line 51 is not UTF-8"):
        Attachment(line.encode() * 50 + b"caf\xe9", "text/plain")


def test_a_code_page_is_never_guessed_and_can_be_given(tmp_path):
    text = "Müller owes £500"
    (path := tmp_path / "a.txt").write_bytes(data := text.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"'a.txt' .* line 1 is not UTF-8.*charset=cp1252"):
        Attachment.from_path(path)
    assert Attachment.from_path(path, encoding="cp1252").data == text.encode()
    for unicode in ("utf-8", "utf-8-sig", "utf-16"):
        (other := tmp_path / "b.txt").write_bytes(text.encode(unicode))
        assert Attachment.from_path(other, encoding="cp1252").data == text.encode()
    assert Attachment(data, "text/csv; charset=windows-1252") == Attachment(
        text.encode(), "text/csv"
    )
    with pytest.raises(ConfigError, match="no encoding 'klingon'"):
        Attachment.from_path(path, encoding="klingon")


def test_a_wrong_type_is_corrected():
    assert Attachment(png(), "image/jpg").media_type == "image/png"
    assert Attachment(b"{}", "Application/JSON; charset=utf-8").media_type == "application/json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text_is_kept_as_utf_8_however_it_was_saved(tmp_path, encoding):
    text = "Le café coûte 5 €, et la crème brûlée était déjà payée.\n"
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Attachment.from_path(tmp_path / "a.txt").data == text.encode()


@pytest.mark.parametrize(
    ("data", "media_type", "why"),
    [
        (b"", "image/png", "is empty"),
        (b"\xef\xbb\xbf", "text/plain", "is empty"),
        (png() + bytes(20 * 2**20), "image/png", "is larger than 20 MiB"),
        (ZIP, "application/zip", "is application/zip: an attachment is a PNG"),
        (ZIP, "image/png", "is application/zip"),
        (b"words", "audio/wav", "is audio/wav"),
        (b"words", "image/png", "is said to be image/png, and its data is not"),
        (b"\0\1\2 binary", "text/plain", "is said to be text/plain"),
        ("words", "text/plain", "must be bytes, not str"),
    ],
    ids=lambda value: repr(value[:10]),
)
def test_a_bad_attachment_is_refused_by_name(data, media_type, why):
    with pytest.raises(ConfigError, match=f"the attachment 'odd.bin' {why}"):
        Attachment(data, media_type, "odd.bin")


@pytest.mark.parametrize(
    ("text", "given", "why"),
    [
        ("go", ["shot.png"], "Attachment.from_path"),
        ("go", SHOT, "a list of Attachment"),
        ("go", [SHOT] * 101, "at most 100"),
        ("go", [picture(filler=2**20)] * 65, "64 MiB in all"),
        (None, [SHOT], "need a text"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_bad_list_is_refused_before_any_call(text, given, why):
    model = Recorder(["ok"])
    with pytest.raises(ConfigError, match=why):
        await Agent(model).handle(text, history=[UserMessage("hi")], attachments=given)
    assert model.requests == []


async def test_a_request_and_a_stream_carry_attachments():
    model = Recorder(["ok"])
    await Agent(model).handle("See.", attachments=iter([SHOT]))
    async with Agent(model).stream("See.", attachments=[SHOT]) as events:
        assert [event async for event in events]
    assert [request.messages for request in model.requests] == [(UserMessage("See.", (SHOT,)),)] * 2


async def test_a_tool_returns_one_alone_or_in_a_list():
    alone = await observation_of(SHOT)
    assert alone.attachments == (SHOT,)
    assert alone.content == f"[attached: shot.png, image/png, {len(SHOT.data)} bytes]"
    listed = await observation_of(["Two:", SHOT, {"n": 2}, document()])
    assert (listed.content, listed.attachments) == ('Two:\n{"n":2}', (SHOT, document()))
    for value in {"shots": [SHOT]}, {"a": SHOT}.values(), iter([SHOT]):
        nested = await observation_of(value)
        assert "alone or in a list" in nested.content and "iVBOR" not in nested.content


async def test_the_model_learns_why_a_tool_could_not_attach_a_file():
    @tool
    def look():
        """Look."""
        return Attachment(ZIP, "application/zip", "all.zip")

    result = await agent_of([call("look"), "ok"], look).handle("go")
    assert "'all.zip' is application/zip" in observations(result)[0]


async def test_call_tool_gives_an_attachment_to_its_caller_alone():
    @tool
    async def outer(ctx: LoopContext) -> str:
        """Look, and tell."""
        return (await ctx.call_tool("look")).name

    result = await agent_of([call("outer"), "ok"], outer, giving(SHOT)).handle("go")
    assert (observations(result), result.version) == (["shot.png"], 1)


@pytest.mark.parametrize(("changes", "rounds"), [(True, 9), (False, 5)])
async def test_a_screen_that_changes_is_no_repeated_output(changes, rounds):
    seeds = iter(range(99))

    @tool
    async def look():
        """Look."""
        return ["The screen.", picture(seed=next(seeds) * changes)]

    result = await agent_of([call("look")], look, max_tool_iterations=9).handle("go")
    assert result.usage.iterations == rounds


@pytest.mark.parametrize("file", [SHOT, document()])
async def test_read_file_gives_a_picture_or_a_pdf(tmp_path, file):
    (tmp_path / file.name).write_bytes(file.data)
    agent = agent_of([call("read_file", path=file.name), "ok"], *file_tools(tmp_path))
    assert (await agent.handle("go")).messages[2].attachments == (file,)


async def test_only_a_transcript_with_attachments_is_version_2():
    plain = await agent_of(["ok"]).handle("go")
    shown = await agent_of([call("look"), "ok"], giving(SHOT)).handle(
        "go", attachments=[document()]
    )
    for result, version in (plain, 1), (shown, 2):
        assert result.version == json.loads(dump_history(result.messages))["version"] == version
        assert load_history(msgspec.json.encode(result)) == result.messages
        assert_valid(result.messages)
    assert b"attachments" not in dump_history(plain.messages)


@pytest.mark.parametrize(
    ("file", "tokens"),
    [
        (picture(width=750, height=1000, filler=10**6), 1000),
        (document(pages=3), 6000),
        (Attachment(b"word " * 800, "text/plain"), 1000),
    ],
)
async def test_an_attachment_is_estimated_by_pixels_pages_or_text(file, tokens):
    model = Recorder(["ok"])
    result = await Agent(model).handle("go", attachments=[file])
    assert tokens <= result.usage.input_tokens < tokens + 50
    tight = BoundedExecutionOptions(max_total_tokens=tokens)
    refused = await Agent(model).handle("go", tight, attachments=[file])
    assert (refused.stop_reason, len(model.requests)) == ("max_total_tokens", 1)


@pytest.mark.parametrize(("cap", "reason"), [(6000, "account_exhausted"), (9000, "answered")])
async def test_an_account_reserves_for_a_picture_by_its_pixels(cap, reason):
    agent = Agent(ScriptedModel([using(1500, 5, text="ok")]), store=Store(":memory:"))
    async with agent:
        result = await agent.handle(
            "go",
            attachments=[picture(width=1500, height=1000, filler=10**6)],
            accounts=[Account("a", max_total_tokens=cap)],
        )
    assert result.stop_reason == reason


def encrypted_pdf(algorithm, *, pages, chars_per_page):
    """A PDF that opens without a password, as bank statements often do."""
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    names = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(name) for key, name in names.items()})
    fonts = DictionaryObject({NameObject("/F"): font})
    for _ in range(pages):
        page, text = writer.add_blank_page(595, 842), DecodedStreamObject()
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        text.set_data(b"BT /F 1 Tf (%s) Tj ET" % (b"7" * chars_per_page))
        page.replace_contents(text.flate_encode())
    writer.encrypt(user_password="", owner_password="owner", algorithm=algorithm)
    writer.write(file)
    return file.getvalue()


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-128", "AES-256"])
@pytest.mark.parametrize(("cap", "reason"), [(70_000, "account_exhausted"), (90_000, "answered")])
async def test_an_encrypted_pdf_reserves_for_its_pages_and_its_text(algorithm, cap, reason):
    """pypdf reads AES only with `cryptography`, which is why that package is required.

    The bound is 75,000 tokens: for each page, 8,000 plus the 17,000 bytes of text beyond 3,000.
    """
    data = encrypted_pdf(algorithm, pages=3, chars_per_page=20_000)
    statement = Attachment(data, "application/pdf")
    assert statement.extent == 3
    async with Agent(ScriptedModel([using(1500, 5, text="ok")]), store=Store(":memory:")) as agent:
        accounts = [Account("a", max_total_tokens=cap)]
        result = await agent.handle("go", attachments=[statement], accounts=accounts)
    assert result.stop_reason == reason


def test_cryptography_is_a_required_package():
    """Other test dependencies install it too, so the test above would not notice its removal."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(name.startswith("cryptography") for name in required)


@pytest.mark.parametrize("going_on", ["after", "history"])
async def test_a_store_keeps_an_attachment_once_and_as_long_as_it_is_needed(tmp_path, going_on):
    large, store = picture(filler=2**20), Store(tmp_path / "runs.db")

    def files():
        with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
            # The other two are the system text and the tools.
            return connection.execute("SELECT count(*) - 2 FROM files").fetchone()[0]

    model = ScriptedModel([call("look"), "ok"])
    async with Agent(model, [giving(large)], store=store) as agent:
        result = await agent.handle("go", attachments=[large, document()])
        for _ in range(10):
            given = {"after": result} if going_on == "after" else {"history": result.messages}
            result = await agent.handle("more", **given)
        assert (await store.result(result.run_id)).messages == result.messages
    assert (tmp_path / "runs.db").stat().st_size < 1.3 * 2**20 and files() == 2
    waits = Agent(model, [giving(None)], store=store, needs_approval=["look"])
    async with waits:
        paused = await waits.handle("go", attachments=[large])
    assert (await store.prune(0), files()) == (11, 1)
    assert (await store.result(paused.run_id)).messages[0].attachments == (large,)


async def test_a_run_id_is_for_the_same_attachments_and_damage_is_noticed(tmp_path):
    store = Store(tmp_path / "runs.db")
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        first = await agent.handle("go", attachments=[SHOT], run_id="r")
        assert (await agent.handle("go", attachments=[SHOT], run_id="r")).steps == first.steps
        with pytest.raises(ConfigError, match="another request"):
            await agent.handle("go", attachments=[picture(seed=1)], run_id="r")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection, connection:
        connection.execute("UPDATE files SET data = x'00'")
    with pytest.raises(ConfigError, match="is damaged: an attachment"):
        await store.result("r")


async def test_a_key_in_attached_text_is_masked_even_if_it_is_known_only_later():
    file = Attachment(b"KEY=sk-attached-0123456789", "text/plain")
    OpenAIModel("m", api_key="sk-attached-0123456789")
    agent = agent_of([call("look"), "ok"], giving(file))
    result = await agent.handle("go", history=[UserMessage("a", (file,))], attachments=[file])
    assert [a.data for m in result.messages for a in m.attachments] == [b"KEY=[redacted]"] * 3


async def test_logs_and_traces_have_no_data(caplog):
    caplog.set_level(logging.DEBUG)
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    note = Attachment(b"private words", "text/plain", "note.txt")
    result = await agent_of([call("look"), "ok"], giving([SHOT, note])).handle(
        "go", attachments=[SHOT, note], on_event=Tracing(provider, capture_content=True)
    )
    written = caplog.text + repr(result) + "".join(s.to_json() for s in spans.get_finished_spans())
    assert "note.txt" in written
    assert not any(data in written for data in ("private words", "IHDR", "iVBOR", "cHJpdmF0"))


def as_json(attachment):
    data = b64encode(attachment.data).decode()
    return {"name": attachment.name, "media_type": attachment.media_type, "data": data}


async def test_serve_takes_attachments_with_a_request_and_from_a_clients_tool():
    async with serving(served_agent([call("lookup"), "ok"])) as client:
        asked = await client.ask(
            {"id": 1, "input": "go", "attachments": [as_json(SHOT)], "tools": [LOOKUP]}
        )
        answer = {"type": "tool_result", "id": 1, "call_id": asked["call_id"], "output": "Found."}
        result = await client.ask(answer | {"attachments": [as_json(document())]})
        empty = as_json(SHOT) | {"data": ""}
        refusal = await client.ask({"id": 2, "input": "go", "attachments": [empty]})
    request, _, found, _ = load_history(json.dumps(result))
    assert (result["version"], request.attachments) == (2, (SHOT,))
    assert (found.content, found.attachments) == ("Found.", (document(),))
    assert (refusal["id"], refusal["code"]) == (2, "invalid_message")
    assert "'shot.png' is empty" in refusal["message"]


async def test_a_row_of_a_batch_has_attachments(tmp_path):
    rows = [{"input": "go", "attachments": [as_json(picture(f"{n}.png"))]} for n in range(2)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = ScriptedModel([lambda request: request.messages[0].attachments[0].name])
    async with Agent(model, store=Store(":memory:")) as agent:
        await run_batch(agent, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
        await run_batch(agent, tmp_path / "in.jsonl", tmp_path / "out.csv")
    written = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["answer"] for line in written] == ["0.png", "1.png"]
    table = (tmp_path / "out.csv").read_text("utf-8")
    assert "0.png, image/png" in table and "iVBOR" not in table


@pytest.fixture
def run(provider, tmp_path):
    def run(*arguments, **settings):
        model = "--base-url", run.server.url, "--model", "m"
        return command_line("run", *arguments, *model, cwd=tmp_path, **settings)

    run.server = provider(completion("ok"))
    return run


def test_files_and_standard_input_are_attached(run, tmp_path):
    (tmp_path / "shot.png").write_bytes(SHOT.data)
    done = run("Explain", "--attach", "-", "--attach", "shot.png", "--save", "r", input="disk full")
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
    text, image = run.server.bodies[0]["messages"][-1]["content"]
    assert text["text"] == 'Explain\n\n<attachment name="standard input">\ndisk full\n</attachment>'
    assert image["image_url"]["url"].endswith(as_json(SHOT)["data"])
    assert load_history((tmp_path / "r").read_bytes())[0].attachments[1] == SHOT
    assert "Answered" in command_line("show", "r", cwd=tmp_path).stdout


def test_input_that_was_not_read_gets_a_note(run, tmp_path):
    (tmp_path / "log").write_text("disk full")
    with open(tmp_path / "log") as file:
        for settings in {"input": "disk full"}, {"stdin": file}:
            assert "not read; add --attach -" in run("Explain", **settings).stderr
        assert file.read() == "disk full"
    assert "disk full" not in str(run.server.bodies)
    for settings in {"input": ""}, {"stdin": subprocess.DEVNULL}:
        assert run("Explain", **settings).stderr == ""


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (("go", "--attach", "absent.png"), "cannot attach absent.png: No such file"),
        (("go", "--attach", "all.zip"), "'all.zip' is application/zip"),
        (("go", "--attach", "-"), "'standard input' is empty"),
        (("-", "--attach", "-"), "only once"),
    ],
)
def test_a_bad_file_is_refused_before_any_call(run, tmp_path, arguments, why):
    (tmp_path / "all.zip").write_bytes(ZIP)
    done = run(*arguments, input="")
    assert (done.returncode, run.server.bodies) == (2, []) and why in done.stderr
