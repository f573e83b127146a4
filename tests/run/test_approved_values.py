"""What a policy and an approver are shown is what the tool gets."""

import dataclasses
import datetime
import enum
import inspect
import itertools
import json
import os
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr
from typing_extensions import TypedDict

from hercules_trio import Agent, ConfigError, Deny, LoopContext, Pause, Store, Tool, tool
from hercules_trio._tool.tool import SchemaTool
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import shell
from tests.support.agents import nap, observations
from tests.support.interruptions import crash_after

CASES = int(os.environ.get("VALUES_CASES", "40"))


class Desk:
    """Each step is taken by a new agent, as it would be by a new process."""

    def __init__(self, arguments, *, verdict=lambda arguments: Pause("look")):
        self.store, self.got, self.seen = Store(":memory:"), [], []
        self.script, self.verdict = [call("act", **arguments), "done"], verdict

    def policy(self, request, ctx):
        self.seen.append(request.arguments)
        return self.verdict(request.arguments)

    def tool(self, **parameters):
        """A tool with these parameters: each is a type, or a type and a default."""

        async def act(**values):
            self.got.append(values)

        pairs = {name: it if type(it) is tuple else (it, EMPTY) for name, it in parameters.items()}
        act.__annotations__ = {name: hint for name, (hint, _) in pairs.items()}
        act.__signature__ = inspect.Signature(
            [inspect.Parameter(name, KEYWORD, default=it) for name, (_, it) in pairs.items()]
        )
        return tool(act)

    def agent(self, *tools, **settings):
        settings = {"policy": self.policy} | settings
        return Agent(ScriptedModel(self.script), tools, store=self.store, **settings)

    async def ask(self, made):
        async with self.agent(made) as agent:
            self.result = await agent.handle("go", run_id="run")
        return self.result

    async def decide(self, made, decision=True, **settings):
        async with self.agent(made, **settings) as agent:
            self.result = await agent.resume("run", {self.result.pending[0].id: decision})
        return self.result


EMPTY, KEYWORD = inspect.Parameter.empty, inspect.Parameter.KEYWORD_ONLY


# Generated types


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Shape(NamedTuple):
    hint: Any
    # Gives what a model might write.
    write: Any
    # Returns a default value, which may be different each time.
    make: Any = None


class Types:
    def __init__(self, rng, family):
        self.rng, self.family, self.numbers = rng, family, itertools.count(100)
        # The JSON objects generated for classes, so that a test can add an unknown key to one.
        self.objects = []

    def leaf(self):
        rng = self.rng
        shapes = [
            Shape(int, lambda: rng.randrange(9), self.numbers.__next__),
            Shape(float, lambda: rng.choice([2, 2.5]), lambda: 500.0),
            Shape(bool, lambda: rng.random() < 0.5, lambda: False),
            Shape(str, lambda: rng.choice(["007", " mug ", "é"]), lambda: uuid.uuid4().hex),
            Shape(Colour, lambda: "blue", lambda: Colour.RED),
            Shape(uuid.UUID, lambda: "A" * 32, uuid.uuid4),
            Shape(Decimal, lambda: "1.50", lambda: Decimal("9.99")),
            Shape(datetime.datetime, lambda: "2027-01-02T03:04:05", datetime.datetime.now),
            Shape(Path, lambda: "a//b/", lambda: Path("c")),
        ]
        if self.family == "pydantic":
            shapes += [
                Shape(Annotated[int, AfterValidator(lambda it: it * 100)], lambda: 7, lambda: 5),
                Shape(Annotated[str, AfterValidator(str.strip)], lambda: " a ", lambda: "b"),
            ]
        return rng.choice(shapes)

    def shape(self, depth):
        rng = self.rng
        if not depth or rng.random() < 0.35:
            return self.leaf()
        if rng.random() < 0.5:
            return self.record(depth - 1)
        hint, write, _ = self.shape(depth - 1)
        return rng.choice(
            [
                Shape(list[hint], lambda: [write() for _ in range(rng.randrange(3))], list),
                Shape(dict[str, hint], lambda: {"key": write()}, dict),
                Shape(hint | None, lambda: write() if rng.random() < 0.7 else None, lambda: None),
            ]
        )

    def record(self, depth):
        rng = self.rng
        shapes = {f"field_{n}": self.shape(depth) for n in range(rng.randint(1, 3))}
        made = {name: it.make for name, it in shapes.items() if it.make and rng.random() < 0.6}
        is_renamed = self.family != "dataclass" and rng.random() < 0.5
        keys = {name: name.upper() if is_renamed else name for name in shapes}
        title = f"Record{next(self.numbers)}"
        if self.family == "pydantic":
            fields = {
                name: (it.hint, Field(alias=keys[name], default_factory=made.get(name)))
                for name, it in shapes.items()
            }
            kind = pydantic.create_model(title, **fields)
        else:
            field = dataclasses.field if self.family == "dataclass" else msgspec.field
            fields = [
                (name, it.hint, *([field(default_factory=made[name])] if name in made else []))
                for name, it in shapes.items()
            ]
            if self.family == "dataclass":
                kind = dataclasses.make_dataclass(title, fields, kw_only=True)
            else:
                kind = msgspec.defstruct(title, fields, kw_only=True, rename=keys)

        def write():
            given = [name for name in shapes if name not in made or rng.random() < 0.4]
            self.objects.append({keys[name]: shapes[name].write() for name in given})
            return self.objects[-1]

        return Shape(kind, write)


