"""AG-UI, through npm's own client, which checks every event and builds the list of messages.

These tests need `node`, and a `NODE_PATH` that has `@ag-ui/client`. They are skipped without them.
"""

import base64
import functools
import json
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from hercules_trio import AgentConfig, ModelReply
from hercules_trio.testing import call
from tests.support.ag_ui import WEATHER, cancelled, resolved, result, text_of, transcript, user
from tests.support.attachments import png
from tests.support.servers import lacking

pytestmark = pytest.mark.node

REFUND = call("refund", order=7, euros=60)


class Client:
    """One thread in a process of `ag_ui_client.cjs`. Its attributes describe its last run."""

    def __init__(self, process):
        self._process = process

    def run(self, *messages, on_text=None, **parameters):
        """Add messages, run the agent, and return the outcome if the run has finished."""
        print(json.dumps({"add": messages, **parameters}), file=self._process.stdin, flush=True)
        self.events = []
        while "messages" not in (line := json.loads(self._process.stdout.readline())):
            if "run" in line:
                self.run_id = line["run"]
                continue
            self.events.append(line["event"])
            if on_text and line["event"]["type"] == "TEXT_MESSAGE_CONTENT":
                on_text()
        self.messages, self.interrupts = line["messages"], line["interrupts"]
        self.result = line.get("result")
        if "leaveAt" not in parameters:
            assert (line.get("error"), line["warnings"]) == (None, [])
        return self.events[-1].get("outcome")

    def chat(self):
        """Each message's text, or else the calls that it makes."""
        return [
            it.get("content")
            or " ".join("{name}{arguments}".format(**c["function"]) for c in it["toolCalls"])
            for it in self.messages
        ]


@functools.cache
def is_installed():
    find = ["node", "-e", "require.resolve('@ag-ui/client')"]
    return shutil.which("node") and subprocess.run(find, capture_output=True).returncode == 0


