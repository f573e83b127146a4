"""Plays one case: the users of a service, who take a conversation through a few turns.

`Client` outlives every process. It starts turns and sees each to its end. Beside that it runs the
tasks that send messages, answer calls and watch, which the actors set off at awkward moments.
"""

from contextlib import suppress
from functools import partial

import trio

from hercules_trio import Answer, ConfigError, Deny, RunInUse
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio._agent.inputs import StoppedEarly
from hercules_trio._store.ownership import status_of
from tests.simulation.conversations import check_endings, check_store
from tests.simulation.conversations.disk import Disk, simulated_store
from tests.simulation.conversations.processes import NO_REPLY, Process
from tests.simulation.conversations.watchers import Watcher, check_watchers
from tests.simulation.conversations.world import (
    CONVERSATION,
    METADATA,
    PAUSE_TIMEOUT,
    ConversationWorld,
    Turn,
)
from tests.simulation.play import run_seeded

# Far more than any turn needs, unless it pauses or is interrupted for ever.
MAX_ATTEMPTS = 100
# Longer than any turn takes, so only a deadlock reaches this timeout.
FOREVER = 400
# Far more rounds of Trio's scheduler than any case needs at one instant.
MAX_ROUNDS = 3000


def play_conversation(case):
    """Play `case` and return its `ConversationWorld`, or raise `Violation`."""
    with simulated_store():
        return run_seeded(_main, ConversationWorld, case)


async def _main(world):
    world.disk, world.client = Disk(world), Client(world)
    async with trio.open_nursery() as nursery:
        world.open(nursery)
        trio.lowlevel.add_instrument(_Watchdog(world))
        await world.client.run()
        nursery.cancel_scope.cancel()


class _Watchdog(trio.abc.Instrument):
    """Ends the case at its first fault. Tasks that keep the virtual clock from moving are one."""

    def __init__(self, world):
        self.world, self.time, self.rounds = world, 0, 0

    def before_io_wait(self, timeout):
        world, now = self.world, self.world.now()
        self.time, self.rounds = now, self.rounds + 1 if now == self.time else 0
        world.expect(self.rounds != MAX_ROUNDS, "a task spins without ever waiting")
        if world.oracle.faults:
            world.nursery.cancel_scope.cancel()


