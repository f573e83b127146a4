"""Inputs that could block the event loop. `python -m tests.fuzz` times them."""

import gzip
import json
import tracemalloc
from contextlib import asynccontextmanager

import pytest
import trio

from hercules_trio import Agent, AssistantMessage, ToolCall, ToolMessage
from hercules_trio._history import valid_history
from hercules_trio._repair.arguments import repair_arguments
from hercules_trio._repair.json_calls import TOO_MANY_CALLS, TOO_MANY_VALUES, call_with
from hercules_trio._skills import words
from hercules_trio.models import OpenAIModel
from hercules_trio.models._openai_chat import OpenAIReader
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import calculator
from tests.fuzz.known import KNOWN
from tests.fuzz.samples import RECORDS, SCHEMA, piece
from tests.fuzz.targets import TARGETS
from tests.support.provider import Reply, anthropic_message, completion, delta, sse, tool_call


def read(target, text, chunk=2**26):
    return TARGETS[target].read(text if isinstance(text, str) else json.dumps(text), chunk)


async def ask(server, **settings):
    model = OpenAIModel("m", base_url=server.url, max_retries=0, **settings)
    async with Agent(model, [calculator]) as agent:
        return await agent.handle("go")


@asynccontextmanager
async def counting_by_turn(counts):
    """Run a background task that appends a zero to `counts` whenever it is scheduled."""

    async def neighbour():
        while True:
            await trio.lowlevel.checkpoint()
            counts.append(0)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(neighbour)
        yield
        nursery.cancel_scope.cancel()


async def test_other_tasks_run_while_one_packed_read_is_unpacked(provider, monkeypatch):
    body = "data: {}\n\n" * 20_000 + sse(delta("stop", content="Hi"))
    server = provider(Reply(gzip.compress(body.encode()), headers={"content-encoding": "gzip"}))
    fed, feed = [0], OpenAIReader.feed

    def counting(reader, chunk):
        fed[-1] += len(chunk)
        return feed(reader, chunk)

    monkeypatch.setattr(OpenAIReader, "feed", counting)
    async with counting_by_turn(fed):
        result = await ask(server)
    assert (result.answer, sum(fed)) == ("Hi", len(body))
    assert max(fed) <= 2**14


async def test_other_tasks_run_between_refused_calls(monkeypatch):
    hints = [0]

    def counting(name, known):
        hints[-1] += 1
        return ""

    monkeypatch.setattr("hercules_trio._run.tool_step.suggest", counting)
    model = ScriptedModel([[call(f"unknown_{n}") for n in range(40)], "Done."])
    async with counting_by_turn(hints):
        await Agent(model, [calculator]).handle("go")
    # Trio shuffles the tasks of each turn, so one can run twice between two steps of another.
    assert (sum(hints), max(hints) <= 2) == (40, True)


@pytest.mark.parametrize(("missing", "reason"), [(0, "stop"), (3, "length")])
async def test_a_long_answer_as_text_takes_memory_in_proportion(provider, missing, reason):
    answer = "Some words.\n" * 100_000 + "End"
    text = json.dumps({"action": "finish", "arguments": {"answer": answer}})
    server = provider(completion(text[: len(text) - missing], finish=reason))
    tracemalloc.start()
    try:
        result = await ask(server, tool_calls="text")
        assert tracemalloc.get_traced_memory()[1] < 30 * len(text)
    finally:
        tracemalloc.stop()
    assert answer in result.answer


async def test_an_error_page_is_not_decoded_as_a_host_name(provider):
    page = Reply("Try-later", 503, {"content-type": "text/plain; charset=punycode"})
    assert "Try-later" in (await ask(provider(page))).error.message


def test_a_page_of_tags_that_never_close_has_no_title():
    assert "a web page came" in read("error_body", "<title" * 170_000)[1]


@pytest.mark.parametrize("name", [None, "f"])
def test_pieces_that_repeat_the_id_make_one_call(name):
    middle = [piece(name=name, arguments=',{"b":"}"}')] * 5000
    events = piece(name="f", arguments='{"a":[0'), *middle, piece(arguments="]}"), "[DONE]"
    calls = read("chat_reply", sse(*events)).tool_calls
    assert calls == (ToolCall("c1", "f", {"a": [0, *[{"b": "}"}] * 5000]}),)


