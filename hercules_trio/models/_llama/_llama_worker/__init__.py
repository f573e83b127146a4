"""The child process that fetches, converts and serves a model.

It runs as a top-level package: imports here are relative, and never reach `hercules_trio`.
It may be killed at any instruction, so nothing in it relies on a clean-up running.
"""


class Unusable(Exception):
    """The model cannot be served. The message is what the user reads."""
