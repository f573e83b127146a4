"""What an account needs to know of a model call: the most it can cost, and what it did cost."""

from functools import partial

from msgspec import Struct

from .._data.result import TokenUsage
from .._model.model import (
    AccountedRequest,
    LostReply,
    ModelEntry,
    ModelError,
    ModelReply,
    UnstartedReply,
)
from .._window.shown import shown
from .._window.sizes import bound_of, size_of
from .setup import Setup
from .state import RunState

# For what a provider puts around the text: roles, its own words on tools, a chat template.
FRAMING_TOKENS = 1000

_NOTHING = TokenUsage()
# These failures come after the whole of a reply, so any counts that came with it are final.
_AFTER_THE_END = ("refused", "bad_tool_call")
# The model behind the gateway may have worked on.
_GATEWAY_TIMEOUTS = (504, 524)


class InputBound(Struct):
    """No tokenizer makes more than a token of a byte, so bytes bound what was never counted.

    It lasts for one life of a run, since the next may have other instructions and tools, and for
    one view.
    """

    # The provider's last count, the model that made it, and how many messages it covered.
    _tokens: int = 0
    _model: int | None = None
    _messages: int = 0

    def of_next_call(self, run: RunState, setup: Setup, entry: ModelEntry) -> int:
        bound = partial(bound_of, least_for_a_picture=entry.least_image_bound)
        if self._model == run.conversation.model:
            return self._tokens + bound(run.messages[self._messages :]) + FRAMING_TOKENS
        schema = setup.output.schema if setup.output else None
        fixed = size_of((setup.system, setup.specs, schema)) + entry.extra_bytes
        size = fixed + bound(shown(run.messages, run.view))
        # An earlier count may have been of more than was sent, such as a gateway's own prompt.
        if known := run.conversation.known_tokens:
            size = max(size, known + bound(run.messages[run.conversation.known_messages :]))
        return size + FRAMING_TOKENS

    def learn(self, run: RunState, input_tokens: int, messages: int) -> None:
        self._tokens, self._model, self._messages = input_tokens, run.conversation.model, messages


def bill_of_reply(request: AccountedRequest, reply: ModelReply) -> TokenUsage | None:
    """What the provider charges for a reply, or `None` if it has not said."""
    if isinstance(reply, UnstartedReply):
        return _NOTHING
    usage = reply.usage or request.usage
    if usage is None or not (usage.input_tokens and request.is_output_counted):
        return None
    return usage if usage.output_tokens or usage.hidden_tokens else None


def bill_of_failure(
    request: AccountedRequest, error: ModelError | None, written: str
) -> TokenUsage | None:
    """The same for a call that failed, or that was stopped if `error` is `None`."""
    if request.usage == _NOTHING and not written:
        return _NOTHING
    if error is None or isinstance(error, LostReply):
        return None
    if error.kind in _AFTER_THE_END and (bill := bill_of_reply(request, ModelReply())):
        return bill
    had_begun = written or request.usage or (error.status or 400) < 300
    is_unclear = error.kind == "internal" or error.status in _GATEWAY_TIMEOUTS
    return None if had_begun or is_unclear else _NOTHING