def by_its_library(value):
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    return msgspec.to_builtins(value, enc_hook=str)


class Remote(SchemaTool):
    async def invoke(self, bound, ctx):
        self.got.append(bound)


@pytest.mark.parametrize("family", ["msgspec", "dataclass", "pydantic", "schema"])
async def test_what_is_shown_is_what_runs(family):
    unseen_by_the_model = 0
    for seed in range(CASES):
        types = Types(rng := random.Random(seed), "msgspec" if family == "schema" else family)
        shape, limit = types.record(3), types.leaf()
        written = {"job": shape.write()} | ({"limit": limit.write()} if seed % 2 else {})
        desk = Desk(written)
        made = desk.tool(job=shape.hint, limit=(limit.hint, limit.make()))
        if family == "schema":
            made = Remote("act", "", made.parameters)
            made.got = desk.got

        [pending] = (await desk.ask(made)).pending
        assert (await desk.store.runs())[0].pending == [pending]
        assert (await desk.decide(made)).stop_reason == "answered", seed
        [got] = [{name: by_its_library(it) for name, it in run.items()} for run in desk.got]
        shown = [json.dumps(it, sort_keys=True) for it in (*desk.seen, pending.arguments)]
        assert shown == [json.dumps(got, sort_keys=True)] * 3, seed
        unseen_by_the_model += got != written

        rng.choice(types.objects)["dryRun"] = True
        result = await Desk(written).ask(made)
        if family == "schema":
            assert result.pending[0].arguments == written
        else:
            assert "dryRun" in observations(result)[0], seed
            assert (result.pending, len(desk.got)) == ([], 1)
    assert unseen_by_the_model == 0 if family == "schema" else unseen_by_the_model > CASES / 2


# Unknown keys


class Job(msgspec.Struct, omit_defaults=True, tag=True):
    table: str
    dry_run: bool = False


class Other(msgspec.Struct, tag=True):
    name: str = ""


class Row(msgspec.Struct, array_like=True):
    table: str


class JobDict(TypedDict, total=False):
    table: str
    dry_run: bool


class JobModel(BaseModel):
    table: str
    dry_run: bool = False


@dataclasses.dataclass
class Purge:
    table: str


@dataclasses.dataclass
class Backup:
    folder: str


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    jobs: list[JobModel | Backup] = []


DRY = {"table": "orders", "dryRun": True}


@pytest.mark.parametrize(
    ("hint", "written"),
    [
        (Job | Other, {"type": "Job", **DRY}),
        (JobDict, DRY),
        (JobModel, DRY),
        (Annotated[JobDict, Field(description="A job."), AfterValidator(dict)], DRY),
        (tuple[int, Purge], [1, DRY]),
        (list[Purge | Backup], [DRY]),
        (Row, ["orders", True]),
        (Open, {"jobs": [DRY]}),
    ],
)
async def test_an_unknown_key_is_refused_at_any_depth(hint, written):
    desk = Desk({"job": written})
    result = await desk.ask(desk.tool(job=hint))
    assert observations(result)[0].startswith("not run: bad arguments")
    assert (desk.seen, desk.got) == ([], [])


