"""One small break of each limit check. `old` must occur exactly once in its file."""

from typing import NamedTuple


class Mutation(NamedTuple):
    name: str
    file: str
    old: str
    new: str


def _off(name, file, condition, keyword="if"):
    return Mutation(name, file, f"{keyword} {condition}:", f"{keyword} False:")


def _own_node_only(name, body):
    loop = "for node in (self, *self.ancestors):\n            "
    return Mutation(name, "_budget.py", loop + body, f"for node in (self,):\n            {body}")


MUTATIONS = [
    Mutation("iterations: one more", "_run.py", "iterations >= limits", "iterations > limits"),
    Mutation(
        "iterations: one fewer", "_run.py", "iterations >= limits", "iterations + 1 >= limits"
    ),
    Mutation("iterations: the last turn runs tools", "_loop.py", ":= self.exhausted or", ":="),
    _off("iterations: a bad call follows the last turn", "_loop.py", "self.exhausted"),
    _off(
        "iterations: endless corrections",
        "_loop.py",
        "self.iterations >= self.setup.limits.max_iterations",
    ),
    _off("iterations: not a root's", "_tailor.py", "parent._host is None"),
    Mutation("iterations: not a context's", "_tailor.py", "parent._iterations_for_runs()", "None"),
    Mutation("time: no scope", "_loop.py", "move_on_after(ctx._timeout)", "move_on_after(1e5)"),
    Mutation("time: no scope when joined", "_loop.py", "scope.deadline = self.deadline", "scope"),
    Mutation("time: not inherited", "_run.py", "due <= start + timeout", "False"),
    Mutation("time: no check for a model", "_run.py", "self.now() < self.deadline", "True"),
    _off("time: a late answer counts", "_loop.py", "self.now() >= self.deadline"),
    Mutation("time: no check for a tool", "_dispatch.py", "now >= run.work_deadline or ", ""),
    Mutation("time: no check for call_tool", "_dispatch.py", " or now >= under._deadline", ""),
    Mutation("time: none for a tool", "_work.py", "min(deadline, own_deadline)", "deadline"),
    _off("time: none for a context", "_context.py", "self._own_timeout < math.inf"),
    _off("time: lost in a chain of contexts", "_context.py", "parent._scope is None"),
    Mutation("wrap-up: no last turn", "_run.py", "self.now() >= self.work_deadline", "False"),
    Mutation("wrap-up: over half", "_run.py", "(deadline - start) / 2", "deadline - start"),
    Mutation("wrap-up: tools run on", "_work.py", "else run.work_deadline", "else run.deadline"),
    Mutation("depth: one more run", "_loop.py", "> ctx._max_depth", "> ctx._max_depth + 1"),
    _off("depth: none for call_tool", "_dispatch.py", "depth > most"),
    _off("depth: none for tick_recursion", "_context.py", "child.is_recursion_exceeded"),
    Mutation("depth: not inherited", "_run.py", "min(parent._max_depth, ", "min(100, "),
    Mutation("depth: not narrowed", "_run.py", "depth + limits.max_recursion_depth", "100"),
    Mutation("calls: one more", "_budget.py", "self.calls_left() <= 0", "self.calls_left() < 0"),
    Mutation("calls: not an ancestor's", "_budget.py", "in self.ancestors:", "in ():"),
    _own_node_only("calls: not reserved above", "node.reserved_calls += 1"),
    _own_node_only("calls: not counted above", "node.tool_calls += 1"),
    Mutation("calls: never given back", "_budget.py", "reserved_calls -= 1", "reserved_calls -= 0"),
    _off("calls: no last turn", "_run.py", "self.budget.calls_left() <= 0"),
    Mutation("calls: approved in vain", "_dispatch.py", "run.budget.calls_left() <= 0", "False"),
    Mutation("repeats: one more", "_run.py", "repeats >= limits", "repeats > limits"),
    _off("repeats: order matters", "_loop.py", "len(this_round) > 1"),
    _off("repeats: polling counts", "_loop.py", "call.started and call.tool.polling"),
    Mutation("tokens: not an ancestor's", "_budget.py", "metered or parent.metered", "metered"),
    Mutation("tokens: input is free", "_budget.py", "- taken - input_tokens", "- taken"),
    Mutation("tokens: none set aside", "_budget.py", "spent() + self.held_tokens", "spent()"),
    Mutation("tokens: hidden ones are free", "_budget.py", " + self.hidden_tokens", ""),
    Mutation("tokens: no room is enough", "_budget.py", "output < 1", "output < -1e9"),
    Mutation("tokens: no cap", "_turns.py", "grant.output_tokens if grant else None", "None"),
    Mutation(
        "tokens: tools run on", "_loop.py", "metered and self.budget.used_up()", "metered and ()"
    ),
    _own_node_only("tokens: not charged above", "node.model_calls += 1"),
    Mutation("tokens: failures are free", "_turns.py", "tokens or TokenUsage()", "TokenUsage()"),
    Mutation("cost: no limit", "_budget.py", "is not None and prices:", "is not None and False:"),
    Mutation("cost: none set aside", "_budget.py", "self.cost - self.held_cost", "self.cost"),
    Mutation("cost: input is free", "_budget.py", " - most_cost_of(input_tokens, 0, prices)", ""),
    _off("cost: output is free", "_budget.py", "prices.output", keyword="elif"),
    Mutation("retries: one more", "_turns.py", "retries >= entry", "retries > entry"),
    Mutation("options: ignored", "_tailor.py", "overridden(limits, asked.options)", "limits"),
    Mutation("options: not inherited", "_tailor.py", "own.limits if own else base", "base"),
    Mutation("skill: lifts limits", "_tailor.py", "own and not asked.skill_is_forced", "False"),
    Mutation("skill: allows all tools", "_dispatch.py", "setup.allowed_tools is not None", "False"),
    Mutation("ceiling: ignored", "_tailor.py", "parent), ceiling)", "parent), None)"),
    Mutation("ceiling: not inherited", "_tailor.py", "above.ceiling if above else None", "None"),
    Mutation("policy: not inherited", "_tailor.py", "above.policies if above else ()", "()"),
    Mutation("policy: Deny allows", "_dispatch.py", 'f"denied: {verdict.reason}"', "None"),
    _off("policy: a failure allows", "_dispatch.py", "work.failed"),
    _off("sequential: no waiting", "_dispatch.py", "call.after is not None"),
    _off("flag: tools start", "_dispatch.py", "under._flagged()"),
    Mutation("flag: models start", "_run.py", "self.ctx._flagged() or ", ""),
    Mutation("flag: not a root's", "_context.py", "and tree.outer.flagged", "and False"),
    Mutation("cancel: a joined run goes on", "_context.py", "self._stop(self._end)", "pass"),
    Mutation("cancel: clean-ups add up", "_loop.py", "ctx._stop(self.now())", "pass"),
    _off("cancel: a late joiner goes on", "_context.py", "stopped_at < math.inf"),
    _off("cancel: no wait for joined runs", "_work.py", "ctx._children"),
    Mutation("transcript: calls left open", "_loop.py", "self._observe(wording.STOPPED)", "pass"),
]
