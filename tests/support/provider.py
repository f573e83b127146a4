"""A scripted model provider on loopback, and builders for the replies of each provider API.

Tests start it through the `provider` fixture, and point a real HTTP model at its `url`. It runs in
threads, so that it can serve Trio tests and subprocesses alike.
"""

import contextlib
import json
import select
import threading
from collections.abc import Generator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    """An HTTP response. `body` is JSON, text or bytes, or `None` to send nothing.

    It may also be a generator of texts, each of which is sent as soon as it is yielded.

    `ending` says what follows the body: "end" completes the response, "cut" closes the connection,
    "hang" keeps it open, and "repeat" sends the body again until the client disconnects.
    """

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    ending: str = "end"


HANG = Reply(None, ending="hang")


def tool_call(name, arguments, id="c1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def completion(text=None, *calls, usage=(10, 5), finish="stop", **extra):
    message = {"role": "assistant", "content": text, "tool_calls": list(calls), **extra}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return body


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def failure(status, message, headers=None, **fields):
    return Reply({"error": {"message": message, **fields}}, status, headers or {})


def _chunk(body):
    data = body if isinstance(body, str | bytes) else json.dumps(body)
    data = data.encode() if isinstance(data, str) else data
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *ignored):
        pass

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self):
        server = self.server
        length = int(self.headers["content-length"])
        if len(sent := self.rfile.read(length)) < length:
            raise ConnectionError("the client has died")
        body = json.loads(sent)
        with server.lock:
            reply = server.script[min(len(server.bodies), len(server.script) - 1)]
            server.bodies.append(body)
            server.heads.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
        server.asked.set()
        reply = reply(body) if callable(reply) else reply
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        try:
            self._send(reply)
        finally:
            if reply.ending != "end":
                self.close_connection = True
                server.hung_up.set()

    def _send(self, reply):
        if reply.body is not None:
            is_gradual = isinstance(reply.body, Generator)
            self.send_response(reply.status)
            for name, value in {"transfer-encoding": "chunked", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in reply.body if is_gradual else ():
                self.wfile.write(_chunk(piece))
            chunk = b"" if is_gradual else _chunk(reply.body)
            self.wfile.write(chunk + (b"0\r\n\r\n" if reply.ending == "end" else b""))
        while reply.ending in ("hang", "repeat") and not self.server.closing:
            if select.select([self.connection], [], [], 0.005)[0]:
                break
            if reply.ending == "repeat":
                self.wfile.write(chunk)


class Provider(ThreadingHTTPServer):
    """Sends the replies of `script` in order, and then repeats the last reply.

    A reply is a `Reply`, a body, or a function of the request's body that returns either. `bodies`
    and `heads` record the requests.
    """

    request_queue_size = 256

    def __init__(self, *script, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.script = script
        self.bodies, self.heads = [], []
        self.connections = 0
        self.closing = False
        self.lock = threading.Lock()
        self.asked, self.hung_up = threading.Event(), threading.Event()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.closing = True
        self.shutdown()
        self.server_close()


def anthropic_message(*blocks, stop="end_turn", **usage):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    usage = {"input_tokens": 10, "output_tokens": 5, **usage}
    return {"type": "message", "content": content, "stop_reason": stop, "usage": usage}


def anthropic_stream(texts, arguments=None, *, whole=True):
    """Return a stream of signed thinking, `texts`, and a call of `add` if there are `arguments`."""

    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for kind, key, value in deltas:
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": kind, key: value},
            }
        yield {"type": "content_block_stop", "index": index}

    start = anthropic_message(stop=None, output_tokens=1, cache_read_input_tokens=90)
    thought = ("thinking_delta", "thinking", "hm"), ("signature_delta", "signature", "signed")
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    events += block(0, {"type": "thinking", "thinking": ""}, *thought)
    events += block(1, {"type": "text", "text": ""}, *(("text_delta", "text", t) for t in texts))
    if arguments is not None:
        use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}}
        events += block(
            2, use, *(("input_json_delta", "partial_json", c) for c in json.dumps(arguments))
        )
    if whole:
        end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 20}}
        events += [{"type": "message_delta", **end}, {"type": "message_stop"}]
    return "".join(
        f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events
    )


def said(text, **more):
    """Return an assistant message for the `output` of a Responses reply."""
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **more}


def response(*output, **more):
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60},
        "output_tokens": 30,
        "output_tokens_details": {"reasoning_tokens": 20},
        "total_tokens": 130,
    }
    usual = {"status": "completed", "incomplete_details": None, "error": None, "usage": usage}
    return {**usual, "output": list(output), **more}
