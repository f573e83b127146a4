"""One module for each runtime. Each is imported only in that runtime's own process.

`LOOP`
    How its coroutines are run.
`scripted(calls, wait)`
    Yields a request to an in-process model that asks for `add` in `calls` turns, and then answers
    with the last result. The model awaits `wait`, if there is one, before it answers.
`over_http(url, lanes)`
    Yields a request through its real client, for up to `lanes` callers at once.
`guarded(hazard, url)`
    Yields a way to ask an agent that has the hazard's tool, and the runtime's best defences.

A runtime whose runs can share a spending cap has, there or in a module of its own:

`capped(url, cap)`
    Yields a `Capped`: requests that may cost that many dollars between them.

A runtime that can save its runs has further modules, with `LOOP` and one of:

`stored(path, calls)`
    Yields a `Stored`: the request of `scripted`, with each step committed to that SQLite file.
`durable(trial, folder, url, pay)`
    Yields a `Durable`: an agent with the tool `pay` and the runtime's best means for the trial,
    which saves its run in that folder. It keeps no counts or locks of its own.
"""
