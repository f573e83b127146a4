"""Regression inputs that can make a parser take super-linear time. Every run tries them."""

from tests.fuzz.inputs import Input
from tests.fuzz.samples import piece
from tests.support.provider import delta, sse


def _whole(*parts):
    return Input(parts, chunk=2**22)


_TEXT = "a" * 100
_DETAIL = {"type": "reasoning.text", "text": _TEXT * 10}
_SAYING = {"type": "response.output_text.delta", "output_index": 0, "delta": "a"}
_DONE = {"type": "response.output_item.done", "output_index": 0}
_ASKED = '[{"role":"assistant","content":"","tool_calls":['
_CALL = '{"id":"§","name":"","arguments":{}},'
_LAST_CALL = '{"id":"","name":"","arguments":{}}]}'
_ANSWER = ',{"role":"tool","content":"","name":"","call_id":"§"'
_PICTURE = ',"attachments":[{"data":"R0lGODlhAQABAAAAACw=","media_type":"image/gif"}]'
_SKILL = "---\nname: a\ndescription: b\n"
_THREAD = '{"threadId":"t","runId":"r","messages":['
_USER = '{"id":"u","role":"user","content":"a"}'
_SOURCE = '"source":{"type":"data","value":"R0lGODlhAQABAAAAACw=","mimeType":"image/gif"}'
_TOOL = '{"input":"a","tools":[{"type":"function","name":"a","parameters":{"properties":{'

KNOWN = {
    "responses_body": [
        _whole('{"input":[', '{"role":"assistant","content":"a"},', _USER + "]}"),
        _whole('{"input":[', '{"type":"mcp_call","name":"a","arguments":"{"},', _USER + "]}"),
        _whole('{"input":[', '{"type":"function_call_output","call_id":"§"},', _USER + "]}"),
        _whole(_TOOL, '"§":{},', '"a":{}}}}]}'),
    ],
    "chat_body": [
        _whole('{"messages":[', '{"role":"tool","content":"","tool_call_id":"§"},', _USER + "]}"),
        _whole('{"messages":[{', '"contents§":1,', '"role":"user","content":"a"}]}'),
        _whole('{"messages":[],"stream_options":{"a":[', "[[[]]],", "0]}}"),
    ],
    "ag_ui_body": [
        _whole(_THREAD, _USER + ",", _USER + "]}"),
        _whole(
            _THREAD + '{"id":"u","role":"user","content":[',
            '{"type":"image",' + _SOURCE + "},",
            '{"type":""}]}]}',
        ),
    ],
    "chat_reply": [
        Input(("", sse(piece(arguments="a")), "")),
        Input((sse(piece(name="f", arguments="[")), sse(piece(name="f", arguments="{},{}")), "")),
        Input(("", sse(delta(reasoning_details=[_DETAIL])), "")),
        Input(("\ufeff", " ", "data: [DONE]"), chunk=7),
    ],
    "responses_reply": [
        Input(("", sse(_SAYING), "", sse(_DONE | {"item": {"type": "message"}}), "")),
        Input(("", sse(_DONE | {"item": {"k§": 1}}), "")),
    ],
    "thinking": [Input(("", "\n", "Hi"), chunk=7), _whole("", "<think></think>", "Hi")],
    "error_body": [Input(("", "<title", ""))],
    "calls_in_text": [Input(("", f"<|channel|>a to={_TEXT * 3}", ""))],
    "text_protocol": [
        Input(("", "\n", "Hi"), chunk=7),
        Input(('{"action":"finish","arguments":{"answer":"\\uX', "a", ""), chunk=7),
    ],
    "typed_answer": [Input(("Here:\n```json", "\n", "")), Input(("So ```", " \n", "{}"))],
    "schema": [
        Input(('{"anyOf":[', '{"properties":{"a":{"const":§}}},', "{}]}")),
        Input(
            (
                '{"$defs":{"a":{"properties":{',
                '"p§":{},',
                '"":{}}}},"anyOf":[',
                '{"$ref":"#/$defs/a"},',
                "{}]}",
            )
        ),
    ],
    "history": [
        Input((_ASKED, _CALL.replace("§", "x"), "", _CALL, _LAST_CALL, _ANSWER + "}", "]"))
    ],
    "compaction": [
        Input(
            (
                '[{"role":"user","content":"Hi"},' + _ASKED[1:],
                _CALL,
                _LAST_CALL,
                _ANSWER + _PICTURE + "}",
                "]",
            )
        )
    ],
    "skill": [
        Input((_SKILL + "allowed-tools: ", "a(", "\n---\n")),
        Input((_SKILL + "x: &a ", "a ", "\nallowed-tools: [", "*a,", "]\n---\n")),
        Input((_SKILL + "x: ", "[", "\n---\n")),
    ],
    "routing": [Input(("a", "\u0301", "", "\u0316", "")), Input(("", "\ufdfa", ""))],
    "template": [Input(("{a}", "}}", ""))],
    "mcp_lines": [Input(("", "\n", ""))],
    "mcp_content": [
        Input(
            (
                '{"content":[{"type":"text","text":"',
                '\\"a',
                '"}],"structuredContent":{"a":[',
                '{"type":"audio","data":"a§","mimeType":""},',
                "0]}}",
            )
        )
    ],
}
