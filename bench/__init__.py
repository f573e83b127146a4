"""The benchmarks behind docs/benchmarks.md. Run them with `python -m bench`.

A *contestant* is a runtime that is measured: hercules-trio, a bare Trio loop, or a *peer* (another
agent runtime). Each contestant runs in its own process, because the peers need separate virtual
environments. The code is arranged as follows:

    sections/      one module for each benchmark; it sends jobs to contestants and builds tables
    worker/        the jobs, which run inside a contestant's process and check the work they time
    contestants/   adapters that do the same work through each runtime's own API
    http/          real HTTP servers and their clients, for the `http` section
    fleet/         real worker processes, PostgreSQL and Temporal, for the fleet benchmarks
    tools/         `python -m bench tools`, which scores a model's tool calls

`roster` lists the contestants and `processes` starts them. `report` holds the results, `terminal`
prints them, and `publish` writes them into the documentation.
"""
