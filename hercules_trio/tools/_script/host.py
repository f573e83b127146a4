"""The host: a separate program that runs scripts, each in one of Monty's worker processes.

Its arguments are the path of Monty's worker program, and the folders to import Monty's client from.
Its standard input is a socket, over which `interpreters.py` passes it one socket for each script.
A thread serves that socket, with a line of JSON for each message:

1. It reads a `Script`.
2. It reads the time and the results of the last round, of which there are none at first.
3. It runs the script until that has to wait, and writes `Calls`, `Sleep` or `Ended`.
4. Unless the script has ended, it goes back to 2.

Those structs are in `interpreters.py` and `_run/script.py`. If a script's socket closes, the main
thread kills its worker. This program imports nothing from the package, so that it starts quickly.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

if __name__ == "__main__":
    sys.path += sys.argv[2:]

import pydantic_monty as monty

MAX_MEMORY_BYTES = 256 * 2**20
# Of what a script prints, and of its value, this many characters are kept from each end.
KEPT_AT_EACH_END = 2**19
# The largest last value that is shown at all. It counts characters, and 16 for each item.
MAX_VALUE_SIZE = 16 * 2**20
_TOO_LARGE = "[The script has finished, but its value is too large to show.]"
_NOT_SHOWN = "[The script has finished, but its value cannot be shown.]"
# This process and each worker are ended at this size, should any way be found round those limits.
_MOST_PROCESS_BYTES = 4 * 2**30
# The most calls in one round, and the most characters in their arguments.
MAX_CALLS_AT_ONCE = 10_000
MAX_ARGUMENT_CHARS = 16 * 2**20

# This runs in the sandbox before each script. A function of the host would start as soon as it is
# called. These wrappers start only when they are awaited, as coroutines do, so a script can prepare
# a call and then decide against it. Values become JSON here, under the script's own limits. All the
# names are local, since a script may reuse any global or built-in name.
_PRELUDE = """
def __prelude__(isinstance=isinstance, list=list, float=float, repr=repr, str=str, type=type):
    from datetime import date, time
    from decimal import Decimal
    from json import dumps

    collections = (set, frozenset, range, tuple)
    unawaited = {}

    def plain(value):
        kind = type(value).__name__
        if isinstance(value, collections) or kind.startswith("dict_") or kind == "deque":
            return list(value)
        if isinstance(value, (date, time)):
            return value.isoformat()
        if isinstance(value, Decimal):
            return float(value) if Decimal(repr(float(value))) == value else str(value)
        advice = ": await it" if kind == "coroutine" else ""
        raise TypeError(f"a value of the type {kind} is not JSON data{advice}")

    def as_json(value):
        compact = ",", ":"
        return dumps(value, default=plain, allow_nan=False, ensure_ascii=False, separators=compact)

    async def start(function, tool, arguments):
        unawaited[function] -= 1
        return await __call_tool__(tool, arguments)

    def wrap(function, tool, keys):
        unawaited[function] = 0

        def call(*positional, **named):
            if positional:
                raise TypeError(f"{function}() takes only keyword arguments")
            arguments = as_json({keys.get(key, key): value for key, value in named.items()})
            unawaited[function] += 1
            return start(function, tool, arguments)

        return call

    def finish(value):
        try:
            text = "" if value is None else value if isinstance(value, str) else as_json(value)
        except (TypeError, ValueError):
            text = repr(value)
        return text, [function for function in unawaited if unawaited[function]]

    return wrap, finish

