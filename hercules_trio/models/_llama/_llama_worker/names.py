"""What a model's name refers to, and which of a repository's GGUF files it picks."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import Unusable

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
# The usual balance of size and quality first, then its nearest neighbours.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0", "F16", "BF16")


@dataclass(frozen=True)
class Repository:
    id: str
    selector: str | None

    def __str__(self) -> str:
        return f"{self.id}:{self.selector}" if self.selector else self.id


def parse(name: str) -> Path | Repository:
    """A checked GGUF file or a repository. A mistyped `models/x.gguf` never goes to the hub."""
    path = Path(os.path.expanduser(name))
    match = _REPOSITORY.fullmatch(name)
    if match and not match[1].lower().endswith(".gguf") and not os.path.isfile(path):
        return Repository(match[1], match[2])
    if not os.path.isfile(path):
        problem = "is not a file" if name and os.path.exists(path) else "does not exist"
        raise Unusable(
            f"the model file {name!r} {problem}; name a GGUF file, or a repository as owner/repo"
        )
    if not is_gguf(path):
        raise Unusable(f"{name!r} is not a GGUF file")
    return path


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def choose_gguf(repository: Repository, files: Iterable[str]) -> list[str]:
    """The file to serve, or all the shards of a split one. Empty if there is none to choose."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        # An "mmproj" file is a vision model's projector, not a model.
        if file.endswith(".gguf") and "mmproj" not in file.lower():
            models.setdefault(_SHARD.sub("", file), []).append(file)

    def matching(label: str) -> list[str]:
        ending = re.compile(rf"(^|[-./_]){re.escape(_SHARD.sub('', label))}(\.gguf)?$", re.I)
        found = [model for model in models if ending.search(model)]
        return models[min(found, key=len)] if found else []

    for label in [repository.selector] if repository.selector else _PREFERRED:
        if chosen := matching(label):
            return chosen
    choices = ", ".join(list(models)[:20]) or "no GGUF files"
    if repository.selector:
        raise Unusable(
            f"{repository.id} has no GGUF file matching {repository.selector!r}; it has {choices}"
        )
    if len(models) > 1:
        raise Unusable(f"choose a file with {repository.id}:FILE; it has {choices}")
    return next(iter(models.values()), [])
