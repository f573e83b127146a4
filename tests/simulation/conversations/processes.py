"""A simulated process: it keeps an agent open, takes calls, and may crash or be deployed over."""

from contextlib import contextmanager

import trio

from hercules_trio import Store
from hercules_trio._run import records
from hercules_trio._store.store import StoreInspection
from hercules_trio._store.thread import HEARTBEAT_SECONDS
from tests.simulation.conversations.actors import Actors
from tests.simulation.conversations.world import PROCESS

# Longer than any call takes, so a drain with these seconds has no reason to cut one off.
ENOUGH_SECONDS = 60
# What a call gives if its process went away first, so that the caller does not know what it did.
NO_REPLY = "no reply"


class Process:
    def __init__(self, world):
        self.world, self.number, dice = world, world.next_number(), world.dice
        # How long a job takes to reach the store, and its reply to come back. With `None` there is
        # not even a task switch.
        self.latency = dice.pick((0, 1 / 64, 1 / 16)) if dice.chance(0.7, "slow_store") else None
        self.is_elsewhere = dice.chance(0.3, "other_machines")
        self.store = Store(":memory:")
        self.agent = Actors(self).agent(self.store)
        self.leases, self.has_leases = [], trio.Event()
        self.is_dead = self.is_gone = self.has_drained = False
        # The seconds that `drain` was given, once it has been called.
        self.drain_seconds = None
        self._scopes = []
        # The planned disruption, if any. It happens after `_countdown` events of a kind.
        planned = [name for name in ("crashes", "deploys") if dice.chance(0.7, name)]
        self._disruption = dice.pick(planned) if planned else None
        self._trigger = dice.pick(("record", "record", "write", "work"))
        self._countdown = dice.pick(range(1, 30 if self._trigger == "record" else 10))

    def __repr__(self):
        return f"process {self.number}"

    def is_in_a_hurry(self):
        """Whether it is going, or has been given too few seconds to drain."""
        return self.is_gone or self.drain_seconds not in (None, ENOUGH_SECONDS)

    async def run(self):
        world = self.world
        PROCESS.set(self)
        async with self.agent:
            world.note(self, "is up, with the latency", self.latency)
            world.processes.append(self)
            world.notify()
            with self._until_gone():
                await self._send_heartbeats(StoreInspection(self.store).session())

    async def _send_heartbeats(self, session):
        """A store in memory has no thread to do this."""
        while True:
            if not self.leases:
                self.has_leases = trio.Event()
                await self.has_leases.wait()
            await trio.sleep(HEARTBEAT_SECONDS)
            if job := session._heartbeat():
                session._executor.submit(job)

    async def call(self, function):
        """Await `function(process)` here, as a web handler would."""
        PROCESS.set(self)
        with self._until_gone():
            try:
                outcome = await function(self)
            except Exception:
                if not self.is_gone:
                    raise
            if not self.is_gone:
                return outcome
        return NO_REPLY

    @contextmanager
    def _until_gone(self):
        with trio.CancelScope() as scope:
            self._scopes.append(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def exit(self):
        if not self.is_gone:
            self.is_gone = True
            self.world.processes.remove(self)
            for scope in self._scopes:
                scope.cancel()
            self.world.notify()

    def on_record(self, run_id, number, record):
        world, turn = self.world, self.world.turns[run_id]
        if isinstance(record, records.ModelCalled | records.WorkBegan):
            world.expect(self.drain_seconds is None, "a step began after drain", turn, record)
        turn.ending = None
        if number == 0 and isinstance(record, records.RunEnded):
            turn.ending = record.ending.reason
            world.client.on_ending(turn)
        self.tick("record")

    def tick(self, event):
        """Count an event, and start the planned disruption if it is due."""
        self._countdown -= event == self._trigger
        if self._countdown == 0 and self._disruption and self.world.disruptions_left > 0:
            disruption, self._disruption = self._disruption, None
            self.world.disruptions_left -= 1
            if disruption == "crashes":
                self._crash()
            else:
                self.world.spawn(self._deploy)

    def may_crash_now(self):
        """Perhaps crash, at a moment that is too rare to be hit by chance."""
        world = self.world
        if world.disruptions_left > 0 and not self.is_gone and world.dice.chance(0.5, "crashes"):
            world.disruptions_left -= 1
            self._disruption = None
            self._crash()

    def _crash(self):
        """A simulated crash is a cancellation. Nothing that runs while it unwinds has an effect."""
        world = self.world
        world.note("CRASH of", self)
        world.reached["crash"] += 1
        for lease in self.leases:
            lease.save_some()
        self.is_dead = True
        self.exit()
        world.spawn(world.client.add_process)

    async def _deploy(self):
        world, dice = self.world, self.world.dice
        if self.is_gone:
            return
        self.drain_seconds = dice.pick((ENOUGH_SECONDS, ENOUGH_SECONDS, 0, 0.25))
        world.note("DRAIN of", self, "for", self.drain_seconds)
        world.reached["drain"] += 1
        running = [(turn, turn.claims) for turn in world.turns.values() if turn.owner is self]
        began = world.now()
        await self.call(lambda process: process.agent.drain(self.drain_seconds))
        world.note(self, "has drained")
        self.has_drained = True
        is_prompt = world.now() - began < min(self.drain_seconds + 6, ENOUGH_SECONDS)
        world.expect(is_prompt, "drain took too long")
        for turn, claims in running:
            is_left = turn.owner is self and turn.claims == claims and not self.is_gone
            world.expect(not is_left, "drain returned with a run still going", turn)
        world.spawn(world.client.add_process)
        # A load balancer may still send requests for a while.
        await trio.sleep(dice.pick((0, 0.5, 1)))
        self.exit()
