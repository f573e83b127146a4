"""Test an agent with no network: a scripted model, a recorded one, and a context for a tool."""

from ._cassette import Cassette
from ._context import context
from ._scripted import ScriptedModel, call

__all__ = ["Cassette", "ScriptedModel", "call", "context"]
