"""The work that every contestant does, and the proof that it was done."""

from collections.abc import Awaitable, Callable

Request = Callable[[], Awaitable[str]]
Wait = Callable[[], Awaitable[object]]

QUESTION = "Add them up."
DIRECT_ANSWER = "Nothing to add."
HTTP_CALLS = 3
# The model server answers with the question, after that many calls.
HTTP_QUESTION = f"calls {HTTP_CALLS}"


class WrongWork(Exception):
    """A contestant did not do what it was timed for."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise WrongWork(complaint)


class Ledger:
    """What the tools really ran."""

    def __init__(self) -> None:
        self.sums: list[int] = []
        self.nested_runs = 0

    def settle(self, requests: int, calls: int) -> None:
        """Require each request's calls, once each, and start again."""
        sums, self.sums = self.sums, []
        due = [2 * turn for turn in range(calls) for _ in range(requests)]
        require(len(sums) == len(due), f"{len(sums)} tool calls ran, and {len(due)} were due")
        require(sorted(sums) == due, "the tool got the wrong arguments")


ledger = Ledger()


def arguments(turn: int) -> dict[str, int]:
    return {"a": turn, "b": turn}


def answer_due(calls: int) -> str:
    """The last result, which the model can know only from the transcript."""
    return str(2 * (calls - 1)) if calls else DIRECT_ANSWER


def check_answers(answers: list[str], due: str, calls: int) -> None:
    require(answers, "no request finished")
    wrong = set(answers) - {due}
    require(not wrong, f"the answer was {wrong}, and {due!r} was due")
    ledger.settle(len(answers), calls)


def async_add(checkpoint: Wait) -> Callable[[int, int], Awaitable[int]]:
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        await checkpoint()
        ledger.sums.append(a + b)
        return a + b

    return add


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One number.
        b: The other.
    """
    ledger.sums.append(a + b)
    return a + b
