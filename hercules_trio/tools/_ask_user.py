"""The `ask_user` tool, with which a model pauses its request to put a question to the user."""

from .._tool.function import FunctionTool
from .._tool.tool import ASK_USER, Wait


async def _ask_user(question: str) -> Wait:
    return Wait(question)


# It has no effect but the pause, so a crash before the pause was saved may simply repeat it.
ask_user = FunctionTool(
    _ask_user,
    ASK_USER,
    "Ask the user a question, and get their answer. "
    "Use it only when you cannot go on without something that only they know.",
    repeatable=True,
)
ask_user.waits = True
