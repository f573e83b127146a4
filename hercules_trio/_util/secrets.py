"""Keeps API keys and other secrets out of output and out of child processes.

Code that is given a secret passes it to `remember`, which adds it to a registry for the whole
process. `redact` then masks it in any text that goes to a model, a log, a store or a listener.
`without_secrets` filters an environment, and also drops variables that merely look like secrets.
"""

import os
import re
import threading
import weakref
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

MASK = "[redacted]"
_REVERSIBLE_MASK = re.compile(r"\[redacted]\([0-9a-f]{16}\)")

# Local servers accept words such as "ollama" as a key, and masking those would garble answers.
_SHORTEST_SECRET = 10
# A longer run of letters is more likely a password than a word.
_PLAIN_WORD = re.compile(r"[a-z]{1,15}|[A-Z]{1,15}|[A-Z][a-z]{1,14}")
# Values that people give where a key is required but not checked.
_PLACEHOLDER = re.compile(
    r"(?i)(?:sk[-_])?(?:no[-_]key(?:[-_]required)?|not[-_](?:needed|required|used)|change[-_]me"
    r"|(?:dummy|placeholder|your)(?:[-_](?:api|key|token|here))*)"
)
# The next three patterns are compiled on first use, since most programs start no command.
_SECRET_VARIABLE = (
    r"(?i)secret|passw|passphrase|credential|cookie|token(?!s|i[sz]er)|(?:api|access|private)key"
    r"|(?<![a-z])(?:keys?|pass|pwd|pw|pat|auth|authorization|creds|dsn|jwt|webhook|salt)(?![a-z])"
    r"|(?<!com)(?<!by)pass$|(?<!mon)(?<!hot)key$|bearer|_headers$"
    r"|connection_?string|^(?:bw|op)_session|_tokens$(?<!max_tokens)"
)
_HARMLESS_VARIABLE = r"PWD|GIT_CONFIG_KEY_\d+|GPG_KEY|\w*_(?:INPUT|OUTPUT|TOTAL|CONTEXT)_TOKENS"
_SECRET_VALUE = (
    # A URL with a password, and a setting in a URL's query, a connection string or a header.
    r"://[^\s:/@]*+:(?!\d+/)[^\s@]++@|://[\w-]{20,}+@|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|:[^\s:@]++@(?:tcp|unix)\(|[?&]key=|://[^\s/]++/(?:api/)?webhooks/"
    r"|(?i:(?:password|passwd|(?<![a-z])pwd|secret|token|(?:api|access|account)[-_]?key|[?&]sig)"
    r"[\"']?\s*[=:]\s*[^\s;&]|authorization\s*[=:]|^(?:bearer|basic) [\w.+/=-]{8})"
    # The keys of well-known services, and JSON web tokens.
    r"|(?<![\w/.-])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_"
    r"|pypi-|AKIA|ASIA|AIza)[\w-]{16}|(?<![\w-])eyJ[\w-]{8,}+\.eyJ|hooks\.slack\.com/"
)
# With up to this many secrets, a text is searched for each of them in turn.
_FEW = 64
# With more, `_SAMPLE` characters at every `_STRIDE`th position of the text are looked up in an
# index. The stride is short enough that the end of any secret in the text contains a whole sample.
_SAMPLE = 6
_STRIDE = _SHORTEST_SECRET - _SAMPLE + 1


class Holder:
    """Kept by an object that has secrets. Once it is garbage collected, they may be forgotten.

    A service may create a model for each customer's key, and those keys must not accumulate.
    """

    def __deepcopy__(self, memo: object) -> "Holder":
        """A copy of the object has the same secrets, so it must keep the same holder alive."""
        return self


def remember(value: str, variable: str | None = None, *, holder: Holder | None = None) -> None:
    """Treat `value`, and the environment variable that it came from, as secret.

    It stays secret for the life of the process, unless it has a `holder` and no `variable`.
    """
    if variable:
        _variables.add(variable)
    if len(value) >= _SHORTEST_SECRET and not _PLACEHOLDER.fullmatch(value):
        # The secret may also appear as a URL or JSON would escape it.
        for form in {value, quote(value, safe="", errors="replace"), value.replace("/", "\\/")}:
            _registry.add(form, None if variable else holder)


def registry_version() -> int:
    """A number that changes whenever a secret becomes known or is forgotten."""
    return _registry.version


def is_plain_word(value: str) -> bool:
    """Whether it is a word like `anything` or `ENGINEERING`, whose masking would garble text."""
    return bool(_PLAIN_WORD.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def redact(text: str) -> str:
    """Replace each known secret in `text` with `MASK`."""
    if not _registry.longest or len(text) < _SHORTEST_SECRET:
        return text
    for secret in _secrets_in(text):
        text = text.replace(secret, MASK)
    return text


def redact_json(value: Any) -> Any:
    """Copy JSON data, with `redact` applied to each of its strings."""
    if isinstance(value, dict):
        return {redact_json(key): redact_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redact_json, value))
    return redact(value) if isinstance(value, str) else value


def _secrets_in(text: str) -> list[str]:
    """The secrets in `text`, longest first, since one secret may contain another."""
    found = [secret for secret in _registry.candidates(text) if secret in text]
    return sorted(found, key=len, reverse=True) if found else found