def test_events_with_no_blank_line_between_them_are_read_as_they_come():
    shown = []
    reader = OpenAIReader("here", shown.append)
    events = delta(content="a"), "ping", delta(content="b"), delta("stop")
    reader.feed(sse(*events).replace("\n\n", "\n").encode())
    assert shown == ["ab"]
    assert reader.finish({}).text == "ab"


def test_blanks_before_a_stream_or_its_text_are_passed_over_or_kept():
    blanks = "\n" * 32_000
    assert read("chat_reply", f"\ufeff{blanks}{sse(delta('stop', content='Hi'))}", 7).text == "Hi"
    assert read("thinking", f"{blanks}Hi", 7) == f"{blanks}Hi"
    assert read("thinking", f"{blanks}<think>a</think>{blanks}Hi", 7) == "Hi"
    assert read("text_protocol", f"{blanks}Hi", 7).text == f"{blanks}Hi"


def test_only_so_many_blocks_of_thought_are_skipped():
    assert read("thinking", "<think></think>" * 1001 + "Hi") == "<think></think>Hi"


def test_an_item_that_ends_again_and_again_is_said_once():
    item = {"type": "message", "content": "ab"}
    said = {"type": "response.output_text.delta", "output_index": 0, "delta": "a"}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item}
    end = {"type": "response.completed", "response": {}}
    assert read("responses_reply", sse(said, *[done] * 100, end)).text == "ab"


@pytest.mark.parametrize(
    ("target", "body", "problem"),
    [
        ("chat_reply", lambda: completion("Hi", more=[0] * 200_001), "200000 JSON values"),
        ("chat_reply", lambda: sse(delta(more=[0] * 200_001)), "200000 JSON values"),
        ("chat_reply", lambda: completion("", *[tool_call("f", "")] * 5001), "5000 calls"),
        ("messages_reply", lambda: anthropic_message(*"a" * 5001), "5000 calls"),
        ("responses_reply", lambda: {"output": [{}] * 5001}, "5000 calls"),
    ],
)
def test_a_reply_of_too_many_values_or_parts_is_refused(target, body, problem):
    error = read(target, body())
    assert error.kind == "bad_reply"
    assert problem in error.message


def test_commas_in_text_are_no_values():
    text = '[{\\",' * 200_000
    assert read("chat_reply", completion(text)).text == text
    assert call_with("", "f", json.dumps({"a": text})).arguments == {"a": text}


@pytest.mark.parametrize(
    "form",
    [
        '{"name": "ship", "arguments": %s}',
        "<function=ship>%s</function>",
        "[TOOL_CALLS]ship[ARGS]%s",
    ],
)
def test_a_call_of_too_many_values_goes_back_to_the_model(form):
    arguments = json.dumps({"a": [0] * 100_001})
    assert read("calls_in_text", form % arguments).calls == (call_with("", "ship", arguments),)
    assert call_with("", "ship", arguments).error == TOO_MANY_VALUES


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("<function=ship>{}</function>\n" * 2000, 1000),
        ("[TOOL_CALLS]ship[ARGS]{}" * 2000, 0),
        (json.dumps([{"action": "ship"}] * 2000), 0),
    ],
    ids=["tags", "markers", "a list"],
)
def test_too_many_calls_in_text_end_in_one_that_says_so(text, kept):
    errors = [call.error for call in read("calls_in_text", text).calls]
    assert errors == [*[None] * kept, TOO_MANY_CALLS]


def test_a_text_beyond_the_search_is_a_call_only_if_all_of_it_is_json():
    call = json.dumps({"name": "ship", "arguments": {"a": "b" * 2**20}})
    assert read("calls_in_text", f"<tool_call>{call}</tool_call>") is None
    assert read("calls_in_text", call).calls[0].arguments == {"a": "b" * 2**20}


def test_a_pythonic_call_of_too_many_values_says_so():
    [call] = read("calls_in_text", f"[ship(a={[0] * 4000})]").calls
    assert "outside strings" in call.error


def test_arguments_that_take_too_many_steps_to_mend_stay_as_written():
    few, many = ({"tree": {"kids": [{"n": "1"}] * count}} for count in (500, 200_000))
    assert repair_arguments(few, SCHEMA)[0] == {"tree": {"kids": [{"n": 1}] * 500}}
    assert repair_arguments(many, SCHEMA) == (many, [])


