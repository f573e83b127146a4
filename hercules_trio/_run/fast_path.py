"""The fast path: a skill that answers by itself, with no model call."""

import trio

from .._bounds.call_key import CallKey
from .._bounds.context import LoopContext
from .._bounds.place import Place
from .._data.pacing import paced
from .host import RunHost
from .records.of_runs import HandlerAnswered, SkillAnswered, SkillPassed
from .records.of_work import WorkBegan
from .stop import Stop
from .work import Work, as_task


async def try_skill(host: RunHost, nursery: trio.Nursery) -> None:
    """Commit the answer of the skill's handler, or else its fixed answer, or else a pass."""
    setup, journal, state = host.setup, host.journal, host.state
    performer, scope = host.dispatcher.performer, host.dispatcher.scope

    async def handler(ctx: LoopContext) -> str | None:
        assert setup.handler is not None
        answer: str | None = await setup.handler.invoke(state.request.text, ctx)
        # This comes before the step's end, so that a finished handler's answer is never lost.
        if kept := answer or setup.fixed_answer:
            journal.commit(state, HandlerAnswered(kept))
        return answer

    async def ask_handler() -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if scope.interruption():
            return
        opening = WorkBegan(
            time=journal.time(),
            step=journal.tree.next_step_id,
            parent=state.step,
            depth=state.depth,
            kind="handler",
            name=state.request.skill or "",
        )
        if await performer.begin(opening):
            under, key = Place(scope, host, state.step), CallKey(f"{journal.key()}\n{state.number}")
            await performer.perform(Work(), handler, opening=opening, under=under, key=key)

    if setup.handler and not state.handler_was_asked:
        await as_task(nursery, ask_handler)
    else:
        await trio.lowlevel.checkpoint_if_cancelled()
    if reason := scope.interruption():
        # A cancellation from outside may have come since the handler ended, and is no timeout.
        await trio.lowlevel.checkpoint_if_cancelled()
        raise Stop(reason)
    answer = state.draft or setup.fixed_answer
    if answer and (setup.output is None or await paced(setup.output.accepts, answer)):
        journal.commit(state, SkillAnswered(answer))
    else:
        journal.commit(state, SkillPassed())
