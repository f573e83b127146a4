"""Runs one stored request for each row of a file.

A batch keeps no progress file. Each row has a run id that is derived from the output's path and
the row's content, so a later attempt finds the row's run in the store and reuses or resumes it.

Start reading at `run_batch` in `_run.py`, which goes through these steps:

1. `_input.py` detects the input's format and validates the whole file. The readers, `_csv.py`,
   `_sheet.py` and `_jsonl.py`, produce the rows that `_rows.py` defines.
2. `_plan.py` looks each row up in the store, and adds it to a temporary table (`_row_table.py`).
3. `_workers.py` runs the rows that have no final result, and records each outcome in the table.
4. `_score.py` compares the answers with the right values, if there are any.
5. `_output.py` writes the table in each format, and `_output_file.py` replaces the old file.

Steps 2 and 3 know nothing of file formats. `Input` chooses the reader for an input. An output
format needs a writer (`write_output`) and a way to read an old file back (`would_lose_data`).
"""

from ._row_table import BatchReport, Score
from ._run import run_batch

__all__ = ["BatchReport", "Score", "run_batch"]
