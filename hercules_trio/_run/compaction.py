"""Keeps a run's view within its model's window, before a turn and after an overflow."""

import trio
from msgspec.structs import replace

from .._data.log import logger
from .._data.view import Method
from .._window import choice
from .._window.choice import Fit
from .._window.gauge import Gauge, Window
from .._window.overflow import fewest_tokens, guessed_window, stated_in
from .._window.shown import shown
from .._window.sizes import bound_of
from . import wording
from .estimates import last_count
from .model_calls import DEFAULT_OUTPUT_CAP, ModelCalls
from .records.of_views import FoundUnfit, Overflowed, ViewChanged
from .state import Failure
from .stop import Stop
from .summarizer import MOST_OVERFLOWS, Summarizer


async def take_turn(calls: ModelCalls, window: Window) -> None:
    """Call the model with a view that fits, or commit that there is none."""
    if _surely_fits(calls, window):
        return await calls.call()
    await trio.lowlevel.checkpoint_if_cancelled()
    if reason := calls.scope.interruption():
        raise Stop(reason)
    fit, tokens = _measured(calls, window)
    if tokens > window.for_input():
        if problem := _too_big(calls, fit):
            return calls.journal.commit(calls.state, FoundUnfit(problem))
        fit, tokens = await _compact(calls, fit, tokens)
    await calls.call(fit.window.left_after(tokens))


def after_overflow(calls: ModelCalls, failure: Failure) -> Overflowed | FoundUnfit:
    """What to make of a turn that the model found too long."""
    state, stated, believed = calls.state, stated_in(failure.message), calls.window()
    conversation, cap = state.conversation, calls.model().max_output_tokens
    fit, tokens = _measured(calls, believed or Window(stated.window or 2**30, cap))
    least = int(fit.least())
    if stated.window and not conversation.overflows:
        # Where the estimate said that the view fitted, it was wrong.
        record = Overflowed(stated.window, stated.input_tokens or max(tokens, stated.window))
    else:
        guess = guessed_window(refused=tokens, accepted=last_count(state)[0], least=least)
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
    state, fixed, (known, counted) = calls.state, calls.setup.fixed_tokens, last_count(calls.state)
    messages, history = state.messages, state.request.history
    request = wording.place_of_request(history) if state.request.text is None else len(history)
    if not known:
        fit = Fit(messages, request, window, Gauge(fixed))
        return fit, fit.tokens(state.view)
    gauge = Gauge.from_count(known, shown(messages, state.view, counted), fixed, window)
    return Fit(messages, request, window, gauge), known + int(gauge.of(messages[counted:]))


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
    changed = ViewChanged(
        time=calls.journal.time(),
        view=view,
        method=method,
        tokens_before=tokens,
        tokens_after=fit.tokens(view),
        window=fit.window.tokens,
        problem=problem,
    )
    calls.journal.commit(state, changed)
    calls.start_afresh()
    return fit, changed.tokens_after
