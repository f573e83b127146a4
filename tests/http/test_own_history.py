"""A client that keeps its own history must reach its own paused run, and no other."""

import itertools

import openai
import pytest

from hercules_trio import ModelError, ModelReply, http
from hercules_trio.testing import call
from tests.support.openai_chats import (
    FLAT_WEATHER,
    LOOKUP,
    REFUND,
    SIZE,
    WEATHER,
    approve,
    chat,
    result_for,
    system,
    transcript,
    user,
)


def failing_until_the_gate_opens(shop):
    def step(request):
        if not shop.gate.is_set():
            raise ModelError("down", kind="server", retryable=True)
        return transcript(request)

    return step


@pytest.mark.parametrize("asking", [call("weather"), SIZE], ids=["result", "answer"])
@pytest.mark.parametrize("more", [[], [user("Hello?")]], ids=["alone", "with text"])
def test_what_is_sent_again_after_a_failure_repeats_nothing(shop, asking, more):
    def script(it):
        last = failing_until_the_gate_opens(it)
        steps = {1: LOOKUP, 3: asking}
        return [lambda request: steps.get(len(request.messages)) or last(request)]

    server = shop(script)
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    history = [user("Go."), asked, result_for(asked, "L") if asked.tool_calls else user("L")]
    for _ in range(2):
        with pytest.raises(openai.APIStatusError) as failure:
            chat(client, *history, tools=[WEATHER])
        assert failure.value.status_code == 424
    server.gate.set()
    answer = chat(client, *history, *more, tools=[WEATHER]).content
    assert "8841" in answer and answer.endswith("Hello?" if more else "| L")
    assert len(server.effects) == 1


def test_an_answer_that_is_sent_again_gets_its_response_and_another_begins_anew(shop):
    server = shop([LOOKUP, SIZE, transcript])
    client = server.openai()
    asked = chat(client, user("Go."))
    first = chat(client, user("Go."), asked, user("L"))
    assert (chat(client, user("Go."), asked, user("L")), len(server.runs())) == (first, 1)
    chat(client, user("Go."), asked, user("S"))
    assert len(server.runs()) == 2


def test_equal_chats_each_resume_a_run_of_their_own(shop):
    server = shop([LOOKUP, SIZE, transcript])
    client = server.openai()
    for asked in [chat(client, user("Go.")) for _ in range(2)]:
        chat(client, user("Go."), asked, user("L"))
    assert [it.stop_reason for it in server.runs()] == ["answered"] * 2


def test_the_whole_reply_tells_two_users_runs_apart(shop):
    names = iter(("Ann", "Bob"))
    server = shop([LOOKUP, lambda request: ModelReply(f"Hi {next(names)}.", (SIZE,)), transcript])
    client = server.openai()
    anns, _ = chat(client, user("Go.")), chat(client, user("Go."))
    answer = chat(client, user("Go."), anns, user("L")).content
    assert ("Ann" in answer, "Bob" in answer, len(server.effects)) == (True, False, 2)


def test_with_user_a_run_is_found_whatever_its_system_text_and_metadata(shop):
    numbers = itertools.count()

    def authenticate(request):
        return http.Caller("ann", metadata={"request": str(next(numbers))})

    server = shop([LOOKUP, SIZE, transcript], authenticate=authenticate)
    client = server.openai()
    asked = chat(client, system("It is 9:00."), user("Go."), user="u")
    answer = chat(client, system("It is 9:01."), user("Go."), asked, user("L"), user="u").content
    assert answer.endswith("| L | It is 9:01.") and len(server.effects) == 1


def test_an_answer_never_resumes_a_run_that_has_another_users_system_text(shop):
    server = shop([LOOKUP, SIZE, lambda request: request.system.split()[0]])
    client, bob = server.openai(), [system("Bob"), user("Go.")]
    asked = chat(client, *bob)
    assert chat(client, *bob, asked, user("L")).content == "Bob"
    chat(client, system("Ann"), user("Go."))
    assert chat(client, *bob, asked, user("S")).content != "Ann"
    with pytest.raises(openai.ConflictError, match="send `user`"):
        chat(client, system("Cy"), user("Go."), asked, user("L"))


def test_histories_that_end_with_different_results_are_not_mixed_up(shop):
    def history(result):
        wanted = {"id": "c", "type": "function", "function": {"name": "profile", "arguments": "{}"}}
        given = {"role": "tool", "tool_call_id": "c", "content": result}
        return [user("Go."), {"role": "assistant", "tool_calls": [wanted]}, given]

    server = shop([SIZE, transcript])
    client = server.openai()
    asked = chat(client, *history("Bob's address"))
    chat(client, *history("Ann's address"))
    assert "Bob's address" in chat(client, *history("Bob's address"), asked, user("L")).content
    assert len(server.runs()) == 2


