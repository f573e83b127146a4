"""Fits a transcript to a context window. It is pure code, with no I/O and no use of Trio."""
