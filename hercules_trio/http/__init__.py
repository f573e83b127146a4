"""Serves an agent over HTTP, to clients of OpenAI's APIs and of AG-UI. It needs the extra `http`.

This package uses only the library's public names. A request goes through it in this order:

- `_app.py` has the routes. It authenticates the caller and reads the body.
- `_responses.py`, `_chat.py` and `_ag_ui.py` are the three protocols. Each reads its body into a
  `Turn` (`_turn.py`), and has a `Renderer` that writes the reply. `_openai.py` has what the first
  two share.
- `_runs.py` has the operations. It decides whether a turn begins a run, continues a paused run or
  repeats an earlier request, and who may do that. `_stored.py` reads a run back from the store.
- `_following.py` watches the run, and tells the renderer what this caller may see of it.
- `_connection.py` sends the reply, and notices a client that is slow or has gone.

`_console/` has the web pages for operators.

Every run goes on in the background, and every reply is made from the store. So the first request, a
retry and a reconnection take the same path, and any replica can answer any of them.
"""

try:
    import starlette  # noqa: F401
except ImportError:
    # This package uses only public names, so it spells out what `install_advice` would give.
    raise ImportError(
        'serving HTTP needs the extra `http`: in a clone, pip install ".[http]"; '
        'elsewhere, pip install "hercules-trio[http]"'
    ) from None

from ._access import Caller
from ._app import App, app

__all__ = ["App", "Caller", "app"]
