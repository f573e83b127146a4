"""The servers behind the `serve` command. Their interface is the protocol in `docs/serve.md`.

Start reading at `_service.py`. Its `Service` opens the agent, writes the output and handles
shutdown, and has a subclass for each protocol. `cli/_serve.py` chooses between them:

- `_json_lines.py` speaks the JSON lines protocol. `_protocol.py` defines the messages, `_codec.py`
  converts them to and from bytes, `_request.py` turns a request into a call of the agent,
  `_operations.py` answers the lines that act on stored runs, and `_client_tools.py` handles the
  tools that the client runs.
- `_mcp.py` offers the agent as an MCP tool. It is the shorter example of a protocol on top of
  `Agent.handle`.

`Service` is tied to standard input and output, through `_stdio.py`. `_protocol.py` and `_codec.py`
do no I/O. This file imports nothing, so that a protocol's libraries load only when it is used.
"""
