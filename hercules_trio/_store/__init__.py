"""Saves runs to SQLite or PostgreSQL, so that they can pause for approval and survive a crash.

A run's state is the result of applying its records in order (`_run/records.py`). The store saves
those records as they are committed, and rebuilds the state by applying them again.
`_agent/stored.py` is the main caller. It loads a run, checks the request against it, claims the run
if it has not changed since it was loaded, and gives the journal a `StoreWriter`. A request without
a store needs none of this package. Only `postgres_url.py` is imported anyway, by `config/`.

A record travels to disk like this:

    Journal -> StoreWriter -> Lease -> DatabaseThread -> Database
    records    JSON lines     batches  transactions      SQL

These modules know what records mean:

- `store.py`: the public `Store`.
- `writer.py`: saves a request's records, and explains which saves the request waits for.
- `saved.py`: loads a run and rebuilds its state.
- `transcripts.py`: keeps recent conversations in memory, so that a turn need not load them again.
- `decisions.py`: applies a person's decisions, and explains how an approval survives a restart.
- `conversations.py`: finds what the next turn of a conversation continues.
- `inbox.py`: carries messages and answers to a run that another process owns.
- `watching.py`: follows a run, and gives its events.
- `details.py`: works out a run's steps, decisions and prompts, for a person to read.
- `encoding.py`: the stored format of records and attachments.

These modules treat records as bytes:

- `session.py`: an open store.
- `lease.py`: the `Lease` through which a request writes to its run.
- `polling.py`: tells watchers when a run has changed.
- `deletion.py`: stops and erases runs. `sqlite_scrub.py` then erases what SQLite leaves of them.
- `ownership.py`: the rules for who may claim a run, and for telling whether its owner is alive.
- `accounts.py`: reserves and settles the cost of model calls in accounts.
- `thread.py`: runs transactions in a thread, and detects a database that hangs.
- `reports.py`: carries that thread's reports back to the event loop.
- `database.py`: the interface that hides all SQL, and the meaning of a row.
- `sqlite*.py` and `postgres*.py`: the two implementations of that interface.
"""
