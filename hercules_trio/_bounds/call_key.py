"""Gives each call a name that is the same whenever the call is made again."""

from msgspec import Struct


class CallKey(Struct, eq=False, gc=False):
    """`path` starts with the request's random key, so no two requests share one."""

    path: str
    # How often the call has called each tool itself.
    _made: dict[str, int] | None = None

    def next_below(self, tool: str) -> "CallKey":
        """The key of a call that this one makes with `ctx.call_tool`."""
        made = self._made = self._made or {}
        made[tool] = made.get(tool, 0) + 1
        return CallKey(f"{self.path}\n{tool}\n{made[tool]}")

    def text(self) -> str:
        """A UUID, since some services take nothing else."""
        import uuid

        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.path))
