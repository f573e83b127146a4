"""Works out the `Setup` of one run: its limits, tools, system prompt, policies and accounts.

These come from four places: the agent, the request's skill, the arguments of `handle`, and the run
that this one is nested in. `resolve` holds all the rules of precedence between them.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from .._context.history import indexed
from .._context.tokens import estimate_tokens
from .._output import output_format
from .._run.context import Setup, run_of
from .._run.state import Request
from .._skills import LoadedSkill
from .._tool.tool import ExternalTool, ScriptTool, Tool
from .._types.account import Account, with_caps_of, with_later_caps, with_lowest_caps
from .._types.limits import Limits, capped, lower_of, overridden
from .._types.messages import RUN_SCRIPT
from .._util.errors import ConfigError
from .._util.text import counted
from .arguments import Arguments


def resolve(
    base: Setup, arguments: Arguments, loaded: LoadedSkill | None, saved: Request | None = None
) -> Setup:
    """Fit `base`, which is the agent's own setup, to one run under the skill `loaded`.

    `saved` is the stored request of a run that is being resumed. It wins over `arguments`.

    Policies, hooks, the names that need approval, the ceiling, accounts and the lists of allowed
    tools bind every nested run, whichever agent makes it. Limits, instructions and a request's
    tools pass only to nested runs of the same agent.
    """
    # `outer` is the run around this one, and `own` the nearest enclosing run of the same agent.
    outer = own = run_of(arguments.parent)
    while own is not None and own.setup.agent is not base.agent:
        own = own.outer
    above = outer.setup if outer else None
    skill, handler, skill_tools, skill_text, itself = loaded or (None, None, (), "", None)

    asked = saved or arguments
    instructions = asked.instructions or (own.setup.request_instructions if own else None)
    system_messages = indexed(asked.history).system_texts
    output = arguments.output
    if output is None and saved and saved.output_schema is not None:
        output = output_format(saved.output_schema)

    request_tools = tuple(arguments.tools) or (own.setup.request_tools if own else ())
    if saved and saved.external_tools:
        given = {tool.name for tool in request_tools}
        request_tools += tuple(
            ExternalTool(*it) for it in saved.external_tools if it[0] not in given
        )
    tools = base.tools
    if request_tools or skill_tools or itself:
        # A run under a skill is not offered the tool that starts that same skill.
        tools = by_name(
            t for t in (*tools.values(), *request_tools, *skill_tools) if t is not itself
        )
    allowed = above.allowed_tools if above else None
    if skill and skill.allowed_tools is not None:
        listed = frozenset(skill.allowed_tools)
        allowed = listed if allowed is None else allowed & listed
    if allowed is not None:
        allowed |= {tool.name for tool in skill_tools}
    disallowed = above.disallowed_tools if above else frozenset()
    if skill:
        disallowed |= frozenset(skill.disallowed_tools)
    callers = asked.allowed_tools
    if above and (outer_callers := above.callers_allowed_tools) is not None:
        callers = outer_callers if callers is None else callers & outer_callers
    base = replace(
        base, allowed_tools=allowed, callers_allowed_tools=callers, disallowed_tools=disallowed
    )
    specs = base.specs
    if tools is not base.tools or allowed is not None or callers is not None or disallowed:
        specs = tuple(t.spec() for t in tools.values() if base.allows(t.name))
    if isinstance(script := tools.get(RUN_SCRIPT), ScriptTool):
        others = [t for t in tools.values() if t is not script and base.allows(t.name)]
        specs = tuple(script.spec_among(others) if it.name == RUN_SCRIPT else it for it in specs)

    # A resumed run keeps the limits that it began with. Only a ceiling can lower them.
    ceiling = lower_of(lower_of(base.ceiling, arguments.ceiling), above.ceiling if above else None)
    inherited = own.state.request.limits if own else None
    limits = capped(saved.limits if saved else _limits(base, inherited, arguments, loaded), ceiling)

    policies, hooks = (above.policies, above.hooks) if above else ((), ())
    needs_approval = base.needs_approval
    if saved:
        needs_approval |= saved.needs_approval
    if request_tools:
        # These names are saved, so the tools need approval even if `resume` is given unmarked ones.
        needs_approval |= {tool.name for tool in request_tools if tool.needs_approval}
    if above:
        needs_approval |= above.needs_approval
    gated = frozenset(
        name
        for name, tool in tools.items()
        if (tool.needs_approval or name in needs_approval) and base.allows(name)
    )

    parts = (
        base.system,
        skill_text,
        instructions,
        *system_messages,
        specs and _allowance(limits),
        output and output.instructions(),
    )
    system = "\n\n".join(part for part in parts if isinstance(part, str) and part)
    return replace(
        base,
        fixed_tokens=estimate_tokens((system, specs)),
        limits=limits,
        system=system,
        tools=tools,
        specs=specs,
        policies=policies + tuple(policy for policy in base.policies if policy not in policies),
        hooks=hooks + tuple(it for it in base.hooks if it not in hooks),
        needs_approval=needs_approval,
        gated=gated,
        ceiling=ceiling,
        accounts=_accounts(base, arguments, above, saved),
        lifted=above.lifted if above else arguments.lifted,
        store=above.store if above else base.store,
        request_instructions=instructions,
        request_tools=request_tools,
        skill=skill.name if skill else None,
        fixed_answer=skill.answer if skill else None,
        handler=handler,
        output=output,
    )


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"two tools are named {tool.name}; give one of them another name")
    return named


def _limits(
    base: Setup, inherited: Limits | None, arguments: Arguments, loaded: LoadedSkill | None
) -> Limits:
    """The request's options win over its skill's, which win over the inherited or configured ones.

    Time, depth, calls, tokens and cost need no narrowing for a nested run, because the trees of
    scopes and budgets enforce the outer limits. Only rounds are counted for each run separately.
    """
    limits, parent = inherited or base.limits, arguments.parent
    if loaded:
        # A trigger word in a delegated task must not raise the limits of the outer request.
        is_named = arguments.skill or arguments.continued_skill
        apply = capped if inherited and not is_named else overridden
        limits = apply(limits, loaded.skill.options)
    limits = overridden(limits, arguments.options)
    if parent is None:
        return limits
    if (given := parent.given_iterations) is not None:
        wanted = arguments.options.max_iterations if arguments.options else None
        return replace(limits, max_iterations=given if wanted is None else min(given, wanted))
    if run_of(parent) is None:
        # The parent is a `LoopContext.initial` root.
        most = parent.host.max_iterations()
        return replace(limits, max_iterations=min(limits.max_iterations, most))
    return limits


def _accounts(
    base: Setup, arguments: Arguments, above: Setup | None, saved: Request | None
) -> tuple[Account, ...]:
    lifted = above.lifted if above else arguments.lifted
    own = with_lowest_caps(with_caps_of(lifted, base.accounts), arguments.accounts)
    if own and above and above.store and base.store not in (None, above.store):
        raise ConfigError(
            f"the account {own[0].name!r} is kept in {base.store!r}, and the request that this one "
            f"joins in {above.store!r}: give both agents one store, or pass detached=True"
        )
    earlier = with_caps_of(lifted, saved.accounts if saved else ())
    return with_later_caps(earlier, with_lowest_caps(above.accounts if above else (), own))


def _allowance(limits: Limits) -> str:
    rounds, calls = counted(limits.max_iterations, "round"), counted(limits.max_tool_calls, "call")
    return f"Each request allows up to {rounds} of tool calls, and {calls} in all."