async def test_a_class_that_allows_extras_gets_them_and_shows_them():
    written = {"jobs": [{"table": "orders"}, {"folder": "a"}], "note": 1}
    desk = Desk({"job": written}, verdict=lambda arguments: None)
    await desk.ask(desk.tool(job=Open))
    jobs = [{"table": "orders", "dry_run": False}, {"folder": "a"}]
    assert (desk.seen, desk.got[0]["job"].note) == ([{"job": {"jobs": jobs, "note": 1}}], 1)


# What is shown


async def test_a_policy_sees_the_number_that_pydantic_makes_of_a_text():
    class Refund(BaseModel):
        order: int

    desk = Desk({"it": {"order": "007"}}, verdict=lambda it: it["it"]["order"] != 7 or Deny("no"))
    assert observations(await desk.ask(desk.tool(it=Refund))) == ["not run: denied: no"]


async def test_no_serializer_hides_a_value_and_no_secret_default_is_shown():
    class Login(BaseModel):
        euros: int = Field(500, exclude=True)
        password: SecretStr
        token: SecretStr = SecretStr("of the server")

    desk = Desk({"job": {"table": "a"}, "login": {"password": "typed"}})
    made = desk.tool(job=Job, login=Login, client=(Any, object()), most=(float, float("inf")))
    assert (await desk.ask(made)).pending[0].arguments == {
        "job": {"type": "Job", "table": "a", "dry_run": False},
        "login": {"euros": 500, "password": "typed"},
        "most": "inf",
    }
    await desk.decide(made)
    login = desk.got[0]["login"]
    assert [it.get_secret_value() for it in (login.password, login.token)] == [
        "typed",
        "of the server",
    ]


async def test_a_tool_of_ones_own_class_shows_what_it_has_bound():
    class Own(Tool):
        def bind(self, arguments):
            return {"order": int(arguments["order"])}

        async def invoke(self, bound, ctx):
            return bound

    desk = Desk({"order": "007"})
    made = Own("act", "", {"type": "object", "properties": {"order": {}}})
    assert (await desk.ask(made)).pending[0].arguments == {"order": 7}


async def test_a_call_is_validated_once_for_the_policy_and_the_tool():
    numbers = itertools.count()
    desk = Desk({"n": 0}, verdict=lambda arguments: arguments.update(n="changed by the policy"))
    await desk.ask(desk.tool(n=Annotated[int, AfterValidator(lambda _: next(numbers))]))
    assert (desk.got, next(numbers)) == ([{"n": 0}], 1)


# A pause fixes the values


async def test_a_value_that_the_class_stamps_on_itself_is_fixed_by_the_pause():
    @dataclasses.dataclass
    class Payment:
        euros: int
        reference: uuid.UUID = dataclasses.field(init=False, default=uuid.UUID(int=0))

        def __post_init__(self):
            self.reference = uuid.uuid4()

    desk = Desk({"payments": [{"euros": 5}]})
    [pending] = (await desk.ask(made := desk.tool(payments=list[Payment]))).pending
    await desk.decide(made)
    assert msgspec.to_builtins(desk.got) == [pending.arguments]


@pytest.mark.parametrize("is_still_gated", [True, False])
async def test_a_new_default_does_not_change_an_approved_call(is_still_gated):
    desk = Desk({"order": 7})
    [pending] = (await desk.ask(desk.tool(order=int, euros=(int, 500)))).pending
    assert pending.arguments == {"order": 7, "euros": 500}
    policy = desk.policy if is_still_gated else None
    await desk.decide(desk.tool(order=int, euros=(int, 5000)), policy=policy)
    assert desk.got == [{"order": 7, "euros": 500}]


