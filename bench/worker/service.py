"""The jobs for the `service` section, which make requests through a runtime's real HTTP client."""

import functools
import time
import uuid
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any, NamedTuple

from .jobs import batch
from .work import HTTP_CALLS, HTTP_QUESTION, check_answers, spoken_deltas

OnText = Callable[[str], None]

_WARM_UP = 5


class Client(NamedTuple):
    """A contestant's agent, connected to the model server."""

    # Sends a prompt and returns the answer.
    request: Callable[[str], Awaitable[str]]
    # Sends a prompt and passes on each piece of text as it arrives. None if the runtime cannot.
    stream: Callable[[str, OnText], Awaitable[None]] | None
    # The CPU seconds of the process that runs the agent, in all its threads.
    cpu: Callable[[], float] = time.process_time


async def short_cpu(
    contestant: ModuleType, url: str, seconds: float, **options: bool
) -> dict[str, float]:
    """CPU milliseconds for a request with a short answer, taken `whole` and `streamed`."""

    async def streamed() -> str:
        pieces: list[str] = []
        await client.stream(HTTP_QUESTION, pieces.append)
        return "".join(pieces)

    costs = {}
    async with contestant.over_http(url, **options) as client:
        ways = {"whole": functools.partial(client.request, HTTP_QUESTION)}
        if client.stream:
            ways["streamed"] = streamed
        for way, request in ways.items():
            check_answers([await request() for _ in range(_WARM_UP)], HTTP_QUESTION, HTTP_CALLS)
            microseconds, answers = await batch(request, seconds, client.cpu)
            check_answers(answers, HTTP_QUESTION, HTTP_CALLS)
            costs[way] = microseconds / 1000
    return costs


async def streamed_cpu(
    contestant: ModuleType, url: str, at_once: int, deltas: int, gap: float, **options: bool
) -> dict[str, Any]:
    """Stream many answers at once.

    Returns the CPU milliseconds for a request, and for each prompt the `arrivals` of its text: when
    the caller got each piece, and how many characters it had.
    """

    async def burst(calls: int, deltas: int) -> dict[str, Any]:
        # The model server files the times of its writes under the prompt, so each one is unique.
        prompts = [f"speak {calls} {deltas} {gap} {uuid.uuid4().hex}" for _ in range(at_once)]
        heard: dict[str, list[tuple[float, str]]] = {prompt: [] for prompt in prompts}

        async def caller(prompt: str) -> None:
            pieces = heard[prompt]
            await client.stream(prompt, lambda text: pieces.append((time.monotonic(), text)))

        start = client.cpu()
        await contestant.LOOP.together([functools.partial(caller, prompt) for prompt in prompts])
        cpu = client.cpu() - start
        answers = ["".join(text for _, text in pieces) for pieces in heard.values()]
        check_answers(answers, "".join(spoken_deltas(deltas)), calls)
        arrivals = {
            prompt: [(when, len(text)) for when, text in pieces] for prompt, pieces in heard.items()
        }
        return {"cpu": cpu / at_once * 1000, "arrivals": arrivals}

    async with contestant.over_http(url, **options) as client:
        # A service that has been running has its imports done and its connections open.
        await burst(calls=1, deltas=3)
        return await burst(HTTP_CALLS, deltas)
