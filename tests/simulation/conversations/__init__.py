"""The "conversations" simulation: the turns of one conversation, served by several processes.

Two or three simulated processes are up at once, each with its own agents and its own `Store` on one
SQLite database in memory. Any of them may crash at any record, or be drained and replaced. Clients
take turns, race for the next one, send messages, answer waiting calls and watch, and each of their
calls goes to whichever process the dice pick.

It checks that:

- no accepted message or answer is lost or read twice, and no refused one is read;
- a message that was accepted before a model call's start was saved is in that call's prompt, and
  one that comes during the final reply earns another turn if the limits allow;
- a tool that waited never runs again, no sequential call overtakes it, and no run is left paused
  for a call that has been answered;
- the conversation never forks, and a new turn cancels only an interrupted or expired one;
- text that a hook removes is in no record, inbox item, draft, event, result or model request;
- after `drain` nothing starts and, given enough seconds, nothing is cut off, and `resume_all` takes
  up exactly the runs that were cut off;
- the limits on iterations, calls, tokens and time hold, and the stored result is the caller's;
- a watcher that reconnects at any `seq` sees what an unbroken one sees, in increasing order.

It leaves out a store that fails, an owner that freezes and is wrongly taken for dead, limits on
cost, accounts, skills, attachments and `delete`.

Start reading at `client.py`, which plays a case. `actors.py` has the models, tools and hooks,
`processes.py` the processes and `disk.py` the store. `world.py` records what really happened, and
the `check_*` modules compare the runtime with that record. To replay a failure, pass its `Case` to
`client.play_conversation`, as `tests/simulation/__init__.py` shows.
"""
