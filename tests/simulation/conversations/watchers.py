"""Watchers that come and go, and the checks that each of them sees the same run.

Text reaches each watcher in different pieces. So two watchers agree if they have the same other
events, with the same `seq`, and the same text for each step once withdrawals are applied.
"""

from collections import defaultdict
from itertools import pairwise

import trio

from hercules_trio.events import (
    MessageAdded,
    RunFinished,
    StepFinished,
    TextDelta,
    TextWithdrawn,
)
from tests.simulation.conversations.processes import NO_REPLY
from tests.simulation.conversations.world import labels_in


class Watcher:
    """Follows one turn to its end, through any process, and always after the last `seq` it has."""

    def __init__(self, world, turn):
        self.world, self.turn, self.events = world, turn, []
        # How likely it is to leave after each event. It also has to leave if its process goes.
        self._leaving_rate = world.dice.pick((0, 0.03, 0.15))
        turn.watchers.append(self)

    async def run(self):
        world, turn = self.world, self.turn
        await trio.sleep(world.dice.pick((0, 0, 0.3, 1)))
        while True:
            was_finished, claims = turn.is_finished(), turn.claims
            has_ended = await world.client.call(self._watch)
            if has_ended is NO_REPLY or not has_ended:
                await trio.sleep(world.dice.pick((0, 0, 1 / 8, 1)))
            elif was_finished:
                return
            else:
                await world.until(lambda seen=claims: turn.is_finished() or turn.claims > seen)

    async def _watch(self, process):
        """Return whether the watch has ended by itself."""
        world, dice, events = self.world, self.world.dice, self.events
        if events:
            is_in_text = isinstance(events[-1], TextDelta) and self.turn.writing
            world.reached["reconnection in mid-text" if is_in_text else "reconnection"] += 1
        with trio.move_on_after(dice.pick((0.3, 1, 1000)) if self._leaving_rate else 1000):
            async with process.agent.watch(self.turn.run_id, _last_seq(events)) as watch:
                async for event in watch:
                    events.append(event)
                    self._check(event)
                    if dice.chance(self._leaving_rate * (4 if isinstance(event, TextDelta) else 1)):
                        return False
            has_stopped = events and isinstance(events[-1], RunFinished) and events[-1].run == 1
            world.expect(has_stopped or process.is_gone, "a watch ended before its run stopped")
            return True
        return False

    def _check(self, event):
        world, turn = self.world, self.turn
        world.expect_no_secret(event, "a watcher's event")
        if isinstance(event, TextWithdrawn) and texts_of(self.events[:-1]).get(event.step):
            world.reached["withdrawal of text that was seen"] += 1
        if isinstance(event, TextDelta) and event.run == 1:
            text, words = texts_of(self.events)[event.step], turn.streamed.get(event.step, ())
            is_true = " ".join(words).startswith(text) or text == turn.replies[event.step].masked
            world.expect(is_true, "a watcher has text that the model never wrote", text)


def _last_seq(events):
    return events[-1].seq if events else 0


def texts_of(events):
    texts = defaultdict(str)
    for event in events:
        if isinstance(event, TextDelta):
            texts[event.step] += event.text
        elif isinstance(event, TextWithdrawn):
            texts.pop(event.step, None)
    return dict(texts)


def _other_events(events):
    return [event for event in events if not isinstance(event, TextDelta | TextWithdrawn)]


async def check_watchers(world, agent, turn, stored, history):
    """Compare what each watcher has seen of a finished turn with one unbroken watch."""

    async def continued(events):
        async with agent.watch(turn.run_id, _last_seq(events)) as watch:
            return events + [event async for event in watch]

    whole = await continued([])
    _check_against_the_run(world, turn, whole, stored, history)
    views = [whole, *(watcher.events for watcher in turn.watchers)]
    for events in views.copy():
        # A client may have stored any event as its last, and come back long afterwards.
        in_text = [at for at, event in enumerate(events) if isinstance(event, TextDelta)]
        last = world.dice.pick(
            in_text if in_text and world.dice.chance(0.6) else range(len(events))
        )
        views.append(await continued(events[: last + 1]))
    for events in views:
        is_increasing = all(one.seq < next_one.seq for one, next_one in pairwise(events))
        world.expect(is_increasing, "a watcher's seq did not increase", turn)
        others = _other_events(events), _other_events(whole)
        different = next((pair for pair in zip(*others, strict=False) if pair[0] != pair[1]), "")
        world.expect(others[0] == others[1], "two watchers saw different events", turn, different)
        texts = texts_of(events), texts_of(whole)
        world.expect(texts[0] == texts[1], "two watchers have different text", turn, *texts)


def _check_against_the_run(world, turn, events, stored, history):
    world.expect_no_secret(events, "a watcher's event")
    endings = [it.stop_reason for it in events if isinstance(it, RunFinished) and it.run == 1]
    is_last = isinstance(events[-1], RunFinished) and endings[-1:] == [stored.stop_reason]
    world.expect(is_last, "a watch does not end as its run did", turn, endings)
    world.expect("cancelled" not in endings[:-1], "a watch shows a deploy as an ending", turn)
    texts = texts_of(events)
    steps = [event for event in events if isinstance(event, StepFinished) and event.kind == "model"]
    for step in steps:
        text = step.output if step.outcome in ("ok", "overran") else ""
        world.expect(texts.get(step.step, "") == text, "a step's text is not its reply", step)
    added = [it.message for it in events if isinstance(it, MessageAdded) and it.run == 1]
    seen, kept = labels_in(added), labels_in(stored.messages[len(history) :])
    world.expect(set(kept) <= set(seen), "a watch lacks a message", turn, seen, kept)
    sent = [label for label in seen if label.startswith("<message")]
    world.expect(len(sent) == len(set(sent)), "a watch has a sent message twice", turn)
