"""Reads from the store what each page shows. Each method takes the query of the page's address.

No page reads more than a fixed number of runs, steps or messages, however large the store is.
"""

import shlex
import time
from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, get_args
from urllib.parse import quote

from starlette.datastructures import QueryParams
from starlette.responses import Response

from ... import Account, ConfigError, PausedCall, RunDetails, RunInfo, StopReason, StoreError
from .._access import Refusal, bad_request
from .._stored import ASK_USER, AsyncAgent
from .actions import ActionRejected, Field, Form, check_resume, fields_of, read_run
from .display import address

# How many of each thing a page has.
WAITING_RUNS, RUNS, ACCOUNTS = 10, 50, 50
STEPS, MESSAGES, DECISIONS, WHOLE_MESSAGES, LEADING_MESSAGES = 100, 50, 20, 20, 8

# How many of the latest runs that were cut off are searched for pending calls.
_SEARCHED_RUNS = 200
# A larger call is shown only on its run's page, so that it cannot slow the page that all use.
_LARGE_CALL_CHARS = 100_000

_STATUSES = ("running", "queued", "paused", "interrupted", "finished")
_FILTERS = ("status", "stop_reason", "conversation", "since", "until", "sort")
_AGES = {"Last hour": 3600, "Last day": 86_400, "Last week": 7 * 86_400}


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    status: int = 200


class PendingCallCard(NamedTuple):
    """A pending call, with what it takes to decide it."""

    paused: PausedCall
    fields: list[Field]
    is_question: bool
    has_expired: bool
    is_large: bool
    # The commands that decide it from a terminal.
    commands: list[str]


class Part(NamedTuple):
    """The place of one page in a long list, with the addresses of the pages beside it."""

    start: int
    stop: int
    total: int
    first: str | None
    earlier: str | None
    later: str | None
    last: str | None


