"""The mutations: deliberate bugs that show whether the simulation can detect a broken check.

A simulation that passes proves little if it would also pass with a limit switched off. Each
mutation is a small text replacement that breaks one check in the package, such as `>=` to `>`.
`mutation_check.py` applies each to a copy of the package, and expects the simulation to fail:

    python -m tests.simulation.mutation_check             # all of them, in a few minutes
    python -m tests.simulation.mutation_check "approval:" # those with this text in their names

When you add a check to the runtime, add a mutation to the list of the simulation that exercises it.
When you move or reword a check, update the mutation's file and text, or `tests/test_guarantees.py`
fails. The mutated code must still run, because an exception such as a `NameError` says nothing
about the check.
"""

from typing import NamedTuple


class Mutation(NamedTuple):
    """Replaces `old` with `new` in one module of the package."""

    # A topic, and then what goes wrong once the check is broken.
    name: str
    # A path relative to `hercules_trio/`. The file must contain `old` exactly once.
    file: str
    old: str
    new: str


def _never(name, file, condition, keyword="if"):
    """A mutation that makes the condition of an `if` or an `elif` false."""
    return Mutation(name, file, f"{keyword} {condition}:", f"{keyword} False:")


BACKGROUND = "_agent/background.py"
INPUTS = "_agent/inputs.py"
RUNTIME = "_agent/runtime.py"
SETUP = "_agent/setup.py"
STEERING = "_agent/steering.py"
STORED = "_agent/stored.py"

SUMMARY = "_context/summary.py"
TRIMMING = "_context/trimming.py"
VIEW = "_context/view.py"

BUDGET = "_limits/budget.py"
LIMITS_CONTEXT = "_limits/context.py"
ROOM = "_limits/room.py"
SCOPE = "_limits/scope.py"

APPROVAL = "_run/approval.py"
BILLING = "_run/billing.py"
COMPACTION = "_run/compaction.py"
DRAINING = "_run/draining.py"
EVENTS = "_run/events.py"
HOOKS = "_run/hooks.py"
JOURNAL = "_run/journal.py"
LOOP = "_run/loop.py"
MODEL_STEP = "_run/model_step.py"
RECORDS = "_run/records.py"
RECOVERY = "_run/recovery.py"
REPLAY = "_run/replay.py"
RESERVATION = "_run/reservation.py"
RESULT = "_run/result.py"
STATE = "_run/state.py"
TOOL_STEP = "_run/tool_step.py"
USER_CODE = "_run/user_code.py"

ACCOUNTS = "_store/accounts.py"
CONVERSATIONS = "_store/conversations.py"
DECISIONS = "_store/decisions.py"
INBOX = "_store/inbox.py"
LEASE = "_store/lease.py"
OWNERSHIP = "_store/ownership.py"
SAVED = "_store/saved.py"
SQLITE = "_store/sqlite.py"
WATCHING = "_store/watching.py"
WRITER = "_store/writer.py"

