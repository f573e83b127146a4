"""Helpers for the tests of `watch`."""

import trio

from hercules_trio.events import TextDelta, TextWithdrawn


def writing(text, then=None):
    """A step that streams `text` slowly, and then returns it or acts as `then`."""

    async def step(request):
        for word in text.split(" "):
            request.on_text(word + " ")
            await trio.sleep(0.3)
        return text + " " if then is None else await then(request)

    return step


async def watched(agent, run_id="r", after=0):
    async with agent.watch(run_id, after=after) as events:
        return [event async for event in events]


def shown(events):
    """The events that are not text, and each step's text once withdrawals have been applied."""
    texts = {}
    for event in events:
        if isinstance(event, TextDelta):
            texts[event.step] = texts.get(event.step, "") + event.text
        elif isinstance(event, TextWithdrawn):
            texts.pop(event.step, None)
    return [event for event in events if not isinstance(event, TextDelta)], texts
