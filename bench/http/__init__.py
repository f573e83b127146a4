"""Real HTTP servers and their clients, for the `http` section.

`servers` starts a server, `protocols` writes requests and reads replies, and `load` sends them. The
load, the server and the model server each have a process of their own.
"""
