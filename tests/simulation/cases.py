"""Defines a test case, and the seeded random choices that turn it into a scenario.

All the simulations use this module. A case is only a seed, a size and a set of features. The
actors make every other choice while the case plays, by drawing from its `Dice`. A case is therefore
cheap to generate, and Hypothesis can shrink it to the few features that a fault needs.

Durations are small multiples of 1/16 second, so that events often fall on the same instant.
"""

import random
from typing import NamedTuple

# The kinds of behaviour that a case of the "requests" simulation can switch on.
FEATURES = (
    "concurrent",
    "root",
    "history",
    "listeners",
    "nesting",
    "contexts",
    "other_nursery",
    "short_time",
    "wrap_up",
    "few_calls",
    "repeats",
    "tokens",
    "cost",
    "estimates",
    "model_faults",
    "bad_calls",
    "tool_faults",
    "overruns",
    "clean_up",
    "policies",
    "skills",
    "ceilings",
    "typed",
    "cancels",
)

SIZES = (4, 8, 16, 28)
# The `grace_seconds` of the simulated agents.
GRACE = 1 / 8
DELAYS = (0, 0, 0, 0.25, 0.5, 0.5, 15 / 16, 1, 1, 2)

# For each limit: the feature that switches it on (`None` for always), and the values to pick from.
_LIMITS = {
    "max_iterations": (None, (0, 1, 2, 2, 3, 4, 6)),
    "timeout_seconds": ("short_time", (0.5, 1, 1, 2, 2, 3, 4, 8)),
    "max_recursion_depth": ("nesting", (0, 1, 1, 2, 3)),
    "max_tool_calls": ("few_calls", (0, 1, 2, 3, 4, 5, 6, 9)),
    "max_total_tokens": ("tokens", (0, 2500, 3000, 4000, 5000, 7000, 10_000, 20_000, 10**5)),
    "max_cost_usd": ("cost", (0, 3, 4, 6, 8, 12, 18, 24, 60, 300)),
    "max_repeated_calls": ("repeats", (0, 1, 2, 2, 2, 2, 3, 3)),
    "wrap_up_seconds": ("wrap_up", (0.25, 0.5, 1, 1, 100)),
}


class Case(NamedTuple):
    seed: bytes
    # How often the scenario may grow. After that, models answer and tools start no nested work.
    size: int
    features: tuple[str, ...]


def plain_cases(features, count, seed=0):
    """Generate cases without Hypothesis, so that they do not change with its version."""
    dice = random.Random(seed)
    for _ in range(count):
        chosen = tuple(name for name in features if dice.random() < 0.6)
        yield Case(dice.randbytes(8), dice.choice(SIZES), chosen)


class Dice:
    """The source of every random choice that the actors make in one case."""

    def __init__(self, case):
        self.random = random.Random(case.seed).random
        self.features = {None, *case.features}
        self.steps_left = case.size
        # The probabilities that work takes far too long, and that it blocks the event loop.
        self.slow_rate, self.overrun_rate = (
            self.pick((0.03, 0.03, 0.3)),
            self.pick((0.04, 0.04, 0.3)),
        )

    def pick(self, values):
        return values[int(self.random() * len(values))]

    def chance(self, probability, feature=None):
        """Return true with this probability, but never if the case lacks `feature`."""
        return feature in self.features and self.random() < probability

    def may_grow(self):
        """Use up one unit of the case's size, and return whether any was left."""
        self.steps_left -= 1
        return self.steps_left >= 0

    def delay(self):
        return 64 if self.chance(self.slow_rate, "short_time") else self.pick(DELAYS)

    def limits(self, probability):
        """Pick each limit with this probability. The keys are `BoundedExecutionOptions` fields."""
        return {
            name: self.pick(values)
            for name, (feature, values) in _LIMITS.items()
            if self.chance(probability, feature)
        }
