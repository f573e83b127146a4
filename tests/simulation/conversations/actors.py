"""The agents of one process, with their models, tools and hooks.

They choose at random what to do, and check the rules that apply at the moment when they are called.
"""

from contextlib import asynccontextmanager

import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    Deny,
    Hooks,
    LoopContext,
    ModelError,
    ModelReply,
    ToolCall,
    ToolError,
    Wait,
    tool,
)
from hercules_trio._types.messages import INTERRUPTED
from tests.simulation.cases import GRACE
from tests.simulation.conversations import check_steps
from tests.simulation.conversations.world import (
    DENY,
    METADATA,
    PAUSE_TIMEOUT,
    RAISE,
    SECRET,
    Call,
    labels_in,
)

_DELAYS = (0, 0, 1 / 8, 1 / 4, 1 / 2)
_CONFIG = AgentConfig(grace_seconds=GRACE, pause_timeout_seconds=PAUSE_TIMEOUT)
# Pairs of a feature and a tool that it allows. Repeating a pair makes it more likely.
_TOOLS = (
    (None, "work"),
    (None, "work_in_order"),
    *[("waits", name) for name in ("ask", "ask_in_order", "ask_repeatably")] * 2,
    ("approvals", "ask_if_approved"),
    *[("nesting", "helper")] * 3,
)


def _tool(name, **settings):
    """Making a tool is slow, so all processes share these, and pass their actors as `deps`."""

    async def function(n: int, ctx: LoopContext) -> object:
        """Do some work, and perhaps wait for an answer."""
        return await ctx.deps.run_tool(n, ctx)

    return tool(function, name=name, **settings)


_FUNCTIONS = [
    _tool("work"),
    _tool("work_in_order", sequential=True),
    _tool("ask"),
    _tool("ask_in_order", sequential=True),
    _tool("ask_repeatably", repeatable=True),
    _tool("ask_if_approved", needs_approval=True),
]


class Actors:
    def __init__(self, process):
        self.process, self.world, self.dice = process, process.world, process.world.dice

    def agent(self, store):
        names = [
            it for it in ("on_input", "on_observation", "on_reply") if it in self.dice.features
        ]
        hooks = Hooks(**{name: self._hook(name) for name in names}) if names else None
        helper = Agent(Model(self, is_nested=True), _FUNCTIONS, name="helper", config=_CONFIG)
        return Agent(
            Model(self, is_nested=False),
            [*_FUNCTIONS, helper.as_tool()],
            config=_CONFIG,
            store=store,
            hooks=hooks,
            deps_from=self._deps_from,
        )

    def _deps_from(self, metadata):
        self.world.expect(metadata == METADATA, "a turn lacks its conversation's metadata")
        return self

    @asynccontextmanager
    async def working(self, what, turn, *, is_needed=True):
        """Do nothing in a process that has crashed, and notice work that is cut off."""
        if self.process.is_dead:
            await trio.sleep_forever()
        self.world.note(what, "starts in", self.process)
        try:
            yield
        except trio.Cancelled:
            if is_needed:
                check_steps.work_is_cut_off(self.world, self.process, turn, what)
            raise

    async def pause(self):
        self.process.tick("work")
        await trio.sleep(self.dice.pick(_DELAYS))

    def _hook(self, name):
        world = self.world

        async def hook(text, ctx):
            # The summary of a sub-agent that was stopped is not needed once that is resumed.
            is_needed = not text.startswith(INTERRUPTED)
            async with self.working(name, world.turns[ctx.run_id], is_needed=is_needed):
                if self.dice.chance(0.3):
                    world.reached[f"slow {name}"] += 1
                    await self.pause()
            if RAISE in text:
                world.reached[f"{name} raises"] += 1
                raise ValueError(text)
            if DENY in text:
                world.reached[f"{name} denies"] += 1
                return Deny("not that")
            world.reached[f"{name} masks"] += SECRET in text
            return text.replace(SECRET, "***")

        return hook

    async def run_tool(self, number, ctx):
        world, dice, call = self.world, self.dice, self.world.calls[number]
        async with self.working(call, call.turn):
            check_steps.tool_starts(world, self.process, call)
            asks = call.name.startswith("ask") and "waits" in dice.features
            call.is_running = True
            try:
                if asks:
                    check_steps.id_is_handed_out(world, call, ctx.pending_id)
                    await world.client.on_question(call)
                    if call.is_answer_saved or dice.chance(0.2):
                        self.process.may_crash_now()
                await self.pause()
            finally:
                call.is_running = False
        if asks and dice.chance(0.9):
            world.note(call, "waits")
            world.reached["wait in a sub-agent" if call.parent else "wait"] += 1
            call.waited_in = self.process
            return Wait("someone has to answer")
        output = world.new_text("output", "on_observation", call.turn).written
        if dice.chance(0.1):
            raise ToolError(output)
        return output


class Model:
    """Streams a reply word by word, and makes calls for as long as the case may grow."""

    name, max_retries = "simulated", 1

    def __init__(self, actors, *, is_nested):
        self.actors, self.is_nested = actors, is_nested

    async def complete(self, request):
        actors, labels = self.actors, labels_in(request.messages)
        world, dice = actors.world, actors.dice
        if self.is_nested:
            parent = world.calls[int(request.messages[0].content.split()[1])]
            turn = parent.turn
        else:
            parent = None
            turn = next((it for it in world.turns.values() if it.owner is actors.process), None)
        async with actors.working(f"the model of {parent or turn}", turn):
            world.expect_no_secret(request.messages, "a model request")
            check_steps.model_starts(world, actors.process, turn, parent, labels)
            reply = world.new_text("reply", "on_reply", turn)
            calls = self._calls(turn, parent, reply) if request.tools_enabled else ()
            # A model's final text may differ from what it has streamed.
            words = ["hmm", *reply.words] if dice.chance(0.1) else reply.words
            if not parent:
                turn.replies[turn.model_step], turn.streamed[turn.model_step] = reply, words
                turn.writing = "a reply with calls" if calls else "the final reply"
                world.client.on_reply_begins(turn)
            try:
                await self._stream(request, words)
            finally:
                if not parent:
                    turn.writing = None
        return ModelReply(reply.written, calls)

    async def _stream(self, request, words):
        dice = self.actors.dice
        for position, word in enumerate(words):
            request.on_text(f" {word}" if position else word)
            if dice.chance(0.4):
                await self.actors.pause()
        if dice.chance(0.1, "model_faults"):
            raise ModelError("it broke", retryable=dice.chance(0.6), retry_after=0.25)

    def _calls(self, turn, parent, reply):
        world, dice, made = self.actors.world, self.actors.dice, []
        names = [name for of, name in _TOOLS if of in dice.features]
        if parent:
            names = [name for name in names if name != "helper"]
        for _ in range(dice.pick((0, 0, 1, 1, 2, 3))):
            if dice.may_grow():
                made.append(Call(world, turn, dice.pick(names), parent, reply, made.copy()))
        if made:
            world.note(reply, "calls", made)
        return tuple(map(_as_tool_call, made))


def _as_tool_call(call):
    arguments = {"task": f"task {call.number}"} if call.name == "helper" else {"n": call.number}
    return ToolCall(f"call-{call.number}", call.name, arguments)