@pytest.fixture
def connect():
    if not is_installed():
        lacking("it needs the program `node`, and npm's @ag-ui/client on NODE_PATH")
    with ExitStack() as stack:

        def start(server, key="ann"):
            script = Path(__file__).with_name("ag_ui_client.cjs")
            command = ["node", script, f"{server.url}/ag-ui", key, "thread"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return Client(process)

        yield start


def test_text_is_streamed_and_the_tools_are_hidden(shop, connect):
    looking = ModelReply("Let me look.", (call("lookup", order=7),))
    server = shop(lambda it: [looking, it.held("It ships", " on Monday.")])
    client = connect(server)

    def open_gate():
        if text_of(client.events).endswith("It ships"):
            server.gate.set()

    assert client.run(user("7?"), runId="mine", on_text=open_gate) == {"type": "success"}
    assert client.chat() == ["7?", "Let me look.", "It ships on Monday."]
    assert "note 8841" not in str(client.events) and "lookup" not in str(client.events)
    first, last, [run] = client.events[0], client.events[-1], server.runs()
    assert {(it["threadId"], it["runId"]) for it in (first, last)} == {("thread", "mine")}
    assert last["metadata"]["run"] == client.run_id == run.run_id
    assert last["usage"][0]["inputTokens"] == run.usage.input_tokens


@pytest.mark.parametrize(("key", "options"), [("oncall", {}), ("ann", {"show_tools": True})])
def test_tools_are_shown_to_operators_or_if_asked(shop, connect, key, options):
    client = connect(shop([call("lookup", order=7), "Monday."], **options), key)
    assert client.run(user("7?")) == {"type": "success"}
    output = "order 7 has the private note 8841"
    assert client.chat() == ["7?", 'lookup{"order":7}', output, "Monday."]


def test_a_clients_tool(shop, connect):
    server = shop([call("lookup", order=7), [call("weather"), call("weather", day=2)], transcript])
    client = connect(server)
    today, later = client.run(user("Wet?"), tools=[WEATHER])["pendingToolCallIds"]
    assert client.chat() == ["Wet?", 'weather{} weather{"day":2}']
    results = result(today, "rain"), result(later, "so far", error="no forecast")
    assert client.run(*results, tools=[WEATHER]) == {"type": "success"}
    assert all(it in client.chat()[-1] for it in ("8841 | rain |", "no forecast\nso far"))
    assert len(server.effects) == len(server.runs()) == 1


@pytest.mark.parametrize(
    ("payload", "euros", "shown", "read"),
    [
        ({"approved": True}, [60], "approved", "refunded"),
        ({"approved": False, "reason": "too much"}, [], "denied", "too much"),
        ({"approved": True, "arguments": {"order": 7, "euros": 5}}, [5], "approved", "refunded"),
        ({"approved": True, "editedArgs": {"order": 7, "euros": 5}}, [5], "approved", "refunded"),
        (None, [], "denied", "no answer"),
    ],
    ids=["approved", "denied", "arguments", "editedArgs", "abandoned"],
)
@pytest.mark.parametrize("show_tools", [False, True])
def test_an_approval(shop, connect, show_tools, payload, euros, shown, read):
    server = shop([REFUND, transcript], show_tools=show_tools)
    client = connect(server)
    [asked] = client.run(user("Refund 7."))["interrupts"]
    assert (asked["reason"], server.effects) == ("tool_call", [])
    assert asked["toolCallId"] == client.messages[-1]["toolCalls"][0]["id"]
    assert "editedArgs" in asked["responseSchema"]["properties"]
    entry = resolved(asked, payload) if payload else cancelled(asked)
    assert client.run(resume=[entry]) == {"type": "success"}
    _, proposed, outcome, answer = client.chat()
    assert proposed == 'refund{"order":7,"euros":60}' and read in answer
    assert outcome == ("refunded" if show_tools and euros else shown)
    assert [effect[-1] for effect in server.effects] == euros


def test_a_call_that_still_waits_is_not_sent_twice(shop, connect):
    server = shop([[REFUND, call("refund", order=8, euros=1), call("weather")], "Done."])
    client = connect(server)
    first, second = client.run(user("Go."), tools=[WEATHER])["interrupts"]
    before = client.chat()
    entries = [resolved(first, {"approved": True}), resolved(second, {"approved": False})]
    [waiting] = client.run(resume=entries, tools=[WEATHER])["pendingToolCallIds"]
    assert client.run(result(waiting, "rain"), tools=[WEATHER]) == {"type": "success"}
    assert client.chat() == [*before, "approved", "denied", "rain", "Done."]
    assert server.effects == [("refund", 7, 60)]


def test_an_operator_decides_for_a_caller_who_may_not(shop, connect):
    server = shop([REFUND, transcript])
    guest = connect(server, "guest")
    [asked] = guest.run(user("Refund 7."))["interrupts"]
    assert asked["message"] == f"The run {guest.run_id} waits for an operator."
    # An entry without a payload asks how things stand.
    assert guest.run(resume=[resolved(asked)])["interrupts"] == [asked]
    assert (guest.chat(), server.effects) == (["Refund 7.", "refund{}"], [])
    decided = {"type": "mcp_approval_response", "approval_request_id": asked["id"], "approve": True}
    server.openai("oncall").responses.create(input=[decided], previous_response_id=guest.run_id)
    assert guest.run(resume=[resolved(asked)]) == {"type": "success"}
    assert guest.chat() == ["Refund 7.", "Refund 7. | refunded"]
    assert server.effects == [("refund", 7, 60)]


@pytest.mark.parametrize("how", ["entry", "message"])
def test_a_question(shop, connect, how):
    server = shop([call("lookup", order=7), call("ask_user", question="Which size?"), transcript])
    client = connect(server)
    [asked] = client.run(user("Swap 7."))["interrupts"]
    assert (asked["reason"], asked["message"]) == ("input_required", "Which size?")
    if how == "entry":
        client.run(resume=[resolved(asked, "L")])
    else:
        # This client refuses to run until it has an entry for each interrupt.
        client.run(user("L"), resume=[cancelled(asked)])
    assert (client.chat()[-1].endswith("8841 | L"), client.interrupts) == (True, [])
    assert len(server.effects) == len(server.runs()) == 1


def test_a_wait_for_a_webhook(shop, connect):
    server = shop([call("pay"), transcript])
    client, oncall = connect(server), server.openai("oncall")
    [waiting] = client.run(user("Pay."))["interrupts"]
    [(_, secret)] = server.effects
    assert waiting["reason"] == "hercules-trio:operator" and secret not in str(client.events)
    assert client.run(resume=[resolved(waiting)])["interrupts"] == [waiting]
    paid = {"type": "function_call_output", "call_id": secret, "output": "paid"}
    oncall.responses.create(input=[paid], previous_response_id=client.run_id)
    assert client.run(resume=[resolved(waiting)]) == {"type": "success"}
    assert (client.chat(), len(server.effects)) == (["Pay.", "Pay. | paid"], 1)


def test_a_typed_answer(shop, connect):
    schema = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}
    client = connect(shop(["Four.", 'Here: {"stars": 4}']))
    client.run(user("Rate it."), forwardedProps={"outputSchema": schema})
    assert (client.result, client.chat()) == ({"stars": 4}, ["Rate it.", '{"stars":4}'])


