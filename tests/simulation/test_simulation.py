"""Runs the five simulations. The package's docstring explains them and how to replay a failure.

Each simulation's test also asserts that its cases reached the situations that it is meant to cover,
so that a change cannot make the cases trivial without anyone noticing.

`SIMULATION_CASES` sets how many cases each simulation plays. `SIMULATION_SEED` selects other cases
for every simulation except "requests", whose cases come from Hypothesis.
"""

import os
from collections import Counter
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hercules_trio import StopReason
from tests.simulation.cases import FEATURES, SIZES, Case, plain_cases
from tests.simulation.conversations.client import play_conversation
from tests.simulation.conversations.world import CONVERSATION_FEATURES
from tests.simulation.hunt import SIMULATIONS
from tests.simulation.play import play, trace_of
from tests.simulation.stored.client import STORE_FAULTS, play_accounts, play_stored
from tests.simulation.stored.world import ACCOUNT_FEATURES, STORED_FEATURES
from tests.simulation.windows.play import WINDOW_FEATURES, play_windows

CASES = int(os.environ.get("SIMULATION_CASES", "400"))
# A stored run passes through several processes, and takes as long as two or three requests.
STORED_CASES = int(os.environ.get("SIMULATION_CASES", "200"))
ACCOUNT_CASES = int(os.environ.get("SIMULATION_CASES", "100"))
WINDOW_CASES = int(os.environ.get("SIMULATION_CASES", "60"))
CONVERSATION_CASES = int(os.environ.get("SIMULATION_CASES", "150"))
SEED = int(os.environ.get("SIMULATION_SEED", "0"))
STORED_ONLY = {"paused", "store_error", "account_exhausted", "queued", "blocked"}


def _features(switches):
    bits = int.from_bytes(switches)
    return tuple(name for position, name in enumerate(FEATURES) if bits >> position & 1)


def _bytes(count):
    return st.binary(min_size=count, max_size=count)


cases = st.builds(
    Case, _bytes(8), st.sampled_from(SIZES), _bytes(len(FEATURES) // 8 + 1).map(_features)
)


def test_every_promise_holds():
    reasons = Counter()

    @settings(max_examples=CASES)
    @given(cases)
    def check(case):
        reasons["cases"] += 1
        reasons.update(result.stop_reason for result in play(case).results)

    check()
    print(dict(reasons))
    # The cases must reach every stop reason that is possible without a store.
    assert set(reasons) == {"cases", *get_args(StopReason)} - STORED_ONLY


def test_every_promise_holds_over_all_the_lives_of_a_stored_run():
    reached = Counter()
    for case in plain_cases(STORED_FEATURES, STORED_CASES, SEED):
        reached["cases"] += 1
        reached += play_stored(case).reached
    print(dict(reached))
    disruptions = {"crash", "crash loop", "outer scope", "closing", "store.cancel", *STORE_FAULTS}
    recoveries = {"approved call", "repeated call", "resumed sub-agent", "expiry", "mistake"}
    assert set(reached) >= disruptions | recoveries | {"paused", "store_error"}


def test_no_account_is_overshot_over_all_the_lives_of_a_stored_run():
    reached = Counter()
    for case in plain_cases(ACCOUNT_FEATURES, ACCOUNT_CASES, SEED):
        reached["cases"] += 1
        reached += play_accounts(case).reached
    print(dict(reached))
    shortages = {"refused by an account", "cut off by an account", "wait for room", "dropped reply"}
    remedies = {"higher cap", "new period", "resumed sub-agent"}
    disruptions = {"crash", "paused", "cancelled", "store_error", "turn in mid-call", "neighbour"}
    assert set(reached) >= shortages | remedies | disruptions


def test_every_view_fits_a_small_window_and_nothing_is_lost():
    reached = Counter()
    for case in plain_cases(WINDOW_FEATURES, WINDOW_CASES, SEED):
        reached["cases"] += 1
        reached += play_windows(case).reached
    print(dict(reached))
    ways = {"summarize", "trim", "overflow", "after", "in a sub-agent", "summary by a fallback"}
    disruptions = {
        "crash in a summary",
        "not affordable",
        "out of time",
        "summary hangs",
        "too big",
    }
    assert set(reached) >= ways | disruptions | {"answered", "timeout", "account_exhausted"}


def test_every_promise_holds_over_the_turns_of_a_conversation():
    reached = Counter()
    for case in plain_cases(CONVERSATION_FEATURES, CONVERSATION_CASES, SEED):
        reached["cases"] += 1
        reached += play_conversation(case).reached
    print(dict(reached))
    waits = {"wait", "wait in a sub-agent", "sequential call after a wait", "repeated call"}
    answers = {
        "late answer",
        "answer before the tool has returned",
        "answer during the rest of the round",
        "answer just before the pause is saved",
        "answer twice",
        "answer twice in the inbox",
        "answer after a crash",
        "answer for a dead owner",
    }
    messages = {
        "message during a run",
        "message during the final reply",
        "message during the ending's transaction",
        "message during a pause",
        "message during an interruption",
        "message with no turn left",
        "refused message",
    }
    hooks = {
        situation.format(name)
        for name in ("on_input", "on_observation", "on_reply")
        for situation in ("{} masks", "{} denies", "{} raises", "slow {}")
    }
    deploys = {"drain", "cut off by a short drain", "request to a drained process", "resume_all"}
    turns = {
        "turn refused while running",
        "turn refused while paused",
        "turn after an interruption",
        "turn after an expired pause",
        "race for a turn",
    }
    watches = {"reconnection", "reconnection in mid-text", "withdrawal of text that was seen"}
    stops = {"crash", "answered", "paused", "queued", "blocked", "timeout", "model_error"}
    assert set(reached) >= waits | answers | messages | hooks | deploys | turns | watches | stops


@pytest.mark.parametrize("simulation", SIMULATIONS)
def test_a_case_plays_the_same_every_time(simulation):
    player, features = SIMULATIONS[simulation]
    for case in plain_cases(features, 15, seed=1):
        assert trace_of(player(case)) == trace_of(player(case)) != []
