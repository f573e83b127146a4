"""The names that a caller gives a run: its id, its conversation, its metadata and its labels.

A store keeps these as they are and finds runs by them, so they cannot be masked or repaired. A
value that would need either is refused.
"""

from collections.abc import Iterable, Mapping

from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import encodable, one_line

MAX_ID_CHARS = 256
MAX_METADATA_PAIRS = 32
MAX_LABELS = 32
MAX_KEY_CHARS = 256
MAX_VALUE_CHARS = 4096


def check_run_id(run_id: object) -> None:
    _check_id("a run id", run_id)


def check_conversation(conversation: object) -> None:
    _check_id("a conversation's id", conversation)


def checked_decider(name: object) -> str:
    """Unlike an id, the name of whoever decides is only shown, and so can be masked and cut."""
    if not (isinstance(name, str) and name.strip()):
        raise ConfigError("decided_by must be a name that is not blank")
    return one_line(redact(name), MAX_ID_CHARS)


def checked_labels(given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigError("labels must be a list of strings")
    if len(labels := tuple(given)) > MAX_LABELS:
        raise ConfigError(f"a call may have {MAX_LABELS} labels, and has {len(labels)}")
    for label in labels:
        _check_id("a label", label)
    return labels


def _check_id(what: str, value: object) -> None:
    is_text = isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS
    if not (is_text and str(value).strip() and str(value).isprintable()):
        raise ConfigError(f"{what} is text of 1 to {MAX_ID_CHARS} printable characters")
    if redact(str(value)) != value:
        raise ConfigError(f"{what} must not contain an API key")


def checked_metadata(given: object, what: str = "metadata") -> dict[str, str]:
    """Return a copy of pairs of strings. Messages name keys and never values, which are private."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{what} must be a dict of strings, not a {type(given).__name__}")
    if len(given) > MAX_METADATA_PAIRS:
        raise ConfigError(f"{what} may have {MAX_METADATA_PAIRS} pairs, and has {len(given)}")
    for key, value in given.items():
        if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_CHARS and key.isprintable()):
            raise ConfigError(f"a key of {what} is 1 to {MAX_KEY_CHARS} printable characters")
        if redact(key) != key:
            raise ConfigError(f"a key of {what} must not contain an API key")
        if not isinstance(value, str):
            raise ConfigError(f"{key!r} in {what} must be a string, not {type(value).__name__}")
        if len(value) > MAX_VALUE_CHARS:
            raise ConfigError(f"{key!r} in {what} has more than {MAX_VALUE_CHARS} characters")
        if encodable(value) != value:
            raise ConfigError(f"{key!r} in {what} is not valid Unicode")
        if redact(value) != value:
            raise ConfigError(f"{key!r} in {what} must not contain an API key")
    # This turns a member of a string enum into the plain string that it is stored as.
    return {str.__str__(key): str.__str__(value) for key, value in given.items()}


def inherited_metadata(earlier: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Add `given` to the metadata that a run inherits.

    A value cannot change, or one user could continue another's conversation.
    """
    for key, value in given.items():
        if earlier.get(key, value) != value:
            raise ConfigError(f"this run inherits another value for {key!r} in its metadata")
    if len(merged := {**earlier, **given}) > MAX_METADATA_PAIRS:
        raise ConfigError(
            f"metadata may have {MAX_METADATA_PAIRS} pairs, and has {len(merged)} with those that "
            "it inherits"
        )
    return merged
