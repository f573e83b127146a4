"""Chooses a smaller view of a transcript that has outgrown the window.

`_run/compaction.py` tries the choices in this order:

1. `without_old_media` drops old pictures and PDFs, if nothing else needs to go.
2. `start_after_a_summary` says how much has to be summarized, and `starting_at` gives the view once
   the summary exists.
3. `trimmed` needs no summary. It replaces old tool results by placeholders and drops old rounds.

If the result is still too big, `_shrunk_to_fit` cuts the latest round as well.

Each choice aims well below the limit. The next several turns then only append to the prompt, which
keeps the provider's prompt cache and the model's signed reasoning valid.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .._types.messages import AssistantMessage, Message, ToolMessage, UserMessage, is_request
from .._types.view import View
from .._util.text import cut
from .tokens import BYTES_PER_TOKEN, TokenEstimator, Window, weight_of, weight_of_text
from .view import apply_view, as_kept, as_shown, shortened

# Each share below is a fraction of the room that the system text, the tools and the request leave.
#
# A new view aims at this size.
_TARGET_SHARE = 0.3
# The target is higher for a new request, which is likely to refer to the last answer.
_NEW_REQUEST_SHARE = 0.5
# A view that is this small without its old media loses nothing else.
_SMALL_ENOUGH_SHARE = 0.5
# A latest round that has to be cut fills this much. It is less than all, because the round may have
# more tokens for its weight than any text that the provider has counted so far.
_CUT_SHARE = 0.8
_SUMMARY_SHARE = 1 / 3
# The user's earlier messages get this share. If there are several, no single message gets more than
# two thirds of it.
_USER_MESSAGES_SHARE, _MOST_FOR_ONE_USER_MESSAGE = 0.25, 2 / 3

# Rounds with placeholders get this part of the room for old messages, or this many tokens if that
# is more. Without a limit, they would crowd out the rounds that are kept whole.
_PART_FOR_PLACEHOLDERS, _LEAST_FOR_PLACEHOLDERS = 1 / 3, 1500
# Media are dropped before the latest round's texts are cut to fewer characters than this.
_SHORTEST_BESIDE_MEDIA = 400
# An allowance for the note that `view.py` puts around a summary, or after the user's messages.
_NOTE_WEIGHT = 80
_LIGHTEST_MESSAGE = 8


class SizedTranscript(NamedTuple):
    """A transcript, the window that it has to fit, and the means to estimate its tokens."""

    messages: Sequence[Message]
    # The index of the current request, if the transcript has one.
    request: int | None
    window: Window
    estimator: TokenEstimator
    request_tokens: float

    @staticmethod
    def of(
        messages: Sequence[Message],
        request: int | None,
        window: Window,
        estimator: TokenEstimator,
        counted: int,
    ) -> "SizedTranscript":
        """`counted` is how many messages the provider's last count covers."""
        request_tokens = 0.0
        if request is not None:
            # A request that the provider has already counted needs no margin for error.
            rate = estimator.rate - (estimator.margin if request < counted else 0.0)
            request_tokens = rate * weight_of([messages[request]])
        return SizedTranscript(messages, request, window, estimator, request_tokens)

    def tokens(self, view: View) -> int:
        """The estimated size of the whole prompt under `view`."""
        tokens = self.estimator.fixed + self.estimator.of(apply_view(self.messages, view))
        if self.request is not None and not view.is_pinned_detached:
            tokens += self.request_tokens - self.estimator.of([self.messages[self.request]])
        return int(tokens)

    def least(self) -> float:
        """The tokens that every prompt has: the system text, the tools and the request."""
        return self.estimator.fixed + self.request_tokens

    def limit(self) -> float:
        """The most tokens that a prompt may have.

        The rest of the window is for the reply, which gets at most half of what the request leaves.
        """
        left = max(0.0, self.window.tokens - self.least())
        return self.window.tokens - min(self.window.for_reply(), left / 2)

    def size_at(self, share: float) -> float:
        """The size of a prompt that fills `share` of the room between `least` and `limit`."""
        return self.least() + share * max(0.0, self.limit() - self.least())

    def for_summary(self) -> int:
        """The most tokens that a summary may have."""
        return min(self.window.for_summary(), int(self.size_at(_SUMMARY_SHARE) - self.least()))

    def latest(self) -> int:
        """The index at which the latest round begins."""
        for index in range(len(self.messages) - 1, 0, -1):
            if index == self.request or isinstance(self.messages[index], AssistantMessage):
                return index
        return 0

    def with_media(self, start: int, stop: int) -> list[int]:
        """The indexes in a range of the messages that have media, other than the request."""
        return [
            index
            for index in range(start, stop)
            if index != self.request and any(a.is_media for a in self.messages[index].attachments)
        ]


