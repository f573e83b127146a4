"""The model's view of a transcript, as data. `_window/` chooses a view and applies it."""

from typing import Literal

from msgspec import Struct

Method = Literal["summarize", "trim"]


class View(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a model is shown of a transcript, by positions in it. The default shows all of it."""

    # Messages from here on came after the view was chosen, and are shown as they are.
    end: int = 0
    # Those before this have left, except for the request, which is `pinned` and never shortened.
    start: int = 0
    pinned: int | None = None
    # Observations and attached texts before this are stubs, and pictures and PDFs before that.
    stubbed: int = 0
    detached: int = 0
    # How many characters each text keeps, if the latest round alone was too big.
    cut: int | None = None
    is_pinned_detached: bool = False
    # It covers the messages before `summarized`, and this many characters of the next.
    summary: str = ""
    summarized: int = 0
    offset: int = 0
    # How many of its characters are shown, if there is no room for all.
    summary_cut: int | None = None


class LastView(Struct, frozen=True, gc=False):
    """The view that a run ended with, for the request that comes after it."""

    view: View
    # The input tokens of its last call, how many messages those were for, and a sum of those.
    tokens: int
    messages: int
    checksum: int


class Compaction(Struct, frozen=True, gc=False):
    """A view was made smaller. `step` is the one that its run is nested in. Sizes are estimates."""

    time: float
    step: int | None
    method: Method
    tokens_before: int
    tokens_after: int
