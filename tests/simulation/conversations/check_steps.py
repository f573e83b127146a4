"""Checks what must hold when a model call or a tool starts, and when one is cut off."""

from collections import Counter

from hercules_trio._run import records


def _step_starts(world, process, turn, what):
    world.expect(turn.owner is process, "a step started in a process that does not own the run")
    world.expect(not process.has_drained, "a step started after drain", what)
    seconds = world.now() - turn.claimed_at
    world.expect(seconds <= turn.limits["timeout_seconds"], "a step started too late", what)
    world.expect(not turn.request.is_denied, "a denied request was worked on", turn)


def model_starts(world, process, turn, parent, labels):
    """`parent` is the call of the sub-agent whose model this is, if it is not the outermost."""
    _step_starts(world, process, turn, "a model call")
    twice = [label for label, count in Counter(labels).items() if count > 1]
    world.expect(not twice, "a prompt has the same text twice", twice)
    if parent:
        parent.prompt = labels
        return
    turn.prompt = labels
    earlier = world.saved_turns[: world.saved_turns.index(turn)]
    asked = [it.request.label for it in (*earlier, turn) if not it.request.is_denied]
    found = [label for label in labels if label.startswith("<request")]
    world.expect(found == asked, "a prompt does not have the conversation's turns", found, asked)
    due = [text.label for it in earlier for text in it.inbox] + [text.label for text in turn.due]
    found = [label for label in labels if label.startswith("<message")]
    world.expect(found[: len(due)] == due, "a prompt lacks a message that came in time", found, due)
    world.expect(not turn.is_denial_due, "a model call started after a denial")
    replies = turn.saved[records.ModelReplied]
    world.expect(replies <= turn.limits["max_iterations"], "a turn has too many iterations")


def tool_starts(world, process, call):
    turn = call.turn
    _step_starts(world, process, turn, call)
    turn.tool_starts += 1
    call.starts += 1
    world.expect(turn.tool_starts <= turn.limits["max_tool_calls"], "a turn has too many calls")
    world.expect(not call.reply.is_denied, "a call in a denied reply ran", call)
    world.expect(call.is_approved or call.name != "ask_if_approved", "a call ran unapproved", call)
    world.expect(not call.is_wait_saved, "a tool that waited ran again", call)
    if call.starts > 1:
        world.reached["repeated call"] += 1
        world.expect(call.name == "ask_repeatably", "a tool ran twice", call)
        world.expect(not call.was_answered_at_claim, "a call that has its answer ran again", call)
    for earlier in call.earlier if call.is_sequential() else ():
        if earlier.is_sequential() and (earlier.is_wait_saved or earlier.waited_in is process):
            world.reached["sequential call after a wait"] += 1
            world.expect(earlier.is_answer_saved, "a sequential call overtook a wait", call)


def id_is_handed_out(world, call, pending_id):
    world.expect(call.pending_id in (None, pending_id), "a call's pending_id changed", call)
    others = (other for other in world.calls.values() if other is not call)
    world.expect(all(it.pending_id != pending_id for it in others), "two calls share a pending_id")
    call.pending_id = pending_id


def work_is_cut_off(world, process, turn, what):
    # An exception that ends the case cancels everything, and must not pass for a broken promise.
    if process.is_gone or turn.is_hurried() or world.nursery.cancel_scope.cancel_called:
        return
    world.note(what, "is cut off")
    world.reached["cut off by a short drain"] += 1
    world.expect(process.is_in_a_hurry(), "a call was cut off for no reason", what)