def without_old_media(transcript: SizedTranscript, view: View) -> View | None:
    """Drop the media from before the latest round. Return `None` if that is not enough."""
    if not transcript.with_media(max(view.start, view.detached), transcript.latest()):
        return None
    view = _updated(transcript, view)
    return view if transcript.tokens(view) <= transcript.size_at(_SMALL_ENOUGH_SHARE) else None


def without_more_media(transcript: SizedTranscript, view: View) -> View | None:
    """Drop media for a server that limits bytes. Return `None` if there are none left to drop.

    All the old media go. If there are none, the first message of the latest round that has media
    loses them.
    """
    with_media = transcript.with_media(max(view.start, view.detached), len(transcript.messages))
    if not with_media:
        return None
    view = _updated(transcript, view)
    return _shrunk_to_fit(transcript, replace(view, detached=max(view.detached, with_media[0] + 1)))


def start_after_a_summary(transcript: SizedTranscript, view: View) -> int:
    """The index at which a view can start, if a summary replaces everything before it."""
    summary = transcript.for_summary() + transcript.estimator.rate * _NOTE_WEIGHT
    view = _updated(transcript, view)
    room = _room_for_old_messages(transcript, view) - summary
    return _earliest_start(transcript, view, transcript.latest(), room)


def starting_at(transcript: SizedTranscript, view: View, start: int) -> View:
    """Drop the messages before `start`, and shrink the rest if it still does not fit."""
    return _shrunk_to_fit(transcript, replace(_updated(transcript, view), start=start))


def cuts_text(transcript: SizedTranscript, view: View, start: int) -> bool:
    """Whether a view from `start` would have to cut the latest round's text, even with no media."""
    uncut = replace(_updated(transcript, view), start=start, detached=len(transcript.messages))
    has_a_round = transcript.latest() != transcript.request
    return has_a_round and transcript.tokens(uncut) > transcript.limit()


def trimmed(transcript: SizedTranscript, view: View) -> View:
    """Make a view smaller without a new summary.

    The newest rounds stay whole. The rounds before those keep their calls, with placeholders for
    the results. The oldest rounds are dropped.
    """
    view, latest = _updated(transcript, view), transcript.latest()
    summary = transcript.estimator.rate * (_NOTE_WEIGHT + weight_of_text(view.summary))
    room = _room_for_old_messages(transcript, view) - summary

    # If all the old rounds fit as placeholders, none is dropped, and they take only what they need.
    for_placeholders = min(room, max(_PART_FOR_PLACEHOLDERS * room, _LEAST_FOR_PLACEHOLDERS))
    all_stubbed = replace(view, stubbed=latest)
    keeps_all = _earliest_start(transcript, all_stubbed, latest, for_placeholders) == view.start
    if keeps_all:
        old = range(view.start, latest)
        for_placeholders = sum(_tokens_at(transcript, all_stubbed, index) for index in old)

    first_whole = _earliest_start(transcript, view, latest, room - for_placeholders)
    view = replace(view, stubbed=max(view.stubbed, first_whole))
    if not keeps_all:
        view = replace(view, start=_earliest_start(transcript, view, first_whole, for_placeholders))
    return _shrunk_to_fit(transcript, view)


def cut_to_weight(text: str, weight: float) -> str:
    """Cut `text` to about `weight`. A text that is light enough is returned as it is."""
    whole = weight_of_text(text)
    return text if whole <= weight else cut(text, int(len(text) * weight / whole))


def _updated(transcript: SizedTranscript, view: View) -> View:
    """The starting point for every choice.

    It extends `view` to the whole transcript, drops the media from before the latest round, and
    undoes whatever `_shrunk_to_fit` cut for an earlier round.
    """
    kept, kept_cut = _user_messages_to_keep(transcript, view)
    return replace(
        view,
        kept=kept,
        kept_cut=kept_cut,
        end=len(transcript.messages),
        pinned=transcript.request,
        detached=max(view.detached, transcript.latest()),
        cut=None,
        summary_cut=None,
        is_pinned_detached=False,
    )


def _user_messages_to_keep(
    transcript: SizedTranscript, view: View
) -> tuple[tuple[int, ...], int | None]:
    """Choose `View.kept` and `View.kept_cut`: which earlier user messages stay, and how long.

    The user may have given a task or a rule only once, and a summary could lose it. The first
    message therefore stays, and then as many others as fit, from the latest back. That includes
    those which were sent to the run after its request.
    """
    messages = transcript.messages
    earlier = {*view.kept, *range(view.start, transcript.latest())}
    if view.pinned is not None:
        earlier.add(view.pinned)
    earlier -= {transcript.request, *view.withheld.messages}
    indexes = sorted(index for index in earlier if is_request(messages[index]))
    tokens = transcript.size_at(_USER_MESSAGES_SHARE) - transcript.least()
    room = tokens / transcript.estimator.rate - _NOTE_WEIGHT
    heaviest = room * (_MOST_FOR_ONE_USER_MESSAGE if len(indexes) > 1 else 1) - _NOTE_WEIGHT / 2
    if not indexes or heaviest <= 0:
        return (), None
    # Weight per character varies, so the first message is the sample for converting between them.
    sample = cut(messages[indexes[0]].content, int(heaviest * BYTES_PER_TOKEN)) or " "
    chars = int(heaviest * len(sample) / weight_of_text(sample))
    kept: list[int] = []
    for index in (indexes[0], *reversed(indexes[1:])):
        if room < _LIGHTEST_MESSAGE:
            break
        weight = weight_of([as_kept(messages[index], chars)])
        if weight <= room or not kept:
            kept.append(index)
            room -= weight
    return tuple(sorted(kept)), chars


