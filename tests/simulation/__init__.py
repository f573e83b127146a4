"""Runs generated requests on a virtual clock, and checks the runtime's guarantees on each.

Most faults in the runtime need a coincidence, such as a cancellation that arrives just as a budget
runs out. Nobody can write a test for every coincidence, so this package generates them. It runs the
real `Agent` with simulated models, tools, skill handlers and policies (the *actors*), which choose
at random what to do. The clock is virtual and Trio's scheduler is seeded, so a case takes
milliseconds and plays the same way every time.

There are five simulations. `test_simulation.py` has a test for each, and `hunt.SIMULATIONS` lists
them under these keys:

- "requests" (`play.py`): requests without a store, with nesting, limits, cancellation, and models
  and tools that fail.
- "lives" (`stored/`): one stored run that passes through crashes, pauses and store failures.
- "accounts" (`stored/`): the same, with tight accounts for which another process competes.
- "windows" (`windows/`): long requests in small context windows.
- "conversations" (`conversations/`): the turns of a conversation in several processes at once, with
  waits, answers, sent messages, hooks, deploys and watchers.

**The oracle.** The runtime cannot be trusted to report its own faults, so the actors keep an
independent record of what really ran and what the provider billed. The checks compare that record
with the documented rules and with what the runtime reports. Where a race allows several outcomes, a
check accepts any of them. The subpackages list their own checks. For "requests":

- `check_steps.py`: no step starts too late, too deep, unapproved or after a cancellation. Work
  ends within the grace period, and nothing is refused or cancelled without a reason.
- `check_turns.py`: model calls keep to the limits on turns, retries, tokens and cost, even if the
  model makes a token of every byte.
- `check_results.py`: the stop reason, usage, transcript and events describe what happened, and no
  work outlives its request.
- `recording.py`: after each record, the stored form of the records rebuilds the live state.

To read the code, start with `cases.py` and `play.py`. The record is in `oracle.py`, the shared
state of a case in `world.py`, and the actors in `agents.py`, `models.py` and `tools.py`.

**What is left out.** There are no real threads, processes, files or network. Thread and process
tools, MCP, the HTTP models, PostgreSQL, the fleet, `aio` and `sync` are tested elsewhere.

**Replaying a failure.** A failure prints the first broken check, then its `Case`, then a trace in
which each line starts with the virtual time and `FAULT:` marks a broken check. Paste the case into
a script, and run that from the top of the checkout:

    from tests.simulation.cases import Case
    from tests.simulation.hunt import SIMULATIONS
    from tests.simulation.play import trace_of

    player, _ = SIMULATIONS["requests"]  # or any other of the keys
    world = player(Case(seed=b"12345678", size=8, features=("nesting", "cancels")))
    print(*trace_of(world), sep="\\n")

The player raises `Violation` until the fault is fixed. A case depends on the order of the random
draws, so adding or moving a draw changes what every seed means.

**Testing the simulation.** `mutation_check.py` breaks each of the runtime's checks in turn, and
fails unless a simulation notices. When you add or move a check in the runtime, add or move its
entry in `mutations.py`.
"""
