"""The release's tests that the working tree fails on purpose. A new release empties the list."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    NEW_WORDING = "new wording"
    NEW_NAME = "a new name"
    CORRECTED_RESULT = "a corrected wrong result"


class Excepted(NamedTuple):
    """`test` is the id of one case. Its failure must contain `fails_with`, or it is another one."""

    test: str
    fails_with: str
    kind: Kind
    reason: str


EXCEPTIONS = [
    Excepted(
        "test_architecture.py::test_the_public_names[]",
        "Account",
        Kind.NEW_NAME,
        "`Toolset`, `Policy`, `EventStream` and the names of newer features are exported.",
    ),
    Excepted(
        "test_architecture.py::test_the_public_members[Agent]",
        "'resume'",
        Kind.NEW_NAME,
        "`Agent` has `resume`, `wait_for` and `work`.",
    ),
    Excepted(
        "test_architecture.py::test_the_public_members[LoopContext]",
        "'idempotency_key'",
        Kind.NEW_NAME,
        "`LoopContext` has `idempotency_key`.",
    ),
    Excepted(
        "test_architecture.py::test_the_public_members[Result]",
        "'breaks'",
        Kind.NEW_NAME,
        "`Result` has `run_id`, `pending`, `breaks`, `compactions` and `view`.",
    ),
    Excepted(
        "test_architecture.py::test_the_arguments_of_handle",
        "'run_id'",
        Kind.NEW_NAME,
        "`handle` takes the keywords `run_id`, `after`, `accounts`, `attachments` and `wait`.",
    ),
    *(
        Excepted(
            f"test_simulation.py::{test}",
            "the output was capped for no reason",
            Kind.CORRECTED_RESULT,
            "Cheap requests timed out in a queue under a root's tight cap. They now share it.",
        )
        for test in ("test_every_promise_holds", "test_a_case_plays_the_same_every_time")
    ),
    Excepted(
        "test_architecture.py::test_the_public_names[.models]",
        "OpenAIResponsesModel",
        Kind.NEW_NAME,
        "`OpenAIResponsesModel` is exported.",
    ),
    Excepted(
        "test_serve_wire.py::test_the_published_schema_is_current",
        "serve --schema",
        Kind.NEW_NAME,
        "Steps and usage have new fields, and the protocol has stored runs.",
    ),
    Excepted(
        "test_architecture.py::test_the_public_names[.events]",
        "Compacted",
        Kind.NEW_NAME,
        "`Compacted` is exported.",
    ),
    Excepted(
        "test_architecture.py::test_the_public_names[.testing]",
        "Cassette",
        Kind.NEW_NAME,
        "`Cassette` and `context` are exported.",
    ),
    Excepted(
        "test_otel.py::test_the_commands_export_when_the_variables_are_set[command0]",
        "the piped input was not read",
        Kind.NEW_WORDING,
        "`run` dropped piped input without a word, and now has a note for it.",
    ),
    Excepted(
        "test_providers.py::test_an_anthropic_round_trip_with_thinking_and_caching",
        "16384 != 4096",
        Kind.CORRECTED_RESULT,
        "A default cap of 4,096 tokens left a model that thinks no room for its answer.",
    ),
]
