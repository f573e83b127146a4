"""Reading a batch's input, in the many forms in which people and programs save it."""

import base64
import json
import os
import subprocess
import sys
import tracemalloc

import pytest

from hercules_trio import ConfigError
from hercules_trio.batch import _csv, _rows
from hercules_trio.batch._input import Input
from hercules_trio.batch._rows import BadRow
from tests.support.attachments import picture

TABLE = 'id,text,price\n007,"Trop tôt, ça\narrive déjà","1,50"\n8,"Say ""hi""",2.0\n'
ASKED = [("007", "Trop tôt, ça\narrive déjà|1,50"), ("8", 'Say "hi"|2.0')]
LINES = '{"id": "007", "input": "Trop tôt, ça arrive déjà"}\n{"id": 8, "input": "Hi"}\n'
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(content, prompt="{text}", *, name="rows", encoding=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with Input(path, prompt=prompt, encoding=encoding) as rows:
            read.columns, found = rows.columns, list(rows)
            assert rows.count == len(found)
            assert rows.bad_count == sum(isinstance(row, BadRow) for row in found)
        return found

    return read


def asked(rows):
    return [(row.id, row.text) for row in rows]


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_without_a_word(read, caplog, encoding, line_end):
    assert asked(read(TABLE.replace("\n", line_end).encode(encoding), "{text}|{price}")) == ASKED
    assert asked(read(LINES.replace("\n", line_end).encode(encoding), None)) == [
        ("007", "Trop tôt, ça arrive déjà"),
        (8, "Hi"),
    ]
    assert not caplog.records


@pytest.mark.parametrize("english_rows", [0, 2000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Müller owes £500"),
        ("cp1252", "El niño está aquí"),
        ("cp1252", "Café crème à emporter"),
        ("cp1252", "It’s “fine” – €5"),
        ("cp1250", "Zażółć gęślą jaźń, proszę bardzo"),
        ("cp1251", "Привет, как дела? Заказ не пришёл"),
        ("cp932", "注文がまだ届いていません。確認してください"),
    ],
)
def test_a_code_page_is_refused_until_it_is_named(read, encoding, text, english_rows):
    table = "text\n" + "My order has not arrived yet, I am afraid\n" * english_rows + text
    with pytest.raises(ConfigError, match=f"line {english_rows + 2} is not text.*--encoding"):
        read(table.encode(encoding))
    assert read(table.encode(encoding), encoding=encoding)[-1].text == text


@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m", "a\0", "a\fb", "+AGE- ~{x~}", "coding: latin-1 é"]
)
def test_odd_text_is_still_utf8(read, caplog, text):
    assert read(f"text\n{text}\n")[0].text == text
    assert not caplog.records


@pytest.mark.parametrize("shift", ["", "a", "ab"])
def test_a_sample_that_ends_inside_a_character_is_still_utf8(read, shift):
    assert read(f"text\n{shift}{'語' * 70_000}\n")[0].text == shift + "語" * 70_000


def test_a_given_encoding_wins(read, caplog):
    assert read("text\nGröße\n".encode("cp850"), encoding="cp850")[0].text == "Größe"
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_named(read, encoding):
    with pytest.raises(ConfigError, match=f"no encoding '{encoding}'"):
        read(TABLE, encoding=encoding)


def test_bytes_that_do_not_decode_name_their_line(read):
    with pytest.raises(ConfigError, match=r"line 5002 is not text in utf-8.*--encoding"):
        read(b"text\n" + b"fine\n" * 5000 + b"caf\xe9\n", encoding="utf-8")


@pytest.mark.parametrize(
    "table",
    [
        'id;text;price\n007;"Trop tôt, ça\narrive déjà";1,50\n8;"Say ""hi""";2.0',
        'id\ttext\tprice\n007\t"Trop tôt, ça\narrive déjà"\t1,50\n8\tSay "hi"\t2.0\n',
        'id|text|price\n007|"Trop tôt, ça\narrive déjà"|1,50\n8|Say "hi"|2.0\n',
        'id, text, price\n007, "Trop tôt, ça\narrive déjà", "1,50"\n8, Say "hi", 2.0\n',
        'id;text;price;tax, net\n007;"Trop tôt, ça\narrive déjà";1,50;0\n8;Say "hi";2.0\n',
        TABLE.replace("id,text,price", '"ID"," Text ","PRICE","a;b"'),
        TABLE.replace("id,text,price", 'id,text,"pri\nce"'),
        TABLE.replace("id,", "Custom ID,"),
        TABLE.replace("price", "price,size (S|M|L),tax (EUR; net)"),
        TABLE.replace("price", "price,size [S|M|L]"),
        TABLE.replace('50"\n', '50",\n').replace("2.0", "2.0,"),
        TABLE.replace("price\n", "price,\n").replace('50"\n', '50",\n'),
        "\n,,\n" + TABLE.replace("\n8", "\n\n , ,\n8") + ",,\n\n",
    ],
)
def test_a_table_reads_like_a_clean_one(read, caplog, table):
    assert asked(read(table, "{text}|{price}")) == ASKED
    assert not caplog.records


