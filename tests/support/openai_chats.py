"""Messages, calls and steps for the tests of pauses with OpenAI's client."""

from hercules_trio.testing import call

WEATHER = {"type": "function", "function": {"name": "weather"}}
FLAT_WEATHER = {"type": "function", "name": "weather"}
SIZE = call("ask_user", question="Which size?")
LOOKUP = call("lookup", order=7)
REFUND = call("refund", order=7, euros=60)


def transcript(request):
    return " | ".join(message.content for message in request.messages)


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def chat(client, *messages, **given):
    completion = client.chat.completions.create(model="agent", messages=list(messages), **given)
    return completion.choices[0].message


def result_for(message, content):
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": content}


def approve(server):
    [run] = [it for it in server.runs() if it.pending]
    decided = {"type": "mcp_approval_response", "approve": True}
    decided["approval_request_id"] = run.pending[0].id
    server.openai("oncall").responses.create(input=[decided], previous_response_id=run.run_id)
