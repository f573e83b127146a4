"""Lists the five simulations, and plays one of them until a check fails.

    python -m tests.simulation.hunt FOLDER SIMULATION COUNT STATUS_IF_CAUGHT

`mutation_check.py` runs this against a mutated copy of the package in FOLDER. It only needs to know
whether any case fails, so the failing case is not shrunk.
"""

import sys
from pathlib import Path

import hercules_trio
from tests.simulation.cases import FEATURES, plain_cases
from tests.simulation.conversations.client import play_conversation
from tests.simulation.conversations.world import CONVERSATION_FEATURES
from tests.simulation.play import Violation, play
from tests.simulation.stored.client import play_accounts, play_stored
from tests.simulation.stored.world import ACCOUNT_FEATURES, STORED_FEATURES
from tests.simulation.windows.play import WINDOW_FEATURES, play_windows

# For each simulation: the function that plays a case, and the features that a case may have.
SIMULATIONS = {
    "requests": (play, FEATURES),
    "lives": (play_stored, STORED_FEATURES),
    "accounts": (play_accounts, ACCOUNT_FEATURES),
    "windows": (play_windows, WINDOW_FEATURES),
    "conversations": (play_conversation, CONVERSATION_FEATURES),
}


def main(folder, simulation, count, status_if_caught):
    if not Path(hercules_trio.__file__).resolve().is_relative_to(Path(folder).resolve()):
        raise SystemExit(f"the package came from {hercules_trio.__file__}, not from {folder}")
    player, features = SIMULATIONS[simulation]
    for number, case in enumerate(plain_cases(features, int(count)), start=1):
        try:
            player(case)
        except Violation as violation:
            print(f"case {number}: {str(violation).splitlines()[0]}")
            return int(status_if_caught)
    print(f"{count} cases")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