class Pages:
    """`accounts` are listed with their caps even if they have not been used."""

    def __init__(self, agent: AsyncAgent, accounts: Sequence[Account]) -> None:
        self._agent, self._accounts = agent, accounts

    async def waiting(self, query: QueryParams) -> Page:
        paused, cut_off = await self._waiting_runs(query)
        found = []
        for info in (*paused[:WAITING_RUNS], *cut_off):
            try:
                run = await read_run(
                    self._agent, info.run_id, messages=slice(-LEADING_MESSAGES, None)
                )
                found.append(await self._with_cards(run))
            except ConfigError as error:
                # One damaged run must not keep the others from being decided.
                found.append({"info": info, "damage": str(error)})
            except Refusal:
                continue
        following = address("waiting", before=paused[-2].run_id) if paused[WAITING_RUNS:] else None
        values = {
            "runs": [it for it in found if it.get("cards") or "damage" in it],
            "next": following,
            "is_first": "before" not in query,
            "version": _version_of([*paused, *cut_off]),
            "check": address("version", before=query.get("before")),
        }
        return Page("waiting", values)

    async def _waiting_runs(self, query: QueryParams) -> tuple[list[RunInfo], list[RunInfo]]:
        """The paused runs of a page and one more, and on the first page those that were cut off.

        A run that was cut off during an approved call may have other calls that still wait.
        """
        store, before = self._agent.store, await self._last_of_previous_page(query)
        paused = await store.runs("paused", limit=WAITING_RUNS + 1, before=before)
        if before is not None:
            return paused, []
        interrupted = await store.runs("interrupted", stop_reason="cancelled", limit=_SEARCHED_RUNS)
        return paused, [it for it in interrupted if it.pending][:WAITING_RUNS]

    async def version(self, query: QueryParams) -> Page:
        """This changes whenever a run's page, or else the page of what waits, is out of date."""
        if "id" in query:
            runs = [await self._agent.store.info(query["id"])]
        else:
            runs = [it for found in await self._waiting_runs(query) for it in found]
        return Page("version", {"version": _version_of(runs)})

    async def call(self, query: QueryParams) -> Page:
        run = await read_run(self._agent, query.get("id", ""), decisions=slice(None))
        values, name = await self._with_cards(run), query.get("call")
        values["cards"] = [it for it in values["cards"] if it.paused.call.id == name]
        decided = next((it for it in run.decisions if it.call.id == name), None)
        return Page("call", values | {"decided": decided, "problem": ""})

    async def runs(self, query: QueryParams) -> Page:
        given = {name: query.get(name, "").strip() for name in _FILTERS}
        pairs = [it.strip() for it in query.getlist("where") if it.strip()]
        kept = {**given, "where": pairs}
        values = {
            "filters": kept,
            "is_filtered": any(value for name, value in kept.items() if name != "sort"),
            "statuses": _STATUSES,
            "stop_reasons": [it for it in get_args(StopReason) if it not in _STATUSES],
            "ages": {
                label: address("runs", **kept | {"since": _time_ago(seconds), "until": ""})
                for label, seconds in _AGES.items()
            },
            "first": address("runs", **kept) if "before" in query else None,
        }
        try:
            filters: dict[str, Any] = {name: value for name, value in given.items() if value}
            filters |= {it: _moment(filters[it]) for it in ("since", "until") if it in filters}
            if filters.get("stop_reason") == "incomplete":
                filters["incomplete"] = bool(filters.pop("stop_reason"))
            listed = await self._agent.store.runs(
                **filters,
                where=dict(map(_pair, pairs)) or None,
                limit=RUNS + 1,
                before=await self._last_of_previous_page(query),
            )
        except StoreError:
            raise
        except ConfigError as error:
            return Page("runs", values | {"runs": [], "next": None, "problem": str(error)}, 400)
        following = address("runs", **kept, before=listed[-2].run_id) if listed[RUNS:] else None
        return Page("runs", values | {"runs": listed[:RUNS], "next": following, "problem": ""})

    async def run(self, query: QueryParams) -> Page:
        sizes = {"steps": STEPS, "messages": MESSAGES, "decisions": DECISIONS}
        wanted = {name: _slice(query, name, size) for name, size in sizes.items()}
        run = await read_run(self._agent, query.get("id", ""), **wanted)
        counts = run.step_count, run.message_count, run.decision_count
        parts = {
            name: _part("run", query, name, size, count)
            for (name, size), count in zip(sizes.items(), counts, strict=True)
        }
        values = await self._with_cards(run) | {
            "parts": parts,
            "version": _version_of([run.info]),
            "resume_command": self._command(run.info.run_id),
            "gaps": _by_next_step(run, run.breaks, parts["steps"]),
            "compactions": _by_next_step(run, run.compactions, parts["steps"]),
            "here": address("run", **query),
            "problem": "",
        }
        return Page("run", values)

    async def rejected(self, rejected: ActionRejected, form: Form) -> Page:
        query = QueryParams(id=rejected.run_id, call=form.get("call", ""))
        page = await (self.call if query["call"] else self.run)(query)
        values = page.values | {"problem": str(rejected), "typed": form}
        return Page(page.template, values, rejected.status)

    async def step(self, query: QueryParams) -> Page:
        at = _number(query, "at")
        run = await read_run(self._agent, query.get("id", ""), steps=slice(at, at + 1))
        if not run.steps:
            raise Refusal(404, "not_found", "the run has no such step")
        return Page("step", {"info": run.info, "details": run.steps[0]})

    async def transcript(self, query: QueryParams) -> Page:
        wanted = _slice(query, "messages", WHOLE_MESSAGES)
        run = await read_run(self._agent, query.get("id", ""), messages=wanted)
        part = _part("transcript", query, "messages", WHOLE_MESSAGES, run.message_count)
        return Page("transcript", {"info": run.info, "messages": run.messages, "part": part})

    async def prompt(self, query: QueryParams) -> Page:
        info = (await read_run(self._agent, query.get("id", ""))).info
        number, wanted = _number(query, "number"), _slice(query, "messages", WHOLE_MESSAGES)
        prompt = await self._agent.store.prompt(info.run_id, number, messages=wanted)
        part = _part("prompt", query, "messages", WHOLE_MESSAGES, prompt.message_count)
        return Page("prompt", {"info": info, "number": number, "prompt": prompt, "part": part})

    async def attachment(self, query: QueryParams) -> Response:
        """Only pictures are shown. A PDF or a text is saved, so that nothing in it can run here."""
        at, index = _number(query, "message"), _number(query, "index")
        run = await read_run(self._agent, query.get("id", ""), messages=slice(at, at + 1))
        if not (run.messages and index < len(run.messages[0].attachments)):
            raise Refusal(404, "not_found", "the run has no such attachment")
        item = run.messages[0].attachments[index]
        if item.is_media and item.media_type.startswith("image/"):
            return Response(item.data, media_type=item.media_type)
        name = quote(item.name or "attachment", safe="")
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
        return Response(item.data, headers=headers, media_type="application/octet-stream")

    async def accounts(self, query: QueryParams) -> Page:
        after = query.get("after", "")
        listed = await self._agent.store.accounts(self._accounts, after=after, limit=ACCOUNTS + 1)
        following = address("accounts", after=listed[-2].name) if listed[ACCOUNTS:] else None
        values = {"accounts": listed[:ACCOUNTS], "next": following, "is_first": not after}
        return Page("accounts", values)

    async def _last_of_previous_page(self, query: QueryParams) -> RunInfo | None:
        if not (run_id := query.get("before")):
            return None
        try:
            return await self._agent.store.info(run_id)
        except StoreError:
            raise
        except ConfigError:
            message = "this page follows a run that has been deleted. Start from the first page"
            raise Refusal(404, "not_found", message) from None

    async def _with_cards(self, run: RunDetails) -> dict[str, Any]:
        """What shows a run's pending calls. `obstacle` is why they cannot be decided here."""
        obstacle = None
        if run.info.status in ("paused", "interrupted"):
            try:
                await check_resume(self._agent, run.info.run_id)
            except StoreError:
                raise
            except ConfigError as error:
                obstacle = str(error)
        # While a run is in use it could not take a decision, and its page keeps changing.
        pending = run.pending if run.info.status in ("paused", "interrupted") else []
        cards = [self._card(run.info.run_id, paused) for paused in pending]
        return {"info": run.info, "run": run, "cards": cards, "obstacle": obstacle, "typed": {}}

    def _card(self, run_id: str, paused: PausedCall) -> PendingCallCard:
        call = paused.call
        expires_at = min(
            paused.expires_at, paused.asked_at + self._agent.config.pause_timeout_seconds
        )
        yes = ("--approve", call.id) if call.kind == "approval" else ("--answer", f"{call.id}=TEXT")
        return PendingCallCard(
            paused,
            fields := fields_of(call.arguments),
            is_large=sum(len(it.name) + len(it.text) for it in fields) > _LARGE_CALL_CHARS,
            is_question=call.kind == "input" and call.name == ASK_USER,
            has_expired=expires_at < time.time(),
            commands=[self._command(run_id, *yes), self._command(run_id, "--deny", call.id)],
        )

    def _command(self, run_id: str, *flags: str) -> str:
        """`resume` builds the agent that a run began with. An id may look like a flag."""
        flags += ("--store", self._agent.store.url)
        words = (*flags, "--", run_id) if run_id.startswith("-") else (run_id, *flags)
        return shlex.join(("hercules-trio", "resume", *words))


