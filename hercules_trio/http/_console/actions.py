"""What an operator can do in the console. Each action returns the address to go to next.

The store alone decides between two operators. An action therefore reads the run again afterwards,
and reports the decision that was saved, which may be somebody else's.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import anyio
import msgspec

from ... import Answer, ConfigError, Deny, PausedCall, PendingCall, RunDetails, RunInUse, StoreError
from .._access import Caller, Refusal, bad_request, logger
from .._runs import Runs
from .._stored import RUN_ID, AsyncAgent
from .._turn import Decision
from .display import address, has_hidden_characters

Form = Mapping[str, str]

NOTHING = slice(0)
# How long to wait for a run to stop again, so that the next page has its other pending calls.
_SETTLING_SECONDS = 1.0
_KINDS = {int: "number", float: "number", bool: "true or false"}
_TYPES: dict[str, Any] = {"number": int | float | None, "true or false": bool | None}
_ADVICE = {
    "number": "a number, such as 12 or 12.5",
    "true or false": "true or false",
    "JSON": 'JSON: a list, an object, a number, null, or "text" in double quotes',
}
_MASK = "[redacted]"
_VERDICTS = {"approve": "approved", "correct": "approved", "deny": "denied", "answer": "answered"}


class ActionRejected(Exception):
    """An action was not taken. Its page is shown again, with what the operator had typed."""

    def __init__(self, run_id: str, message: str, status: int) -> None:
        super().__init__(message)
        self.run_id, self.status = run_id, status


class Field(NamedTuple):
    """One argument in the form for correcting a call."""

    name: str
    text: str
    # What the operator has to write. For any kind but "text", that is JSON.
    kind: str


def fields_of(arguments: dict[str, Any]) -> list[Field]:
    """A string is edited as it is, unless a text box would hide or lose some of it."""
    fields = []
    for name, value in arguments.items():
        if isinstance(value, str) and not has_hidden_characters(value):
            fields.append(Field(name, value, "text"))
        else:
            fields.append(Field(name, _as_ascii_json(value), _KINDS.get(type(value), "JSON")))
    return fields


def _as_ascii_json(value: object) -> str:
    """Every character is escaped if any needs it, so that other text stays readable."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return json.dumps(value, indent=2) if has_hidden_characters(text) else text


async def read_run(agent: AsyncAgent, run_id: str, **parts: slice) -> RunDetails:
    """Read those parts of a run that are named, or refuse with a 404."""
    wanted = {"steps": NOTHING, "messages": NOTHING, "decisions": NOTHING} | parts
    try:
        return await agent.store.details(run_id, **wanted)
    except StoreError:
        raise
    except ConfigError:
        message = "the store has no run with this id. It may have been deleted or pruned"
        raise Refusal(404, "not_found", message) from None


async def check_resume(agent: AsyncAgent, run_id: str) -> None:
    """A run that was begun over HTTP belongs to whichever server has its agent after a deploy."""
    await agent.check_resume(run_id, same_origin=not RUN_ID.fullmatch(run_id))


async def decide(runs: Runs, caller: Caller, form: Form) -> str:
    run_id, call_id, action = form.get("run", ""), form.get("call", ""), form.get("action", "")
    if action not in _VERDICTS:
        raise bad_request("the form names no decision")
    before = await read_run(runs.agent, run_id)
    call = next((it.call for it in before.pending if it.call.id == call_id), None)
    failure = None
    if call is not None:
        decision = await _decision_in(form, runs.agent, call)
        failure = await _try_resuming(runs, caller, run_id, {call_id: decision})

    after = await read_run(runs.agent, run_id, decisions=slice(None))
    saved = next((it for it in after.decisions if it.call.id == call_id), None)
    if saved is None or saved.verdict is None:
        if after.info.status == "finished":
            raise ActionRejected(
                run_id, "The run has ended, so this call can no longer be decided.", 409
            )
        raise failure or ActionRejected(run_id, "The run has no such call.", 404)
    if saved.verdict == "expired":
        raise ActionRejected(run_id, "The call had expired, so your decision was not used.", 409)
    is_repeat = call is None and _is_repeat_of(saved, form)
    is_ours = saved.decided_by == caller.name and (is_repeat or (call and not failure))
    if not is_ours:
        who = f" by {saved.decided_by}" if saved.decided_by else ""
        message = f"This call had already been {saved.verdict}{who}. Your decision was not used."
        raise ActionRejected(run_id, message, 409)
    if len(before.pending) > 1:
        with anyio.move_on_after(_SETTLING_SECONDS):
            await runs.agent.wait_for(run_id)
    return address("call", id=run_id, call=call_id)


