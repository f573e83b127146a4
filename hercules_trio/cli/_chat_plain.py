"""One turn of `chat` where nothing can be drawn: answers on standard output, exactly."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..events import Event, Listener, StepStarted
from ._console import Output, say, say_whole
from ._step_log import title_of
from ._terminal import without_display


class PlainView:
    def __init__(self, output: Output) -> None:
        self._output = output

    @contextmanager
    def showing(self) -> Iterator[Listener | None]:
        with without_display():
            yield _name_call

    def answer(self, text: str, detail: str) -> None:
        self._output.text(text)
        if detail:
            say_whole(detail)

    def aside(self, text: str) -> None:
        say_whole(text)


def _name_call(event: Event) -> None:
    if isinstance(event, StepStarted) and event.kind == "tool":
        say(title_of(event))
