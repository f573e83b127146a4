"""What all records have in common."""

from msgspec import Struct

from ..state import RunState, TreeState


class Change(Struct, frozen=True, tag=True, array_like=True, omit_defaults=True, gc=False):
    """One thing that happened to a run.

    Applying it reads nothing but the record and the state, so it gives the same result every time.
    It leaves a state that the loop can go on from, because the records may break off after any one.

    Stores hold a record as its class's name and then its fields in order. Neither may change
    without a migration, except by a new last field that has a default.
    """

    def apply(self, run: RunState, tree: TreeState) -> None:
        raise NotImplementedError
