"""Helpers for testing an agent without a network.

`ScriptedModel` plays replies that the test writes, `Cassette` records and replays a real model, and
`context` makes a `LoopContext` for calling a tool directly. `replay` asks a saved request again.
"""

from ._cassette import Cassette
from ._context import context
from ._replay import replay
from ._scripted import ScriptedModel, call

__all__ = ["Cassette", "ScriptedModel", "call", "context", "replay"]
