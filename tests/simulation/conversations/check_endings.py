"""Checks each result that a caller gets, and each turn once the conversation is over."""

from collections import Counter

from hercules_trio._run import records
from tests.simulation.conversations.world import CONVERSATION, METADATA, labels_in

# How far past its timeout a request may end: its grace period, and its waits for a slow store.
_SLACK = 1
_NOT_FINAL = ("queued", "paused", "cancelled", "model_error")


def result_is_given(world, turn, result):
    world.note("RESULT of", turn, result.stop_reason)
    world.reached[result.stop_reason] += 1
    world.expect_no_secret(result, "a result")
    world.expect(result.stop_reason != "store_error", "the store failed", result.error)
    is_in_time = result.elapsed_seconds <= turn.limits["timeout_seconds"] + _SLACK
    world.expect(is_in_time, "a request ran past its timeout", result.elapsed_seconds)
    tokens = result.usage.input_tokens + result.usage.output_tokens
    world.expect(tokens <= turn.limits.get("max_total_tokens", tokens), "too many tokens", turn)
    if result.stop_reason == "queued":
        world.expect(turn.status, "a request was accepted before it was saved", turn)
    for pending in result.pending:
        call = world.calls[pending.arguments["n"]]
        kind = "input" if call.is_wait_saved else "approval"
        world.expect(pending.kind == kind, "a pending call is of the wrong kind", call)
        is_same = kind == "approval" or pending.id == call.pending_id
        world.expect(is_same, "a call waits under another id than it handed out", call)
    if result.run_id is not None:
        turn.results.append(result)


def conversation_is_listed(world, infos):
    listed = [(info.run_id, info.status, info.conversation, info.metadata) for info in infos]
    # A turn that crashed with nothing saved is listed until its owner is taken for dead.
    listed = [it for it in listed if world.turns[it[0]].status or it[1] != "running"]
    saved = [(it.run_id, "finished", CONVERSATION, METADATA) for it in reversed(world.saved_turns)]
    world.expect(listed == saved, "the store lists other turns than were taken", listed)


def turn_is_over(world, turn, stored, history):
    """`stored` is the turn's result in the store, and `history` the transcript before the turn."""
    is_continued = stored.messages[: len(history)] == history
    world.expect(is_continued, "a turn does not continue the one before it", turn)
    labels = labels_in(stored.messages[len(history) :])
    _check_messages(world, turn, stored, labels)
    _check_answers(world, turn, stored, labels)
    _check_blocking(world, turn, stored)
    for result in turn.results:
        # An answer that is saved in time may still reach its caller too late.
        is_late = (result.stop_reason, stored.stop_reason) == ("timeout", "answered")
        if result.stop_reason not in _NOT_FINAL and not is_late:
            world.expect(result == stored, "the stored result is not the caller's", result, stored)


def _check_messages(world, turn, stored, labels):
    found = [label for label in labels if label.startswith("<message")]
    for text in turn.messages:
        count = found.count(text.label)
        world.expect(count <= text.deliveries, "a refused message was kept, or one twice", text)
        world.expect(count or not text.is_accepted, "an accepted message was lost", text)
    world.expect(found == [it.label for it in turn.inbox], "messages are out of order", found)
    if stored.stop_reason == "answered" and not set(found) <= set(turn.prompt):
        world.reached["message with no turn left"] += 1
        world.expect(not stored.complete, "a result with an unread message is complete", turn)
        has_cause = _is_spent(turn, stored) or turn.is_cancelled
        world.expect(has_cause, "a message did not earn another turn", turn)


def _is_spent(turn, stored):
    return stored.exhausted or turn.saved[records.ModelReplied] > turn.limits["max_iterations"]


def _check_answers(world, turn, stored, labels):
    for call in turn.calls:
        # A sub-agent's transcript is not in the result, so only its model can show what it has.
        seen = Counter(labels + (call.parent.prompt if call.parent else []))
        denials = [it for it in call.answers if it.is_refusal or it.is_denied]
        for answer in call.answers:
            count = seen[answer.label]
            world.expect(count <= 1, "an answer was read twice", answer)
            world.expect(count <= answer.deliveries, "a refused answer was used", answer)
            is_visible = not call.parent or stored.stop_reason == "answered"
            # A denial repeats any earlier one, whatever their reasons.
            may_be_dropped = answer.is_denied or (answer.is_refusal and len(denials) > 1)
            if answer.is_accepted and is_visible and not may_be_dropped:
                world.expect(count, "an accepted answer was lost", answer, call)


def _check_blocking(world, turn, stored):
    is_denied = turn.request.is_denied or turn.has_denial_in_inbox
    if stored.stop_reason == "blocked":
        replies = (it for it in world.texts.values() if it.label.startswith("<reply"))
        has_cause = is_denied or any(it.is_denied and it.turn is turn for it in replies)
        world.expect(has_cause or turn.is_hurried(), "a turn was blocked for no reason", turn)
    elif is_denied and not (turn.is_cancelled or turn.is_hurried() or _is_spent(turn, stored)):
        world.expect(False, "a denied input did not stop its turn", turn, stored.stop_reason)
