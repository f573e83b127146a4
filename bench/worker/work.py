"""The standard request that every contestant runs, and the checks that it was done correctly.

The model calls `add(n, n)` in turn `n`, and then answers with the last result.
"""

import time
from collections.abc import Awaitable, Callable

Request = Callable[[], Awaitable[str]]
Wait = Callable[[], Awaitable[object]]

QUESTION = "Add them up."
DIRECT_ANSWER = "Nothing to add."
HTTP_CALLS = 3
# For this prompt, the model server makes that many tool calls and then echoes the prompt.
HTTP_QUESTION = f"calls {HTTP_CALLS}"


class WrongWork(Exception):
    """A contestant did not do what it was timed for."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise WrongWork(message)


class CallLog:
    """A record of the tool calls and nested runs that really happened."""

    def __init__(self) -> None:
        self.sums: list[int] = []
        self.nested_runs = 0

    def check_and_reset(self, requests: int, calls: int) -> None:
        """Check that each request made each of its calls exactly once, and clear the record."""
        sums, self.sums = self.sums, []
        expected = [2 * turn for turn in range(calls) for _ in range(requests)]
        require(
            len(sums) == len(expected),
            f"{len(sums)} tool calls ran, and {len(expected)} were expected",
        )
        require(sorted(sums) == expected, "the tool got the wrong arguments")


call_log = CallLog()


def cpu_seconds(pid: int) -> float:
    """The CPU time of another process, in all its threads.

    /proc counts in ticks of 10 ms, which is too coarse for short requests. Python does not have
    `clock_getcpuclockid`, so this builds the clock's id as Linux defines it.
    """
    return time.clock_gettime(~pid << 3 | 2)


def arguments(turn: int) -> dict[str, int]:
    return {"a": turn, "b": turn}


def expected_answer(calls: int) -> str:
    """The last result, which the model can know only from the transcript."""
    return str(2 * (calls - 1)) if calls else DIRECT_ANSWER


def spoken_deltas(count: int) -> list[str]:
    """The pieces of a streamed answer. Each is as long as a token, and no two are the same."""
    return [f"{' ' if number else ''}w{number}" for number in range(count)]


def check_answers(answers: list[str], expected: str, calls: int) -> None:
    require(answers, "no request finished")
    wrong = set(answers) - {expected}
    require(not wrong, f"the answer was {wrong}, and {expected!r} was expected")
    call_log.check_and_reset(len(answers), calls)


def async_add(checkpoint: Wait) -> Callable[[int, int], Awaitable[int]]:
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        await checkpoint()
        call_log.sums.append(a + b)
        return a + b

    return add


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One number.
        b: The other.
    """
    call_log.sums.append(a + b)
    return a + b
