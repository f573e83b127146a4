"""Checks the result that a process was given, and what the store says after the process ends.

`client.py` calls these functions. A crash or store failure may lose the last few records, so many
checks accept a range, and `reconcile` works out what may have been lost.
"""

import math

from msgspec.structs import replace

from hercules_trio._store.thread import HEARTBEAT_SECONDS, MIN_WAIT_SECONDS
from tests.simulation.cases import GRACE
from tests.simulation.oracle import EPSILON
from tests.simulation.stored import check_accounts, check_starts
from tests.simulation.stored.world import number_in
from tests.support.agents import assert_valid


def result_returned(world, process, result):
    """Check a result as soon as it is returned, since the store may fail to save part of it."""
    expect, root, reason = world.expect, world.root, result.stop_reason
    world.reached[reason] += 1
    is_valid_history(world, result)
    expect(result.run_id == world.run_id, "a result has another run's id")
    expect(bool(result.pending) == (reason == "paused"), "a run is paused with nothing pending")
    if process.records and process.claim:
        left = check_starts.limit_of(world, root, "timeout_seconds") - root.seconds
        latest = max(left, process.lag()) + GRACE + MIN_WAIT_SECONDS + process.lag()
        is_on_time = (
            world.now() - process.began <= latest
            or process.broke_at <= process.began + process.lag()
        )
        expect(is_on_time, "a life ended after the run's timeout")
    if reason == "store_error":
        is_slow = process.lag() > MIN_WAIT_SECONDS
        expect(
            process.broke_at < math.inf or is_slow, "a sound store was said to fail", result.error
        )
    # A process whose store failed before any step started may not even have read the run.
    if not process.starts and (process.broke_at < math.inf or reason == "store_error"):
        return
    check_starts.transcript(world, root, result.messages)
    _usage(world, process, result)
    check_accounts.task_stopped(world, root, result)
    if reason == "answered":
        answers = [fact.value for fact in (root.handler_answer, *root.replies) if fact]
        expect(result.answer in answers, "nobody gave the answer")
        expect(result.output == (int(result.answer) if world.is_typed else None), "a wrong output")
    if reason == "cancelled":
        has_cause = (
            process.was_disrupted or world.flags or world.is_cancelled_in_store or world.final
        )
        expect(has_cause or world.may_be_cancelled, "nobody cancelled the run")
    if (
        reason == "model_error"
        and world.latest_before
        and world.latest_before.stop_reason == reason
    ):
        expect(process.starts, "the retries did not start afresh")
    if world.final:
        expect(result == world.final, "a finished run gave another result", result, world.final)


def is_valid_history(world, result):
    try:
        assert_valid(result.messages)
    except (AssertionError, IndexError):
        world.expect(False, "a result's messages are not valid history", result.messages)
    world.expect(all(step.outcome != "running" for step in result.steps), "a step never ended")


def _usage(world, process, result):
    expect, root, usage = world.expect, world.root, result.usage
    for kind, real, reported in (
        ("tool", root.tool_calls, usage.tool_calls),
        ("model", root.model_calls, usage.model_calls),
    ):
        is_true = real <= reported <= real + world.unstarted_steps[kind]
        expect(is_true, f"usage miscounts the {kind} calls of all lives", real, reported)
    read, written = check_starts.tokens_of(root)
    is_true = usage.input_tokens >= read and usage.output_tokens == written
    expect(is_true, "usage miscounts the tokens of all lives", read, written, usage)
    expect(usage.iterations >= len(root.rounds), "usage miscounts the iterations of all lives")
    most = world.seconds + world.now() - process.began
    elapsed = result.elapsed_seconds
    expect(elapsed >= root.seconds - EPSILON, "earlier time is not counted", elapsed, root.seconds)
    expect(elapsed <= most + EPSILON, "waiting is counted as running time", elapsed, most)
    for name, value in root.limits.items():
        reported = getattr(result.limits, name)
        is_kept = reported == value or (
            world.has_had_a_ceiling and (value is None or reported < value)
        )
        expect(is_kept, "other limits applied after resuming", name)


