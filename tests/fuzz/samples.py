"""Sample inputs that cover most of each parser's grammar. The first of each group is valid."""

import json
from pathlib import Path

from tests.support.provider import (
    anthropic_message,
    anthropic_stream,
    completion,
    delta,
    sse,
    tool_call,
)
from tests.support.workbooks import workbook

ARGUMENTS = '{"order": "12", "tree": {"n": "1", "kids": [{"n": 2.0, "kids": []}]}, "note": null}'
_NODE = {"n": {"type": "integer"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "order": {"type": "integer"},
        "note": {"type": "string", "enum": ["a", "b"]},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["order"],
    "$defs": {"tree": {"oneOf": [{"properties": _NODE}, {"allOf": [{"properties": _NODE}]}]}},
}
_BRANCHES = [{"properties": {"order": {"const": 1}}, "required": ["order"]}, {"$ref": "#/$defs/a"}]
_UNION = {"anyOf": _BRANCHES, "$defs": {"a": {"properties": {"note": {"items": [{}, False]}}}}}
SCHEMAS = json.dumps(SCHEMA), json.dumps(_UNION, indent=0)
TO_REPAIR = (
    f"functions.Ship:0\n{ARGUMENTS}",
    'ship\n{"order": 1, "order": 1, "note": "a\nb"} {"order": 1, "note": "a\nb"}',
    f"ship\n{json.dumps(json.dumps({'tree': json.dumps({'kids': [{'n': 'True'}]})}))}",
)


def piece(**function):
    return delta(tool_calls=[{"index": 0, "id": "c1", "function": function}])


_DETAIL = {"type": "reasoning.text", "index": 0, "text": "hm"}
_CHAT_EVENTS = (
    delta(content="<think>a</think> Hi", reasoning="so", reasoning_details=[_DETAIL]),
    *(piece(name="ship", arguments=text) for text in ('{"a": [', "{}", "]}")),
    delta("stop") | {"usage": {"prompt_tokens": 1, "completion_tokens": 2}},
    "[DONE]",
)
CHAT = (
    json.dumps(completion([{"type": "text", "text": "Hi"}], tool_call("ship", {"order": 1}))),
    f": hello\n\nevent: ping\r\ndata: x\r\n\r\n{sse(*_CHAT_EVENTS)}",
    "\ufeff" + sse(*_CHAT_EVENTS).replace("\n\n", "\n"),
)
MESSAGES = (
    json.dumps(anthropic_message("Hi", {"type": "tool_use", "name": "ship", "input": {"a": [1]}})),
    anthropic_stream(["Hi"], {}),
)
_SAID = {"type": "message", "phase": "final_answer", "content": [{"type": "text", "text": "Hi"}]}
_CALLED = {"type": "function_call", "call_id": "c1", "name": "ship", "arguments": "{}"}
_THOUGHT = {"type": "reasoning", "encrypted_content": "x", "summary": [{"text": "hm"}]}
_RESPONSE = {"output": [_THOUGHT, _SAID, _CALLED], "usage": {"input_tokens": 1}}
RESPONSES = (
    json.dumps(_RESPONSE),
    sse(
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "message"}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "H"},
        {"type": "response.output_item.done", "output_index": 0, "item": _SAID},
        {"type": "response.function_call_arguments.delta", "item_id": "c1", "delta": "{"},
        {"type": "response.completed", "response": _RESPONSE},
    ),
)
THINKING = " <think>a</think>\n<thought>b</thought> Hi", 'So `a` "b".\n</think>\nHi'
ERRORS = (
    '<html><title lang="en">Bad gateway</title></html>',
    '{"error": {"message": "model x: try again in 1m2.5s, data:;base64,AAAA", "code": 429}}',
    "Unknown max_tokens 4096: maximum context length is 8,192. Your request has 5000 input tokens",
)

