"""Checks each change to the store as it is made, and counts the moments at which things arrive."""

from tests.simulation.conversations.world import PAUSE_TIMEOUT, label_in


def turn_is_created(world, turn, after):
    latest = world.saved_turns[-1] if world.saved_turns else None
    world.expect(after == (latest and latest.run_id), "the conversation forked", turn, after)
    for other in world.turns.values():
        is_open = not other.is_finished() and (other.status or other.is_running())
        world.reached["race for a turn"] += other is not turn and other.is_starting
        world.expect(not is_open, "a turn began before the last one was over", turn, other)


def turn_is_refused(world, latest, status):
    world.reached[f"turn refused while {status}"] += 1
    is_expired = status == "paused" and world.now() > latest.saved_at + PAUSE_TIMEOUT
    world.expect(not is_expired, "an expired pause kept a new turn out", latest)


def turn_is_cancelled(world, turn):
    """Unless its client asked for that, it must be the next turn that cancels a run."""
    if turn.may_be_cancelled:
        return
    world.expect(not turn.is_running(), "a new turn cancelled one that was running", turn)
    if turn.status == "paused":
        world.reached["turn after an expired pause"] += 1
        is_expired = world.now() > turn.saved_at + PAUSE_TIMEOUT / 2
        world.expect(is_expired, "a new turn cancelled one that was paused", turn)
    else:
        world.reached["turn after an interruption"] += 1


def pause_is_saved(world, turn, summary):
    for call in turn.calls:
        if call.is_answer_saved and call.pending_id.encode() in summary:
            world.expect(turn.is_cancelled, "a run paused for a call that has its answer", call)


def message_is_added(world, turn, text):
    turn.inbox.append(world.texts[label_in(text)])
    if turn.is_running() and turn.ending:
        moment = "during the ending's transaction"
    elif turn.is_running() and turn.writing:
        moment = f"during {turn.writing}"
    elif turn.is_running():
        moment = "during a run"
    else:
        moment = "during a pause" if turn.status == "paused" else "during an interruption"
    world.reached[f"message {moment}"] += 1


def answer_is_added(world, call):
    turn = call.turn
    world.expect(turn.owner, "an answer was left for a run that nobody has", call)
    if call.is_answer_saved:
        moment = "twice in the inbox"
    elif not turn.is_running():
        moment = "for a dead owner"
    elif turn.ending == "paused":
        moment = "just before the pause is saved"
    elif call.is_running:
        moment = "before the tool has returned"
    else:
        moment = "during the rest of the round"
    world.reached[f"answer {moment}"] += 1
    call.is_answer_saved = True
