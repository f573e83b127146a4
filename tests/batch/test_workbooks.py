"""Workbooks in and out. The expected texts of numbers are those that LibreOffice shows."""

import datetime
import io
import re
import sys

import openpyxl
import pytest

from hercules_trio import Agent, ConfigError, Store
from hercules_trio.batch import _sheet, _workbook, run_batch
from hercules_trio.batch._input import Input
from hercules_trio.batch._rows import BadRow
from hercules_trio.testing import ScriptedModel
from tests.support.agents import echo
from tests.support.workbooks import edited, workbook

NUMBERS = [
    (7, "000", "007"),
    (7, "General", "7"),
    (7.0, "@", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (4006381333931, "General", "4006381333931"),
    (0.00001, "General", "0.00001"),
    (2.675, "0.00", "2.68"),
    (0.5, "#.##", ".5"),
    (-0.001, "0.00", "0.00"),
    (-1234.5, "#,##0.00", "-1,234.50"),
    (1234567, '#,##0.0,,"M"', "1.2M"),
    (0.256, "0.0%", "25.6%"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
    (-5, '"$"#,##0', "-$5"),
    (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "-"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (5551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "555-1234"),
    (2025551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(202) 555-1234"),
    (42, '"INV-"0000', "INV-0042"),
    (3, '0" days"', "3 days"),
    (3, 'General" kg"', "3 kg"),
    (1, '"Yes";;"No"', "Yes"),
    (1.5, "[h]:mm", "36:00"),
    (12.5, "0.0 m", "12.5 m"),
    (-5, '[<0]"minus "0;0', "minus 5"),
    (-5, '[Red][<0]"$"-0;"$"0', "$-5"),
    (-5000, '[>=1000]0,"K";0', "-5000"),
    (1234.5, "#,##0.00 USD", "1,234.50 USD"),
]
# These differ from what a spreadsheet shows, so that nothing is ambiguous or lost.
REWRITTEN = [
    (46085, "dd/mm/yyyy", "2026-03-04"),
    (46085.75, "[$-409]mmmm\\ d\\,\\ yyyy;@", "2026-03-04"),
    (46085.604166666664, "m/d/yy h:mm", "2026-03-04 14:30"),
    (46085.99999999, "yyyy-mm-dd hh:mm:ss", "2026-03-05 00:00:00"),
    (0.6041666, "h:mm AM/PM", "14:30"),
    (46085, 14, "2026-03-04"),
    (46085, 31, "2026-03-04"),
    (10**9, "yyyy-mm-dd", "1000000000"),
    (-5, "0;[Red]0", "-5"),
    (-5, '[Red][<0]"$"0;"$"0', "-$5"),
    (-1234567, '[>=1000000]0.0,,"M";[<=-1000000]0.0,,"M";0', "-1.2M"),
    (123456, "0.0E+00", "123456"),
    (0.3, "# ?/?", "0.3"),
    (1.25, "# #/#", "1.25"),
    (83.456 / 86400, "mm:ss.00", "00:01:23.46"),
]


@pytest.fixture
def read(tmp_path):
    def read(data, prompt="{text}", name="rows.xlsx", **settings):
        (tmp_path / name).write_bytes(data)
        with Input(tmp_path / name, prompt=prompt, **settings) as rows:
            read.columns = rows.columns
            return [it.error if isinstance(it, BadRow) else it.text for it in rows]

    return read


def test_numbers_and_dates_read_as_they_are_shown(read):
    def fill(book, sheet):
        for row, (value, code, _) in enumerate(NUMBERS + REWRITTEN, 1):
            sheet.write_number(row, 0, value, book.add_format({"num_format": code}))

    assert read(workbook([["text"]], fill=fill)) == [it[2] for it in NUMBERS + REWRITTEN]


def test_dates_of_a_workbook_that_counts_from_1904(read):
    rows = [["text"], [datetime.date(2026, 3, 4)]]
    assert read(workbook(rows, date_1904=True, default_date_format="d/m/y")) == ["2026-03-04"]


def test_texts_truth_values_and_the_values_of_formulas(read):
    def fill(book, sheet):
        sheet.write_formula("A5", "=6*7", None, 42)
        sheet.write_formula("A6", '="a"&"b"', None, "ab")
        sheet.write_formula("A7", "=1/0", None, "#DIV/0!")
        sheet.write_rich_string("A8", "so ", book.add_format({"bold": True}), "bold")

    rows = [["text"], ["007"], ["one\r\ntwo <&> 😀"], [True]]
    expected = ["007", "one\ntwo <&> 😀", "TRUE", "42", "ab", "#DIV/0!", "so bold"]
    assert read(workbook(rows, fill=fill)) == expected
    assert read(workbook(rows, fill=fill, constant_memory=True), name="no suffix") == expected


def test_a_formula_that_was_never_calculated_is_not_taken_for_empty_or_zero(read, caplog):
    rows = [["text", "other"], ["=1+1", 1], ["fine", "=2+2"]]
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    for data in (file.getvalue(), workbook(rows)):
        bad, good = read(data)
        assert (bad.partition(";")[0], good) == ("the formula in A2 has no saved value", "fine")
    assert "such as B3, are read as empty" in caplog.text
    calculated = edited(workbook(rows), "workbook.xml", lambda it: it.replace(b"fullCalc", b"x"))
    assert read(edited(calculated, "workbook.xml", lambda it: re.sub(b'xOnLoad="1"', b"", it))) == [
        "0",
        "fine",
    ]


def test_no_cell_of_an_array_that_was_never_calculated_is_taken_for_zero(read):
    def fill(book, sheet):
        sheet.write_array_formula("B2:B3", "{=A2:A3*2}")

    first, second, below = read(workbook([["n", "text"], [1], [2], [3, 0]], fill=fill))
    assert ("B2 has no saved" in first, "B3 has no saved" in second, below) == (True, True, "0")


def test_text_that_looks_like_an_escape_is_kept(read):
    texts = ["a_x000D_b", "id_x005F_b", "x005F_c"]
    assert read(workbook([["text"], *([it] for it in texts)])) == texts


@pytest.mark.parametrize(
    ("prompt", "expected", "columns"),
    [
        ("{text}", "a", ("text", "Price EUR", "USD")),
        ("{price}", "1", ("text", "Price", "USD")),
        ("{text} {price}", "a 1", ("text", "Price", "USD")),
        ("{text} {usd}", "a 2", ("text", "EUR", "USD")),
    ],
)
def test_either_line_of_a_merged_header_names_a_column(read, prompt, expected, columns):
    def fill(book, sheet):
        sheet.merge_range("A1:A2", "text")
        sheet.merge_range("B1:C1", "Price")

    assert read(workbook([[], ["", "EUR", "USD"], ["a", 1, 2]], fill=fill), prompt) == [expected]
    assert read.columns == columns


def test_a_title_margins_empty_rows_and_a_wrong_size(read, caplog):
    rows = [["Reviews, March"], [], ["", "ID", "Text"], [], ["", 1, "a"], [], ["", 2, "b", "note"]]
    data = edited(workbook(rows), "sheet1.xml", lambda it: it.replace(b"A1:D7", b"A1:A1"))
    assert read(data, "{id} {text}") == ["1 a", "2 b"]
    assert read.columns == ("ID", "Text", "column 3")
    assert "the header is line 3" in caplog.text


def test_merged_cells_and_a_header_of_two_lines(read):
    def fill(book, sheet):
        sheet.merge_range("A1:A2", "shop")
        sheet.merge_range("A3:A4", "Oslo")

    data = workbook([["", "sales"], ["", "month"], ["", "May"], ["", "June"]], fill=fill)
    assert read(data, "{shop}") == ["Oslo", "Oslo"]
    assert read(data, "{shop} {month}") == ["Oslo May", "Oslo June"]


def test_hidden_rows_are_read_with_a_warning(read, caplog):
    data = workbook(
        [["text"], ["a"], ["b"]], fill=lambda _, it: it.set_row(2, options={"hidden": 1})
    )
    assert read(data) == ["a", "b"]
    assert "hidden or filtered rows are read too, from line 3" in caplog.text


def test_the_sheet_is_the_only_one_with_the_columns(read, caplog):
    notes, first, second = [["Read me"]], [["text"], ["a"]], [["text"], ["b"]]
    assert read(workbook(notes, [], first, [["text"]])) == ["a"]
    assert "only the sheet 'Sheet3' is read" in caplog.text
    with pytest.raises(ConfigError, match="'Sheet1', 'Sheet2'; choose one with --sheet"):
        read(workbook(first, second))
    assert read(workbook(first, second), sheet=" sheet2") == ["b"]
    assert read(workbook(first, second, fill=lambda book, _: book.worksheets()[1].hide())) == ["a"]
    with pytest.raises(ConfigError, match=r"no sheet 'Shet2'.*Sheet2"):
        read(workbook(first, second), sheet="Shet2")
    with pytest.raises(ConfigError, match=r"no sheet has.*'Sheet2', line 1: .* 'txet'.*text"):
        read(workbook(notes, first), "{txet}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: it[:-100], "damaged"),
        (lambda it: edited(it, "sheet1.xml", lambda xml: xml[:-60]), "damaged"),
        (lambda it: b"\xd0\xcf\x11\xe0" + it, "has a password, or is in Excel's old format"),
        (lambda it: edited(it, "styles", lambda xml: xml + b" " * 2**25), "limit of 32 MiB"),
        (
            lambda it: edited(
                it, "sheet1.xml", lambda x: x.replace(b"<c ", b" " * 2**25 + b"<c ", 1)
            ),
            "a row of the sheet unpacks to more than 32 MiB",
        ),
        (lambda it: workbook([["text"]]), "there are no rows"),
    ],
)
def test_a_bad_workbook_gets_a_message_that_names_the_cause(read, change, words):
    with pytest.raises(ConfigError, match=words):
        read(change(workbook([["text"], ["a"]])))


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (_workbook, "MAX_SHEET_BYTES", "sheet1.xml unpacks to more"),
        (_workbook, "MAX_TEXTS_BYTES", "sharedStrings.xml unpacks to more"),
        (_sheet, "MAX_CELLS", "more than 1 cells"),
    ],
)
def test_the_limits_on_what_is_unpacked(read, monkeypatch, module, limit, words):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(ConfigError, match=words):
        read(workbook([["text"], ["a"]]))


def test_without_the_extra_the_message_says_how_to_install_it(read, monkeypatch):
    data = workbook([["text"], ["a"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ConfigError, match=r'pip install ".\[sheets\]"'):
        read(data)


@pytest.fixture
def write(tmp_path):
    """Runs a batch whose model repeats each row's text, and returns the cells of the output."""
    store = Store(tmp_path / "runs.db")

    async def write(data, steps=(echo,), **settings):
        (tmp_path / "in").write_bytes(data)
        agent, out = Agent(ScriptedModel(steps), store=store), tmp_path / "out.xlsx"
        await run_batch(agent, tmp_path / "in", out, prompt="{text}", **settings)
        return list(openpyxl.load_workbook(out).active.rows)

    return write


async def test_written_cells_are_typed(write):
    def fill(book, sheet):
        sheet.write_number("A2", 7, book.add_format({"num_format": "000"}))

    answer = (
        '{"n": 3, "x": 1.5, "ok": false, "day": "2026-03-04", "or_null": "2026-03-05",'
        ' "zip": "007", "long": 12345678901234567890, "list": [1], "no": null}'
    )
    date = {"type": "string", "format": "date"}
    schema = {"properties": {"day": date, "or_null": {"anyOf": [{"type": "null"}, date]}}}
    rows = [["id", "when", "text"], ["", datetime.datetime(2026, 1, 2), answer]]
    data = workbook(rows, fill=fill, default_date_format="dd.mm.yyyy")
    header, row = await write(data, output_type=schema)
    assert {name.value: cell.value for name, cell in zip(header, row, strict=True)} == {
        "id": 7,
        "when": datetime.datetime(2026, 1, 2),
        "text": answer,
        "answer": answer,
        "stop_reason": "answered",
        "complete": True,
        "n": 3,
        "x": 1.5,
        "ok": False,
        "day": datetime.datetime(2026, 3, 4),
        "or_null": datetime.datetime(2026, 3, 5),
        "zip": "007",
        "long": "12345678901234567890",
        "list": "[1]",
        "no": None,
    }
    assert [cell.number_format for cell in row[:2]] == ["000", "dd.mm.yyyy"]


async def test_a_date_field_that_is_no_date_is_sent_back(write):
    steps = ['{"day": "March 4th"}', '{"day": "2026-02-30"}', '{"day": "2026-03-04"}']
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    _, row = await write(b"text\nwhen\n", steps, output_type=schema)
    assert row[-1].value == datetime.datetime(2026, 3, 4)


async def test_text_is_never_a_formula_a_link_or_markup(write):
    texts = ["=1+1", "{=A1}", "+1", "@SUM(A1)", "https://example.invalid", "007", "<r><f>1</f></r>"]
    _, *rows = await write("\n".join(["text", *texts]).encode())
    cells = [(cell.value, cell.data_type, cell.hyperlink) for row in rows for cell in row[:2]]
    assert cells == [(text, "s", None) for text in texts for _ in range(2)]


async def test_a_text_that_no_cell_can_hold_is_cut_with_a_warning(write, caplog):
    _, row = await write(("text\n" + "😀" * 20_000).encode())
    assert row[1].value.endswith("😀… [cut]")
    assert len(row[1].value.encode("utf-16-le")) <= 2 * 32_767
    assert "longer texts are cut, from row 2 on" in caplog.text


async def test_a_copy_is_kept_only_of_an_output_that_would_lose_something(write, tmp_path):
    data = workbook([["text", "label"], ["a", "a"], ["b", 2]])
    for settings in ({"limit": 1}, {}, {}, {"expect": {"answer": "label"}}):
        await write(data, **settings)
    assert not list(tmp_path.glob("out.*.xlsx"))
    book = openpyxl.load_workbook(tmp_path / "out.xlsx")
    book.create_sheet("Mine")["A1"] = "my notes"
    book.save(tmp_path / "out.xlsx")
    await write(data, expect={"answer": "label"})
    assert openpyxl.load_workbook(tmp_path / "out.1.xlsx")["Mine"]["A1"].value == "my notes"
    await write(data, limit=1)
    assert openpyxl.load_workbook(tmp_path / "out.2.xlsx").active.max_row == 3