def test_a_question_is_found_behind_many_newer_ones(shop):
    numbers = itertools.count()
    server = shop([LOOKUP, lambda it: call("ask_user", question=f"Size {next(numbers)}?"), "Ok."])
    client = server.openai()
    asked = [chat(client, user("Go.")) for _ in range(25)]
    assert chat(client, user("Go."), asked[0], user("L")).content == "Ok."
    assert len(server.effects) == 25


def test_a_question_in_plain_text_does_not_get_an_old_runs_answer(shop):
    firsts = iter((SIZE, "Which size?"))

    def step(request):
        if len(request.messages) == 1:
            return next(firsts)
        return LOOKUP if request.messages[-1].content == "L" else "Ordered."

    server = shop([step])
    client = server.openai()
    for _ in range(2):
        asked = chat(client, user("A pizza."))
        assert chat(client, user("A pizza."), asked, user("L")).content == "Ordered."
    assert len(server.effects) == 2


@pytest.mark.parametrize("key", ["ann", "oncall"])
def test_two_questions_in_a_history_of_response_items(shop, key):
    server = shop([ModelReply("Hm.", (LOOKUP, SIZE)), call("ask_user", question="Colour?"), "Ok."])
    client, history = server.openai(key), []
    for text in ("Go.", "L", "red"):
        history.append(user(text))
        history += client.responses.create(input=history).output
    assert len(server.effects) == len(server.runs()) == 1


def test_a_message_does_not_pass_an_approval_request_in_a_history(shop):
    server = shop([LOOKUP, REFUND, "Done."])
    client = server.openai()
    first = client.responses.create(input=[user("Refund 7.")])
    with pytest.raises(openai.ConflictError, match="waits for a decision"):
        client.responses.create(input=[user("Refund 7."), *first.output, user("Yes, go ahead.")])
    assert len(server.effects) == len(server.runs()) == 1


def test_a_call_that_two_responses_have_listed_reaches_the_model_once(shop):
    server = shop([lambda it: transcript(it) if it.messages[1:] else [REFUND, call("weather")]])
    client, history = server.openai(), [user("Go.")]

    def send(*items):
        history.extend(items)
        output = client.responses.create(input=history, tools=[FLAT_WEATHER]).output
        history.extend(output)
        return {it.type: it for it in output}

    asked = {"approval_request_id": send()["mcp_approval_request"].id}
    wanted = send({"type": "mcp_approval_response", "approve": True} | asked)["function_call"]
    send({"type": "function_call_output", "call_id": wanted.call_id, "output": "rain"})
    assert "rain" in send(user("Next."))["message"].content[0].text
    messages = server.model.requests[-1].messages
    assert [it.name for m in messages for it in getattr(m, "tool_calls", ())] == ["weather"]


@pytest.mark.parametrize("asking", [SIZE, call("weather")], ids=["answer", "result"])
@pytest.mark.parametrize(
    ("then", "read"),
    [("Ordered.", "Ordered."), (SIZE, "may not have seen"), (call("weather", day=2), "no result")],
    ids=["ended", "asks", "calls"],
)
def test_a_message_after_a_lost_response_repeats_nothing(shop, asking, then, read):
    steps = {1: asking, 3: LOOKUP, 5: then}
    server = shop([lambda request: steps.get(len(request.messages)) or transcript(request)])
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    history = [user("Go."), asked, result_for(asked, "L") if asked.tool_calls else user("L")]
    chat(client, *history, tools=[WEATHER])
    answer = chat(client, *history, user("Hello?"), tools=[WEATHER]).content
    assert read in answer and answer.endswith("Hello?") and len(server.effects) == 1


def test_a_chat_goes_on_after_its_paused_run_was_cancelled_but_not_deleted(shop):
    server = shop([lambda it: transcript(it) if it.messages[1:] else call("weather")])
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    history, run_id = [user("Go."), asked, result_for(asked, "rain")], server.runs()[0].run_id
    client.responses.cancel(run_id)
    answer = chat(client, *history, user("Hello?"), tools=[WEATHER]).content
    assert "Hello?" in answer and "The client has run its tool" in answer
    assert '"result":"rain"' in answer
    for run in server.runs():
        client.responses.delete(run.run_id)
    with pytest.raises(openai.NotFoundError):
        chat(client, *history, tools=[WEATHER])


@pytest.mark.parametrize("has_history", [True, False])
def test_a_reply_that_was_stopped_can_be_asked_for_again(shop, has_history):
    def script(it):
        steps = {1: LOOKUP, 3: SIZE}
        held = it.held("Size", " L it is.")
        return [lambda request: steps.get(len(request.messages)) or held(request)]

    server = shop(script)
    client = server.openai()
    first = client.responses.create(input="Go.")
    given = {"input": "L", "previous_response_id": first.id}
    given = {"input": [user("Go."), *first.output, user("L")]} if has_history else given
    with client.responses.create(**given, stream=True) as stream:
        next(it for it in stream if it.type == "response.output_text.delta")
    client.responses.cancel(first.id)
    server.gate.set()
    assert client.responses.create(**given).output_text == "Size L it is."
    assert len(server.effects) == 1