_CALL = '{"name": "ship", "arguments": {"order": 12, "to": ["a\\n"]}}'
CALLS = (
    f"Sure.\n```py\nx\n```\n<tool_call>\n{_CALL}\n</tool_call><|im_end|>\n",
    "<tool_call>\n<function=ship>\n<parameter=order>\n12\n</parameter>\n</function>\n</tool_call>",
    "<function=ship><parameter=a>1</parameter></function> <function=ship>{}</function>",
    "<|start|>assistant<|channel|>commentary to=ship <|constrain|>json<|message|>{}<|call|>",
    '[TOOL_CALLS]ship[ARGS]{"order": 12}[TOOL_CALLS]ship[ARGS]{}',
    f"```json\n[{_CALL}, {_CALL}]\n```",
    "[ship(order=-12, to=['a', \"b\", '''c'''], how={'x': true}), ship()]",
)
ACTIONS = (
    '{"action": "finish", "arguments": {"answer": "Hi \\u00e9\\ud83d\\ude00\\n"}}',
    'So {"a": 1} then:\n```json\n[ {"action": "ship", "arguments": {"order": 12}}]\n``` Done.',
    ' Well {"action": "finish", "arguments": {"answer": "cut',
)
ANSWERS = 'Here [1]:\n```json\n{"a": [1, "}\\""]}\n```\n', 'It is {a: [true, "x"]} [so].'

_PICTURE = "R0lGODlhAQABAAAAACw="
_ATTACHED = [{"data": _PICTURE, "media_type": "image/gif"}]
_OURS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "a", "arguments": {}}]},
    {"role": "tool", "content": "x", "call_id": "1", "name": "a", "attachments": _ATTACHED},
    {"role": "assistant", "content": "Done"},
]
_THEIRS = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
    {"role": "assistant", "tool_calls": [tool_call("a", {"b": 1})]},
    {"role": "tool", "content": "x", "tool_call_id": "c1"},
]


def _one_to_a_line(items):
    return "[\n" + ",\n".join(map(json.dumps, items)) + "]"


HISTORIES = f'{{"version": 2, "messages": {_one_to_a_line(_OURS)}}}', _one_to_a_line(_THEIRS)
RECORDS = (Path(__file__).with_name("records.jsonl").read_text(),)
INBOXES = (
    '[0,["MessageArrived","And on Monday?"]]\n'
    '[0,["CallAnswered","ab12","call_1",["calculator"],{"verdict":"answered","answer":"2"},true]]\n'
    '[0,["Blocked","not that",true]]',
    '[0,["CallAnswered","ab12","gone",["helper","ask"],{"verdict":"denied","reason":"no"},true]]',
    '[0,["CallAnswered","ab12","gone",[],{"verdict":"approved","arguments":{"a":[[1]]}},true]]',
)

SKILLS = (
    "---\nname: a\ndescription: Use if: asked\n  twice\nallowed-tools: Bash(git add:*) b\n---\nGo",
    "---\nname: &n a\ndescription: >\n  Hi\nmetadata:\n  triggers: [*n, 'b c']\n"
    '  max_tool_calls: "3"\n---\n',
)
REQUESTS = "Good morning, you!", "Un cafe\u0301\u0316 \ufdfa 今天天气 \uff76\uff9e"
JSONC = ('// a\n{"a": [1, "//\\"", /* b\n */ ], "c": {},\n}',)
VARIABLES = ("a ${workspaceFolder}${/}${env:NOT_SET_HERE:-${userHome}} $b {c}",)
TABLES = 'Title\n\nid,text,size (S|M)\n1,"a ""b""\nc",S\n2,d,M\n', "id; Text\n1; a\n"
TEMPLATES = ('Classify {text} as {{kind}}: {"a": {"b": { size }}}',)
SERVED = (
    '{"id": 1, "input": "Hi \\ud83d", "options": {"max_tool_calls": 1}}\r\n',
    json.dumps({"id": "a", "input": "Hi", "history": _OURS, "attachments": _ATTACHED}) + "\n",
    '\ufeff{"type": "cancel", "id": 1}\n\n{"id": 2, "promt": [{}]}\n',
)
_IMAGE = {"type": "image", "data": _PICTURE, "mimeType": "image/gif"}
_RESULT = {
    "content": [{"type": "text", "text": json.dumps(_IMAGE)}, _IMAGE],
    "structuredContent": {"a": [_IMAGE, {"uri": "a:b", "blob": "AAAA" * 20}]},
}
MCP_RESULTS = (json.dumps(_RESULT),)
MCP_LINES = ('Ready\n{"jsonrpc": "2.0", "id": 1, "result": {"a": ["\\ud83d"]}}\n{"jsonrpc": 1}\n',)
FILES = (
    "a,b\r\nCaf\xc3\xa9,1\r\n",
    "a,b\r\nCaf\xe9,\xa31\r\n",
    "\xff\xfea\0b\0 \0",
    "GIF89a\1\0\1\0\0\0\0,",
    "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    "2 0 obj<</Type/Pages/Kids[3 0 R ]/Count 1>>endobj\n3 0 obj<</Type/Page>>endobj\n"
    "trailer<</Root 1 0 R>>\nstartxref\n0\n%%EOF",
)
URLS = "postgresql://me:x@[::1]:5432,b:1/db?host=a&x=1", "host=a dbname=b password=c"
MARKDOWN = (
    "# A\n\n1. *a* **b** __c__ `d` \\* [e](f) <g> ~~h~~\n   - i\n\n> j\n\n```py\nk\n```\n",
    "| a | b |\n|---|--:|\n| 2*3*4 | d |\n",
)

