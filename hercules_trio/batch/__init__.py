"""Runs one stored request for each row of a file."""

from ._batch import run_batch
from ._report import BatchReport

__all__ = ["BatchReport", "run_batch"]
