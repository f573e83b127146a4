"""The limits of a run, as data, with their validation and the ways of combining them.

The same eight limits appear in three structs. `AgentConfig` has an agent's defaults,
`BoundedExecutionOptions` has optional overrides or a ceiling, and `Limits` has the values that
result for one run. `_agent/setup.py` combines them, and `_limits/` enforces them.
"""

from functools import lru_cache
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from .._util.errors import ConfigError

StopReason = Literal[
    "answered",
    "max_iterations",
    "timeout",
    "max_recursion_depth",
    "max_tool_calls",
    "max_total_tokens",
    "max_cost_usd",
    "repeated_calls",
    "cancelled",
    "model_error",
    "max_output_tokens",
    "paused",
    "store_error",
    "account_exhausted",
    "queued",
    "blocked",
]
"""Why a request ended. Later releases may add reasons."""

CompactionMode = Literal["summarize", "trim", "off"]

# The largest number that any setting accepts.
LARGEST = 10**15
# Each level of nesting uses Python stack, and adds a budget that every charge has to update.
_DEEPEST = 100
# To detect a cycle, each round is compared with at most this many rounds before it.
_LONGEST_CYCLE = 100

# The two limits that `AgentConfig` names differently.
CONFIG_NAMES = {
    "max_iterations": "max_tool_iterations",
    "timeout_seconds": "max_wall_clock_timeout_seconds",
}


