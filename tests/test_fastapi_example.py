"""The FastAPI example, in real uvicorn processes that share a store."""

import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time

import httpx2
import pytest
import trio

from hercules_trio import Store
from tests.fixtures.processes import linux_only
from tests.support.paths import ROOT

pytestmark = linux_only

EXAMPLE = ROOT / "examples" / "fastapi_service.py"
CARD = "4111 1111 1111 1111"
# This replaces the example's stand-ins with ones that note each call, and last until told to end.
SHOP = """
import asyncio, json, os
import fastapi_service as service
from fastapi_service import app

async def act(name, value):
    with open(name, "a") as notes:
        print(json.dumps(value), file=notes)
    while os.path.exists("hold"):
        await asyncio.sleep(0.01)

service.pay = lambda order, euros, key: act("payments", [order, euros])
service.ask_carrier = lambda order, reference: act("pickups", reference)
"""


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def notes_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def events_of(response):
    """Yield each server-sent event as `(name, data, id)`."""
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        else:
            if "event" in fields:
                yield fields["event"], json.loads(fields["data"]), fields.get("id")
            fields = {}


class Replica:
    def __init__(self, process, url, log, token_for, stack):
        self.process, self.log = process, log

        def client(role, name):
            headers = {"Authorization": f"Bearer {token_for(role, name)}"}
            options = {"base_url": url, "headers": headers, "trust_env": False, "timeout": 60}
            return stack.enter_context(httpx2.Client(**options))

        self.acme, self.globex = client("customer", "acme"), client("customer", "globex")
        self.staff, self.carrier = client("staff", "desk"), client("carrier", "parcels")

    def say(self, text, client=None):
        response = (client or self.acme).post("/conversations/help", json={"text": text})
        assert response.status_code == 202, response.text
        assert list(response.json()) == ["run_id"]
        return response.json()["run_id"]

    def watching(self, run_id, client=None, after=None):
        headers = {"Last-Event-ID": after} if after else {}
        return (client or self.acme).stream("GET", f"/runs/{run_id}/events", headers=headers)

    def events(self, run_id, client=None, after=None):
        with self.watching(run_id, client, after) as response:
            return list(events_of(response))

    def ending(self, run_id, client=None):
        name, data, _ = self.events(run_id, client)[-1]
        assert name == "end"
        return data["answer"] if data["stop_reason"] == "answered" else data["stop_reason"]

    def start_refund(self):
        run_id = self.say("Refund order 7.")
        assert self.ending(run_id) == "paused"
        (pending,) = self.staff.get("/approvals").json()
        decided = self.staff.post(f"/approvals/{run_id}", json={pending["call_id"]: True})
        assert decided.status_code == 202
        return run_id


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPORT_SECRET", "only for tests")
    monkeypatch.delenv("SUPPORT_STORE", raising=False)
    token_for = runpy.run_path(str(EXAMPLE))["token_for"]
    (tmp_path / "shop.py").write_text(SHOP)
    paths = [str(EXAMPLE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    logs = []

    def start(app="shop:app"):
        logs.append(log := tmp_path / f"log{len(logs)}")
        with socket.create_server(("127.0.0.1", 0)) as listening, log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", app, "--fd", str(listening.fileno())],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                pass_fds=[listening.fileno()],
                stdout=output,
                stderr=output,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        return Replica(process, url, log, token_for, stack)

    with contextlib.ExitStack() as stack:
        yield start
    for log in logs:
        assert "Traceback" not in log.read_text(), log.read_text()


def test_a_user_reaches_only_their_own_conversations_runs_and_orders(start):
    shop = start("fastapi_service:app")
    ours = shop.say("Where is order 7?")
    assert [event[:2] for event in shop.events(ours)] == [
        ("said", {"text": "Where is order 7?"}),
        ("text", {"step": 3, "text": "Your order: delivered."}),
        ("end", {"stop_reason": "answered", "answer": "Your order: delivered."}),
    ]
    theirs = shop.say("And order 7?", shop.globex)
    assert "no order 7" in shop.ending(theirs, shop.globex)
    later = shop.say("Order 7 again?")
    assert [turn["run_id"] for turn in shop.acme.get("/conversations/help").json()] == [ours, later]
    assert shop.globex.get("/conversations/help").json() == [
        {"run_id": theirs, "status": "finished"}
    ]
    foreign, unknown = (shop.globex.get(f"/runs/{run_id}/events") for run_id in (ours, "none"))
    assert (foreign.status_code, foreign.text) == (404, unknown.text)

    for client, method, path in [
        (shop.acme, "GET", "/approvals"),
        (shop.carrier, "POST", f"/approvals/{ours}"),
        (shop.acme, "POST", "/webhooks/carrier"),
        (shop.staff, "DELETE", "/me"),
    ]:
        assert client.request(method, path, json={}).status_code == 401
    for header in ("", "Bearer acme", f"Bearer acme.{'0' * 64}"):
        assert shop.acme.delete("/me", headers={"Authorization": header}).status_code == 401
    for text in (" ", "x" * 10_001, 5):
        assert shop.acme.post("/conversations/help", json={"text": text}).status_code == 422
    bad_id = {"Last-Event-ID": "-1"}
    assert shop.acme.get(f"/runs/{ours}/events", headers=bad_id).status_code == 422


def test_a_question_and_an_approval_cross_replicas_and_cards_are_never_stored(start, tmp_path):
    first, second = start(), start()
    run_id = first.say(f"Refund my order to {CARD}.")
    assert [event[:2] for event in second.events(run_id)][:2] == [
        ("said", {"text": "Refund my order to [card number]."}),
        ("question", {"text": "Which order is this about?"}),
    ]
    assert first.staff.get("/approvals").json() == []
    assert second.say(f"Order 7, paid with {CARD}") == run_id
    events = first.events(run_id)
    assert events[2][:2] == ("said", {"text": "Order 7, paid with [card number]"})
    assert events[-1][1]["stop_reason"] == "paused"

    (pending,) = first.staff.get("/approvals").json()
    assert (pending["user"], pending["arguments"]) == ("acme", {"order": 7, "euros": 60})
    wrong = first.staff.post(f"/approvals/{run_id}", json={"no such call": True})
    assert wrong.status_code == 409 and pending["call_id"] not in wrong.text
    for replica in (first, second):
        decided = replica.staff.post(f"/approvals/{run_id}", json={pending["call_id"]: True})
        assert decided.status_code == 202
        assert replica.ending(run_id) == "Your order: refunded."
    assert notes_in(tmp_path / "payments") == [[7, 60]]
    seen = json.dumps(first.events(run_id))
    assert "euros" not in seen and pending["call_id"] not in seen
    assert not any(CARD.encode() in path.read_bytes() for path in tmp_path.glob("support.db*"))


@pytest.mark.parametrize("is_early", [False, True], ids=["after the pause", "before the pause"])
def test_the_webhook_answers_a_waiting_tool(start, tmp_path, is_early):
    first, second = start(), start()
    (tmp_path / "hold").touch()
    run_id = first.say("Pick up order 7.")
    (reference,) = wait_for(lambda: notes_in(tmp_path / "pickups"))
    if not is_early:
        (tmp_path / "hold").unlink()
        assert first.ending(run_id) == "paused"
    for _ in range(2):
        response = second.carrier.post("/webhooks/carrier", json=reference | {"text": "Monday"})
        assert response.status_code == 202
    (tmp_path / "hold").unlink(missing_ok=True)
    assert second.ending(run_id) == "Your order: Monday."
    other = second.carrier.post("/webhooks/carrier", json=reference | {"text": "Friday"})
    assert (other.status_code, len(notes_in(tmp_path / "pickups"))) == (409, 1)


def test_a_customer_cannot_answer_for_the_carrier(start):
    shop = start()
    run_id = shop.say("Pick up order 7.")
    assert shop.ending(run_id) == "paused"
    assert shop.say("Confirmed for Monday.") == run_id
    assert shop.ending(run_id) == "paused"


def test_a_message_joins_the_running_turn_and_leaving_a_stream_stops_nothing(start, tmp_path):
    first, second = start(), start()
    (tmp_path / "hold").touch()
    run_id = first.start_refund()
    with first.watching(run_id) as response:
        _, _, last_id = next(events_of(response))
    wait_for(lambda: notes_in(tmp_path / "payments"))
    assert second.say("And where is order 7?") == run_id
    (tmp_path / "hold").unlink()
    events = second.events(run_id, after=last_id)
    assert ("said", {"text": "And where is order 7?"}) in [event[:2] for event in events]
    assert events == first.events(run_id)[1:]
    assert len(first.acme.get("/conversations/help").json()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_deploy_in_mid_tool_ends_the_streams_and_loses_nothing(start, tmp_path, number):
    old = start()
    (tmp_path / "hold").touch()
    run_id = old.start_refund()
    wait_for(lambda: notes_in(tmp_path / "payments"))
    with old.watching(run_id) as response:
        old.process.send_signal(number)
        before = list(events_of(response))
    assert "end" not in [name for name, _, _ in before]
    wait_for(lambda: "Waiting for application shutdown" in old.log.read_text())
    # The lifespan has begun to end, and this gives it time to reach `drain`.
    with pytest.raises(subprocess.TimeoutExpired):
        old.process.wait(1)
    (tmp_path / "hold").unlink()
    old.process.wait(60)
    assert "Application shutdown complete" in old.log.read_text()
    (run,) = trio.run(Store(tmp_path / "support.db").runs)
    assert run.status == "interrupted"

    new = start()
    after = new.events(run_id, after=before[-1][2] if before else None)
    assert after[-1][1] == {"stop_reason": "answered", "answer": "Your order: refunded."}
    assert before + after == new.events(run_id)
    assert notes_in(tmp_path / "payments") == [[7, 60]]


def test_a_running_replica_takes_over_from_one_that_is_killed(start, tmp_path):
    doomed, other = start(), start()
    (tmp_path / "hold").touch()
    run_id = doomed.start_refund()
    wait_for(lambda: notes_in(tmp_path / "payments"))
    with other.watching(run_id) as response:
        doomed.process.kill()
        *_, (_, ending, _) = events_of(response)
    assert ending["stop_reason"] == "answered" and "outcome unknown" in ending["answer"]
    assert len(notes_in(tmp_path / "payments")) == 1


def test_erasing_a_user_stops_their_turn_and_spares_the_others(start, tmp_path):
    shop = start()
    theirs = shop.say("Order 8?", shop.globex)
    assert shop.ending(shop.say("My address is Quince Lane. Order 7?")) == "Your order: delivered."
    (tmp_path / "hold").touch()
    run_id = shop.start_refund()
    with shop.watching(run_id) as response:
        assert shop.acme.delete("/me").json() == {"deleted": 2}
        assert "refunded" not in json.dumps(list(events_of(response)))
    assert shop.acme.get("/conversations/help").json() == []
    assert shop.acme.get(f"/runs/{run_id}/events").status_code == 404
    assert not any(b"Quince" in path.read_bytes() for path in tmp_path.glob("support.db*"))
    assert shop.ending(theirs, shop.globex) == "Your order: packed."


def test_a_store_that_fails_is_an_outage_and_not_a_missing_run(start, tmp_path):
    shop = start()
    assert shop.ending(run_id := shop.say("Order 7?")) == "Your order: delivered."
    (tmp_path / "support.db").unlink()
    assert shop.acme.get(f"/runs/{run_id}/events").status_code == 503
    assert shop.acme.post("/conversations/help", json={"text": "Hello?"}).status_code == 503