__wrap__, __finish__ = __prelude__()
ToolError = RuntimeError
import asyncio
"""
# Monty numbers the pieces of code that a session is fed, and the prelude is the first.
_SCRIPT_FILE = "<python-input-1>"


class _ScriptStopped(Exception):
    """Ends a script with a message for the model. The script cannot catch it."""


class _CappedOutput:
    """Keeps the two ends of a text that is written in pieces."""

    def __init__(self) -> None:
        self._start, self._end, self._length = "", "", 0

    def write(self, stream: str, text: str) -> None:
        self._length += len(text)
        room = KEPT_AT_EACH_END - len(self._start)
        self._start += text[:room]
        self._end += text[room:][-KEPT_AT_EACH_END:]
        if len(self._end) > 2 * KEPT_AT_EACH_END:
            self._end = self._end[-KEPT_AT_EACH_END:]

    def text(self) -> str:
        end = self._end[-KEPT_AT_EACH_END:]
        lost = self._length - len(self._start) - len(end)
        return self._start + (f"\n[{lost} characters left out]\n" if lost else "") + end


class ScriptRun:
    """One script, from its first message to its last."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self._incoming = channel.makefile("rb")
        # The lock keeps `kill` from hitting a worker that has gone on to another script.
        self._lock = threading.Lock()
        self._worker: int | None = None
        self._is_killed = False
        self._output = _CappedOutput()
        self._clock = 0.0
        # The calls and the sleeps that have not been handed over yet, by Monty's ids for them. A
        # sleep is due when the script has slept for that many seconds in all.
        self._calls: dict[int, tuple[str, str]] = {}
        self._argument_chars, self._has_called = 0, False
        self._sleeps: dict[int, float] = {}
        self._slept = 0.0
        # The offset in the code, in bytes, of the last `await` that the script was seen at.
        self._awaiting: int | None = None

    def serve(self, pool: monty.Monty) -> None:
        # A closed socket means that the runtime has stopped the script, and wants no reply.
        with suppress(ConnectionError), self._incoming:
            try:
                script = self._receive()
                self._clock, _ = self._receive()
                output, failed = self._run(pool, script)
                self._send({"type": "Ended", "output": output, "failed": failed})
            finally:
                with suppress(OSError):
                    self.channel.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """Kill the worker if it is computing. One that waits for us can serve another script."""
        with self._lock, suppress(ProcessLookupError):
            self._is_killed = True
            if self._worker is not None:
                os.kill(self._worker, signal.SIGKILL)

    def _mark_busy(self, worker: int | None) -> None:
        with self._lock:
            self._worker = worker
            if self._is_killed and worker is not None:
                raise ConnectionError

    def _run(self, pool: monty.Monty, script: dict[str, Any]) -> tuple[str, bool]:
        wrappers = "".join(
            f"{function} = __wrap__({function!r}, {tool!r}, {keys!r})\n"
            for function, (tool, keys) in script["functions"].items()
        )
        checkout = pool.checkout(
            limits={
                "max_memory": MAX_MEMORY_BYTES,
                "max_feed_duration_secs": script["compute_seconds"],
                "max_suspensions": 2**31,
            },
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": script["seed"]},
            },
        )
        try:
            with checkout as session:
                try:
                    self._mark_busy(session.worker_pid)
                    session.feed_run(_PRELUDE + wrappers)
                    text, unawaited = self._finish(session, self._execute(session, script["code"]))
                finally:
                    self._mark_busy(None)
        except (monty.MontyError, _ScriptStopped, ValueError, RecursionError) as error:
            printed = self._output.text().rstrip("\n")
            mistake = self._describe(error, script["code"])
            return f"{mistake}\nIt had printed:\n{printed}" if printed else mistake, True
        value = _CappedOutput()
        value.write("stdout", text)
        lines = [it for it in (self._output.text().rstrip("\n"), value.text()) if it]
        lines = lines or ["[The script printed nothing, and has no value.]"]
        if unawaited:
            lines.append(
                f"[Calls of {', '.join(unawaited)} were never awaited, and so did not run.]"
            )
        if names := dict.fromkeys(tool for tool, _ in self._calls.values()):
            lines.append(f"[The script ended before some calls of {', '.join(names)} had run.]")
        elif script["functions"] and not self._has_called and "async def" in script["code"]:
            lines.append(
                "[The script made no calls. An async function runs only if it is awaited.]"
            )
        return "\n".join(lines), False

    def _finish(self, session: monty.MontySession, value: object) -> tuple[str, list[str]]:
        """Return the last value as text, and the functions with calls that were never awaited."""

        def finish(value: object) -> Any:
            inputs, output = {"__value__": value}, self._output.write
            return session.feed_run("__finish__(__value__)", inputs=inputs, print_callback=output)

        try:
            text, unawaited = finish(
                _TOO_LARGE if _is_too_large(value) else _without_classes(value)
            )
        except (monty.MontyRuntimeError, monty.MontyConversionError, ValueError, RecursionError):
            text, unawaited = finish(_NOT_SHOWN)
        return text, unawaited

    def _execute(self, session: monty.MontySession, code: str) -> Any:
        """Answer each of Monty's stops, and return the value of the script's last expression."""
        stop = session.feed_start(code, print_callback=self._output.write)
        while not isinstance(stop, monty.MontyComplete):
            if isinstance(stop, monty.FunctionSnapshot):
                stop = self._answer_call(stop)
            elif isinstance(stop, monty.FutureSnapshot):
                if (position := stop.position).filename == _SCRIPT_FILE:
                    self._awaiting = position.start
                stop = stop.resume(self._next_results(stop.pending_call_ids))
            else:
                stop = stop.resume()
        return stop.output

    def _answer_call(self, call: monty.FunctionSnapshot) -> monty.SyncSnapshot:
        name, arguments = call.function_name, call.args
        value: object = None
        if not call.is_os_function:
            if name != "__call_tool__" or [type(it) for it in arguments] != [str, str]:
                message = f"name {name!r} is not defined"
                return call.resume({"exc_type": "NameError", "message": message})
            self._add_call(call.call_id, *arguments)
            return call.resume({"future": ...})
        if name == "asyncio.sleep":
            self._sleeps[call.call_id] = self._slept + arguments[0]
            return call.resume({"future": ...})
        if name == "time.sleep":
            self._sleep_until(self._slept + arguments[0])
        elif name == "time.time":
            value = self._clock
        elif name == "date.today":
            value = datetime.fromtimestamp(self._clock, UTC).date()
        elif name == "datetime.now":
            now = datetime.fromtimestamp(self._clock, arguments[0] or UTC)
            value = now if arguments[0] else now.replace(tzinfo=None)
        else:
            return call.resume_not_handled()
        return call.resume({"return_value": value})

    def _add_call(self, call_id: int, tool: str, arguments: str) -> None:
        self._calls[call_id], self._has_called = (tool, arguments), True
        self._argument_chars += len(tool) + len(arguments)
        if len(self._calls) > MAX_CALLS_AT_ONCE or self._argument_chars > MAX_ARGUMENT_CHARS:
            raise _ScriptStopped(
                f"a script may wait for at most {MAX_CALLS_AT_ONCE} calls at once, with "
                f"{MAX_ARGUMENT_CHARS} characters of arguments in all"
            )

    def _next_results(self, awaited: list[int]) -> dict[int, monty.ExternalSettledResult]:
        """Have the runtime make the calls, or if there are none, wait for the first sleep."""
        # A task that has been cancelled no longer waits for its call or its sleep.
        wanted = set(awaited)
        calls = {key: call for key, call in self._calls.items() if key in wanted}
        self._calls, self._argument_chars = {}, 0
        if calls:
            results = self._ask({"type": "Calls", "calls": list(calls.values())})
            return {key: _settled(*result) for key, result in zip(calls, results, strict=True)}
        sleeps = {key: due for key, due in self._sleeps.items() if key in wanted}
        self._sleep_until(min(sleeps.values()))
        self._sleeps = {key: due for key, due in sleeps.items() if due > self._slept}
        return {key: {"return_value": None} for key in sleeps if key not in self._sleeps}

    def _sleep_until(self, due: float) -> None:
        self._ask({"type": "Sleep", "seconds": min(max(0.0, due - self._slept), 1e9)})
        self._slept = max(self._slept, due)

    def _ask(self, message: dict[str, Any]) -> Any:
        worker = self._worker
        self._mark_busy(None)
        self._send(message)
        self._clock, results = self._receive()
        self._mark_busy(worker)
        return results

    def _send(self, message: dict[str, Any]) -> None:
        self.channel.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self) -> Any:
        if not (line := self._incoming.readline()).endswith(b"\n"):
            raise ConnectionError
        return json.loads(line)

    def _describe(self, error: Exception, code: str) -> str:
        """Describe a mistake with its lines in the script, the outermost first."""
        if isinstance(error, monty.MontyCrashedError):
            return f"the script was stopped, because its interpreter has died: {error}"
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return f"the script was stopped: {error}"
        numbers = [it.line for it in error.traceback() if it.filename == _SCRIPT_FILE]
        # A call that was gathered runs in a task of its own, which has no frame in the script.
        if not numbers and error.traceback() and self._awaiting is not None:
            numbers = [code.encode()[: self._awaiting].count(b"\n") + 1]
        lines = code.split("\n")
        places = [
            f"\n  line {number}: {''.join(lines[number - 1 : number]).strip()[:200]}"
            for number in list(dict.fromkeys(numbers))[-5:]
        ]
        return f"the script failed with {error.display('type-msg')[:2000]}{''.join(places)}"


