"""Puts streamed tool calls together, where indexes and ids may be missing, repeated or wrong."""

from typing import Any

from .._data.calls.json_calls import call_with
from .._data.json_shape import Shape
from ._reader import limited

# A name stops growing here, far beyond that of any tool.
_LONGEST_NAME = 1000


class Call:
    """Servers may repeat the id and the name on each piece, so no check reads all the pieces."""

    def __init__(self, name: str = "") -> None:
        self.id = ""
        self.name = name
        # Arguments that came as a JSON value, not as its text.
        self.value: Any = None
        self.extra: Any = None
        # Its name came again after it was whole: a mere repeat, unless arguments follow.
        self.named_again = False
        self._text = _Text()

    def add_text(self, piece: str) -> None:
        if piece.strip() and self._text.pieces == ["{}"]:
            self._text = _Text()  # That was a placeholder.
        self._text.add(piece)

    def arguments(self) -> Any:
        return self.value or "".join(self._text.pieces) or self.value

    def has_arguments(self) -> bool:
        return bool(self._text.pieces) or self.value is not None

    def has_exactly(self, arguments: Any) -> bool:
        size = len(arguments) if isinstance(arguments, str) else 0
        return bool(self.value or size == self._text.size) and arguments == self.arguments()

    def is_whole(self) -> bool:
        return self.value is not None or self._text.is_whole()


class _Text:
    """The JSON text of a call's arguments."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.size = 0
        self._shape = Shape()
        self._measured = 0
        self._is_broken = False

    def add(self, piece: str) -> None:
        if piece or not self.pieces:
            self.pieces.append(piece)
            self.size += len(piece)

    def is_whole(self) -> bool:
        """It is decoded only when its brackets close. If it is broken then, it stays so."""
        self._shape.add("".join(self.pieces[self._measured :]))
        self._measured = len(self.pieces)
        if self._is_broken or self._shape.depth > 0 or not self._shape.deepest:
            return False
        text = "".join(self.pieces).rstrip()
        self._is_broken = not text.endswith("}") or bool(call_with("", "", text).error)
        return not self._is_broken


class CallPieces:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._by_index: dict[Any, Call] = {}
        self._by_id: dict[str, Call] = {}

    def add(self, piece: dict[str, Any], whole: bool) -> int:
        """Take a piece of a call, or a `whole` one, and give how many characters it brought."""
        function = piece.get("function") or {}
        id, name = str(piece.get("id") or ""), str(function.get("name") or "")
        index, arguments = piece.get("index"), function.get("arguments")
        call = None if whole else self._owner(index, id)
        if call and id and (id, name) == (call.id, call.name) and call.has_exactly(arguments):
            return 0  # Some servers end a call by sending all of it again.
        if call is None or self._starts_another(call, id, name, arguments):
            self._calls.append(call := Call(call.name if call and not name else ""))
            limited(self._calls)
        self._by_index[index] = call
        call.id = call.id or id
        self._by_id.setdefault(call.id, call)
        if name != call.name and len(call.name) < _LONGEST_NAME:
            call.name += name
        call.extra = piece.get("extra_content") or call.extra
        if not isinstance(arguments, str):
            call.value = call.value if arguments is None else arguments
            return len(name)
        call.add_text(arguments)
        return len(name) + len(arguments)

    def finish(self) -> list[Call]:
        return [call for call in self._calls if call.name or call.arguments()]

    def _owner(self, index: Any, id: str) -> Call | None:
        if index is not None and index not in self._by_index:
            return None
        call = self._by_index[index] if index is not None else next(reversed(self._calls), None)
        if id and call and call.id != id:
            return self._by_id.get(id, call)
        return call

    def _starts_another(self, call: Call, id: str, name: str, arguments: Any) -> bool:
        if name and id and call.id and id != call.id:
            return True
        if name and call.name and name != call.name:
            # A name may come in pieces, but only before any of its arguments.
            return call.has_arguments()
        if name and call.name and not call.named_again and call.is_whole():
            call.named_again = True
        return call.named_again and bool(
            arguments.strip() if isinstance(arguments, str) else arguments
        )