def redact_reversibly(text: str, salt: str) -> str:
    """Mask secrets so that a process which knows them can put them back, with `unredact`.

    A store uses this for the arguments of tool calls. It must contain no secret, and yet a resumed
    call must get its original arguments. Each mask therefore includes a salted hash of its secret.
    """
    for secret in _secrets_in(text) if _registry.longest else ():
        text = text.replace(secret, _reversible_mask(secret, salt))
    return text


def unredact(text: str, salt: str) -> str:
    """Undo `redact_reversibly`, for the secrets that this process knows."""
    if not has_reversible_mask(text):
        return text
    secrets = {_reversible_mask(secret, salt): secret for secret in tuple(_registry.in_order)}
    return _REVERSIBLE_MASK.sub(lambda found: secrets.get(found[0], found[0]), text)


def has_reversible_mask(text: str) -> bool:
    return _REVERSIBLE_MASK.search(text) is not None


def _reversible_mask(secret: str, salt: str) -> str:
    import hashlib

    fingerprint = hashlib.sha256(f"{salt} {secret}".encode(errors="replace")).hexdigest()
    return f"{MASK}({fingerprint[:16]})"


def unfinished_secret(text: str) -> int:
    """How many characters at the end of streamed `text` may be the start of a secret."""
    secrets, initials = _registry.in_order, _registry.initials
    if initials is None:
        return 0
    position = max(0, len(text) - _registry.longest + 1)
    while initial := initials.search(text, position):
        end, position = text[initial.start() :], initial.end()
        # In sorted order, only this secret need be checked for being a continuation of `end`.
        index = bisect_left(secrets, end + "\0")
        if (following := secrets[index : index + 1]) and following[0].startswith(end):
            return len(end)
    return 0


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` without the variables whose name or value marks them as secrets."""
    kept = {name: value for name, value in environ.items() if not _is_secret(name, value)}
    # Git refuses to run if any of the settings that `GIT_CONFIG_COUNT` counts is missing.
    if any(name.startswith("GIT_CONFIG_VALUE_") for name in environ.keys() - kept.keys()):
        kept.pop("GIT_CONFIG_COUNT", None)
    return kept


def _is_secret(name: str, value: str) -> bool:
    if name in _variables:
        return True
    # A path, as in SSH_AUTH_SOCK, only says where a secret is, and programs need that.
    paths = value.split(os.pathsep) if name.endswith("PATH") else [value]
    if any(len(path) > 1 and os.path.isabs(path) and os.path.exists(path) for path in paths):
        return False
    if redact(value) != value or re.search(_SECRET_VALUE, value):
        return True
    return bool(re.search(_SECRET_VARIABLE, name)) and not re.fullmatch(_HARMLESS_VARIABLE, name)


class _Registry:
    """The known secrets, with a count of the holders of each.

    Only writers take the lock. Any thread may read without it, so readers copy each collection in
    one atomic step and never iterate over the original.
    """

    def __init__(self) -> None:
        self.in_order: list[str] = []
        # Matches each character with which a secret has ever begun.
        self.initials: re.Pattern[str] | None = None
        self._initials = ""
        self.longest = self.version = 0
        self._holders = Counter[str]()
        self._by_sample: dict[str, set[str]] = {}
        # A finalizer can run at any point, even under the lock, so it only queues its secret here.
        # `add` forgets the older ones, and the most recently released secrets stay masked.
        self._released = deque[str]()
        self._lock = threading.Lock()

    def add(self, secret: str, holder: Holder | None) -> None:
        with self._lock:
            self._holders[secret] += 1
            if self._holders[secret] == 1:
                if secret[0] not in self._initials:
                    self._initials += secret[0]
                    self.initials = re.compile(f"[{re.escape(self._initials)}]")
                insort(self.in_order, secret)
                self.longest = max(self.longest, len(secret))
                for sample in _samples_of(secret):
                    self._by_sample.setdefault(sample, set()).add(secret)
                self.version += 1
            while len(self._released) > _FEW // 2:
                self._release(self._released.popleft())
        if holder is not None:
            weakref.finalize(holder, self._released.append, secret).atexit = False

    def candidates(self, text: str) -> Iterable[str]:
        """The secrets that may be in `text`. No secret that is in it is left out."""
        if len(self.in_order) <= _FEW:
            return tuple(self.in_order)
        samples = (text[at : at + _SAMPLE] for at in range(0, len(text), _STRIDE))
        groups = {id(group): group for group in map(self._by_sample.get, samples) if group}
        return set[str]().union(*groups.values())

    def _release(self, secret: str) -> None:
        self._holders[secret] -= 1
        if self._holders[secret]:
            return
        del self._holders[secret], self.in_order[bisect_left(self.in_order, secret)]
        for sample in _samples_of(secret):
            self._by_sample[sample].remove(secret)
            if not self._by_sample[sample]:
                del self._by_sample[sample]
        self.version += 1


def _samples_of(secret: str) -> set[str]:
    """The index keys for a secret. They come from its end, since a provider's keys begin alike."""
    end = secret[-_SHORTEST_SECRET:]
    return {end[at : at + _SAMPLE] for at in range(_STRIDE)}


_registry = _Registry()
# The names of the environment variables that secrets were read from.
_variables: set[str] = set()
