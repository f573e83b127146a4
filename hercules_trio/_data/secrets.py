"""Knows which values are keys, so that they stay out of output and out of child processes."""

import re
import threading
import weakref
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from urllib.parse import quote

MASK = "[redacted]"
_REVERSIBLE_MASK = re.compile(r"\[redacted]\([0-9a-f]{16}\)")

# Local servers take words such as "ollama" as a key. Masking those would garble answers.
_SHORTEST_SECRET = 10
_KEY_VARIABLE = re.compile(
    r".*_API_?KEY|API_KEY|ANTHROPIC_AUTH_TOKEN|AZURE_OPENAI_(KEY|AD_TOKEN)|OPENAI_(ADMIN_)?KEY"
    r"|HF_TOKEN|HUGGING_?FACE_HUB_TOKEN|AWS_BEARER_TOKEN_BEDROCK|REPLICATE_API_TOKEN|YC_IAM_TOKEN",
    re.IGNORECASE,
)
# Up to this many, each secret is searched for in turn, and none is forgotten.
_FEW = 64
# With more, a text is sampled. These two are such that any secret's end holds a whole sample.
_SAMPLE = 6
_STRIDE = _SHORTEST_SECRET - _SAMPLE + 1


class Holder:
    """Stands for an object with keys. Once it is gone, they may be forgotten.

    A service may make an agent for each customer's key, and those must not pile up.
    """

    def __deepcopy__(self, memo: object) -> "Holder":
        """A copy of the object has the same keys."""
        return self


class _Registry:
    """Any thread may read it without the lock, so readers take each thing in one step."""

    def __init__(self) -> None:
        self.in_order: list[str] = []
        self.longest = 0
        self._holders = Counter[str]()
        self._by_sample: dict[str, set[str]] = {}
        # A collection can strike anywhere, so it only leaves a note here.
        self._released = deque[str]()
        self._lock = threading.Lock()

    def add(self, secret: str, holder: Holder | None) -> None:
        with self._lock:
            self._holders[secret] += 1
            if self._holders[secret] == 1:
                insort(self.in_order, secret)
                self.longest = max(self.longest, len(secret))
                for sample in _samples_of(secret):
                    self._by_sample.setdefault(sample, set()).add(secret)
            while len(self._released) > _FEW // 2:
                self._release(self._released.popleft())
        if holder is not None:
            weakref.finalize(holder, self._released.append, secret).atexit = False

    def candidates(self, text: str) -> Iterable[str]:
        """Some secrets, among them all that are in `text`."""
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


def _samples_of(secret: str) -> set[str]:
    """From its end, since keys of one provider begin alike."""
    end = secret[-_SHORTEST_SECRET:]
    return {end[at : at + _SAMPLE] for at in range(_STRIDE)}


_registry = _Registry()
_variables: set[str] = set()


def remember(value: str, variable: str | None = None, *, holder: Holder | None = None) -> None:
    """Treat `value`, and the environment variable that it came from, as secret.

    That lasts for good, unless it has a `holder` and no `variable`.
    """
    if variable:
        _variables.add(variable)
    if len(value) >= _SHORTEST_SECRET:
        # As it is, and as a URL or JSON may spell it.
        for form in {value, quote(value, safe="", errors="replace"), value.replace("/", "\\/")}:
            _registry.add(form, None if variable else holder)


def redact(text: str) -> str:
    if not _registry.longest:
        return text
    for secret in _secrets_in(text):
        text = text.replace(secret, MASK)
    return text


def _secrets_in(text: str) -> list[str]:
    """The longest come first, since one may hold another."""
    found = [secret for secret in _registry.candidates(text) if secret in text]
    return sorted(found, key=len, reverse=True)


def redact_reversibly(text: str, salt: str) -> str:
    """For the arguments of calls in a store, which must hold no key and must not alter a call.

    Each mask has a fingerprint, by which a process that knows the secret can put it back.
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
    secrets = _registry.in_order
    for size in range(min(len(text), _registry.longest - 1), 0, -1):
        end = text[-size:]
        # This is the place of the first secret that is longer than `end` and might begin with it.
        place = bisect_left(secrets, end + "\0")
        if any(secret.startswith(end) for secret in secrets[place : place + 1]):
            return size
    return 0


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` without provider keys."""
    return {
        name: value
        for name, value in environ.items()
        if name not in _variables and not _KEY_VARIABLE.fullmatch(name) and redact(value) == value
    }