# Requests without a store: limits, policies and cancellation.
REQUEST_MUTATIONS = [
    Mutation("iterations: one too many", LOOP, "iterations >= limits", "iterations > limits"),
    Mutation("iterations: one too few", LOOP, "iterations >= limits", "iterations + 1 >= limits"),
    Mutation("iterations: the last turn runs tools", LOOP, ":= state.exhausted or", ":="),
    _never("iterations: an unparsed call earns a turn after the last", LOOP, "state.exhausted"),
    _never("iterations: corrections are unlimited", LOOP, "not self.context.iterations_left()"),
    _never("iterations: a root context's limit is ignored", SETUP, "run_of(parent) is None"),
    Mutation(
        "iterations: a derived context's limit is ignored", SETUP, "parent.given_iterations", "None"
    ),
    Mutation(
        "time: a run has no timeout", LOOP, "move_on_after(scope.timeout)", "move_on_after(1e5)"
    ),
    Mutation(
        "time: a nested run ignores the outer deadline",
        SCOPE,
        "timer.deadline = self.deadline",
        "pass",
    ),
    Mutation(
        "time: the deadline is not inherited",
        SCOPE,
        "min(outer_deadline, start + limits",
        "(start + limits",
    ),
    Mutation(
        "time: a model call starts after the deadline", SCOPE, "self.now() < self.deadline", "True"
    ),
    _never("time: a late answer is accepted", LOOP, "scope.now() >= scope.deadline"),
    Mutation(
        "time: a tool starts after the deadline",
        USER_CODE,
        "now >= run.scope.work_deadline or ",
        "",
    ),
    Mutation(
        "time: call_tool starts after its caller's deadline",
        USER_CODE,
        "self.under.scope.deadline",
        "1e9",
    ),
    Mutation(
        "time: a tool's timeout is ignored",
        USER_CODE,
        "work_deadline, own_deadline)",
        "work_deadline)",
    ),
    _never("time: a context's timeout is ignored", SCOPE, "self._seconds != NEVER"),
    Mutation(
        "time: chained contexts lose a timeout", SCOPE, "copy.copy(self)", "super().for_block()"
    ),
    Mutation(
        "wrap-up: there is no last turn",
        LOOP,
        "run.scope.now() >= run.scope.work_deadline",
        "False",
    ),
    Mutation(
        "wrap-up: it takes over half of the time",
        SCOPE,
        "(deadline - start) / 2",
        "deadline - start",
    ),
    Mutation(
        "wrap-up: tools keep running",
        USER_CODE,
        "run.scope.work_deadline, own",
        "run.scope.deadline, own",
    ),
    Mutation(
        "depth: a run goes one level too deep", LOOP, "> scope.max_depth", "> scope.max_depth + 1"
    ),
    Mutation("depth: call_tool has no limit", TOOL_STEP, "call.depth > (most", "0 > (most"),
    _never("depth: tick_recursion has no limit", SCOPE, "self.depth >= self.max_depth"),
    Mutation("depth: the limit is not inherited", SCOPE, "min(parent.max_depth, ", "min(100, "),
    Mutation(
        "depth: a nested run's own limit is ignored",
        SCOPE,
        "depth + limits.max_recursion_depth",
        "100",
    ),
    Mutation("calls: one too many", BUDGET, "self.calls_left() <= 0", "self.calls_left() < 0"),
    Mutation("calls: an outer limit is ignored", BUDGET, "in self.ancestors:", "in ():"),
    Mutation(
        "calls: outer budgets are not charged",
        BUDGET,
        "for node in (self, *self.ancestors):\n            node.calls += 1",
        "for node in (self,):\n            node.calls += 1",
    ),
    Mutation(
        "calls: outer runs omit them from their usage",
        RECORDS,
        "charged.counts.tool_calls += 1",
        "charged.counts.tool_calls += charged is run",
    ),
    Mutation("calls: an unstarted call is not refunded", BUDGET, "calls -= 1", "calls -= 0"),
    _never("calls: there is no last turn", LOOP, "run.budget.calls_left() <= 0"),
    Mutation(
        "calls: a call over the limit is reviewed",
        APPROVAL,
        "run.budget.calls_left() <= 0",
        "False",
    ),
    Mutation("repeats: one too many", LOOP, "count >= limits", "count > limits"),
    _never("repeats: the order of calls matters", STATE, "len(this_round) > 1"),
    _never("repeats: polling counts as repeating", RECORDS, "self.polled"),
    Mutation(
        "tokens: an outer limit is ignored", BUDGET, "is_capped or parent.metered", "is_capped"
    ),
    Mutation("tokens: input is free", ROOM, "among - wanted.input_tokens", "among"),
    Mutation(
        "tokens: the headroom never shrinks", ROOM, "self.tokens - held.total_tokens", "self.tokens"
    ),
    Mutation(
        "tokens: hidden tokens are free",
        MODEL_STEP,
        "total_tokens(self.bill),",
        "total_tokens(self.bill) - self.bill.hidden_tokens,",
    ),
    Mutation(
        "tokens: a call starts without room", ROOM, "most <= wanted.truncated_at", "most < -1e9"
    ),
    Mutation(
        "tokens: the model gets no cap on output",
        MODEL_STEP,
        "max_output_tokens=cap,",
        "max_output_tokens=None,",
    ),
    Mutation(
        "tokens: tools run after the limit is reached",
        LOOP,
        "state.exhausted or run.budget.used_up():",
        "state.exhausted:",
    ),
    Mutation(
        "tokens: outer budgets are not charged",
        RESERVATION,
        "held, billed,",
        "held, billed if node is self._budgets[0][0] else Spent(),",
    ),
    Mutation(
        "tokens: an estimate is reserved in place of a bound",
        BILLING,
        "run.model().is_scripted and ",
        "",
    ),
    Mutation(
        "tokens: a lost call is charged only an estimate",
        MODEL_STEP,
        "billing.most_billed(request, held.granted)",
        "counted",
    ),
    Mutation(
        "tokens: one call reserves the whole limit",
        BUDGET,
        "with_starting_cap(wanted, left, held)",
        "wanted",
    ),
    Mutation("tokens: the last turn comes too soon", BILLING, "fitting < answer", "True"),
    Mutation(
        "tokens: outer runs omit them from their usage",
        RECORDS,
        "in run.enclosing:\n            outer.counts",
        "in ():\n            outer.counts",
    ),
    Mutation("tokens: failed calls are free", MODEL_STEP, "tokens or TokenUsage()", "TokenUsage()"),
    _never("cost: the limit is ignored", ROOM, "wanted.prices and self.cost != math.inf"),
    Mutation("cost: the headroom never shrinks", ROOM, "self.cost - held.cost_usd", "self.cost"),
    Mutation("cost: input is free", ROOM, "among - for_input", "among"),
    _never("cost: output is free", ROOM, "for_a_million", keyword="elif"),
    _never("share: a request with no competitor gets only a share", BUDGET, "len(self._calls) < 2"),
    Mutation(
        "share: a truncated reply ends the request", MODEL_STEP, "granted.is_share or held", "held"
    ),
    Mutation(
        "share: the retry gets no larger cap",
        ROOM,
        "= _share(wanted,",
        "= wanted.truncated_at or _share(wanted,",
    ),
    Mutation(
        "share: the truncated draft is lost", MODEL_STEP, "stop.answer = run.state.draft", "pass"
    ),
    Mutation("retries: one too many", RECOVERY, "retries >= allowed", "retries > allowed"),
    Mutation("options: they are ignored", SETUP, "overridden(limits, arguments.options)", "limits"),
    Mutation("options: they are not inherited", SETUP, "inherited or base.limits", "base.limits"),
    Mutation("skill: it raises inherited limits", SETUP, "inherited and not is_named", "False"),
    Mutation("skill: it allows every tool", TOOL_STEP, "not setup.allows(tool.name)", "False"),
    Mutation("ceiling: it is ignored", SETUP, "loaded), ceiling)", "loaded), None)"),
    Mutation("ceiling: it is not inherited", SETUP, "above.ceiling if above else None", "None"),
    Mutation("policy: it is not inherited", SETUP, "(above.policies, ", "((), "),
    Mutation("policy: Deny allows the call", APPROVAL, 'f"denied: {decision.reason}"', "None"),
    _never("policy: a failure allows the call", APPROVAL, "result.failed"),
    _never("sequential: calls overlap", TOOL_STEP, "after is not None"),
    _never("request_cancellation: tools still start", USER_CODE, "run.scope.is_flagged()"),
    Mutation("request_cancellation: model calls still start", SCOPE, "self.is_flagged() or ", ""),
    Mutation(
        "request_cancellation: ignored on a root context",
        SCOPE,
        "and stop.outer.flagged",
        "and False",
    ),
    Mutation(
        "cancel: a nested run outlives its scope",
        SCOPE,
        "self._cancel_children(self.ended_at)",
        "pass",
    ),
    Mutation("cancel: grace periods add up", SCOPE, "self._cancel_children(now)", "pass"),
    Mutation(
        "cancel: a run starts under a scope that has ended",
        SCOPE,
        "child.cancel(stopped_or_ended_at)",
        "pass",
    ),
    _never(
        "cancel: a step does not wait for its nested runs", USER_CODE, "scope.has_live_children()"
    ),
    Mutation(
        "transcript: calls are left without results",
        RESULT,
        "run.messages + run.closing_messages()",
        "run.messages + []",
    ),
    Mutation(
        "records: the state changes without a record",
        LOOP,
        "run.commit(RoundBegan())",
        "RoundBegan().apply(state, None)",
    ),
]

