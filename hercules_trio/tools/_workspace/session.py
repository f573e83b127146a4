"""An open workspace: its private folder, what it guards now, and how its commands are started."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from ..._file_tools import is_secret_file
from ..._util.errors import ConfigError
from ..._util.log import logger
from .._shell import Launch, prepare
from . import git, hard_links, hints, sandbox, survey, toolchains
from .rules import Mount, Rules, is_within, real

_PROBE_SECONDS = 20
# How many recent requests are remembered as having had the folder surveyed for them.
_SURVEYED_REQUESTS = 256
_STORE_SUFFIXES = ("", "-wal", "-shm", "-journal")


class OpenWorkspace:
    """A workspace while it is open. `folder` is private to it, and `program` is bubblewrap."""

    def __init__(
        self,
        rules: Rules,
        folder: Path,
        environment: dict[str, str],
        program: str | None,
        *,
        network: bool,
    ) -> None:
        self._folder, self._environment = folder, environment
        self._program, self._network = program, network
        # A survey replaces this as a whole, so a call in another thread never sees half of one.
        self.rules = rules
        self.surveying, self.surveyed_for = trio.Lock(), deque[str](maxlen=_SURVEYED_REQUESTS)
        self._warned: set[str] = set()
        (folder / "tmp" / ".home").mkdir(parents=True)
        (folder / "hidden").write_text(sandbox.HIDDEN_TEXT)
        git.prepare_home(folder / "tmp" / ".home")
        (folder / "etc").mkdir()
        if program is not None:
            toolchains.copy_settings(folder / "etc")
            rules.programs.append(Mount(folder / "etc", Path("/etc")))
        own = git.folders_of(rules.root / ".git", rules.writable)
        rules.programs += (Mount(it, it) for it in own if not is_within(it, rules.writable))
        # The journals of stores, which are made here so that no command can make one.
        self._journals: set[Path] = set()

    def survey(self, store: str | None) -> None:
        """Find what has to be guarded now. Whatever was guarded before stays so."""
        rules = self.rules
        has_sandbox = self._program is not None
        found = [
            survey.find_guarded(it, rules.allow, finds_links=has_sandbox and it in rules.writable)
            for it in (*rules.writable, *rules.readable)
        ]
        reserved = [path for it in found for path in it.reserved]
        # A link with a secret's name hides the file that it leads to.
        hidden = {real(path) for it in found for path in it.secrets if not os.path.isdir(path)}
        hidden |= {path for it in found for path in it.closed}
        hidden |= {it for it in reserved if it.name == ".hercules"}
        if store is not None and os.path.isabs(store):
            hidden |= {real(f"{real(store)}{suffix}") for suffix in _STORE_SUFFIXES}
            journal = Path(f"{real(store)}-journal")
            if is_within(journal, rules.writable) and not is_within(journal.parent, hidden):
                # SQLite would replay a journal that it found, and ignores an empty one.
                with suppress(FileExistsError):
                    journal.touch(0o600, exist_ok=False)
                self._journals.add(journal)
        entries = (it for it in reserved if it.name == ".git" and not it.is_symlink())
        repositories = {folder for it in entries for folder in git.folders_of(it, rules.writable)}
        replaced: dict[Path, Path] = {}
        for repository in filter(os.path.isdir, repositories):
            for path in git.configurations(repository):
                if len(replaced) > survey.MAX_GUARDED:
                    raise ConfigError(f"{repository} has too many configuration files")
                replaced[path] = rules.replaced.get(path) or self._folder / os.urandom(8).hex()
                replaced[path].write_text(git.without_credentials(path), "utf-8")
            beside = (it for it in repository.glob("*") if it.is_file() and it not in replaced)
            hidden |= {
                it for it in beside if "credential" in it.name or is_secret_file(f"/{it.name}")
            }
        inside = (it.relative_to(rules.root) for it in hidden if it.is_relative_to(rules.root))
        attributes = git.attributes_hiding(inside)
        (self._folder / "etc" / "gitattributes").write_text(attributes, "utf-8", "surrogateescape")
        protected, hidden = rules.protected.union(reserved, repositories), rules.hidden | hidden
        linked = {path: status for it in found for path, status in it.linked.items()}
        protected |= hard_links.separate(linked, rules.writable, protected | hidden)
        self.rules = replace(
            rules, protected=protected, hidden=hidden, replaced=rules.replaced | replaced
        )

    def remove_journals(self) -> None:
        for journal in self._journals:
            with suppress(OSError):
                if not journal.stat().st_size:
                    journal.unlink()

    def launch(self, command: str) -> Launch:
        rules = self.rules

        @contextmanager
        def wrapper() -> Iterator[list[str]]:
            if self._program is None:
                yield []
                return
            hidden = self._folder / "hidden"
            with sandbox.confining(self._program, rules, hidden, network=self._network) as words:
                yield words

        def explain(output: str) -> list[str]:
            withheld = (
                os.environ.keys() - self._environment.keys() - {"PWD", "OLDPWD", "SHELL", "_"}
            )
            notes = list(
                hints.explain(command, output, rules, network=self._network, withheld=withheld)
            )
            for note in set(notes) - self._warned:
                self._warned.add(note)
                logger.warning("a command may have been stopped. %s", note)
            return notes

        return Launch(self._environment, rules.root, wrapper, explain if self._program else None)

    async def check_sandbox(self) -> None:
        launch = self.launch("")
        try:
            with launch.wrapper() as words:
                run = prepare(
                    [*words, "/bin/sh", "-c", "test -w . || exit 77"], launch.env, _PROBE_SECONDS
                )
                result = await run(cwd=launch.cwd, max_output_bytes=1000, merge_stderr=True)
        except OSError as error:
            raise sandbox.failure_to_start(str(error)) from None
        if result.exit_status == 77:
            raise ConfigError(
                f"commands could not write to {launch.cwd}: in the sandbox even root has only the "
                "rights of a file's owner, so run as the user who owns that folder"
            )
        if result.exit_status != 0:
            raise sandbox.failure_to_start(result.stdout)


def remove_folder(folder: Path) -> None:
    """Go, for one, leaves read-only folders in its cache."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
