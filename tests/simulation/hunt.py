"""For the mutation check: stops at the first broken promise, without shrinking its case.

The cases come from a plain generator, so the verdict does not change with Hypothesis's version.
"""

import random
import sys
from pathlib import Path

import hercules_trio

from .cases import FEATURES, SIZES, Case
from .play import Violation, play


def main(folder, count, status_if_caught):
    if not Path(hercules_trio.__file__).resolve().is_relative_to(Path(folder).resolve()):
        raise SystemExit(f"the package came from {hercules_trio.__file__}, not from {folder}")
    dice = random.Random(0)
    for number in range(1, int(count) + 1):
        features = tuple(name for name in FEATURES if dice.random() < 0.6)
        try:
            play(Case(dice.randbytes(8), dice.choice(SIZES), features))
        except Violation as violation:
            print(f"case {number}: {str(violation).splitlines()[0]}")
            return int(status_if_caught)
    print(f"{count} cases")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