def _is_too_large(value: object) -> bool:
    """A small value may refer to one text a million times, and sending it would copy each."""
    size, unseen = 0, [value]
    while unseen and size <= MAX_VALUE_SIZE:
        item = unseen.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, Collection):
            size += 16 * len(item)
            unseen += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, monty.MontyClassProxy):
            unseen.append(item.attributes)
    return size > MAX_VALUE_SIZE


def _without_classes(value: object) -> object:
    """Put its attributes in the place of each instance, which the sandbox has freed by now."""
    if isinstance(value, monty.MontyClassProxy):
        value = value.attributes
    if isinstance(value, dict):
        return {key: _without_classes(item) for key, item in value.items()}
    return list(map(_without_classes, value)) if isinstance(value, list | tuple) else value


def _settled(text: str, is_json: bool, failed: bool) -> monty.ExternalSettledResult:
    if failed or not is_json:
        return {"exc_type": "RuntimeError", "message": text} if failed else {"return_value": text}
    try:
        is_special = text in ("nan", "inf", "-inf")
        return {"return_value": float(text) if is_special else _decode_value(text)}
    except (ValueError, RecursionError):
        # As text, it would have a length and items too, and give wrong results with no error.
        message = "the call ran, but its result is not JSON data, or a hook has left it invalid"
        return {"exc_type": "RuntimeError", "message": f"{message}: {text[:200]}"}