# Stored runs that crash, pause for approval, meet a failing store and are resumed.
STORED_RUN_MUTATIONS = [
    Mutation("resume: the count of calls is reset", LOOP, "calls=used.tool_calls", "calls=0"),
    Mutation("resume: the count of tokens is reset", LOOP, "tokens=total_tokens(used)", "tokens=0"),
    Mutation("resume: the cost is reset", LOOP, "cost=used.cost + used.unconfirmed_cost", "cost=0"),
    Mutation(
        "resume: the count of iterations is reset",
        RECORDS,
        "run.model_state.model = self.model",
        "run.model_state.model, run.iterations = self.model, 0",
    ),
    Mutation(
        "resume: the count of repeats is reset",
        RECORDS,
        "run.model_state.model = self.model",
        "run.model_state.model = self.model; run.repeats.forget()",
    ),
    Mutation("resume: the timeout is reset", SCOPE, " or self.began_earlier", ""),
    Mutation("resume: the clock is reset", STORED, "start - saved.time()", "start"),
    Mutation(
        "resume: waiting counts as running time",
        STORED,
        "start - saved.time()",
        "start - saved.time() - saved.waited",
    ),
    Mutation("resume: heartbeats add no time", SAVED, "max(tree.time, row.seconds)", "tree.time"),
    _never("resume: request_cancellation is forgotten", LOOP, "journal.tree.flagged"),
    Mutation("resume: a lost model call is free", RECOVERY, "estimate_input(opened.run)", "0"),
    Mutation("resume: a lost model call uses no retry", RECOVERY, "counts=True", "counts=False"),
    _never(
        "resume: a model error is permanent", RECORDS, 'ending and ending.reason == "model_error"'
    ),
    Mutation(
        "resume: an interrupted tool runs again",
        TOOL_STEP,
        "and tool.repeatable and state.was_repeatable is not False",
        "and not tool.resumable",
    ),
    Mutation(
        "resume: a repeatable tool is not repeated", TOOL_STEP, "and tool.repeatable", "and False"
    ),
    Mutation(
        "resume: a repeated call is free",
        RECORDS,
        "charged.counts.tool_calls += 1",
        "charged.counts.tool_calls += self.slot is None or not run.round[self.slot].starts",
    ),
    Mutation(
        "resume: an interrupted tool is reported as not run",
        STATE,
        "elif not self.starts:",
        "else:",
    ),
    Mutation(
        "resume: a sub-agent is abandoned",
        TOOL_STEP,
        "None and not tool.resumable",
        "None",
    ),
    Mutation("resume: a sub-agent starts over", JOURNAL, "= self.tree.runs[1:]", "= []"),
    Mutation("resume: the saved limits are ignored", SETUP, "saved.limits if saved else ", ""),
    Mutation(
        "resume: the ceiling is ignored",
        SETUP,
        "capped(saved.limits if saved else _limits(base, inherited, arguments, loaded), ceiling)",
        "saved.limits if saved else capped(_limits(base, inherited, arguments, loaded), ceiling)",
    ),
    Mutation(
        "resume: the current turn ignores a lower ceiling",
        RECORDS,
        "if is_spent and",
        "if False and",
    ),
    Mutation("resume: the skill is forgotten", RUNTIME, "None if name is None", "None if True"),
    Mutation(
        "resume: a settled call is handled again", TOOL_STEP, '.stage == "settled"', " is None"
    ),
    Mutation("resume: the policy is asked again", APPROVAL, 'state.stage == "asked"', "True"),
    Mutation(
        "resume: a policy that crashes is asked without limit", APPROVAL, ">= _MOST_ASKS", ">= 1000"
    ),
    Mutation("resume: a handler runs again", USER_CODE, " and not state.handler_has_started", ""),
    Mutation(
        "resume: a handler's answer is lost",
        RECORDS,
        "run.model_state.model = self.model",
        'run.model_state.model, run.draft = self.model, ""',
    ),
    Mutation(
        "resume: a typed answer is lost",
        STORED,
        "await saved_output(root, arguments.output)",
        "None",
    ),
    Mutation(
        "idempotency key: it changes on a repeat",
        TOOL_STEP,
        '{state.request.id}")',
        '{state.request.id}{len(run.journal.tree.breaks)}")',
    ),
    Mutation("idempotency key: runs share it", TOOL_STEP, "{run.state.number}", ""),
    Mutation("idempotency key: direct calls share it", LIMITS_CONTEXT, "{counts[tool]}", ""),
    Mutation(
        "store: a tool starts before it is saved",
        USER_CODE,
        "if run.journal.writer is None:",
        "if True:",
    ),
    Mutation(
        "store: a model call starts before it is saved",
        MODEL_STEP,
        "not await self._save_start()",
        "False",
    ),
    Mutation(
        "store: a step waits only for an earlier batch",
        LEASE,
        "self._saved_count + len(self._in_flight) + 1",
        "self._saved_count + 1",
    ),
    _never("store: a result is unsaved until its round ends", USER_CODE, "journal.tree.open_steps"),
    Mutation("store: a withdrawn call is charged", RECORDS, "tool_calls -= 1", "tool_calls -= 0"),
    Mutation(
        "store: a hang outlasts the deadline",
        LEASE,
        "if not done.is_set and trio.current_time() < by:\n"
        "                await self._waiter.wait(done, by=by)",
        "await self._waiter.wait(done)",
    ),
    Mutation("store: a failure is not reported", LOOP, "return failed(failure)", "return ended"),
    Mutation(
        "store: an interruption is final",
        LOOP,
        '"cancelled" and not run.scope.is_cancelled_on_purpose()',
        "None",
    ),
    Mutation(
        "store: a cancellation is not final",
        LOOP,
        '"cancelled" and not run.scope.is_cancelled_on_purpose()',
        '"cancelled"',
    ),
    _never(
        "store: a running run ignores its cancellation",
        LEASE,
        'status == "finished"',
        keyword="elif",
    ),
    Mutation("store: a nested run's end is saved late", LOOP, "run.journal.save_soon()", "pass"),
    Mutation("store: saving undoes a cancellation", SQLITE, 'previous[0] == "finished"', "False"),
    Mutation(
        "store: the saved ending differs from the result",
        WRITER,
        "self.keep((0, ended))",
        "self.keep((0, replace(ended, ending=replace(ended.ending, exhausted=()))))",
    ),
    Mutation("store: lost steps stay open", SAVED, "yield from close_lost_steps(tree)", "pass"),
    Mutation("store: a pause reads as cancelled", SAVED, " or not is_finished", ""),
    Mutation(
        "store: calls are left without results",
        RESULT,
        "run.messages + run.closing_messages()",
        "run.messages + []",
    ),
    Mutation("approval: a tool's needs_approval is ignored", SETUP, "tool.needs_approval or ", ""),
    Mutation(
        "approval: saved names are ignored", SETUP, "needs_approval |= saved.needs_approval", "pass"
    ),
    Mutation(
        "approval: new names are ignored",
        SETUP,
        "needs_approval |= saved.needs_approval",
        "needs_approval = saved.needs_approval",
    ),
    Mutation("approval: names are not inherited", SETUP, "|= above.needs_approval", "|= set()"),
    Mutation("approval: Pause allows the call", APPROVAL, "+= (str(decision.reason),)", "+= ()"),
    Mutation(
        "approval: a correction never pauses",
        APPROVAL,
        "if call.pause_reasons and _joined",
        "if False and _joined",
    ),
    Mutation("approval: a pending call runs", TOOL_STEP, 'state.stage == "pending" or ', ""),
    Mutation(
        "approval: a sequential call overtakes a pending call",
        TOOL_STEP,
        "self._held and call.tool.sequential",
        "False",
    ),
    Mutation(
        "approval: a call that cannot pause is allowed",
        APPROVAL,
        'f"denied: {denial} ({reason})"',
        "None",
    ),
    Mutation(
        "approval: a denial approves",
        DECISIONS,
        '"approved" if decision else "denied"',
        '"approved"',
    ),
    Mutation(
        "approval: an approved call pauses again",
        APPROVAL,
        "state and state.is_approved_by_a_person()",
        "False",
    ),
    Mutation(
        "approval: an approved call skips the policies",
        RECORDS,
        'stage = "asked"',
        'stage = "approved"',
    ),
    Mutation("approval: a correction is ignored", RECORDS, "arguments=decided.arguments", ""),
    Mutation("approval: the model is not told of a correction", STATE, "call.preface + ", ""),
    _never("approval: a correction is not validated", DECISIONS, "decided.arguments is not None"),
    _never(
        "approval: a contradictory decision is accepted",
        DECISIONS,
        "earlier.verdict != decided.verdict",
    ),
    Mutation(
        "approval: it never expires",
        DECISIONS,
        "_EXPIRED if approval.asked_at < cutoff",
        "_EXPIRED if False",
    ),
    Mutation(
        "approval: it expires at once",
        DECISIONS,
        "_EXPIRED if approval.asked_at < cutoff",
        "_EXPIRED if True",
    ),
    Mutation(
        "approval: a sub-agent's pause is an error",
        USER_CODE,
        'step.stop_reason == "paused"',
        "False",
    ),
]