@pytest.mark.parametrize(
    "title", ["Tickets\n", "Tickets, March; all,,\n,,\n", "sep=,\n", 'The 5" disks\n', "Text,,\n\n"]
)
def test_a_title_is_left_out_with_a_warning(read, caplog, title):
    rows = read(title + TABLE)
    header = title.count("\n") + 1
    assert [(row.id, row.line) for row in rows] == [("007", header + 1), ("8", header + 3)]
    assert read.columns == ("id", "text", "price")
    assert f"the header is line {header}," in caplog.text


def test_joined_files_have_one_header(read, caplog):
    rows = read("\ufefftext,stars\na,1\n\ufefftext,stars\nb,2\n")
    assert asked(rows) == [(1, "a"), (2, "b")]
    assert "from line 3 on" in caplog.text


def test_one_column_has_no_separator(read):
    rows = read('Text\nYes, but; no\n"Two\nlines"\n text \n')
    assert asked(rows) == [(1, "Yes, but; no"), (2, "Two\nlines"), (3, " text ")]


def test_a_title_may_be_the_name_of_the_only_column(read):
    assert asked(read("Text\n\nText\ngood\n")) == [(1, "good")]


def test_columns_without_a_name_of_their_own_keep_their_values(read):
    [row] = read(",text,note,note,\n0,a,b,c,d\n")
    assert read.columns == ("column 1", "text", "note", "note (4)", "column 5")
    assert list(row.columns.values()) == ["0", "a", "b", "c", "d"]


def test_a_misquoted_row_keeps_its_id_and_its_text(read):
    _, bad = read('id,text\n8,a\n9,"Hi" she said\n')
    assert (bad.id, bad.columns) == ("9", {"id": "9", "text": '"Hi" she said'})


@pytest.mark.parametrize("last", ["4,d", "Total"])
def test_one_short_line_does_not_spoil_rows_that_end_with_a_separator(read, last):
    rows = read(f"id,text\n1,a,\n2,b,\n3,c,\n{last}\n")
    assert asked(rows[:3]) == [("1", "a"), ("2", "b"), ("3", "c")]


def test_a_late_fault_does_not_have_the_file_read_once_for_each_row(read, monkeypatch):
    passes, lines_of = [], _rows.InputFile.lines
    monkeypatch.setattr(_rows.InputFile, "lines", lambda it: passes.append(1) or lines_of(it))
    with pytest.raises(ConfigError, match="line 102 opens a quote"):
        read("text,note\n" + "a,b,\n" * 100 + 'c,"d\ne,f\n')
    assert len(passes) < 10


