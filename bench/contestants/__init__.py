"""Adapters that do the benchmarks' work through each runtime's own API.

`bench.worker` imports one adapter in that runtime's process. An adapter defines `LOOP`, which says
how its coroutines run (see `bench.worker.loops`), and some of these async context managers:

`scripted(calls, wait)`
    Yields a function that makes one request. An in-process model calls `add` in each of `calls`
    turns, awaits `wait` if it is given, and answers with the last result.
`over_http(url)`
    Yields a `Client`, which sends prompts through the runtime's real HTTP client, and gives each
    answer whole or as it is streamed.
`with_limits(hazard, url)`
    Yields an `Ask` function for an agent that has the hazard's tool and the runtime's best limits.
`capped(url, cap)`
    Yields a `Capped`, whose requests share a cap of that many dollars.
`stored(path, calls)`
    Yields a `Stored`, which makes the request of `scripted` and commits each step to SQLite.
`durable(trial, folder, url, pay)`
    Yields a `Durable`: an agent that has the tool `pay` and saves its run in the folder. It uses
    only the runtime's own features, and adds no counters or locks.

`stored` and `durable` are in separate modules, because they need extra packages.
"""