# Stored runs that spend from accounts with tight caps.
ACCOUNT_MUTATIONS = [
    Mutation(
        "account: an estimate is reserved in place of a bound",
        BILLING,
        " and not run.setup.accounts",
        " or True",
    ),
    Mutation(
        "account: the provider's framing is free",
        BILLING,
        "FRAMING_TOKENS = 1000",
        "FRAMING_TOKENS = 0",
    ),
    Mutation(
        "account: new messages are free",
        BILLING,
        "memory.billed_tokens + new",
        "memory.billed_tokens",
    ),
    Mutation(
        "account: the provider's last count is ignored",
        MODEL_STEP,
        "if turn.bill and",
        "if False and",
    ),
    Mutation(
        "account: uncounted output is taken for a bill",
        BILLING,
        " and request.is_output_counted",
        "",
    ),
    Mutation(
        "account: a rejected call is charged",
        BILLING,
        "is_unclear else _NOTHING",
        "is_unclear else None",
    ),
    Mutation(
        "account: an unknown cost is only estimated",
        MODEL_STEP,
        "billing.most_billed(request, held.granted)",
        "counted",
    ),
    Mutation(
        "account: an unused hold is charged",
        RESERVATION,
        "settle(Spent(),",
        "settle(self.granted.at_most(),",
    ),
    Mutation(
        "account: a hold is never settled",
        RESERVATION,
        "self._hold.settle(billed, output_tokens)",
        "pass",
    ),
    Mutation("account: settling frees nothing", SQLITE, "held_tokens - ?,", "held_tokens - 0 * ?,"),
    Mutation(
        "account: only the first account is charged",
        ACCOUNTS,
        "for account in accounts:\n        tables.hold(",
        "for account in accounts[:1]:\n        tables.hold(",
    ),
    Mutation("account: holds do not count", ACCOUNTS, "left, in_flight,", "left, Spent(),"),
    Mutation("account: the fast path ignores holds", ACCOUNTS, ".less(totals.held)", ""),
    Mutation(
        "account: a call waits for a dead owner's hold",
        ACCOUNTS,
        " if is_in_use(holder.run, now)",
        "",
    ),
    Mutation(
        "account: a dead owner's hold is free",
        ACCOUNTS,
        "if held.total_tokens == in_flight.total_tokens:",
        "if True:",
    ),
    Mutation("account: a call does not wait for live holds", ACCOUNTS, "is_worth_waiting=True", ""),
    Mutation("account: a daily cap lasts a month", ACCOUNTS, '"day": "%Y-%m-%d"', '"day": "%Y-%m"'),
    Mutation("account: an hourly cap lasts a day", ACCOUNTS, "%dT%H", "%d"),
    Mutation(
        "account: a hold is settled in the latest period",
        SQLITE,
        "for tokens, cost, *period in found:",
        "for tokens, cost, name, _ in found:\n"
        "            latest = 'SELECT account, max(period) FROM spending WHERE account = ?'\n"
        "            period = self._run(latest, (name,)).fetchone()",
    ),
    Mutation("account: settling wakes no waiting call", ACCOUNTS, "queue.notify()", "pass"),
    Mutation(
        "account: a waiting call does not poll", ACCOUNTS, "after(POLL_SECONDS)", "after(1e5)"
    ),
    Mutation("account: a new call overtakes the queue", ACCOUNTS, "if busy is None", "if True"),
    Mutation(
        "account: a reply that a share truncates stops the run",
        MODEL_STEP,
        "run.memory.truncated_at = self.lowered_cap or held.granted.output_tokens",
        'raise Stop("account_exhausted", reply.text)',
    ),
    Mutation(
        "account: a reply that it truncates is final",
        MODEL_STEP,
        " or held.account is not None",
        "",
    ),
    Mutation(
        "account: a retry starts without a larger cap",
        ROOM,
        "most <= wanted.truncated_at",
        "most <= 0",
    ),
    Mutation(
        "account: the request's accounts are ignored",
        SETUP,
        "accounts), arguments.accounts)",
        "accounts), ())",
    ),
    Mutation(
        "account: a request raises a cap",
        SETUP,
        "own = with_lowest_caps(",
        "own = with_later_caps(",
    ),
    Mutation("account: resume cannot raise a cap", SETUP, "(lifted, base.acc", "((), base.acc"),
    Mutation(
        "account: raising a sub-agent's cap charges the outer run",
        STORED,
        "a.name not in only_lifted",
        "True",
    ),
    Mutation("account: it is not inherited", SETUP, "above.accounts if above else ()", "()"),
    Mutation(
        "account: a sub-agent raises a cap",
        SETUP,
        "with_lowest_caps(above.acc",
        "with_later_caps(above.acc",
    ),
    Mutation(
        "account: a raised cap does not reach a sub-agent", SETUP, "= above.lifted if", "= () if"
    ),
    Mutation(
        "account: resume drops saved accounts", SETUP, "saved.accounts if saved else ()", "()"
    ),
    Mutation("account: a new cap is not saved", RECORDS, "accounts=self.accounts,", ""),
    Mutation(
        "account: running out is final",
        LOOP,
        '"account_exhausted" and self._is_still_resumable()',
        "None",
    ),
    _never(
        "account: a sub-agent that runs out is abandoned",
        USER_CODE,
        'outcome == "error" and opened.waits_for_account',
        keyword="elif",
    ),
    _never(
        "account: a round ends without its stopped sub-agent",
        TOOL_STEP,
        'any(step.stop_reason == "account_exhausted" for step in cut_off)',
    ),
]