def test_a_fence_of_blank_lines_is_read():
    blanks = "\n" * 32_000
    assert read("typed_answer", f"Here:\n```json{blanks}") == ["Here:\n```json"]
    assert read("typed_answer", f"Here:\n```json{blanks}12```")[1:] == ["12"]


def test_branches_that_refer_to_one_large_part_give_its_properties_once():
    names = [f"p{number}" for number in range(3000)]
    large = {"properties": {name: {} for name in names}, "required": names}
    schema = {"$defs": {"a": large}, "anyOf": [{"$ref": "#/$defs/a"}] * 3000}
    sent = json.loads(read("schema", schema)[0])
    assert (sent["properties"], sent["required"]) == (large["properties"], names)


def test_observations_may_come_in_any_order_and_calls_may_share_an_id():
    ids = [*map(str, range(20_000)), "0"]
    asked = AssistantMessage("", tuple(ToolCall(id, f"t{n}", {}) for n, id in enumerate(ids)))
    given = [asked, *(ToolMessage("", id, "") for id in reversed(ids[:-1]))]
    *kept, filled = valid_history(given)
    assert kept == given
    assert (filled.call_id, filled.name, filled.is_error) == ("0", "t20000", True)


def test_a_round_of_many_pictures_keeps_the_last_that_fit():
    calls = [{"id": str(n), "name": "a", "arguments": {}} for n in range(30)]
    picture = {"data": "R0lGODlhAQABAAAAACw=", "media_type": "image/gif"}
    seen = {"role": "tool", "content": "", "name": "a", "attachments": [picture]}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(seen | {"call_id": call["id"]} for call in calls),
    ]
    view, _ = read("compaction", history)
    assert (view.detached, view.end, view.cut) == (28, 32, None)


def test_aliases_cannot_multiply_a_skills_list():
    error = read("skill", KNOWN["skill"][1].text(2000))
    assert "allowed-tools is longer than 64000 characters" in str(error)


def test_brackets_in_front_matter_nest_only_so_deep():
    assert "line 4: not valid YAML: brackets nest" in str(read("skill", KNOWN["skill"][2].text(33)))


def test_a_bracket_that_never_closes_is_no_part_of_a_tools_name():
    assert read("skill", KNOWN["skill"][0].text(6000))[2] == ("a",) * 3000


def test_routing_reads_past_a_pile_of_accents_and_not_all_of_an_expansion():
    assert read("routing", "a" + "\u0301\u0316" * 5000 + " good morning").name == "a"
    assert sum(map(len, words("\ufdfa" * 20_000))) <= 30_000


def test_a_template_of_many_braces_keeps_them():
    assert read("template", "{a}" + "}}" * 50_000) == "value" + "}}" * 50_000


def test_records_that_do_not_fit_together_are_damage():
    lines = [line for line in RECORDS[0].splitlines() if "WorkBegan" not in line]
    assert "is damaged: its records do not fit together" in str(read("records", "\n".join(lines)))


def test_an_inbox_item_that_nests_without_end_is_damage():
    start = '[0,["CallAnswered","a","b",[],{"verdict":"approved","arguments":'
    assert "is damaged" in str(read("inbox", start + '{"a":' * 100_000))


def test_records_that_nest_without_end_are_damage():
    assert "is damaged" in str(read("records", '[0,["RunBegan",0.0,' + '{"a":' * 100_000))


def test_an_mcp_reply_of_too_many_values_fails_its_own_call():
    large, small = ({"jsonrpc": "2.0", "result": {"a": [0] * n}, "id": n} for n in (500_001, 1))
    lines = "\n" * 60_000 + f"{json.dumps(large)}\n{json.dumps(small)}\n"
    refused, answered = read("mcp_lines", lines, 2**16)
    assert (refused.id, answered.result) == (500_001, {"a": [0]})
    assert "more than 500000 JSON values" in refused.error.message


def test_each_block_of_data_in_an_mcp_text_becomes_its_note():
    blocks = [{"type": "audio", "data": f"AA{n:02}", "mimeType": "audio/x"} for n in range(50)]
    text = json.dumps([block["data"] for block in blocks])
    result = {"content": [{"type": "text", "text": text}], "structuredContent": {"a": blocks}}
    assert json.loads(read("mcp_content", result)) == ["[audio not shown: audio/x, 3 bytes]"] * 50
