"""Keeps a run's view within its model's window, before a turn and after an overflow."""

import trio
from msgspec.structs import replace

from .._data.attachment import label_of
from .._data.log import logger
from .._data.view import Method, View
from .._window import choice
from .._window.choice import Fit
from .._window.gauge import Gauge, Window
from .._window.overflow import fewest_tokens, guessed_window, stated_in
from .._window.shown import shown
from .._window.sizes import BYTES_PER_TOKEN, bound_of
from . import wording
from .model_calls import DEFAULT_OUTPUT_CAP, ModelCalls
from .records.of_views import FoundUnfit, Overflowed, ViewChanged
from .state import Failure
from .stop import Stop
from .summarizer import MOST_OVERFLOWS, Summarizer

_TOO_MANY_BYTES = 413


async def take_turn(calls: ModelCalls, window: Window) -> None:
    """Call the model with a view that fits, or commit that there is none."""
    if _surely_fits(calls, window):
        await calls.call()
        return
    await trio.lowlevel.checkpoint_if_cancelled()
    if reason := calls.scope.interruption():
        raise Stop(reason)
    fit, tokens = _measured(calls, window)
    if tokens > fit.limit():
        if problem := _too_big(calls, fit):
            return calls.journal.commit(calls.state, FoundUnfit(problem))
        fit, tokens = await _compact(calls, fit, tokens)
    # Only a turn's first call has its cap lowered, so a reply is cut off by that at most once.
    is_first = calls.state.conversation.first_tried is None
    if await calls.call(fit.window.left_after(tokens) if is_first else None):
        await _compact(calls, fit, tokens)


def after_overflow(calls: ModelCalls, failure: Failure) -> Overflowed | ViewChanged | FoundUnfit:
    """What to make of a turn that the model found too long."""
    state, stated, believed = calls.state, stated_in(failure.message), calls.window()
    conversation, cap = state.conversation, calls.model().max_output_tokens
    fit, tokens = _measured(calls, believed or Window(stated.window or 2**30, cap))
    is_about_bytes = failure.status == _TOO_MANY_BYTES and not stated.window
    if is_about_bytes and (lighter := _with_fewer_bytes(calls, fit, tokens, failure)):
        return lighter
    window = stated.window or (None if is_about_bytes else calls.model().context_tokens())
    if window and not conversation.overflows:
        # Where the estimate said that the view fitted, it was wrong.
        record = Overflowed(window, stated.input_tokens or max(tokens, window))
    else:
        accepted, least = conversation.known_tokens, int(fit.least())
        guess = guessed_window(refused=tokens, accepted=accepted, least=least)
        record = Overflowed(min(guess, stated.window or guess))
    if believed is not None:
        record = replace(record, window=min(record.window, believed.tokens))

    # The first refusal may have been only of too little room for the reply.
    sent = shown(state.messages, state.view)
    if not conversation.overflows and len(sent) > 1:
        return record
    smaller = fit._replace(window=Window(record.window, cap))
    can_shrink = fit.tokens(choice.trimmed(smaller, state.view)) < fit.tokens(state.view)
    if can_shrink and conversation.overflows < MOST_OVERFLOWS:
        return record
    what = "by itself" if len(sent) == 1 else "even with the rest left out"
    problem = f"the request is too big for the context window {what}. {wording.SHORTEN_THE_REQUEST}"
    return FoundUnfit(f"{problem} {failure.message}", failure.status)


def _with_fewer_bytes(
    calls: ModelCalls, fit: Fit, tokens: int, failure: Failure
) -> ViewChanged | FoundUnfit | None:
    """Pictures have many bytes and few tokens, so refusing them says nothing of the window."""
    if view := choice.without_more_media(fit, calls.state.view):
        return _change(calls, fit, view, tokens_before=tokens)
    sent = shown(calls.state.messages, calls.state.view)
    own = [item for message in sent for item in message.attachments if item.is_media]
    if sum(len(item.data) for item in own) <= tokens * BYTES_PER_TOKEN:
        return None
    largest = label_of(max(own, key=lambda item: len(item.data)))
    problem = f"the request has too many bytes for the server: attach less than {largest}"
    return FoundUnfit(f"{problem}. {failure.message}", failure.status)


def _surely_fits(calls: ModelCalls, window: Window) -> bool:
    """Most turns need no more than this, which reads only what is new."""
    state, known = calls.state, calls.state.conversation.known_tokens
    if known:
        most = known + bound_of(state.messages[state.conversation.known_messages :])
    else:
        most = 2 * calls.setup.fixed_tokens + bound_of(shown(state.messages, state.view))
    output = max(window.output_cap or DEFAULT_OUTPUT_CAP, window.for_reply())
    return most + output <= window.tokens


def _measured(calls: ModelCalls, window: Window) -> tuple[Fit, int]:
    """The transcript with a gauge for this model, and the tokens of its present view."""
    state, fixed, messages = calls.state, calls.setup.fixed_tokens, calls.state.messages
    known, counted = state.conversation.known_tokens, state.conversation.known_messages
    history = state.request.history
    request = wording.place_of_request(history) if state.request.text is None else len(history)
    if not known:
        fit = Fit.of(messages, request, window, Gauge(fixed), counted=0)
        return fit, fit.tokens(state.view)
    gauge = Gauge.from_count(known, shown(messages, state.view, counted), fixed, window)
    fit = Fit.of(messages, request, window, gauge, counted=counted)
    return fit, known + int(gauge.of(messages[counted:]))


def _too_big(calls: ModelCalls, fit: Fit) -> str | None:
    """Only a window that the model states can refuse a request. A guess may be too small."""
    entry = calls.model()
    if fit.request is None or (window := entry.context_tokens()) is None:
        return None
    request = fit.messages[fit.request]
    if fit.latest() != fit.request and request.attachments:
        request = replace(request, attachments=())
    tokens = calls.setup.fixed_tokens + fewest_tokens([request])
    return wording.too_big(entry.name, tokens, window) if tokens > window else None


async def _compact(calls: ModelCalls, fit: Fit, tokens: int) -> tuple[Fit, int]:
    """Commit a smaller view, and give its size. A summary may learn that the window is smaller."""
    state, wants_summary = calls.state, calls.setup.config.compaction == "summarize"
    before = shown(state.messages, state.view)
    method: Method = "trim"
    problem = None
    view = choice.without_old_media(fit, state.view)
    if view is None and wants_summary:
        summarizer = Summarizer(calls, fit)
        problem = await summarizer.catch_up()
        fit = summarizer.fit
        if problem is None:
            view = choice.starting_at(fit, state.view, summarizer.start)
            is_less = view.start > state.view.start or view.cut is not None
            method = "summarize" if view.summary and is_less else "trim"
        else:
            logger.warning("trimmed the context, with no summary: %s", problem)
    view = view or choice.trimmed(fit, state.view)
    if shown(state.messages, view) == before:
        return fit, tokens
    changed = replace(_change(calls, fit, view, tokens), method=method, problem=problem)
    calls.journal.commit(state, changed)
    return fit, changed.tokens_after


def _change(calls: ModelCalls, fit: Fit, view: View, tokens_before: int) -> ViewChanged:
    window = calls.window()
    return ViewChanged(
        time=calls.journal.time(),
        view=view,
        method="trim",
        tokens_before=tokens_before,
        tokens_after=fit.tokens(view),
        window=window.tokens if window else None,
        problem=None,
    )