def test_cancelling_in_mid_text(shop, connect):
    server = shop(lambda it: [it.held("Hello", " world")])
    client = connect(server)

    def cancel():
        assert server.raw().post(f"/v1/responses/{client.run_id}/cancel").status_code == 200

    assert client.run(user("Hi"), on_text=cancel) == {"type": "cancelled"}
    server.gate.set()
    assert client.run(user("Again")) == {"type": "success"}
    assert client.chat() == ["Hi", "Again", "Hello world"]


@pytest.mark.parametrize("run_id", ["first", "second"])
def test_reconnecting_in_mid_text_gives_the_text_once(shop, connect, run_id):
    looking = ModelReply("Let me look.", (call("lookup", order=7),))
    server = shop(lambda it: [looking, it.held("Hello", " world")])
    client = connect(server)
    client.run(user("Hi"), runId="first", leaveAt="Hello")
    assert client.chat() == ["Hi", "Let me look.", "Hello"]
    assert client.run(runId=run_id, on_text=server.gate.set) == {"type": "success"}
    assert client.chat() == ["Hi", "Let me look.", "Hello world"]
    assert (len(server.effects), len(server.model.requests)) == (1, 2)


def test_reconnecting_after_an_approval_gives_its_result_once(shop, connect):
    server = shop(lambda it: [REFUND, it.held("It is", " paid.")])
    client = connect(server)
    [asked] = client.run(user("Refund 7."))["interrupts"]
    resume = [resolved(asked, {"approved": True})]
    client.run(resume=resume, leaveAt="It is")
    assert client.run(resume=resume, on_text=server.gate.set) == {"type": "success"}
    assert client.chat()[2:] == ["approved", "It is paid."] and len(server.effects) == 1


def test_a_snapshot_takes_back_the_text_of_a_failed_call(shop, connect):
    def script(it):
        looking = ModelReply("Let me look.", (call("lookup", order=7),))
        return [looking, lambda asked: "Right." if it.gate.is_set() else it.held("Wrong")(asked)]

    server = shop(script, retries=1, show_tools=True)
    client = connect(server)

    def fail():
        if text_of(client.events).endswith("Wrong"):
            server.gate.set()

    assert client.run(user("Hi"), on_text=fail) == {"type": "success"}
    assert text_of(client.events) == "Let me look.WrongRight."
    output = "order 7 has the private note 8841"
    assert client.chat() == ["Hi", "Let me look.", 'lookup{"order":7}', output, "Right."]


def test_a_model_that_fails_for_good_is_an_error_without_its_text(shop, connect):
    server = shop(lambda it: [it.held("Wrong")])
    client = connect(server)
    client.run(user("Hi"), on_text=server.gate.set)
    assert (client.events[-1]["type"], client.events[-1]["code"]) == ("RUN_ERROR", "model_error")
    assert client.chat() == ["Hi"] and "secret" not in str(client.events)


def test_a_limit_stops_the_run_and_can_only_be_lowered(shop, connect):
    server = shop([call("lookup", order=number) for number in range(9)])
    client = connect(server)
    for name, asked, calls in (("max_tool_calls", 2, 2), ("max_iterations", 8, 3)):
        server.effects.clear()
        outcome = client.run(user(name), forwardedProps={"limits": {name: asked}})
        assert (outcome, len(server.effects)) == ({"type": "cancelled"}, calls)
        assert client.events[-1]["metadata"] == {"run": client.run_id, "stopReason": name}
        assert client.chat()[-1].startswith("Stopped because")


def test_a_timeout_in_mid_text(shop, connect):
    config = AgentConfig(max_wall_clock_timeout_seconds=0.5)
    client = connect(shop(lambda it: [it.held("Half a", " thought")], agent={"config": config}))
    assert client.run(user("Hi")) == {"type": "cancelled"}
    assert client.chat() == ["Hi", "Stopped because the time limit was reached."]


