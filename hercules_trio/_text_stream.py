"""One model step's text on its way to listeners."""

from ._journal import Journal
from ._secrets import redact, unfinished_secret
from ._text import encodable
from .events import TextWithdrawn

# So little of a key gives nothing away, and holding it back would split ordinary words.
_HARMLESS = 3


class TextStream:
    """Holds back what may be the start of a key, since a stream can split one anywhere."""

    # The end of the text that may start a key, and how much of it listeners have had.
    _tail = ""
    _tail_sent = 0

    def __init__(self, journal: Journal, step: int) -> None:
        self._journal = journal
        self._step = step
        self._pieces: list[str] = []
        self._sent: list[str] = []

    def add(self, piece: str) -> None:
        piece = encodable(piece)
        self._pieces.append(piece)
        if not self._journal.listeners:
            return
        text, sent = self._tail + piece, self._tail_sent
        if redact(text) != text:
            self.withdraw()
            text, sent = redact("".join(self._pieces)), 0
        safe = len(text) - unfinished_secret(text)
        end = max(sent, safe if len(text) - safe > _HARMLESS else len(text))
        self._send(text[sent:end])
        self._tail, self._tail_sent = text[safe:], end - safe

    def so_far(self) -> str:
        text = redact("".join(self._pieces))
        unsafe = unfinished_secret(text)
        return text[:-unsafe] if unsafe > _HARMLESS else text

    def finish(self, text: str) -> None:
        """Make the deltas that listeners keep add up to the reply's text, streamed or not."""
        if not text.startswith("".join(self._sent)):
            self.withdraw()
        self._send(text[sum(map(len, self._sent)) :])

    def withdraw(self) -> None:
        if self._sent:
            self._sent = []
            journal = self._journal
            journal.emit(TextWithdrawn(journal.run_id, self._step, journal.depth, journal.time()))

    def _send(self, text: str) -> None:
        if text:
            self._sent.append(text)
            self._journal.emit_text(text, self._step)