def test_an_empty_value_is_asked_with_a_warning(read, caplog):
    assert asked(read("id,text\n1,a\n2,\n", "Q: {text}")) == [("1", "Q: a"), ("2", "Q: ")]
    assert "1 row will be asked with no text, from line 3" in caplog.text


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("2,Yes, but no", "3 values, and the header has 2 columns; put a value that has ','"),
        ("2,Yes,", "3 values, and the header has 2 columns"),
        ("2", "1 value, and the header has 2 columns"),
        ('2,"Hi" she said', "begins with a quote"),
        ("x" * 1025 + ",a", "at most 1024 characters"),
    ],
    ids=range(5),
)
def test_a_bad_row_of_a_table_leaves_the_others(read, row, complaint):
    first, bad, last = read(f"id,text\n1,a\n{row}\n3,c\n")
    assert asked([first, last]) == [("1", "a"), ("3", "c")]
    assert (str(bad.id), bad.line) == ("2", 3)
    assert complaint in bad.error


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("id,text\n7,a\n\n7,b\n", "line 4 has the duplicate id '7', which line 2 has too"),
        ("id,text\n2,a\n,b\n", "line 3 .* line 2 .* without an id has its number"),
        (lines({"id": 7, "text": ""}, {"id": "7", "text": ""}), "line 2 has the duplicate id"),
        ("Title\nid,text,text\n1,a,b\n", "line 2: 'text' is ambiguous"),
        ("id,text, Text\n1,a,b\n", "line 1: 'text' is ambiguous"),
        ("id,ID,text\n1,2,a\n", "line 1: 'id' is ambiguous"),
        (lines({"Text": "a", "TEXT": "b"}), "line 1: 'text' is ambiguous"),
        ("kind,body\nimage,a\ntext,b\nimage,c\n", "ambiguous: it could be line 1 or line 3"),
        ("Text,Survey\n\nid,text,day\n1,a,b\n", "ambiguous: it could be line 1 or line 3"),
        ("Tickets, March\nid;txt\n1;a\n", "line 2: there is no column 'text'; did you mean 'txt'"),
        ("name,body\na,b, c\n", "line 1: there is no column 'text'; choose from name, body"),
        (lines({"body": "a"}), "line 1: there is no column 'text'"),
        ('id,text\n1,"open\n2,b\n3,c\n', "line 2 opens a quote"),
        ('id,text\n1,"open\n2,"b"\n3,c\n', "line 2 opens a quote"),
        ('[\n  {"text": "a"}\n]', r"a JSON array.*jq -c '.\[\]'"),
        ('{\n  "text": "a"\n}', "indented JSON"),
        ("", "no rows"),
        ("id,text\n,\n", "no rows"),
        pytest.param('"' * 60_000 + "\n", "no column 'text'", id="quotes"),
        pytest.param("text" + ",a" * 16_384 + "\nb\n", "more than 16384 columns", id="wide"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(read, content, complaint):
    with pytest.raises(ConfigError, match=f"rows: .*{complaint}"):
        read(content)


def test_what_is_not_an_input_is_refused(read, tmp_path):
    with pytest.raises(ConfigError, match=r"is no \.xlsx workbook"):
        read(b"PK\3\4", name="rows.XLSX")
    with pytest.raises(ConfigError, match="a table needs a template"):
        read(TABLE, None)
    with pytest.raises(ConfigError, match="names no column"):
        read(TABLE, "Classify")
    for path, complaint in ((tmp_path, "Is a directory"), (tmp_path / "none", "No such file")):
        with pytest.raises(ConfigError, match=complaint):
            Input(path)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.csv"
    path.touch()
    os.truncate(path, 2 * 2**30 + 1)
    with pytest.raises(ConfigError, match="limit of 2 GiB"):
        Input(path)


@pytest.mark.parametrize("row", ["a" * 100, '"' + "a\n" * 50 + '"'], ids=["line", "lines"])
def test_a_row_over_the_limit_names_its_line(read, monkeypatch, row):
    for module in (_csv, _rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 100)
    assert read("text\n" + "a" * 99 + "\n")[0].text == "a" * 99
    with pytest.raises(ConfigError, match="line 3: a row may have at most"):
        read(f"text\nshort\n{row}\n")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("{text} {Order No}", "{order_no} {{x}} 5"),
        ("{{text}} {order-no}", "{text} 5"),
        ('Like {"a": {"b": 1}} or {}: {order_no}', 'Like {"a": {"b": 1}} or {}: 5'),
    ],
)
def test_a_value_goes_into_the_template_as_text(read, prompt, text):
    assert read("text,order_no\n{order_no} {{x}},5\n", prompt)[0].text == text


def test_json_values_stay_as_typed(read):
    line = r'{"_id": 3, " Text": "cut \ud83d", "a": 1.50, "b": null, "c": [1, 2e3]}'
    assert asked(read(line, "{text}|{a}|{b}|{c}")) == [(1, "cut \ufffd|1.50||[1, 2e3]")]


def test_a_request_of_serve_keeps_its_settings(read):
    settings = {"instructions": "Be brief", "output_schema": {"type": "object"}, "skill": "sort"}
    [row] = read(lines({"ID": "a", "Input": "Hi", "options": {"max_cost_usd": 2}} | settings), None)
    assert (row.id, row.has_own_id, row.text, row.options.max_cost_usd) == ("a", True, "Hi", 2)
    assert {name: getattr(row, name) for name in settings} == settings


