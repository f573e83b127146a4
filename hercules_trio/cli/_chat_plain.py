"""One turn of `chat` where nothing can be drawn: answers on standard output, exactly."""

from contextlib import AbstractContextManager, nullcontext

from ..events import Event, Listener, StepStarted
from ._console import Output, say, say_whole
from ._step_log import title_of


class PlainView:
    def __init__(self, output: Output) -> None:
        self._output = output

    def showing(self) -> AbstractContextManager[Listener | None]:
        return nullcontext(_name_call)

    def answer(self, text: str) -> None:
        self._output.text(text)

    def aside(self, text: str) -> None:
        say_whole(text)


def _name_call(event: Event) -> None:
    if isinstance(event, StepStarted) and event.kind == "tool":
        say(title_of(event))