def pending_calls(world, result):
    """Check the pending calls of a result, and remember them for the client to decide."""
    for name, call in world.listed.items():
        call.was_listed_last = any(pending.id == name for pending in result.pending)
    for pending in result.pending:
        call = world.calls[number_in(pending.arguments)]
        if call.must_pause_again() and pending.id != call.pending_id:
            world.reached["paused again"] += 1
            del world.listed[call.pending_id]
            call.begin_another_pause()
        call.reason = pending.reason
        is_same = world.listed.setdefault(pending.id, call) is call
        world.expect(
            is_same and call.pending_id in (None, pending.id), "a pending id changed", call
        )
        world.expect(call.decision is None, "a call that was decided is still pending", call)
        world.expect(pending.name == call.name, "a pending call is not the model's", call)
        world.expect(pending.depth == call.task.depth, "a pending call has another depth", call)
        if call.pending_id is None:
            call.pending_id, call.listed_at, call.was_listed_last = pending.id, world.now(), True


def reconcile(world, process):
    """After a process ends, excuse the facts that a fault may have lost, and add up the time."""
    disk, horizon = world.disk, process.last_record_at
    for fact in process.facts:
        fact.holds = fact.time < process.broke_at - process.lag() or fact.name in disk.finished
    if process.broke_at < math.inf:
        horizon = process.broke_at - HEARTBEAT_SECONDS - 2 * process.lag()
        horizon = horizon if process.is_dead else min(horizon, process.last_record_at)
        # The runtime cannot know when between two heartbeats it died, so it may count all that
        # time.
        world.seconds += HEARTBEAT_SECONDS
        for (kind, _), count in process.saved_starts.items():
            world.unstarted_steps[kind] += count
    elif process.tree and disk.records_of_process and world.latest:
        # A store error or `store.cancel` can change a run's ending after it was sent to the store.
        is_amended = (
            world.latest.stop_reason == "store_error" or process.disruption == "store.cancel"
        )
        is_amended |= got_answer_late(world, process)
        world.expect(is_amended or disk.tree == process.tree, "the records fold to another state")
    for task, began, ended in process.intervals if disk.records_of_process else ():
        task.seconds += max(0, min(ended, horizon) - began)
    world.seconds += world.now() - process.began
    if disk.tree.runs and (ending := disk.tree.runs[0].ending) and ending.reason == "model_error":
        world.root.attempts, world.root.is_poison = 0, False


def got_answer_late(world, process):
    """Whether the store has an answer that was in time, but saving it made the caller time out."""
    if not (process.lag() and world.latest and world.latest.stop_reason == "timeout"):
        return False
    saved = world.disk.tree.runs[0].ending if world.disk.tree.runs else None
    return saved is not None and saved.reason == "answered"


def _is_saved(result):
    return result and result.stop_reason != "store_error"


def status(world, process, status):
    """Check the run's stored status, which is `None` if the store does not have the run."""
    result = world.latest
    world.note("the store has it as", status)
    if world.is_cancelled_in_store:
        world.expect(status == "finished", "a cancelled run is not finished")
    elif _is_saved(result) and not (status == "finished" and process.disruption == "store.cancel"):
        world.expect(status in _statuses(world, process, result), "a wrong status", status)
    elif process.disruption in ("outer scope", "closing", "crash") and status == "finished":
        has_cause = world.disk.tree.runs[0].ending.reason != "cancelled" or world.flags
        world.expect(has_cause or world.may_be_cancelled, "an interruption finished the run")


async def store_agrees(world, process, store, status):
    """Check that the store lists the run, and returns its result, as the caller last saw it."""
    expect, result = world.expect, world.latest
    async with store:
        (listed,) = [run for run in await store.runs() if run.agent != "neighbour"]
        saved = await store.result(world.run_id)
    expect(listed.status == status, "a run is listed with another status", listed.status)
    expect(bool(saved.pending) == (status == "paused"), "a run is paused with nothing pending")
    is_amended = process.disruption == "store.cancel" or got_answer_late(world, process)
    if _is_saved(result) and not is_amended:
        is_same = saved == replace(result, output=None)
        expect(is_same, "the store has another result than was given", saved, result)
        # The listing of an interrupted run also has the calls that will still need a decision.
        pending = [] if status == "interrupted" else listed.pending
        is_same = (listed.usage, pending) == (result.usage, result.pending)
        expect(is_same or not process.records, "the listing differs from the result")
    else:
        is_valid_history(world, saved)
        check_starts.transcript(world, world.root, saved.messages)


def _statuses(world, process, result):
    """Return the stored statuses that are valid after this result."""
    if result.stop_reason == "cancelled" and process.disruption in ("outer scope", "closing"):
        may_be_final = world.flags or world.final or world.may_be_cancelled
        return ("interrupted", "finished") if may_be_final else ("interrupted",)
    if result.stop_reason in ("model_error", "account_exhausted"):
        return ("interrupted",)
    return ("paused" if result.stop_reason == "paused" else "finished",)