def _is_repeat_of(saved: PausedCall, form: Form) -> bool:
    """Whether a form says just what has been saved, as it does after a double click."""
    if saved.verdict != _VERDICTS[form["action"]]:
        return False
    if saved.verdict != "approved":
        return saved.text == _text_in(form, "text").strip()
    wanted = saved.call.arguments | _changes_in(form, saved.call)
    approved = saved.corrected or saved.call.arguments
    # Unlike ==, this tells 1 from true.
    return json.dumps(wanted, sort_keys=True) == json.dumps(approved, sort_keys=True)


async def _decision_in(form: Form, agent: AsyncAgent, call: PendingCall) -> Decision:
    text = _text_in(form, "text").strip()
    if form["action"] == "deny":
        return Deny(text) if text else False
    if form["action"] == "answer":
        if not text:
            raise ActionRejected(form["run"], "The answer is empty.", 400)
        return Answer(text)
    if not (changes := _changes_in(form, call)):
        return True
    # API keys are masked in `call`. The listing has the real values, for the fields left alone.
    for listed in (await agent.store.info(form["run"])).pending:
        if listed.id == call.id:
            return listed.arguments | changes
    if _MASK in json.dumps(call.arguments):
        raise ActionRejected(form["run"], "The run is not paused now, so nothing was decided.", 409)
    return call.arguments | changes


def _changes_in(form: Form, call: PendingCall) -> dict[str, Any]:
    """The arguments that the operator has edited. The others never pass through the browser."""
    changes = {}
    for at, field in enumerate(fields_of(call.arguments) if form["action"] == "correct" else ()):
        if f"field{at}" not in form:
            raise bad_request("the form does not have the arguments of this call")
        if (text := _text_in(form, f"field{at}")) == field.text:
            continue
        if _MASK in text and _MASK in field.text:
            message = f"{field.name} holds a masked API key, and so cannot be changed here."
            raise ActionRejected(form["run"], message, 400)
        try:
            kind = _TYPES.get(field.kind, Any)
            is_text = field.kind == "text"
            changes[field.name] = text if is_text else msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError):
            message = f"{field.name} must be {_ADVICE[field.kind]}."
            raise ActionRejected(form["run"], message, 400) from None
    return changes


def _text_in(form: Form, name: str) -> str:
    """Browsers send every line end of a text box as CRLF."""
    return form.get(name, "").replace("\r\n", "\n")


async def _try_resuming(
    runs: Runs, caller: Caller, run_id: str, decisions: dict[str, Decision]
) -> ActionRejected | None:
    """Resume a run in the background, or else return why that could not be done."""
    try:
        await check_resume(runs.agent, run_id)
        await runs.resume_for_operator(caller, run_id, decisions)
    except StoreError:
        raise
    except RunInUse:
        message = "The run is busy with another call, so nothing was decided. Try again shortly."
        return ActionRejected(run_id, message, 409)
    except Refusal as refusal:
        return ActionRejected(run_id, f"Nothing was done: {refusal.message}.", refusal.status)
    except ConfigError as error:
        return ActionRejected(run_id, f"Nothing was done: {str(error).rstrip('.')}.", 400)
    return None


async def cancel(runs: Runs, caller: Caller, form: Form) -> str:
    run_id = (await read_run(runs.agent, form.get("run", ""))).info.run_id
    if await runs.agent.store.cancel(run_id) == "finished":
        raise ActionRejected(run_id, "The run had already finished.", 409)
    logger.info("%r has cancelled the run %r in the console", caller.name, run_id)
    return address("run", id=run_id)


async def resume(runs: Runs, caller: Caller, form: Form) -> str:
    info = (await read_run(runs.agent, form.get("run", ""))).info
    is_due = info.status in ("interrupted", "paused")
    if is_due and (failure := await _try_resuming(runs, caller, info.run_id, {})):
        raise failure
    return address("run", id=info.run_id)