def _room_for_old_messages(transcript: SizedTranscript, view: View) -> float:
    """The tokens of the target size that the request, the latest round and `view.kept` leave."""
    messages, estimator, latest = transcript.messages, transcript.estimator, transcript.latest()
    is_new_request = latest == transcript.request
    target = transcript.size_at(_NEW_REQUEST_SHARE if is_new_request else _TARGET_SHARE)
    user_messages = estimator.of(as_kept(messages[index], view.kept_cut) for index in view.kept)
    latest_round = estimator.of(messages[latest + 1 if is_new_request else latest :])
    return target - user_messages - transcript.least() - latest_round


def _earliest_start(transcript: SizedTranscript, view: View, start: int, room: float) -> int:
    """Move `start` back by whole rounds, as far as `room` tokens and `view.start` allow."""
    for index in range(start - 1, view.start - 1, -1):
        room -= _tokens_at(transcript, view, index)
        if room < 0 and index != transcript.request:
            break
        if not isinstance(transcript.messages[index], ToolMessage):
            start = index
    return start


def _tokens_at(transcript: SizedTranscript, view: View, index: int) -> float:
    """The tokens that the prompt gains if `view.start` moves back over one message.

    The request and the short forms of the messages in `view.kept` are in the prompt either way.
    """
    if index == transcript.request:
        return 0.0
    message = transcript.messages[index]
    tokens = transcript.estimator.of([as_shown(message, index, view)])
    if isinstance(message, UserMessage) and index in view.kept:
        tokens -= transcript.estimator.of([as_kept(message, view.kept_cut)])
    return tokens


def _shrunk_to_fit(transcript: SizedTranscript, view: View) -> View:
    """Return `view` if it fits. Otherwise give up more and more of it until it does."""
    limit = transcript.limit()
    if transcript.tokens(view) <= limit:
        return view

    # The summary may be what does not fit, if it was written for a larger window.
    shorter = cut_to_weight(view.summary, transcript.for_summary() / transcript.estimator.rate)
    if shorter is not view.summary:
        view = replace(view, summary_cut=len(shorter))
        if transcript.tokens(view) <= limit:
            return view

    # Media are dropped one message at a time, so that a round of many pictures keeps its last ones.
    goal = transcript.size_at(_CUT_SHARE)
    with_media = transcript.with_media(view.detached, view.end)
    choices = [view, *(replace(view, detached=index + 1) for index in with_media)]

    def is_small_enough(choice: View) -> bool:
        return transcript.tokens(replace(choice, cut=_SHORTEST_BESIDE_MEDIA)) <= goal

    view = choices[bisect_left(choices, True, hi=len(with_media), key=is_small_enough)]

    # Next the texts are cut. If even that is not enough, the summary goes, and then the user's
    # earlier messages. The request's attachments go only if the model has already seen them.
    no_summary = replace(view, summary_cut=0)
    has_seen_request = transcript.latest() != transcript.request
    smallest = replace(no_summary, kept=(), is_pinned_detached=has_seen_request)
    for option in view, no_summary, smallest:
        if transcript.tokens(replace(option, cut=0)) <= limit:
            if transcript.tokens(option) <= limit:
                return option
            return _with_texts_cut(transcript, option, goal)
    return replace(smallest, cut=0)


def _with_texts_cut(transcript: SizedTranscript, view: View, goal: float) -> View:
    """Search for the largest `View.cut` that keeps the prompt within `goal` tokens."""
    most_chars = 8 * transcript.window.tokens
    # A text may be megabytes long, so it is cut once before the search.
    longest = replace(view, cut=most_chars)
    indexes = (index for index in range(view.start, view.end) if index != transcript.request)
    shown = [as_shown(transcript.messages[index], index, longest) for index in indexes]

    def tokens_of_texts(chars: int) -> float:
        return transcript.estimator.of(shortened(message, chars) for message in shown)

    room = goal - transcript.tokens(replace(view, cut=0)) + tokens_of_texts(0)
    return replace(view, cut=max(0, bisect_right(range(most_chars), room, key=tokens_of_texts) - 1))
