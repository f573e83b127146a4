"""The record of what really happened in one conversation, over all its processes.

Every text that enters the conversation has a label of its own, such as `<message 7>`. The checks
count those labels in prompts and transcripts, so they need none of the runtime's bookkeeping.
"""

import contextvars
import itertools
import re
from collections import Counter

import trio

from tests.simulation.cases import Dice
from tests.simulation.oracle import Oracle

CONVERSATION_FEATURES = (
    "nesting",
    "short_time",
    "few_calls",
    "tokens",
    "model_faults",
    "waits",
    "approvals",
    "messages",
    "on_input",
    "on_observation",
    "on_reply",
    "denials",
    "crashes",
    "deploys",
    "other_machines",
    "slow_store",
    "background",
    "races",
    "watchers",
    "cancels",
    "expiry",
)

CONVERSATION, METADATA = "the conversation", {"user": "the user"}
PAUSE_TIMEOUT = 5000
# Text has this word only if a hook is there to remove it, so it must never be seen anywhere.
SECRET = "SECRET"
# A hook denies a text that has the first of these words, and raises for the second.
DENY, RAISE = "forbidden", "explosive"

WORLD = contextvars.ContextVar("world")
PROCESS = contextvars.ContextVar("process")

_LABEL = re.compile(r"<\w+ \d+>")


def labels_in(messages):
    """The labels in a prompt or a transcript, in order, but for those that a summary quotes."""
    texts = (message.content.partition("Stopped because")[0] for message in messages)
    return _LABEL.findall(" ".join(texts))


def label_in(text):
    found = _LABEL.search(text)
    return found and found.group()


class ConversationWorld:
    """The state that all actors share in one case."""

    def __init__(self, case, clock):
        self.dice, self.oracle = Dice(case), Oracle(clock)
        self.now, self.next_number = self.oracle.now, itertools.count(1).__next__
        self.note, self.expect = self.oracle.note, self.oracle.expect
        self.reached = self.oracle.reached
        self.disk = self.nursery = self.client = self._context = None
        # The processes that take calls, and all that there have been by their names as owners.
        self.processes, self.owners = [], {}
        self.disruptions_left = self.dice.pick((1, 2, 3, 5))
        # Every turn that a client has tried by its run id, and those that are saved, in order.
        self.turns, self.saved_turns = {}, []
        # Every `Text` by its label, and every `Call` by the number in its arguments.
        self.texts, self.calls = {}, {}
        self._changed = trio.Event()

    def open(self, nursery):
        WORLD.set(self)
        self.nursery, self._context = nursery, contextvars.copy_context()

    def spawn(self, function, *arguments):
        """Start a task that is outside every process and request, whoever calls this."""
        self._context.copy().run(self.nursery.start_soon, function, *arguments)

    def notify(self):
        self._changed.set()
        self._changed = trio.Event()

    async def until(self, condition):
        """Wait for a condition on the processes, or on what the store has of a turn."""
        while not condition():
            await self._changed.wait()

    def new_text(self, kind, hook, turn):
        """Make a text that has to pass `hook`, if the case has that hook."""
        dice, words = self.dice, [f"<{kind} {self.next_number()}>"]
        if hook in dice.features:
            words.append(SECRET)
            if dice.chance(0.08, "denials"):
                words.append(dice.pick((DENY, RAISE)))
        text = self.texts[words[0]] = Text(words, turn)
        return text

    def expect_no_secret(self, value, where):
        self.expect(SECRET not in repr(value), f"text that a hook removes is in {where}", value)


class Text:
    """A request, a sent message, an answer, a tool's output or a reply."""

    def __init__(self, words, turn):
        self.label, self.words, self.turn = words[0], [*words, "and", "so on"], turn
        self.written = " ".join(self.words)
        self.masked = self.written.replace(SECRET, "***")
        self.is_denied = DENY in words or RAISE in words
        # For a message or an answer: whether a caller was told that it was accepted, and how many
        # callers have tried to deliver it and have not been refused.
        self.is_accepted, self.deliveries = False, 0
        # For an answer: whether it is given as a `Deny`.
        self.is_refusal = False

    def __repr__(self):
        return self.label


class Turn:
    """One request in the conversation, over all the processes that work on it."""

    def __init__(self, world, limits):
        self.run_id, self.limits = f"run-{world.next_number()}", limits
        self.request = world.new_text("request", "on_input", self)
        world.turns[self.run_id] = self
        # The status and the stop reason in its latest saved batch, and when that was saved.
        self.status = self.stop_reason = self.saved_at = None
        # The process that has claimed it, when it did, and how many claims there have been.
        self.owner, self.claimed_at, self.claims = None, 0, 0
        # The stop reason of an ending that the runtime has handed over and that is not saved yet.
        self.ending = None
        # Whether a client has asked to cancel it, and whether the store has marked it as cancelled.
        self.may_be_cancelled = self.is_cancelled = False
        # Whether a call of `handle` is trying to create it.
        self.is_starting = False
        # Whether its client has stopped trying to start it, or has left it unfinished.
        self.is_given_up = self.is_abandoned = False
        self.messages, self.calls, self.watchers = [], [], []
        # The messages in its inbox in order, and whether a denied message has left its mark there.
        self.inbox, self.has_denial_in_inbox = [], False
        # Those two as they were when the start of its latest model call was saved.
        self.due, self.is_denial_due = [], False
        # Whether the store has the ending of a sub-agent that was blocked.
        self.has_denial_below = False
        # How many of each kind of record have been saved for the outermost run.
        self.saved = Counter()
        self.tool_starts = 0
        # The labels in the outermost run's latest prompt, and the reply that is being written.
        self.prompt, self.writing = [], None
        # For each model call of the outermost run, by its step: the reply, and what was streamed.
        self.replies, self.streamed, self.model_step = {}, {}, None
        # The results that callers were given.
        self.results = []

    def __repr__(self):
        return self.run_id

    def is_finished(self):
        return self.is_cancelled or self.status == "finished"

    def is_running(self):
        return self.owner is not None and not self.owner.is_dead

    def is_hurried(self):
        """Whether its own limit or its client may stop it while calls are in flight."""
        return self.may_be_cancelled or self.limits["timeout_seconds"] < 100


class Call:
    """A tool call. `parent` is the call of the sub-agent whose model made it, if one did."""

    def __init__(self, world, turn, name, parent, reply, earlier):
        self.number, self.turn, self.name, self.parent = world.next_number(), turn, name, parent
        # The reply that made it, and the calls before it in that reply.
        self.reply, self.earlier = reply, earlier
        world.calls[self.number] = self
        turn.calls.append(self)
        self.starts, self.is_running, self.is_approved = 0, False, False
        self.pending_id, self.answers = None, []
        # Whether the store has the record that it waits, and whether it has an answer to it.
        self.is_wait_saved = self.is_answer_saved = False
        # Whether that answer was there when the run's present owner claimed it.
        self.was_answered_at_claim = False
        # The process in which its tool has returned `Wait`.
        self.waited_in = None
        # For a call of the sub-agent, the labels in that agent's latest prompt.
        self.prompt = []

    def __repr__(self):
        return f"{self.name} {self.number}"

    def is_sequential(self):
        return self.name.endswith("in_order")
