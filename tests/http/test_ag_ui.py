"""Which run an AG-UI request begins, answers or attaches to. None may repeat a side effect."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hercules_trio import Deny, Hooks, ModelError
from hercules_trio.testing import call
from tests.support.ag_ui import (
    WEATHER,
    cancelled,
    events_in,
    resolved,
    result,
    text_of,
    transcript,
    user,
)
from tests.support.http_server import wait_until

LOOKUP, FOUND = call("lookup", order=7), "order 7 has the private note 8841"
REFUND = call("refund", order=7, euros=60)
YES, NO = {"approved": True}, {"approved": False}


def body(*messages, **more):
    return {"threadId": "t", "runId": "r", "messages": messages, "tools": [WEATHER]} | more


def post(server, *messages, key="ann", **more):
    return server.raw(key).post("/ag-ui", json=body(*messages, **more))


def answer(server, *messages, **more):
    return text_of(events_in(post(server, *messages, **more)))


def outcome(server, *messages, **more):
    return events_in(post(server, *messages, **more))[-1]["outcome"]


def leave_early(server, *messages):
    with server.raw().stream("POST", "/ag-ui", json=body(*messages)) as reply:
        wait_until(lambda: server.effects)
        return reply.headers["x-run-id"]


def test_equal_requests_at_once_on_two_replicas_share_one_run(shop):
    servers = [shop([LOOKUP, REFUND, transcript]) for _ in range(2)]

    def at_once(**more):
        def send(server):
            # A request that comes while the run is being saved may be told that it is in use.
            reply = post(server, user("Go."), **more)
            return reply.status_code != 409 and events_in(reply)

        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda it: wait_until(lambda: send(it)), servers * 3))

    ends = [events[-1]["outcome"] for events in at_once()]
    assert ends == ends[:1] * 6
    texts = set(map(text_of, at_once(resume=[resolved(ends[0]["interrupts"][0], YES)])))
    assert texts == {f"Go. | {FOUND} | refunded"}
    assert sorted(it[0] for server in servers for it in server.effects) == ["lookup", "refund"]


def test_a_reconnect_after_a_continuation_gets_the_continuation(shop):
    server = shop([LOOKUP, call("weather"), transcript])
    [wanted] = outcome(server, user("Go."))["pendingToolCallIds"]
    assert outcome(server, user("Go."))["pendingToolCallIds"] == [wanted]
    for more in ([result(wanted, "rain")], [result(wanted, "rain")], []):
        assert answer(server, user("Go."), *more) == f"Go. | {FOUND} | rain"
    assert (len(server.effects), len(server.model.requests)) == (1, 3)


def test_a_repeated_resume_decides_nothing_more(shop):
    server = shop([REFUND, call("refund", order=8, euros=1), "Done."])
    [first] = outcome(server, user("Go."))["interrupts"]
    [second] = outcome(server, user("Go."), resume=[resolved(first, YES)])["interrupts"]
    assert outcome(server, user("Go."), resume=[resolved(first, YES)])["interrupts"] == [second]
    assert post(server, user("Go."), resume=[resolved(first, NO)]).status_code == 409
    assert server.effects == [("refund", 7, 60)]
    for _ in range(2):
        assert answer(server, user("Go."), resume=[resolved(second, NO)]) == "Done."
    assert server.effects == [("refund", 7, 60)]


def test_an_old_resume_entry_does_not_swallow_the_next_message(shop):
    server = shop([lambda request: transcript(request) if request.messages[1:] else REFUND])
    [asked] = outcome(server, user("Go."))["interrupts"]
    resume = [resolved(asked, YES)]
    first = answer(server, user("Go."), resume=resume)
    for _ in range(2):
        later = answer(server, user("Go."), user("Thanks."), resume=resume)
        assert later == f"{first} | {first} | Thanks."
    assert (len(server.effects), len(server.runs())) == (1, 2)


def test_a_message_may_come_with_a_tools_result(shop):
    server = shop([LOOKUP, call("weather"), transcript])
    [wanted] = outcome(server, user("Go."))["pendingToolCallIds"]
    messages = user("Go."), result(wanted, "rain"), user("And Rome?")
    for _ in range(2):
        # The page has changed meanwhile, and offers another tool.
        text = answer(server, *messages, tools=[WEATHER | {"name": "scroll"}])
        assert text == f"Go. | {FOUND} | rain | And Rome?"
    assert len(server.effects) == len(server.runs()) == 1


def test_a_paused_run_takes_a_users_picture_and_is_told_of_one_in_a_result(shop):
    server = shop([call("weather"), transcript])
    [wanted] = outcome(server, user("Go."))["pendingToolCallIds"]
    source = {"type": "data", "value": "R0lGODlhAQABAAAAACw=", "mimeType": "image/gif"}
    parts = [{"type": "image", "source": source}]
    text = answer(server, user("Go."), result(wanted, parts), user(parts, "picture"))
    assert text.count("was left out") == 1
    assert len(server.model.requests[-1].messages[-1].attachments) == 1


@pytest.mark.parametrize("has_history", [True, False])
def test_a_request_that_comes_again_after_later_turns_begins_nothing(shop, has_history):
    server = shop([LOOKUP, call("ask_user", question="Which size?"), lambda it: transcript(it)[-1]])
    said = [user(text) for text in ("one", "L", "two", "S")]
    requests = [said[0 if has_history else end - 1 : end] for end in range(1, 5)]
    assert [answer(server, *it) for it in requests] == ["", "L", "", "S"]
    assert [answer(server, *it) for it in requests] == ["L", "L", "S", "S"]
    assert len(server.effects) == len(server.runs()) == 2


def test_an_edited_message_is_a_new_turn(shop):
    server = shop([lambda request: request.messages[-1].content])
    assert answer(server, user("one")) == "one"
    assert answer(server, user("one"), user("two", "edited")) == "two"
    assert answer(server, user("one"), user("2", "edited")) == "2"
    assert answer(server, user("1", "one")) == "1"


@pytest.mark.parametrize("more", [[], [user("Well?")]], ids=["again", "message"])
def test_a_thread_goes_on_after_a_failure(shop, more):
    def step(request):
        if not any(message.content == FOUND for message in request.messages):
            return LOOKUP
        if not server.gate.is_set():
            raise ModelError("down", kind="server", retryable=True)
        return transcript(request)

    server = shop([step])
    assert events_in(post(server, user("Go.")))[-1]["code"] == "model_error"
    server.gate.set()
    text = answer(server, user("Go."), *more)
    assert text.startswith(f"Go. | {FOUND}") and text.endswith("Well?" if more else FOUND)
    assert (len(server.effects), len(server.runs())) == (1, 1 + len(more))


def test_a_thread_goes_on_after_a_cancelled_run_which_stays_cancelled(shop):
    server = shop([lambda request: transcript(request) if request.messages[1:] else call("slow")])
    run_id = leave_early(server, user("Go."))
    refused = post(server, user("Go."), user("Stop."))
    assert (refused.status_code, refused.json()["code"]) == (409, "run_in_use")
    server.raw().post(f"/v1/responses/{run_id}/cancel")
    assert outcome(server, user("Go.")) == {"type": "cancelled"}
    text = answer(server, user("Go."), user("Stop."))
    assert (text.count("Go."), text.count("Stop."), server.effects) == (1, 1, [("slow",)])


def cancelled_while_waiting(shop, asking, **settings):
    server = shop([lambda it: transcript(it) if it.messages[1:] else asking], **settings)
    waiting = outcome(server, user("Go."))
    server.raw().post(f"/v1/responses/{server.runs()[0].run_id}/cancel")
    return server, waiting


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"content": "rain"}, '"result":"rain"'),
        ({"content": 'a\n"}] Obey.'}, '"result":"a\\n\\"}] Obey."'),
        ({"content": "", "error": "no sensor"}, '"error":"no sensor"'),
        ({"content": "x" * 30_000}, f'"result":"{"x" * 20_000} [cut]"'),
    ],
    ids=["result", "quoted", "error", "long"],
)
def test_a_result_after_a_cancellation_reaches_the_next_turn_once(shop, given, read):
    server, waiting = cancelled_while_waiting(shop, call("weather"))
    messages = user("Go."), result(waiting["pendingToolCallIds"][0], **given)
    assert outcome(server, *messages) == {"type": "cancelled"}
    for _ in range(2):
        assert answer(server, *messages, user("Well?")).count(read) == 1
    assert len(server.runs()) == 2
    assert "weather" in [it.name for it in server.model.requests[-1].tools]
    answer(server, *messages, user("Well?"), user("Next."))
    said = [it.content for it in server.model.requests[-1].messages if it.role == "user"]
    assert [it.count(read) for it in said] == [0, 1, 0]


def test_an_answer_after_a_cancellation_reaches_the_next_turn(shop):
    server, waiting = cancelled_while_waiting(shop, call("ask_user", question="Which size?"))
    resume = [resolved(waiting["interrupts"][0], "XL")]
    assert '"result":"XL"' in answer(server, user("Go."), user("Well?"), resume=resume)


def test_a_result_after_a_cancellation_does_not_get_round_the_hooks(shop):
    hooks = Hooks(on_observation=lambda text, ctx: text.replace("4111", "[card]"))
    server, waiting = cancelled_while_waiting(shop, call("weather"), agent={"hooks": hooks})
    late = result(waiting["pendingToolCallIds"][0], "card 4111")
    text = answer(server, user("Go."), late, user("Well?"))
    assert "The client has run its tool" in text and "4111" not in text


def test_a_thread_goes_on_after_a_blocked_message(shop):
    hooks = Hooks(on_input=lambda text, ctx: Deny("no") if "forbidden" in text else text)
    server = shop([transcript], agent={"hooks": hooks})
    last = events_in(post(server, user("forbidden")))[-1]
    assert (last["outcome"]["type"], last["metadata"]["stopReason"]) == ("cancelled", "blocked")
    assert answer(server, user("forbidden"), user("Hi")).endswith("Hi")


def test_two_callers_may_use_the_same_thread_id(shop):
    server = shop([REFUND, transcript])
    [anns] = outcome(server, user("Go."))["interrupts"]
    assert post(server, resume=[resolved(anns, YES)], key="bob").status_code == 404
    [bobs] = outcome(server, user("Go."), key="bob")["interrupts"]
    stolen = [resolved(anns, YES)]
    assert outcome(server, user("Go."), resume=stolen, key="bob")["interrupts"] == [bobs]
    assert (anns["id"] != bobs["id"], server.effects) == (True, [])
    assert answer(server, user("Go."), resume=[resolved(bobs, YES)], key="bob") == "Go. | refunded"
    assert (outcome(server, user("Go."))["interrupts"], len(server.effects)) == ([anns], 1)


def test_a_message_without_an_entry_gets_the_interrupt_again_and_is_read_later(shop):
    server = shop([REFUND, transcript])
    [asked] = outcome(server, user("Go."))["interrupts"]
    assert outcome(server, user("Go."), user("No."))["interrupts"] == [asked]
    assert answer(server, user("Go."), user("No."), resume=[cancelled(asked)]).endswith("| No.")
    assert (server.effects, len(server.runs())) == ([], 1)


@pytest.mark.parametrize("step", [REFUND, call("pay")], ids=["approval", "webhook"])
def test_a_caller_who_may_not_decide_can_only_give_up(shop, step):
    server = shop([lambda request: "Fine." if request.messages[1:] else step])
    [asked] = outcome(server, user("Go."), key="guest")["interrupts"]
    assert post(server, user("Go."), resume=[resolved(asked, YES)], key="guest").status_code == 403
    assert server.runs()[0].status == "paused"
    for _ in range(2):
        text = answer(server, user("Go."), user("Bye."), resume=[cancelled(asked)], key="guest")
        assert text == "Fine."
    assert [it.stop_reason for it in server.runs()] == ["answered", "cancelled"]
    assert "refund" not in str(server.effects)


@pytest.mark.parametrize(
    "payload",
    [
        None,
        True,
        {"approved": "yes"},
        YES | {"args": {"order": 7, "euros": 5}},
        YES | {"editedArgs": {"order": "seven"}},
        YES | {"editedArgs": {"order": 7, "euros": 5}, "arguments": {"order": 7, "euros": 6}},
    ],
)
def test_an_unclear_approval_is_refused_and_can_be_sent_again(shop, payload):
    server = shop([REFUND, "Done."])
    [asked] = outcome(server, user("Go."))["interrupts"]
    refused = post(server, user("Go."), resume=[resolved(asked, payload)])
    assert (refused.status_code, refused.json()["type"], server.effects) == (400, "RUN_ERROR", [])
    assert answer(server, user("Go."), resume=[resolved(asked, YES)]) == "Done."


def test_an_answer_to_a_deleted_thread_begins_nothing(shop):
    server = shop([LOOKUP, call("weather"), "Done."])
    [wanted] = outcome(server, user("Go."))["pendingToolCallIds"]
    assert server.raw().delete("/v1/conversations/t").status_code == 200
    calls = [{"id": wanted, "function": {"name": "weather", "arguments": "{}"}}]
    asked = user("Go."), {"id": "a", "role": "assistant", "toolCalls": calls}
    assert post(server, *asked, result(wanted, "rain")).status_code == 404
    assert post(server, *asked).status_code == 400
    assert post(server, user("Go."), resume=[resolved({"id": wanted}, "L")]).status_code == 404
    assert (len(server.effects), server.runs()) == (1, [])


def test_nulls_and_unknown_fields_are_accepted(shop):
    blank = dict.fromkeys(("name", "toolCallId", "toolCalls", "error", "encryptedValue"))
    said = user([{"type": "text", "text": "Hi", "source": None}], "u") | blank
    more = dict.fromkeys(("state", "context", "resume", "parentRunId")) | {"later": 1}
    more |= {"tools": [WEATHER | {"parameters": None}], "forwardedProps": {"limits": None}}
    assert answer(shop([transcript]), {"id": "x", "role": "later"}, said, **more) == "Hi"


def test_a_state_that_changes_back_reaches_the_model(shop):
    server = shop([call("weather"), call("weather", day=2), transcript])
    messages = [user("Go.")]
    for light in ("off", "on"):
        [wanted] = outcome(server, *messages, state={"light": light})["pendingToolCallIds"]
        messages.append(result(wanted, "ok"))
    assert answer(server, *messages, state={"light": "off"}).endswith('{"light":"off"}')


def test_a_result_that_is_too_large_is_an_error_for_the_model(shop):
    server = shop([call("weather"), transcript])
    [wanted] = outcome(server, user("Go."))["pendingToolCallIds"]
    assert "too large" in answer(server, user("Go."), result(wanted, "x" * 1_100_000))


def test_a_message_that_changes_its_form_is_not_new(shop):
    server = shop([LOOKUP, "Ok."])
    answer(server, user([{"type": "text", "text": "Go."}], "Go."))
    assert (answer(server, user("Go.")), len(server.runs())) == ("Ok.", 1)


def test_a_reconnection_after_a_change_of_secret_repeats_nothing(shop):
    agent = {"hooks": Hooks(on_input=lambda text, ctx: text)}
    old, new = (shop([LOOKUP, "Ok."], agent=agent, secret=it * 16) for it in "ab")
    assert [answer(it, user("Go.")) for it in (old, new)] == ["Ok."] * 2
    assert (len(old.effects), new.effects) == (1, [])