@pytest.mark.parametrize("change", ["parameter", "constraint", "kind"])
async def test_a_call_that_cannot_run_as_it_was_approved_is_asked_again(change):
    desk = Desk({"order": 7})
    first = await desk.ask(desk.tool(order=int, euros=(int, 500)))
    if change == "parameter":
        made = desk.tool(order=int, euros=(int, 500), notify=(bool, True))
    elif change == "constraint":
        made = desk.tool(order=int, euros=(Annotated[int, msgspec.Meta(le=100)], 100))
    else:
        made = Remote("act", "", {"type": "object"})
        made.got = desk.got
    [pending] = (await desk.decide(made)).pending
    assert (desk.got, pending.id != first.pending[0].id) == ([], True)
    assert "approved" in pending.reason
    await desk.decide(made)
    assert desk.got == [pending.arguments]


async def test_a_command_that_would_run_in_another_folder_is_asked_again(tmp_path, monkeypatch):
    desk = Desk({"command": "rm data.txt"})
    for name in ("staging", "production"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.txt").touch()
    monkeypatch.chdir(tmp_path / "staging")
    await desk.ask(shell.renamed("act"))
    monkeypatch.chdir(tmp_path / "production")
    [pending] = (await desk.decide(shell.renamed("act"))).pending
    assert f"would now run as a command in {tmp_path / 'production'}" in pending.reason
    assert len(list(tmp_path.glob("*/data.txt"))) == 2


# Corrections


def by_amount(arguments):
    return Pause("above 500") if arguments["euros"] > 500 else Pause("a refund")


@pytest.mark.parametrize(
    ("asked", "corrected", "pauses"),
    [(20, 5000, True), (20, 30, False), (600, 5000, False), (600, 600, False)],
)
async def test_a_correction_pauses_again_for_a_new_reason(asked, corrected, pauses):
    desk = Desk({"euros": asked}, verdict=by_amount)
    await desk.ask(made := desk.tool(euros=int))
    result = await desk.decide(made, {"euros": corrected})
    if pauses:
        [pending] = result.pending
        assert (pending.arguments, pending.reason, desk.got) == ({"euros": 5000}, "above 500", [])
        await desk.decide(made)
    assert desk.got == [{"euros": corrected}]


@pytest.mark.parametrize("decision", [True, {"euros": 20}, {"euros": 20, "note": ""}])
async def test_unchanged_arguments_never_pause_again(decision):
    reasons = itertools.count()
    desk = Desk({"euros": 20}, verdict=lambda arguments: Pause(f"reason {next(reasons)}"))
    await desk.ask(made := desk.tool(euros=int, note=(str, "")))
    assert (await desk.decide(made, decision)).stop_reason == "answered"


async def test_a_correction_that_a_validator_multiplies_again_is_shown_first():
    desk = Desk({"cents": 20, "note": "a"})
    made = desk.tool(cents=Annotated[int, AfterValidator(lambda euros: euros * 100)], note=str)
    [pending] = (await desk.ask(made)).pending
    [again] = (await desk.decide(made, pending.arguments | {"note": "b"})).pending
    assert (pending.arguments["cents"], again.arguments["cents"], desk.got) == (2000, 200_000, [])


# What a store cannot hold


@pytest.mark.parametrize("lacking", ["deps", "tools"])
async def test_a_run_stays_paused_until_it_gets_its_deps_and_tools_again(lacking):
    async def act(ctx: LoopContext) -> str:
        return ctx.deps["name"]

    desk, given = Desk({}), {"deps": {"name": "shop"}, "tools": [act]}
    async with desk.agent() as agent:
        paused = await agent.handle("go", run_id="run", **given)
        approval = {paused.pending[0].id: True}
        with pytest.raises(ConfigError, match=lacking):
            await agent.resume("run", approval, **{k: v for k, v in given.items() if k != lacking})
        assert await agent.resume("run") == paused
        assert observations(await agent.resume("run", approval, **given)) == ["shop"]


@pytest.mark.parametrize(("before", "now"), list(itertools.product([False, True], repeat=2)))
async def test_a_call_is_repeated_only_if_it_was_repeatable_when_it_started(
    autojump_clock, before, now
):
    desk = Desk({"seconds": 5})
    async with desk.agent(tool(nap, name="act", repeatable=before), policy=None) as agent:
        await crash_after(1, lambda: agent.handle("go", run_id="run"))
    async with desk.agent(tool(nap, name="act", repeatable=now), policy=None) as agent:
        result = await agent.resume("run")
    assert observations(result) == ["rested" if before and now else "interrupted, outcome unknown"]


async def test_a_key_in_the_arguments_runs_as_written_and_is_not_stored(tmp_path, monkeypatch):
    OpenAIModel("m", api_key=(key := "sk-arguments-0123456789"), base_url="http://127.0.0.1:1")
    desk = Desk({"text": f"use {key}"})
    desk.store = Store(tmp_path / "runs.db")
    await desk.ask(made := desk.tool(text=str))
    assert (await desk.store.runs())[0].pending[0].arguments == {"text": f"use {key}"}
    with monkeypatch.context() as elsewhere, pytest.raises(ConfigError, match="API key in its"):
        elsewhere.setattr("hercules_trio._util.secrets._registry.in_order", [])
        await desk.decide(made)
    await desk.decide(made)
    assert desk.got == [{"text": f"use {key}"}]
    assert key.encode() not in (tmp_path / "runs.db").read_bytes()


async def test_the_context_may_name_a_type_that_only_type_checkers_import():
    async def plain(ctx: "LoopContext[Deps]") -> None: ...  # noqa: F821
    async def quoted(ctx: LoopContext["Deps"]) -> None: ...  # noqa: F821
    async def optional(n: "int", ctx: "LoopContext[app.Deps[int]] | None" = None): ...  # noqa: F821
    async def wrong(order: "Order") -> None: ...  # noqa: F821

    assert [tool(it).signature.context_parameter for it in (plain, quoted, optional)] == ["ctx"] * 3
    with pytest.raises(ConfigError, match="Order"):
        tool(wrong)


@pytest.mark.parametrize(("euros", "is_asked_again"), [(20, True), (500, False)])
async def test_a_correction_runs_with_no_default_that_was_not_shown(euros, is_asked_again):
    desk = Desk({"order": 7, "euros": euros})
    await desk.ask(made := desk.tool(order=int, euros=(int, 500)))
    result = await desk.decide(made, {"order": 8})
    due = [{"order": 8, "euros": 500}]
    shown = [pending.arguments for pending in result.pending]
    assert (shown, desk.got) == ((due, []) if is_asked_again else ([], due))


async def test_what_is_shown_can_be_sent_back_as_a_correction():
    @pydantic.dataclasses.dataclass
    class Options:
        force: dataclasses.InitVar[bool] = False

        def __post_init__(self, force):
            self.is_forced = force

    class Purge(BaseModel):
        table: str
        options: Options
        dry_run: bool = Field(False, validation_alias=pydantic.AliasChoices("dryRun", "dry"))
        token: SecretStr = SecretStr("of the server")

    desk = Desk({"it": {"table": "a", "options": {"force": True}, "dry": True}})
    [pending] = (await desk.ask(made := desk.tool(it=Purge))).pending
    assert pending.arguments == {"it": {"table": "a", "options": {"force": True}, "dryRun": True}}
    await desk.decide(made, {"it": pending.arguments["it"] | {"table": "b"}})
    got = desk.got[0]["it"]
    assert (got.table, got.options.is_forced, got.dry_run) == ("b", True, True)
    assert got.token.get_secret_value() == "of the server"


@pytest.mark.parametrize(
    ("written", "unknown"),
    [({"dryRun": True}, "dryRun"), ({"parts": [{"dryRun": True}]}, "parts[0].dryRun"), ({}, None)],
)
async def test_a_model_with_its_own_init_refuses_an_unknown_key(written, unknown):
    class Part(BaseModel):
        dry_run: bool = False

    class Purge(Part):
        parts: tuple[Part, ...] = ()

        def __init__(self, **values):
            super().__init__(**values)

    desk = Desk({"it": written}, verdict=lambda it: True)
    [said] = observations(await desk.ask(desk.tool(it=Purge)))
    assert (f"Unknown field - at `$.it.{unknown}`" in said, bool(desk.got)) == (
        bool(unknown),
        not unknown,
    )