def test_several_turns_after_a_history_from_elsewhere(shop, connect):
    server = shop([call("lookup", order=7), "Yes."])
    client = connect(server)
    wanted = {"id": "x1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [
        {"id": "s", "role": "system", "content": "Be brief."},
        user("Wet?"),
        {"id": "a", "role": "assistant", "toolCalls": [wanted]},
        result("x1", "rain"),
        {"id": "r", "role": "reasoning", "content": "Hmm."},
        {"id": "b", "role": "assistant", "content": "Very."},
    ]
    client.run(*history, user("one"))
    client.run(user("two"), user("three"), context=[{"description": "Page", "value": "/cart"}])
    last, found = server.model.requests[-1], "order 7 has the private note 8841"
    assert (
        transcript(last) == f"Wet? | rain | Very. | one | {found} | Yes. | two\n\nthree | {found}"
    )
    assert last.system.count("Be brief.") == last.system.count("Page:\n/cart") == 1


def test_pictures_are_taken_as_data_and_other_parts_are_left_out(shop, connect):
    server = shop(["A dot."])
    data = base64.b64encode(png(1, 1)).decode()
    sources = [
        ("image", {"type": "data", "value": data, "mimeType": "image/png"}),
        ("image", {"type": "url", "value": f"data:image/png;base64,{data}"}),
        ("image", {"type": "url", "value": f"{server.url}/health"}),
        ("document", {"type": "file", "value": f"data:image/png;base64,{data}"}),
        ("audio", {"type": "data", "value": "AAAA", "mimeType": "audio/wav"}),
    ]
    parts = [{"type": kind, "source": source} for kind, source in sources]
    client = connect(server)
    assert client.run(user([{"type": "text", "text": "See?"}, *parts], "u")) == {"type": "success"}
    [seen] = server.model.requests[0].messages
    assert [it.data for it in seen.attachments] == [png(1, 1)] * 2
    assert (seen.content[:4], seen.content.count("was left out")) == ("See?", 3)
    client.run(user("More?"))
    assert [len(it.attachments) for it in server.model.requests[1].messages] == [2, 0, 0]


def test_a_reconnection_shows_what_was_decided(shop, connect):
    client = connect(shop([[REFUND, call("refund", order=8, euros=1)], "Done."]))
    first, second = client.run(user("Go."))["interrupts"]
    client.run(resume=[resolved(first, {"approved": True}), resolved(second, {"approved": False})])
    client.run()
    assert client.chat()[2:] == ["approved", "denied", "Done."]


def test_an_approval_that_comes_too_late_is_shown_as_expired(shop, connect):
    server = shop([REFUND, "Ok."], agent={"config": AgentConfig(pause_timeout_seconds=0.2)})
    client = connect(server)
    [asked] = client.run(user("Go."))["interrupts"]
    time.sleep(0.3)
    client.run(resume=[resolved(asked, {"approved": True})])
    assert (client.chat()[2], server.effects) == ("expired", [])


def test_a_message_after_an_expired_approval_begins_a_new_run(shop, connect):
    script = [lambda request: "Ok." if request.messages[1:] else REFUND]
    server = shop(script, agent={"config": AgentConfig(pause_timeout_seconds=0.2)})
    client = connect(server)
    [asked] = client.run(user("Go."))["interrupts"]
    time.sleep(0.3)
    client.run(user("I am back."), resume=[cancelled(asked)])
    assert [it.stop_reason for it in server.runs()] == ["answered", "cancelled"]


def test_a_deleted_turn_is_not_run_again(shop, connect):
    server = shop([transcript])
    client = connect(server)
    for text in ("Hi.", "Order it."):
        client.run(user(text))
    assert server.raw().delete(f"/v1/responses/{client.run_id}").status_code == 200
    client.run(user("Thanks."))
    assert client.chat()[-1] == "Hi. | Hi. | Thanks."


@pytest.mark.parametrize("has_first_turn", [True, False], ids=["another tab", "a reload"])
def test_a_client_that_missed_an_interrupt_decides_it_and_is_heard(shop, connect, has_first_turn):
    replies = {"Hi.": "Hello.", "Refund.": REFUND}
    server = shop([lambda it: replies.get(it.messages[-1].content) or transcript(it)])
    first, second = connect(server), connect(server)
    first.run(user("Hi."))
    second.run(*first.messages, user("Refund."))
    late = first if has_first_turn else connect(server)
    [asked] = late.run(user("Any news?"))["interrupts"]
    late.run(resume=[resolved(asked, {"approved": True})])
    assert late.chat()[-1].endswith("refunded | Any news?") and len(server.effects) == 1