_DATA = f"data:image/gif;base64,{_PICTURE}"
_FUNCTION = {"name": "ship", "description": "Send it.", "parameters": SCHEMA}
_CALLED = {"id": "c", "type": "function", "function": {"name": "ship", "arguments": ARGUMENTS}}
_FORMAT = {"type": "json_schema", "name": "a", "schema": _UNION}
_SETTINGS = {"stream": True, "top_p": 1, "metadata": {"a": "b"}, "limits": {"max_tool_calls": 2}}
_ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_image", "image_url": _DATA}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    {"type": "mcp_call", "name": "find", "arguments": "{}", "output": "b", "error": None},
    {"type": "function_call", "call_id": "c", **_CALLED["function"]},
    {"type": "function_call_output", "call_id": "c", "output": "sent"},
    {"type": "mcp_approval_response", "approval_request_id": "d", "approve": False, "reason": "e"},
]
RESPONSES_BODIES = (
    json.dumps(
        {"input": _ITEMS, "tools": [{"type": "function", **_FUNCTION}], "text": {"format": _FORMAT}}
        | _SETTINGS
    ),
    json.dumps({"input": [{"type": "item_reference", "id": f"msg_f{'0' * 40}-1_0"}, _ITEMS[1]]}),
    json.dumps(
        {
            "input": "Hi",
            "conversation": {"id": "c"},
            "reasoning": {"effort": None},
            "include": ["a"],
        }
        | {"tool_choice": "none", "max_tool_calls": 1, "max_output_tokens": 9, "instructions": "a"}
    ),
)
_SAID = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _DATA}}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALLED]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "sent"}]},
]
CHAT_BODIES = (
    json.dumps(
        {"messages": _SAID, "tools": [{"type": "function", "function": _FUNCTION}], "stop": []}
        | {"response_format": {"type": "json_schema", "json_schema": _FORMAT}, **_SETTINGS}
    ),
    json.dumps({"messages": [_ITEMS[0], {"role": "user", "content": "Hi"}], "max_tokens": 9}),
)
_SOURCE = {"type": "data", "value": _PICTURE, "mimeType": "image/gif"}
_THREAD = [
    {"id": "1", **_ITEMS[0]},
    {"id": "2", "role": "assistant", "toolCalls": [_CALLED]},
    {"id": "resp_f:0", "role": "tool", "toolCallId": "c", "content": "sent", "error": "late"},
    {"id": "4", "role": "user", "content": [{"type": "image", "source": _SOURCE}, {"type": "a"}]},
]
_IDS = {"threadId": "t", "runId": "r"}
AG_UI_BODIES = (
    json.dumps(
        {"messages": _THREAD, "tools": [_FUNCTION], "context": [{"description": "a", "value": "b"}]}
        | {"state": {"a": [1]}, "forwardedProps": {"outputSchema": _UNION, "limits": {}}, **_IDS}
    ),
    json.dumps(
        {"messages": _THREAD[3:], "resume": [{"interruptId": "a", "status": "resolved"}], **_IDS}
    ),
)

WORKBOOK = workbook([["text"]])
SHEETS = [
    '<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData>'
    '<row r="1"><c r="A1" t="s"><v>0</v></c><c t="inlineStr"><is><t>id</t></is></c></row>'
    '<row r="2" hidden="1"><c r="A2"><f>1+1</f><v>2.5</v></c><c t="d"><v>2026-03-04</v></c></row>'
    '<row><c r="B3" t="b"><v>1</v></c></row></sheetData>'
    '<mergeCells><mergeCell ref="A2:A3"/></mergeCells></worksheet>'
]
NUMBER_FORMATS = [
    '_-* #,##0.00\\ "x"_-;[Red]\\(0.0#,,%\\);"-"??;@',
    "[<=999]000-00;[$-409]yyyy-mm-dd h:mm:ss AM/PM",
    "[h]:mm;0.0E+00;# ?/?",
]
