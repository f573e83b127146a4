"""Makes `.xlsx` workbooks in memory, and changes their parts."""

import io
import zipfile

import xlsxwriter


def workbook(*sheets, fill=None, **options):
    """Each sheet is a list of rows. `fill` gets the workbook and its first sheet."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True} | options) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        if fill:
            fill(book, book.worksheets()[0])
    return file.getvalue()


def edited(data, part, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    return file.getvalue()