def test_a_notice_that_the_model_quotes_does_not_drop_the_turns_since(shop):
    def step(request):
        replies = {"Refund.": REFUND, "refunded": "Paid."}
        last = request.messages[-1].content
        return history[1].content if last == "Say it again." else replies.get(last) or "Ok."

    server, history = shop([step]), [user("Refund.")]
    client = server.openai()
    history.append(chat(client, *history))
    approve(server)
    for text in ("I have moved to Rome.", "Say it again.", "Where do I live?"):
        history += [user(text), chat(client, *history, user(text))]
    assert "Rome" in transcript(server.model.requests[-1])


def test_runs_that_differ_only_in_their_system_text_are_not_mixed_up(shop):
    server = shop([LOOKUP, SIZE, lambda request: request.system.split()[0]])
    client = server.openai()
    for name in ("Ann", "Bob", "Cy"):
        asked = chat(client, system(name), user("Go."))
    assert chat(client, system("Ann"), user("Go."), asked, user("L")).content == "Ann"
    with pytest.raises(openai.ConflictError, match="send `user`"):
        chat(client, system("Dee"), user("Go."), asked, user("L"))
    assert len(server.effects) == 3


def test_runs_that_have_only_asked_need_not_be_told_apart(shop):
    server = shop([lambda it: SIZE if len(it.messages) == 1 else it.system.split()[0]])
    client = server.openai()
    for name in ("Ann", "Bob"):
        asked = chat(client, system(name), user("Go."))
    assert chat(client, system("Cy"), user("Go."), asked, user("L")).content == "Cy"


def test_text_in_place_of_a_tools_result_resumes_the_run(shop):
    server = shop([LOOKUP, call("weather"), transcript])
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    answer = chat(client, user("Go."), asked, user("Never mind."), tools=[WEATHER]).content
    assert "gave no result" in answer and answer.endswith("| Never mind.")
    assert len(server.effects) == len(server.runs()) == 1


def test_later_turns_know_how_a_run_that_waited_for_an_operator_ended(shop):
    def script(request):
        last = request.messages[-1].content
        return {"Refund.": REFUND, "refunded": "Paid 60."}.get(last) or transcript(request)

    server = shop([script])
    client = server.openai()
    history = [user("Refund."), chat(client, user("Refund."), user="u-1")]
    approve(server)
    for text in ("Well?", "Really?"):
        history += [user(text), answer := chat(client, *history, user(text), user="u-1")]
        assert "Paid 60." in answer.content.split("Well?")[0]
    # Another user has got the model to write the same notice.
    assert "Paid" not in chat(client, *history[:3], user="u-2").content


def test_an_answer_that_was_stopped_does_not_reach_another_user(shop):
    def script(it):
        held = it.held("Let me see.", " Done.")
        steps = {"Go.": lambda request: SIZE, "Ann's size": held}
        return [lambda request: steps.get(request.messages[-1].content, transcript)(request)]

    client = shop(script).openai()
    bobs, anns = (client.responses.create(input=[user("Go.")]) for _ in range(2))
    said = [user("Go."), *anns.output, user("Ann's size")]
    with client.responses.create(input=said, stream=True) as stream:
        next(it for it in stream if it.type == "response.output_text.delta")
    client.responses.cancel(anns.id)
    assert client.responses.create(
        input=[user("Go."), *bobs.output, user("L")]
    ).output_text.endswith("L")
    edited = client.responses.create(input=[user("Go."), *bobs.output, user("S")])
    assert "Ann" not in edited.output_text


def test_a_message_after_a_lost_response_does_not_join_a_run_that_has_gone_on(shop):
    steps = {1: SIZE, 3: call("ask_user", question="Your address?")}
    client = shop([lambda it: steps.get(len(it.messages)) or transcript(it)]).openai()
    bob = [user("Go."), chat(client, user("Go.")), user("L")]
    chat(client, *bob)
    ann = [user("Go."), chat(client, user("Go.")), user("L")]
    chat(client, *ann, chat(client, *ann), user("Ann's address"))
    assert "Ann" not in chat(client, *bob, user("Hello?")).content


def test_a_call_that_an_operator_approved_is_not_later_shown_as_cut_off(shop):
    server = shop([lambda it: {"Refund.": REFUND}.get(it.messages[-1].content) or "Ok."])
    client, history = server.openai("guest"), [user("Refund.")]
    history += client.responses.create(input=history).output
    approve(server)
    for text in ("Well?", "Thanks."):
        history.append(user(text))
        history += client.responses.create(input=history).output
    assert "tool" not in [it.role for it in server.model.requests[-1].messages]