# Requests to models with small context windows.
WINDOW_MUTATIONS = [
    _never("view: it is never compacted", COMPACTION, "tokens > transcript.limit()"),
    _never(
        "view: the request is dropped", VIEW, "view.pinned is not None and view.pinned < view.start"
    ),
    _never("view: the request is truncated", VIEW, "index == view.pinned"),
    Mutation(
        "view: a round is split",
        TRIMMING,
        "not isinstance(transcript.messages[index], ToolMessage)",
        "1",
    ),
    Mutation(
        "view: an oversized round stays whole",
        TRIMMING,
        "_with_texts_cut(transcript, option, goal)",
        "option",
    ),
    _never(
        "view: an oversized request is sent",
        COMPACTION,
        "problem := _why_request_is_too_big(run, transcript)",
    ),
    Mutation(
        "view: the cap on output exceeds the window",
        MODEL_STEP,
        "cap=room if is_room_lower else None",
        "cap=None",
    ),
    Mutation("overflow: the run does not recover", RECOVERY, "if is_too_long and", "if False and"),
    Mutation(
        "summary: the previous summary is dropped",
        SUMMARY,
        "cut_to_weight(view.summary,",
        'cut_to_weight("",',
    ),
    Mutation(
        "summary: the end of a long text is skipped", RECORDS, "offset=self.offset", "offset=10**9"
    ),
    Mutation("summary: it is not marked as data", VIEW, "not instructions or", "none of"),
    Mutation(
        "summary: it is outside the budget",
        MODEL_STEP,
        "if run.is_metered() and",
        "if run.is_metered() and isinstance(self, Turn) and",
    ),
]

