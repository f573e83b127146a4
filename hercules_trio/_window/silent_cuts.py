"""Notices from its token counts that a server has cut a prompt without a word, as Ollama does."""

from collections.abc import Sequence

from msgspec import Struct

from .._data.attachment import with_attached_text
from .._data.messages import Message, ToolMessage

# No server's window is so small that it would cut a prompt to fewer tokens.
LEAST_COUNT = 1000
_CLEAR_GROWTH = 200


class CutWatch(Struct):
    """Follows the prompts of one view and one model, each of which extends the one before."""

    _count: int = 0
    _messages: int = 0
    _chars: int = 0
    _fewest: int = 0

    def was_cut(self, messages: Sequence[Message], count: int, *, has_tools: bool) -> bool:
        new = messages[self._messages :]
        texts = [with_attached_text(message.content, message.attachments) for message in new]
        # Hardly any text has fewer tokens than words, or more than eight characters to a token.
        added = sum(max(len(text.split()) * 4 // 5, len(text) // 8) for text in texts)
        # Servers drop old reasoning at a user's message, and some drop tools that are off.
        should_grow = added >= _CLEAR_GROWTH and has_tools and isinstance(new[-1], ToolMessage)
        has_not_grown = should_grow and count <= self._count
        self._count, self._messages = count, len(messages)
        self._chars += sum(map(len, texts))
        self._fewest += added
        # A cut prompt tends to fill a window, or half of one, and those are powers of two.
        is_round = (count + 8) % 1024 <= 12 and ((count + 8) // 1024).bit_count() == 1
        return has_not_grown or count < self._fewest or (is_round and self._chars > 4.5 * count)