class Client:
    def __init__(self, world):
        self.world, self.dice = world, world.dice
        # How many tasks are sending, answering or resuming, and how many are watching.
        self._errands = self._watchers = 0

    async def run(self):
        world, dice = self.world, self.dice
        for _ in range(dice.pick((2, 3))):
            world.spawn(Process(world).run)
        for _ in range(dice.pick((1, 2, 2, 3))):
            with trio.move_on_after(FOREVER) as watchdog:
                async with trio.open_nursery() as nursery:
                    for _ in range(1 + dice.chance(0.5, "races")):
                        nursery.start_soon(self._take_turn)
                await world.until(lambda: not self._errands)
            world.expect(not watchdog.cancelled_caught, "a turn never ended")
            if any(turn.is_abandoned and not turn.is_finished() for turn in world.saved_turns):
                await self._stay_away()
        await self._check_the_conversation()

    async def _stay_away(self):
        if self.world.saved_turns[-1].status == "paused":
            await trio.sleep(2 * PAUSE_TIMEOUT)

    async def _check_the_conversation(self):
        world, history = self.world, []
        world.disruptions_left = 0
        for turn in world.saved_turns:
            if not turn.is_finished():
                await self._cancel(turn)
        with trio.move_on_after(FOREVER) as watchdog:
            await world.until(lambda: not (self._errands or self._watchers))
            for turn in world.saved_turns:
                await self.call(lambda process, turn=turn: process.agent.wait_for(turn.run_id))
        world.expect(not watchdog.cancelled_caught, "a watch never ended")
        # This process has seen none of the turns, so it has only the store to go by.
        reader = Process(world)
        reader.latency = None
        world.spawn(reader.run)
        await world.until(lambda: reader in world.processes)
        infos = await reader.store.runs(conversation=CONVERSATION)
        check_endings.conversation_is_listed(world, infos)
        for turn in world.saved_turns:
            stored = await reader.store.result(turn.run_id)
            check_endings.turn_is_over(world, turn, stored, history)
            if "watchers" in self.dice.features:
                await check_watchers(world, reader.agent, turn, stored, history)
            history = stored.messages

    async def call(self, function):
        """Await `function(process)` in any process, or return `NO_REPLY` if that goes away."""
        await self.world.until(lambda: self.world.processes)
        return await self.dice.pick(self.world.processes).call(function)

    def _start_errand(self, function, *arguments):
        async def errand():
            await function(*arguments)
            self._errands -= 1
            self.world.notify()

        self._errands += 1
        self.world.spawn(errand)

    async def add_process(self):
        """Replace a process. A service calls `resume_all` when it starts."""
        world, process = self.world, Process(self.world)
        world.spawn(process.run)
        await world.until(lambda: process in world.processes)
        if self.dice.chance(0.5) and not process.is_gone:
            self._start_errand(lambda: self.call(self._resume_all))

    # Turns.

    async def _take_turn(self):
        world, dice = self.world, self.dice
        limits = {
            "max_iterations": dice.pick((1, 2, 3, 4, 6)),
            "max_tool_calls": dice.pick((1, 2, 4)) if dice.chance(0.3, "few_calls") else 32,
            "timeout_seconds": dice.pick((1, 2, 3)) if dice.chance(0.3, "short_time") else 120,
        }
        if dice.chance(0.3, "tokens"):
            limits["max_total_tokens"] = dice.pick((6000, 10_000, 10**5))
        turn = Turn(world, limits)
        await trio.sleep(dice.pick((0, 0, 0, 1 / 16, 1)))
        self._start_errand(self._accompany, turn)
        for earlier in world.saved_turns[-1:]:
            if earlier.is_abandoned and dice.chance(0.8, "messages"):
                self._start_errand(self._send, earlier, dice.pick((0, 0, 1 / 16)))
        for _ in range(dice.pick((1, 3, 6))):
            turn.is_starting = True
            with suppress(RunInUse):
                await self._request(turn, partial(self._handle, turn))
            turn.is_starting = False
            if turn.status:
                break
            await trio.sleep(dice.pick((0.25, 1, 2)))
        turn.is_given_up = not turn.status
        world.notify()
        if turn.status:
            await self._see_through(turn)

    async def _handle(self, turn, process):
        world = self.world
        world.note(turn, "is asked in", process, turn.request.written, turn.limits)
        is_inherited = world.saved_turns and turn is not world.saved_turns[0]
        try:
            return await process.agent.handle(
                turn.request.written,
                Options(**turn.limits),
                run_id=turn.run_id,
                conversation=CONVERSATION,
                metadata=None if is_inherited and self.dice.chance(0.5) else METADATA,
                **self._settings(process),
            )
        except RunInUse as error:
            world.note(turn, "is refused, because", error.run_id, "is", error.status)
            if error.run_id != turn.run_id:
                check_store.turn_is_refused(world, world.turns[error.run_id], error.status)
            raise

    def _settings(self, process):
        wait = not self.dice.chance(0.4, "background")
        self.world.reached["request to a drained process"] += process.drain_seconds is not None
        return {"wait": wait, "on_event": self._on_event if self.dice.chance(0.3) else None}

    def _on_event(self, event):
        self.world.expect_no_secret(event, "a listener's event")

    async def _request(self, turn, function):
        if (result := await self.call(function)) is not NO_REPLY:
            check_endings.result_is_given(self.world, turn, result)
        return result

    def _status(self, turn):
        return status_of(self.world.disk, self.world.disk.row(turn.run_id))

    async def _see_through(self, turn):
        """Do whatever a turn needs in order to finish, or else leave it for the next turn."""
        world, dice = self.world, self.dice
        for _ in range(MAX_ATTEMPTS):
            result = await self._request(turn, lambda it: it.agent.wait_for(turn.run_id))
            if turn.is_finished():
                return
            await trio.sleep(dice.pick((0, 0.25, 1)))
            if result is NO_REPLY or self._status(turn) not in ("paused", "interrupted"):
                continue
            if dice.chance(0.15, "expiry" if turn.status == "paused" else None):
                world.note(turn, "is abandoned")
                turn.is_abandoned = True
                return
            with suppress(RunInUse):
                await self._continue(turn, result)
        world.expect(False, "a turn never finished", turn)

    async def _continue(self, turn, result):
        world, dice = self.world, self.dice
        if turn.status == "paused" and result.pending:
            pending = dice.pick(result.pending)
            call = world.calls[pending.arguments["n"]]
            if pending.kind == "input":
                return await self._answer(call)
            call.is_approved = True
            decisions = {pending.id: True}
        elif dice.chance(0.4):
            return await self.call(self._resume_all)
        elif dice.chance(0.3):
            return await self._request(turn, partial(self._handle, turn))
        else:
            decisions = {}
        try:
            await self._request(turn, partial(self._resume, turn, decisions))
        except ConfigError as error:
            world.expect(turn.is_finished(), "a run could not be resumed", error)

    async def _resume(self, turn, decisions, process):
        self.world.note(turn, "is resumed in", process, "with", *decisions.values())
        try:
            return await process.agent.resume(turn.run_id, decisions, **self._settings(process))
        except StoppedEarly:
            self.world.expect(process.is_in_a_hurry(), "resume was stopped for no reason", turn)
            return NO_REPLY

    async def _resume_all(self, process):
        world = self.world
        stopped = [
            (turn, turn.claims, turn.stop_reason)
            for turn in world.saved_turns
            if self._status(turn) == "interrupted"
        ]
        world.note("resume_all in", process)
        resumed = await process.agent.resume_all()
        world.reached["resume_all"] += len(resumed)
        for turn, claims, reason in stopped:
            if reason == "cancelled" and process.drain_seconds is None and not process.is_gone:
                is_taken = turn.claims > claims or turn.is_finished()
                world.expect(is_taken, "resume_all left a run that was cut off", turn)
            elif reason != "cancelled" and turn.claims == claims + 1:
                world.expect(turn.run_id not in resumed, "resume_all took a run that had failed")

    async def _cancel(self, turn):
        turn.may_be_cancelled = True
        self.world.note(turn, "is cancelled")
        while await self.call(lambda process: process.store.cancel(turn.run_id)) is NO_REPLY:
            pass

    # What goes on beside a turn.

    async def _accompany(self, turn):
        world, dice = self.world, self.dice
        await world.until(lambda: turn.status or turn.is_given_up)
        if not turn.status:
            return
        for _ in range(dice.pick((0, 1, 2)) if "watchers" in dice.features else 0):
            self._watchers += 1
            world.spawn(self._watch, turn)
        for _ in range(dice.pick((0, 1, 2)) if "messages" in dice.features else 0):
            self._start_errand(self._send, turn, dice.pick((0, 0.25, 0.5, 1, 1.5, 2, 3)))
        if dice.chance(0.1, "cancels"):
            await trio.sleep(dice.pick((0, 0.5, 1, 2)))
            await self._cancel(turn)
            # Its owner may not have noticed yet, or may be dead.
            for call in turn.calls:
                if call.waited_in and not call.answers:
                    self._start_errand(self._answer, call)

    async def _watch(self, turn):
        await Watcher(self.world, turn).run()
        self._watchers -= 1
        self.world.notify()

    def on_reply_begins(self, turn):
        if self.dice.chance(0.12, "messages"):
            self._start_errand(self._send, turn, 0)

    def on_ending(self, turn):
        """The runtime has just handed the store the record that ends or pauses a turn."""
        if self.dice.chance(0.25, "messages"):
            self._start_errand(self._send, turn, 0)
        for call in turn.calls if turn.ending == "paused" else ():
            if call.waited_in and not call.answers and self.dice.chance(0.5):
                self._start_errand(self._answer, call)

    async def on_question(self, call):
        """A tool has handed out its id. It may wait for the request that brings the answer."""
        dice = self.dice
        if dice.chance(0.6):
            delay, is_answered = dice.pick((0, 0, 1 / 8, 1 / 4, 1 / 2, 1)), trio.Event()
            for _ in range(dice.pick((1, 2))):
                self._start_errand(self._answer_later, call, delay, is_answered)
            if dice.chance(0.25):
                await is_answered.wait()

    async def _send(self, turn, delay):
        world = self.world
        await trio.sleep(delay)
        await world.until(lambda: turn.status or turn.is_given_up)
        if not turn.status:
            return
        text = world.new_text("message", "on_input", turn)
        turn.messages.append(text)
        text.deliveries += 1
        world.note(text.written, "is sent to", turn)
        if text.is_denied and self.dice.chance(0.7):
            self._start_errand(self._send, turn, 0)
        is_accepted = await self.call(partial(self._send_in, turn, text))
        world.note(text, "is accepted:", is_accepted)
        if is_accepted is True:
            text.is_accepted = True
            world.expect(not text.is_denied, "a denied message was accepted", text)
        elif is_accepted is False:
            text.deliveries -= 1
            world.reached["refused message"] += 1
            world.expect(text.is_denied or turn.is_finished(), "a message was refused", text)

    async def _send_in(self, turn, text, process):
        try:
            return await process.agent.send(turn.run_id, text.written)
        except ConfigError as error:
            self.world.expect(process.is_in_a_hurry(), "a message could not be sent", error)
            # If the process has crashed, nobody has heard of the refusal.
            text.deliveries -= not process.is_gone

    async def _answer_later(self, call, delay, is_answered):
        await trio.sleep(delay)
        await self._answer(call)
        is_answered.set()

    async def _answer(self, call):
        """Deliver a call's answer, as a webhook would: perhaps again, and sometimes another one."""
        world, dice, turn = self.world, self.dice, call.turn
        if not call.answers or dice.chance(0.25):
            call.answers.append(world.new_text("answer", "on_observation", turn))
        answer = call.answers[-1]
        if len(call.answers) == 1 and not answer.deliveries and not answer.is_refusal:
            answer.is_refusal = dice.chance(0.15)
        decision = Deny(answer.written) if answer.is_refusal else Answer(answer.written)
        world.reached["answer twice"] += answer.is_accepted
        if not (turn.is_running() or call.is_answer_saved or turn.is_finished()):
            world.reached["late answer" if turn.status == "paused" else "answer after a crash"] += 1
        was_waiting = call.is_wait_saved
        answer.deliveries += 1
        try:
            resume = partial(self._resume, turn, {call.pending_id: decision})
            result = await self._request(turn, resume)
        except ConfigError as error:
            answer.deliveries -= 1
            world.note(answer, "is refused")
            has_cause = turn.is_finished() or len(call.answers) > 1 or not was_waiting
            world.expect(has_cause, "the answer to a waiting call was refused", call, error)
            return
        # A denial that comes after the run has finished changes nothing, and is no error.
        if result is not NO_REPLY and (call.is_answer_saved or not turn.is_finished()):
            world.note(answer, "is accepted")
            answer.is_accepted = True
        elif result is not NO_REPLY:
            world.expect(answer.is_refusal or answer.is_denied, "an answer was ignored", answer)