def _exact_number(text: str) -> float | Decimal:
    """A tool's `Decimal` may have more digits than a float holds."""
    number = float(text)
    return number if len(text) < 16 or Decimal(repr(number)) == Decimal(text) else Decimal(text)


_decode_value = json.JSONDecoder(parse_float=_exact_number).decode


def main() -> None:
    # The call fails if the process already has a lower limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_PROCESS_BYTES, _MOST_PROCESS_BYTES))
    control, poller = socket.socket(fileno=0), select.poll()
    poller.register(control, select.POLLIN)
    runs: dict[int, ScriptRun] = {}
    with monty.Monty(binary_path=sys.argv[1], max_processes=10_000) as pool:
        while True:
            for descriptor, _ in poller.poll():
                if descriptor in runs:
                    poller.unregister(descriptor)
                    runs.pop(descriptor).kill()
                elif passed := socket.recv_fds(control, 1, 1)[1]:
                    os.set_blocking(passed[0], True)
                    os.set_inheritable(passed[0], False)
                    # The socket is closed once both this loop and the thread have let go of it.
                    runs[passed[0]] = ScriptRun(socket.socket(fileno=passed[0]))
                    poller.register(passed[0], select.POLLHUP)
                    threading.Thread(target=runs[passed[0]].serve, args=(pool,)).start()
                else:
                    # The supervisor ends the workers.
                    os._exit(0)


if __name__ == "__main__":
    main()