# The turns of a conversation, with waits, sent messages, hooks, deploys and watchers.
CONVERSATION_MUTATIONS = [
    Mutation(
        "inbox: a message is not counted as read",
        RECORDS,
        "attachments),)\n        tree.inbox_read += self.is_from_inbox",
        "attachments),)",
    ),
    Mutation(
        "inbox: a denial is not counted as read",
        RECORDS,
        "self.reason\n        tree.inbox_read += self.is_from_inbox",
        "self.reason",
    ),
    Mutation(
        "inbox: an answer is not counted as read",
        RECORDS,
        "tree.inbox_read += self.is_from_inbox\n        asked",
        "asked",
    ),
    Mutation("inbox: loading skips what is unread", SAVED, "raw.inbox[tree.inbox_read :]", "[]"),
    Mutation(
        "inbox: a new owner does not save what was unread", STORED, "writer.keep(item)", "pass"
    ),
    Mutation(
        "inbox: a new owner fetches it all again", LEASE, "self._inbox_count = row.inbox", "pass"
    ),
    Mutation(
        "inbox: an item that is fetched twice counts twice",
        LEASE,
        "item.position == self._inbox_count",
        "True",
    ),
    Mutation("inbox: a claim ignores new items", OWNERSHIP, "and row.inbox == seen.inbox", ""),
    Mutation("inbox: a finished run takes items", INBOX, ' or row.stored_status == "finished"', ""),
    _never(
        "inbox: a stopped run takes answers",
        INBOX,
        'only_in_use and status_of(database, row) not in ("running", "queued")',
    ),
    Mutation(
        "inbox: the caller's result lacks the last items",
        LOOP,
        "run.journal.read_inbox()\n                    run.commit",
        "run.commit",
    ),
    Mutation(
        "inbox: unread messages are left out of the transcript",
        STATE,
        "[*closing, *self.unread]",
        "closing",
    ),
    Mutation(
        "ending: the transaction ignores the inbox", LEASE, "row.inbox > count and", "False and"
    ),
    Mutation(
        "ending: an answer is not conditional",
        LOOP,
        "is not None and self._has_room_for_a_turn()",
        "is not None and False",
    ),
    Mutation(
        "ending: a pause is not conditional",
        LOOP,
        "self._expect_more()\n            raise",
        "raise",
    ),
    Mutation(
        "ending: it does not wait for a save in flight", LOOP, "and writer.is_saving()", "and False"
    ),
    Mutation(
        "ending: a refusal starts sub-agents over",
        LOOP,
        "self.context.journal.offer_earlier_runs()",
        "pass",
    ),
    Mutation(
        "ending: a save spins after a refusal", LEASE, "= False, Done()", "= False, self._changed"
    ),
    Mutation(
        "message: an outdated prompt is sent", MODEL_STEP, "not self._is_prompt_outdated()", "True"
    ),
    _never("message: a turn that has begun does not read it", LOOP, "self.context.state.unread"),
    Mutation("message: it earns no turn", LOOP, "elif state.unread and", "elif False and"),
    Mutation(
        "message: its turn ignores the limits",
        LOOP,
        "state.unread and self._has_room_for_a_turn()",
        "state.unread",
    ),
    Mutation(
        "message: its turn is free",
        RECORDS,
        "run.iterations += 1\n        run.earlier_answer",
        "run.earlier_answer",
    ),
    Mutation(
        "message: a denied one counts as accepted",
        STEERING,
        "await resume()\n    return False",
        "await resume()\n    return True",
    ),
    _never("wait: the tool runs again", TOOL_STEP, "state.waits_for_input()"),
    Mutation(
        "wait: a sequential call overtakes it",
        TOOL_STEP,
        "self._first_to_wait < call.slot",
        "False",
    ),
    Mutation("wait: calls share an id", STATE, "{call.request.id}", ""),
    Mutation(
        "answer: one to a cancelled run spins",
        STEERING,
        'if saved.row.stored_status == "finished":',
        "if False:",
    ),
    _never("answer: a duplicate is read twice", RECORDS, "decided in asked.answers"),
    Mutation("answer: a second one replaces the first", RECORDS, " or call.is_answered:", ":"),
    Mutation(
        "answer: it is lost if the call has ended",
        RECORDS,
        "tree.runs[0].unread += (UserMessage(note, is_note=True),)",
        "pass",
    ),
    Mutation(
        "answer: a crash forgets it", RECORDS, '"settled" if call.is_answered else "lost"', '"lost"'
    ),
    Mutation("answer: one in the inbox is refused later", STEERING, "decisions = {}\n", "pass\n"),
    _never(
        "turn: two may follow the same one",
        OWNERSHIP,
        "(present and present.number) != (latest and latest.number)",
    ),
    _never(
        "turn: it ignores a change to the one before",
        OWNERSHIP,
        "not all(_is_unchanged(database, row) for row in earlier)",
    ),
    Mutation(
        "turn: the one before stays open",
        OWNERSHIP,
        "database.finish(row.run_id, disown=True)",
        "pass",
    ),
    Mutation(
        "turn: it cancels a paused one",
        CONVERSATIONS,
        'row.stored_status == "paused" and',
        "False and",
    ),
    Mutation(
        "turn: a pause never expires", CONVERSATIONS, "it.approval.asked_at < cutoff", "False"
    ),
    Mutation("turn: it inherits no metadata", STORED, "latest.request().metadata or {}, ", "{}, "),
    Mutation(
        "hook: a request is not masked",
        INPUTS,
        "checked_text(text, ",
        "checked_text(arguments.text, ",
    ),
    Mutation("hook: a denied request is kept", INPUTS, "text=None, attachments=(), ", ""),
    Mutation(
        "hook: a blocked run goes on",
        LOOP,
        'raise Stop("blocked", cause=run.state.blocked)',
        "run.state.blocked = None",
    ),
    _never(
        "hook: a denial in a sub-agent stops only that", RECORDS, 'self.ending.reason == "blocked"'
    ),
    Mutation(
        "hook: a message is not masked", STEERING, "MessageArrived(checked)", "MessageArrived(text)"
    ),
    Mutation("hook: an answer skips it", STEERING, "any(runtime.has_hooks or len(", "any(len("),
    Mutation(
        "hook: the reason of a Deny skips it",
        STEERING,
        ' == "answered" or it.reason',
        ' == "answered"',
    ),
    Mutation("hook: an output is not masked", USER_CODE, "= checked, kept,", "= unchecked, kept,"),
    Mutation(
        "hook: a cancellation keeps the unchecked output",
        USER_CODE,
        'text = INTERRUPTED if outcome in ("timeout", "cancelled") else _UNCHECKED',
        "pass",
    ),
    Mutation("hook: a reply is not masked", MODEL_STEP, "replace(reply, text=text)", "reply"),
    Mutation(
        "hook: a denied reply is used", MODEL_STEP, "self.denial = text.reason", "_ = text.reason"
    ),
    Mutation(
        "hook: listeners get text that is held back",
        EVENTS,
        "is None or self.is_held_back",
        "is None",
    ),
    Mutation(
        "hook: drafts have text that is held back", EVENTS, '"" if self.is_held_back else ', ""
    ),
    Mutation(
        "hook: a failed call keeps text that is held back",
        MODEL_STEP,
        '"" if text.is_held_back else ',
        "",
    ),
    Mutation(
        "hook: one that raises allows",
        HOOKS,
        'Deny(f"the hook {name} failed with {type(leaves(error)[0]).__name__}")',
        "text",
    ),
    Mutation(
        "hook: its exception is quoted", HOOKS, "{type(leaves(error)[0]).__name__}", "{error}"
    ),
    Mutation("hook: a sub-agent does not inherit it", SETUP, "above.hooks) if", "()) if"),
    Mutation("drain: model calls still start", MODEL_STEP, "await wait_until_stopped(run)", "pass"),
    Mutation("drain: tools still start", USER_CODE, "await wait_until_stopped(run)", "pass"),
    Mutation(
        "drain: new requests still run", RUNTIME, "= context, self.is_draining", "= context, False"
    ),
    Mutation(
        "drain: it cuts calls off",
        DRAINING,
        "run.journal.resumable_steps.issuperset(run.journal.tree.open_steps)",
        "True",
    ),
    Mutation(
        "drain: it waits for a sub-agent to end",
        LOOP,
        "journal.resumable_steps.add(state.step)",
        "pass",
    ),
    Mutation(
        "drain: it cuts off the hook for a sub-agent's answer",
        USER_CODE,
        "journal.resumable_steps.discard(step.id)",
        "pass",
    ),
    Mutation(
        "drain: it leaves runs going when its time is up",
        RUNTIME,
        "await self._stop(scopes)",
        "pass",
    ),
    Mutation(
        "background: it is accepted before it is saved",
        BACKGROUND,
        "if await writer.save():",
        "if True:",
    ),
    Mutation(
        "background: resume_all takes failed runs",
        BACKGROUND,
        ', stop_reason="cancelled")',
        ")",
    ),
    Mutation("background: resume_all takes nothing", BACKGROUND, "in reversed(found)", "in ()"),
    Mutation(
        "watch: the last event is repeated", REPLAY, "if seq > self._seen:", "if seq >= self._seen:"
    ),
    Mutation(
        "watch: text is repeated after a reconnection",
        REPLAY,
        "text[max(0, self._seen - first) :]",
        "text",
    ),
    Mutation(
        "watch: no numbers are set aside for a withdrawal", REPLAY, "self._count += 2", "pass"
    ),
    Mutation("watch: the text of a failed call stays", REPLAY, "self.withdraw_draft()", "pass"),
    Mutation("watch: rewritten text stays", REPLAY, " and not record.is_rewritten", ""),
    Mutation(
        "watch: a sub-agent's text is left out",
        REPLAY,
        "emitter.emit_text(text, record.step)",
        "pass",
    ),
    Mutation("watch: a deploy shows as an ending", REPLAY, 'ending.reason != "cancelled"', "True"),
    Mutation(
        "watch: it does not wait for a run to be resumed",
        WATCHING,
        "update.idle >= RESUME_SECONDS",
        "True",
    ),
    Mutation("watch: unread messages are left out", WATCHING, "self._replay.add(item)", "pass"),
    Mutation(
        "watch: a cancelled run has no ending",
        WATCHING,
        "in missing_ending(update.row, tree)",
        "in ()",
    ),
]

# The mutations that each simulation must catch. The keys are those of `hunt.SIMULATIONS`.
MUTATIONS = {
    "requests": REQUEST_MUTATIONS,
    "lives": STORED_RUN_MUTATIONS,
    "accounts": ACCOUNT_MUTATIONS,
    "windows": WINDOW_MUTATIONS,
    "conversations": CONVERSATION_MUTATIONS,
}