def _version_of(runs: list[RunInfo]) -> str:
    return " ".join(f"{it.number},{it.status},{it.updated_at}" for it in runs)


def _number(query: QueryParams, name: str) -> int:
    if not ((text := query.get(name, "")).isascii() and text.isdecimal() and len(text) < 10):
        raise bad_request(f"this address needs a whole number as `{name}`")
    return int(text)


def _slice(query: QueryParams, name: str, size: int) -> slice:
    """The query has the index at which a part starts. Without that, it is the end of the list."""
    if name not in query:
        return slice(-size, None)
    return slice(start := _number(query, name), start + size)


def _part(page: str, query: QueryParams, name: str, size: int, count: int) -> Part:
    start, stop, _ = _slice(query, name, size).indices(count)
    others = {key: value for key, value in query.items() if key != name}

    def starting_at(index: int | None) -> str:
        return f"{address(page, **others, **{name: index})}#{name}"

    return Part(
        start,
        stop,
        count,
        first=starting_at(0) if start else None,
        earlier=starting_at(max(0, start - size)) if start else None,
        later=starting_at(stop) if stop < count else None,
        last=starting_at(None) if stop < count else None,
    )


def _by_next_step(run: RunDetails, happenings: Sequence[Any], part: Part) -> dict[int, list[Any]]:
    """Place breaks or compactions before the first step of this page that began after each."""
    steps = sorted((it.step.start, it.step.id) for it in run.steps)
    placed: dict[int, list[Any]] = {}
    for happening in happenings:
        at = bisect_left(steps, (happening.time, 0))
        # One from before this page's first step belongs to an earlier page.
        if at < len(steps) and (at or not part.start):
            placed.setdefault(steps[at][1], []).append(happening)
    return placed


def _pair(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not (sign and key.strip()):
        raise ConfigError("metadata is given as key=value, such as user=u-7")
    return key.strip(), value.strip()


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError("a time is given as in 2026-03-01 or 2026-03-01T09:30") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _time_ago(seconds: float) -> str:
    return datetime.fromtimestamp(time.time() - seconds, UTC).strftime("%Y-%m-%dT%H:%M")