class BoundedExecutionOptions(
    Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """Overrides for a request, a skill or a sub-agent. `None` means "not set here".

    A bad value raises `ConfigError`.

    Attributes:
        max_iterations: Rounds of tool calls, for this run alone.
        timeout_seconds: Running time, with retries and nested work, and without pauses.
        max_recursion_depth: Levels of nested agents and tools. The request is at depth 0.
        max_tool_calls: Tool calls, nested ones included.
        max_total_tokens: Input and output tokens, nested calls included.
        max_cost_usd: The cost of model calls, nested ones included. Every model needs prices.
        max_repeated_calls: Rounds in a row with the same calls and outputs.
        wrap_up_seconds: How long before the deadline tools stop, to leave time for an answer.
    """

    max_iterations: int | None = None
    timeout_seconds: float | None = None
    max_recursion_depth: int | None = None
    max_tool_calls: int | None = None
    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    max_repeated_calls: int | None = None
    wrap_up_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in settings_of(self).items():
            check_limit(name, value)


class AgentConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An agent's default limits, and how it treats its tools. Zero means zero, never unlimited.

    The first eight fields are the defaults for the limits of `BoundedExecutionOptions`. Two of them
    have different names here.

    Attributes:
        max_tool_iterations: The default for `max_iterations`.
        max_wall_clock_timeout_seconds: The default for `timeout_seconds`.
        max_tool_output_chars: A tool's output is cut in the middle if it is longer than this.
        expose_tool_errors: Show the model an unexpected exception's message, as well as its type.
        grace_seconds: How long stopped work gets to clean up.
        max_worker_processes: The size of the pool that process tools share.
        repair_calls: Repair a malformed tool call where only one reading is possible.
        max_cycle_rounds: The longest cycle of rounds that counts against `max_repeated_calls`.
        pause_timeout_seconds: How long a pending call can still be approved.
        compaction: What to do with older messages when the context window fills.
    """

    max_tool_iterations: int = 3
    max_wall_clock_timeout_seconds: float = 120.0
    max_recursion_depth: int = 2
    max_tool_calls: int = 32
    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    max_repeated_calls: int = 5
    wrap_up_seconds: float = 0.0

    max_tool_output_chars: int = 20_000
    expose_tool_errors: bool = False
    grace_seconds: float = 0.1
    max_worker_processes: int = 4
    repair_calls: bool = True
    max_cycle_rounds: int = 1
    pause_timeout_seconds: float = 7 * 24 * 3600.0
    compaction: CompactionMode = "summarize"

    def __post_init__(self) -> None:
        for name, value in asdict(limits_of(self)).items():
            if value is not None or name not in ("max_total_tokens", "max_cost_usd"):
                check_limit(name, value, CONFIG_NAMES.get(name))
        check_count("max_tool_output_chars", self.max_tool_output_chars, least=1)
        check_amount("grace_seconds", self.grace_seconds)
        check_amount("pause_timeout_seconds", self.pause_timeout_seconds, above_zero=True)
        check_count("max_worker_processes", self.max_worker_processes, least=1)
        check_count("max_cycle_rounds", self.max_cycle_rounds, least=1, most=_LONGEST_CYCLE)
        if self.compaction not in get_args(CompactionMode):
            raise ConfigError(
                f'compaction must be "summarize", "trim" or "off", not {self.compaction!r:.80}'
            )
        for name in ("expose_tool_errors", "repair_calls"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be true or false")


class Limits(Struct, frozen=True, gc=False):
    """The limits in force for one run, under the names of `BoundedExecutionOptions`."""

    max_iterations: int
    timeout_seconds: float
    max_recursion_depth: int
    max_tool_calls: int
    max_total_tokens: int | None
    max_cost_usd: float | None
    max_repeated_calls: int
    wrap_up_seconds: float


def settings_of(options: BoundedExecutionOptions) -> dict[str, Any]:
    """The limits that `options` sets."""
    return {name: value for name, value in asdict(options).items() if value is not None}


def limits_of(config: AgentConfig) -> Limits:
    """The default limits that `config` holds."""
    return Limits(*(getattr(config, CONFIG_NAMES.get(n, n)) for n in Limits.__struct_fields__))


@lru_cache(maxsize=256)
def overridden(limits: Limits, options: BoundedExecutionOptions | None) -> Limits:
    """`limits`, with every value that `options` sets put in its place."""
    return limits if options is None else replace(limits, **settings_of(options))


@lru_cache(maxsize=256)
def capped(limits: Limits, ceiling: BoundedExecutionOptions | None) -> Limits:
    """`limits`, with no value above the one that `ceiling` sets."""
    if ceiling is None:
        return limits
    lower = {
        name: most
        for name, most in settings_of(ceiling).items()
        if getattr(limits, name) is None or most < getattr(limits, name)
    }
    return replace(limits, **lower)


def lower_of(
    one: BoundedExecutionOptions | None, other: BoundedExecutionOptions | None
) -> BoundedExecutionOptions | None:
    """Options with every limit that either sets, at the lower value where both set it."""
    if one is None or other is None or one is other:
        return one or other
    lower = settings_of(one)
    for name, value in settings_of(other).items():
        lower[name] = min(value, lower.get(name, value))
    return BoundedExecutionOptions(**lower)


def check_count(name: str, value: object, least: int = 0, most: int = LARGEST) -> None:
    """Raise `ConfigError` unless the setting `name` is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}")
    if value > most:
        raise ConfigError(f"{name} must be at most {most}")


def check_amount(name: str, value: object, *, above_zero: bool = False) -> None:
    """Raise `ConfigError` unless the setting `name` is a finite number that is not negative."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= LARGEST
        or (above_zero and value == 0)
    ):
        least = "above zero" if above_zero else "0 or more"
        raise ConfigError(f"{name} must be a finite number, {least}, not {value!r}")


def check_limit(name: str, value: object, shown_as: str | None = None) -> None:
    """Validate the limit that `BoundedExecutionOptions` calls `name`.

    `shown_as` is the name for an error message, if the user knows the limit by another name.
    """
    shown = shown_as or name
    if name in ("timeout_seconds", "wrap_up_seconds", "max_cost_usd"):
        check_amount(shown, value, above_zero=name == "timeout_seconds")
    else:
        check_count(shown, value, most=_DEEPEST if name == "max_recursion_depth" else LARGEST)


def check_options(options: object) -> None:
    if options is not None and not isinstance(options, BoundedExecutionOptions):
        raise ConfigError(f"options must be BoundedExecutionOptions, not {options!r}")