def test_a_line_of_openais_batch_api_becomes_a_request(read):
    turns = [("system", "Be brief"), ("user", "One"), ("assistant", "Two"), ("user", "Three")]
    body = {
        "model": "gpt",
        "messages": [{"role": role, "content": text} for role, text in turns],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    }
    line = {"custom_id": "r-1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    [row] = read(lines(line), None)
    assert (row.id, row.text, row.instructions) == ("r-1", "Three", "Be brief")
    assert [message.content for message in row.history] == ["One", "Two"]
    assert row.output_schema == {"type": "object"}
    assert row.model_settings == {"model": "gpt"}


@pytest.mark.parametrize("api", ["chat/completions", "responses"])
def test_a_line_of_either_api_may_have_a_picture(read, api):
    url = f"data:image/png;base64,{base64.b64encode(picture().data).decode()}"
    if api == "responses":
        parts = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": url}]
        body = {
            "instructions": "Be brief",
            "input": [{"type": "message", "role": "user", "content": parts}],
            "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}},
        }
    else:
        parts = [
            {"type": "text", "text": "What?"},
            {"type": "image_url", "image_url": {"url": url}},
        ]
        body = {
            "messages": [
                {"role": "system", "content": "Be brief"},
                {"role": "user", "content": parts},
            ],
            "response_format": {"type": "json_object"},
        }
    line = json.dumps({"url": f"/v1/{api}", "body": body})
    row, remote = read(f"{line}\n{line.replace(url, 'https://example.org/a.png')}", None)
    assert (row.text, row.instructions) == ("What?", "Be brief")
    assert (row.output_schema, row.attachments[0].data) == ({"type": "object"}, picture().data)
    assert url not in row.columns["body"]
    assert "nothing is fetched" in remote.error


def test_the_input_of_a_line_for_responses_may_be_a_text(read):
    [row] = read(lines({"url": "/v1/responses", "body": {"input": "Hi"}}), None)
    assert (row.text, row.history) == ("Hi", None)


@pytest.mark.parametrize(
    "table",
    [
        'id\ttext\n1\t"Big screen\n2\tSmall one\n3\tMonitor 24"\n',
        'text\tprice\n"Big screen\t5\nMonitor 24"\t7\n',
        'id\ttext\tnote\n1\t"Big screen\n2\tMonitor 24"\n',
        'id,text\n1,"Big screen\n2,Monitor 24"\n',
        'text\n"Big screen\nMonitor 24"\n',
        'sku,text\nTV-1,"Big, flat\nCB-2,Cable\nMON-3,Monitor 24"\n',
        'text,price\n"Big screen,5\nCable,6\nMonitor 24",7\n',
        'id\ttext\tnote\n1\t"Big screen\n2\tHe said so"\tok\n',
    ],
)
def test_rows_between_two_stray_quotes_are_not_merged(read, table):
    with pytest.raises(ConfigError, match=r"line 2 opens a quote and line \d ends it"):
        read(table, name="rows.tsv")


@pytest.mark.parametrize(
    ("separator", "first", "value"),
    [
        ("\t", "1", "Main Street 1\nOslo, 0150"),
        (",", "1", "Main Street 1\nOslo, 0150"),
        (",", "1", "Please ship to\n12, High Street 4"),
        ("\t", "1", "NullPointerException\n\tat Foo.bar(Foo.java:12)"),
        (";", "1", "int a;\nint b;"),
        (",", '"1"', "Big screen\n2,Monitor 24"),
    ],
)
def test_a_quoted_value_of_several_lines_is_still_one_value(read, separator, first, value):
    table = f'id{separator}text\n{first}{separator}"{value}"\n'
    assert asked(read(table)) == [("1", value)]


@pytest.mark.parametrize(
    ("line", "row_id", "complaint"),
    [
        ('{"id": "b", "input": "cut', "b", "not one JSON value"),
        ("Exported today", 2, "not one JSON value"),
        ('"Hi"', 2, "a line is an object"),
        ('{"id": "b", "text": "Hi"}', "b", "--prompt"),
        ('{"input": "Hi", "run_id": "r"}', 2, "cannot have `run_id`"),
        ('{"input": "Hi", "allowed_tools": []}', 2, "cannot have `allowed_tools`"),
        ('{"input": "Hi", "wait": false}', 2, "cannot have `wait`"),
        ('{"input": null}', 2, "no `history`"),
        ('{"type": "cancel", "id": "b"}', "b", "only be 'request'"),
        ('{"custom_id": "b", "url": "/v1/embeddings", "body": {}}', "b", "/v1/embeddings"),
        ('{"body": {"messages": [], "tools": [{}]}}', 2, "`body.tools`"),
        ('{"body": {"messages": []}}', 2, "no message of the user"),
        ('{"body": {"messages": [{"role": [], "content": "Hi"}]}}', 2, "role"),
        pytest.param('{"input": ' + "[" * 9999, 2, "nested", id="deep"),
    ],
)
def test_a_bad_line_leaves_the_others(read, line, row_id, complaint):
    first, bad, last = read(f'{{"input": "a"}}\n\n{line}\n{{"input": "c"}}', None)
    assert asked([first, last]) == [(1, "a"), (3, "c")]
    assert (bad.id, bad.line) == (row_id, 3)
    assert complaint in bad.error


def test_the_rows_stay_when_the_file_is_edited(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("text\na\nb\n")
    with Input(path, prompt="{text}") as rows:
        path.write_text("gone")
        assert [(one.text, two.text) for one, two in zip(rows, rows, strict=True)] == [
            ("a", "a"),
            ("b", "b"),
        ]


def test_a_dash_is_standard_input():
    program = (
        "from hercules_trio.batch._input import Input\n"
        "with Input('-') as rows: print([row.id for row in rows])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=LINES.encode(), capture_output=True, timeout=60
    )
    assert done.stdout == b"['007', 8]\n", done.stderr


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("id,text\n" + "".join(f"{n:01000},a\n" for n in range(4000)))
    tracemalloc.start()
    try:
        with Input(path, prompt="{text}", encoding="utf-8") as rows:
            assert sum(1 for _ in rows) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
