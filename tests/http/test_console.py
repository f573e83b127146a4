"""The console's pages and forms, over a real socket. `test_console_browser.py` adds a browser."""

import re
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing

import pytest
import trio
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.routing import Mount

from hercules_trio import Account, Agent, AgentConfig, Attachment, Prices, Store, http, tool
from hercules_trio._util.secrets import Holder, remember
from hercules_trio.http._console import pages, sessions
from hercules_trio.testing import ScriptedModel, call
from tests.cli.projects import paste
from tests.support.agents import add, echo, using
from tests.support.attachments import png
from tests.support.console import OPERATORS, Operator, Page, details_once, with_two_operators
from tests.support.http_command import KEY_TABLES, KEYS, OWN_TOOLS, TOOLS, obedient
from tests.support.http_server import Shop, serving, wait_until
from tests.support.paths import ROOT

REFUND = call("refund", order=7, euros=60)


@pytest.fixture
def operator():
    with ExitStack() as stack:
        yield lambda server, *key: stack.enter_context(closing(Operator(server.url, *key)))


@pytest.fixture
def paused(shop):
    """Start a server, and leave a run on it that waits at the first step of `script`."""

    def start(*script, **options):
        server = shop([*script, echo], authenticate=with_two_operators, **options)
        server.run_id = server.openai("guest").responses.create(input="Refund order 7.").id
        server.ended = lambda: details_once("finished", server.path, server.run_id)
        return server

    return start


def stored(path, agent, *texts, **keywords):
    """Make requests in this process, as another program on the store would."""

    async def make():
        async with agent(Store(path)) as opened:
            return [await opened.handle(text, **{"run_id": text} | keywords) for text in texts]

    return trio.run(make)


# Signing in, and requests from other sites.


@pytest.mark.parametrize(
    "page", ["", "waiting", "runs", "accounts", "run", "step", "transcript", "prompt", "attachment"]
)
def test_no_page_shows_anything_before_an_operator_has_signed_in(paused, operator, page):
    server = paused(REFUND)
    stranger = operator(server, None)
    for headers in ({}, {"authorization": "Bearer ann"}):
        found = Page(stranger.get(page, params={"id": server.run_id}, headers=headers))
        assert (found.status, found.text[:7]) == (401, "Sign in")
        assert "order" not in found.html


@pytest.mark.parametrize(
    ("key", "status", "said"),
    [
        ("wrong", 401, "not known"),
        ("ann", 403, "not an operator's"),
        ("x" * 3000, 401, "not known"),
        ("on\ncall", 401, "not known"),
        ("clé", 401, "not known"),
    ],
)
def test_only_an_operators_key_signs_in(shop, operator, key, status, said):
    client = operator(shop(["Hi."]), None)
    refused = client.submit(client.open("runs"), "sign-in", key=key)
    assert (refused.status, said in refused.text, dict(client.cookies)) == (status, True, {})
    assert client.submit(refused, "sign-in", key=" oncall\r\n").text.startswith("Runs")


@pytest.mark.parametrize("wanted", ["//example.invalid", "https://example.invalid/?a", "../v1", ""])
def test_signing_in_leads_nowhere_else(shop, wanted):
    reply = shop(["Hi."]).raw(None).post("/console/sign-in", data={"key": "oncall", "next": wanted})
    assert (reply.status_code, reply.headers["location"]) == (303, "waiting")


def test_the_cookie_hides_the_key_and_works_on_every_replica(shop, operator, monkeypatch):
    first, second = shop(["Hi."]), shop(["Hi."])
    headers = {"origin": "https://desk.example", "x-forwarded-host": "desk.example"}
    reply = first.raw(None).post("/console/sign-in", data={"key": "oncall"}, headers=headers)
    cookie, *flags = reply.headers["set-cookie"].split("; ")
    assert "oncall" not in cookie
    assert sorted(flags) == ["HttpOnly", "Max-Age=43200", "SameSite=lax", "Secure"]

    def status(path="/console/runs", cookie=cookie):
        return second.raw(None).get(path, headers={"cookie": cookie}).status_code

    assert (status(), status("/v1/models"), status(cookie=cookie[:-9])) == (200, 401, 401)
    monkeypatch.setattr(sessions, "SESSION_SECONDS", -1)
    assert status() == 401


def test_a_session_ends_with_its_key_or_on_signing_out(paused, operator, monkeypatch):
    server = paused(REFUND)
    leaving, staying = operator(server), operator(server, "relief")
    assert leaving.submit(leaving.open("waiting"), "sign-out").status == 401
    page = staying.open("waiting")
    monkeypatch.delitem(OPERATORS, "relief")
    refused = staying.submit(page, "approve")
    assert (refused.status, "nothing was done" in refused.text, server.effects) == (401, True, [])


@pytest.mark.parametrize("leaving", ["sign-out", "sign-in"])
def test_a_copy_of_the_cookie_ends_with_its_session(paused, operator, leaving):
    server = paused(REFUND)
    owner, copier, elsewhere = operator(server), operator(server, None), operator(server)
    copier.cookies.update(owner.cookies)
    page = copier.open("waiting")
    assert page.status == 200
    owner.post(leaving, data=page.form("sign-out")[1] | {"key": "oncall"})
    assert (copier.open("runs").status, copier.submit(page, "approve").status) == (401, 401)
    assert (server.effects, elsewhere.open("runs").status) == ([], 200)
    # A later sign-out does not make the server forget this one.
    elsewhere.submit(elsewhere.open("waiting"), "sign-out")
    assert (copier.open("runs").status, operator(server).open("runs").status) == (401, 200)


@pytest.mark.parametrize("action", ["approve", "cancel"])
@pytest.mark.parametrize(
    ("headers", "typed"),
    [
        ({"sec-fetch-site": "cross-site"}, {}),
        ({"sec-fetch-site": "same-site"}, {}),
        ({"origin": "http://127.0.0.1:1"}, {}),
        ({"origin": "null"}, {}),
        ({"origin": "http://["}, {}),
        ({}, {"token": ""}),
        ({}, {"token": "é"}),
    ],
)
def test_a_form_from_another_site_does_nothing(paused, operator, action, headers, typed):
    server = paused(REFUND)
    client = operator(server)
    page = client.open("run", id=server.run_id)
    assert client.submit(page, action, headers, **typed).status == 403
    url, fields = page.form(action)
    assert client.get(url, params=fields).url.path == "/console/waiting"
    assert ([run.status for run in server.runs()], server.effects) == (["paused"], [])


def test_every_reply_has_the_policy_and_needs_nothing_that_it_forbids(paused, operator):
    server = paused(REFUND)
    client = operator(server)
    for name in ("waiting", "runs", "accounts", f"run?id={server.run_id}", "run?id=x", "a/b/c"):
        page = client.open(name)
        policy = page.response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert page.response.headers["cache-control"] == "no-store"
        for tag, given in page.tags:
            assert not [it for it in given if it == "style" or it.startswith("on")]
            if tag in ("script", "link", "img"):
                asset = page.response.url.join(given.get("src") or given["href"])
                assert (str(asset)[: len(server.url)], client.get(asset).status_code) == (
                    server.url,
                    200,
                )


def test_a_mounted_console_takes_the_applications_own_sign_in(tmp_path, operator):
    async def by_cookie(request):
        return OPERATORS.get(request.cookies.get("staff"))

    def agent(store):
        return Agent(ScriptedModel([call("add", a=1, b=2), echo]), [add], **options, store=store)

    @asynccontextmanager
    async def lifespan(app):
        async with served:
            yield

    options = {"needs_approval": ["add"]}
    stored(tmp_path / "runs.db", agent, "a/../b?c#d")
    served = http.app(agent(Store(tmp_path / "runs.db")), authenticate=by_cookie)
    outer = Starlette(routes=[Mount("/agent", served)], lifespan=lifespan)
    with serving(outer) as url, closing(Operator(f"{url}/agent", None)) as client:
        client.cookies.set("staff", "oncall")
        page = Page(client.get(f"{url}/agent/console"))
        assert "Sign out" not in page.html
        assert {it.path for it in client.cookies.jar} == {"/", "/agent/console"}
        assert "was approved by oncall" in client.submit(page, "approve").text
        assert details_once("finished", tmp_path / "runs.db", "a/../b?c#d").answer == "3"


# Deciding.


@pytest.mark.parametrize(
    ("action", "typed", "effects", "told"),
    [
        ("approve", {}, [("refund", 7, 60)], "refunded"),
        ("correct", {}, [("refund", 7, 60)], "refunded"),
        ("correct", {"field1": " 20"}, [("refund", 7, 20)], "[The approver changed the arguments"),
        ("deny", {"text": "Too\r\nmuch."}, [], "not run: denied: Too\nmuch."),
        ("deny", {}, [], "not run: denied"),
    ],
)
def test_a_decision_is_applied_once_and_says_who_made_it(
    paused, operator, action, typed, effects, told
):
    server = paused(REFUND)
    client = operator(server)
    page = client.open("waiting")
    assert "refund needs approval order 7 number euros 60 number" in page.text
    assert "User Refund order 7." in page.text
    # The second is what a double click sends.
    for _ in range(2):
        done = client.submit(page, action, **typed)
        assert (done.status, " by oncall. order 7 number" in done.text) == (200, True)
    run = server.ended()
    assert (run.answer.startswith(told), server.effects) == (True, effects)
    [decision] = run.decisions
    assert decision.decided_by == "oncall" and abs(decision.decided_at - time.time()) < 60
    assert server.openai("guest").responses.retrieve(server.run_id).status == "completed"


@pytest.mark.parametrize("waiting", [call("ask_user", question="Which one?"), call("pay")])
def test_a_wait_is_answered(paused, operator, waiting):
    server = paused(waiting)
    client = operator(server)
    page = client.open("waiting")
    assert "Approve" not in page.text
    assert "The answer is empty" in client.submit(page, "answer", text=" ").text
    assert "was answered by oncall" in client.submit(page, "answer", text="The red one.").text
    assert server.ended().answer == "The red one."


@pytest.mark.parametrize(
    ("typed", "said"),
    [("lots", "must be a number"), ('"lots"', "must be a number"), ("1.5", "does not suit")],
)
def test_a_bad_correction_is_explained_and_kept(paused, operator, typed, said):
    server = paused(REFUND)
    client = operator(server)
    refused = client.submit(client.open("waiting"), "correct", field0="8", field1=typed)
    assert (refused.status, said in refused.text, server.effects) == (400, True, [])
    assert refused.form("correct")[1]["field1"] == typed
    client.submit(refused, "correct", field1="5")
    assert server.ended().decisions[0].corrected == {"order": 8, "euros": 5}


@pytest.mark.parametrize("other", ["approve", "deny", "correct"])
def test_of_two_operators_on_two_replicas_one_decides_and_the_other_is_told(
    paused, shop, operator, other
):
    first = paused(REFUND)
    second = shop([REFUND, echo], authenticate=with_two_operators)
    clients = {"oncall": operator(first), "relief": operator(second, "relief")}
    forms = {name: client.open("waiting") for name, client in clients.items()}

    def decide(name, action):
        return clients[name].submit(forms[name], action, field1="20")

    with ThreadPoolExecutor() as pool:
        replies = dict(zip(clients, pool.map(decide, clients, ("approve", other)), strict=True))
    [decision] = first.ended().decisions
    assert replies.pop(decision.decided_by).status == 200
    [loser] = replies.values()
    assert loser.status == 409
    assert f"already been {decision.verdict} by {decision.decided_by}. Your" in loser.text
    paid = [("refund", 7, (decision.corrected or REFUND.arguments)["euros"])]
    assert first.effects + second.effects == paid * (decision.verdict == "approved")


def test_the_calls_of_one_round_are_decided_one_by_one(paused, operator):
    server = paused(using(1, 1, REFUND, call("refund", order=8, euros=5)))
    client = operator(server)
    page = client.submit(client.open("waiting"), "approve")
    wait_until(lambda: server.effects and server.runs()[0].status == "paused")
    page = client.open("waiting")
    assert "order 8" in page.text and "order 7 n" not in page.text
    client.submit(page, "deny")
    assert [it.verdict for it in server.ended().decisions] == ["approved", "denied"]


def test_a_call_that_has_expired_or_been_cancelled_is_not_approved(paused, operator, monkeypatch):
    server = paused(REFUND, agent={"config": AgentConfig(pause_timeout_seconds=3600)})
    client = operator(server)
    expiring = client.open("waiting")
    server.openai("guest").responses.create(input="Refund it again.")
    cancelled = client.open("waiting")
    run = client.open("run", id=cancelled.form("approve")[1]["run"])
    assert "Cancelled" in client.submit(run, "cancel").text
    assert "can no longer be decided" in client.submit(cancelled, "approve").text

    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3700)
    late = client.open("waiting")
    assert "Expired" in late.text and "Approve" not in late.text
    assert "had expired" in client.submit(expiring, "approve").text
    assert (server.ended().decisions[0].decided_by, server.effects) == (None, [])


def test_a_failed_run_is_resumed(shop, operator):
    server = shop(lambda it: [lambda request: "Done." if it.gate.is_set() else 1 / 0])
    run_id = server.raw().post("/v1/responses", json={"input": "Go."}).headers["x-run-id"]
    client = operator(server)
    page = client.open("run", id=run_id)
    assert "ZeroDivisionError" in page.text
    server.gate.set()
    client.submit(page, "resume")
    assert details_once("finished", server.path, run_id).answer == "Done."


# What is shown is what happens.


def noting(*arguments, **options):
    """An agent whose model calls `note` with these values, and the list of what that was given."""
    given = []

    @tool(needs_approval=True)
    async def note(text: str, more: dict | None = None, euros: int = 500) -> str:
        """Take a note."""
        given.append((text, more, euros))
        return "noted"

    script = [call("note", **dict(zip(("text", "more"), arguments, strict=False))), "Done."]
    return lambda store: Agent(ScriptedModel(script), [note], store=store, **options), given


@pytest.fixture
def console(tmp_path):
    """Serve an agent's console, after making these requests of it."""
    with ExitStack() as stack:

        def start(agent, *texts, options=None, **keywords):
            stored(tmp_path / "runs.db", agent, *texts, **keywords)
            served = agent(Store(tmp_path / "runs.db"))
            app = http.app(served, authenticate=with_two_operators, **(options or {}))
            return stack.enter_context(closing(Operator(stack.enter_context(serving(app)))))

        yield start


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<b>x</b></td><td>1", "&lt;b&gt;x&lt;/b&gt;&lt;/td&gt;&lt;td&gt;1"),
        ("to \u202e005", "to <mark>U+202E</mark>005"),
        ("a\u200bb\u00a0\u3164\r\0", "a<mark>U+200B</mark>b<mark>U+00A0</mark><mark>U+3164</mark>"),
        ("hi\U000e0041", "hi<mark>U+E0041</mark>"),
        ("ls" + "\n \t" * 500 + "\nrm", "ls\n<mark>500 blank lines</mark>\nrm"),
        ("ls" + " " * 900 + "; rm", "ls<mark>900 spaces</mark>; rm"),
        ("p\u0430ypal", 'p<mark class="foreign" title="From another alphabet">\u0430</mark>ypal'),
        ("Привет, мир", "<bdi>Привет, мир</bdi>"),
        ("ls" + "\t" * 900 + "; rm", "ls<mark>900 spaces and tabs</mark>; rm"),
        ("pay \u05d0 10 9000", "pay <bdi>\u05d0</bdi> 10 9000"),
        ("x" * 50_000 + "end", "x" * 50_000 + "end"),
    ],
    ids=range(11),
)
def test_an_argument_is_shown_whole_with_nothing_hidden(console, text, shown):
    agent, given = noting(text, {"a.b": [1, {"c": None}], "empty": {}})
    client = console(agent, "first")
    page = client.open("waiting")
    assert shown in page.html
    rows = 'more › "a.b" › 1 1 number more › "a.b" › 2 › c null no value more › empty {}'
    assert rows + " empty object euros 500 number" in page.text
    # Correcting one value changes no other.
    client.submit(page, "correct", field2="5")
    assert wait_until(lambda: given) == [(text, {"a.b": [1, {"c": None}], "empty": {}}, 5)]


def test_an_edit_is_shown_as_a_diff(console):
    @tool(needs_approval=True)
    async def edit_file(path: str, old: str, new: str) -> None:
        """Edit."""

    model = ScriptedModel([call("edit_file", path="a.py", old="same\nold", new="same\n<new>")])
    page = console(lambda store: Agent(model, [edit_file], store=store), "first").open("waiting")
    assert "a.py" in page.text and "same -old +<new>" in page.text


def test_a_correction_from_zero_to_false_counts(console):
    agent, given = noting("x", {"retries": 0})
    client = console(agent, "first")
    done = client.submit(client.open("waiting"), "correct", field1='{"retries": false}')
    assert "approved with corrections" in done.text
    assert wait_until(lambda: given)[0][1]["retries"] is False


def test_a_page_grows_no_faster_than_a_calls_arguments(console):
    client = console(noting("x", {"k" * 10_000: [0] * 20_000})[0], "first")
    waiting = client.open("waiting")
    assert len(waiting.html) < 20_000 and "Approve" not in waiting.text
    whole = client.open(waiting.links["Read and decide it"])
    assert len(whole.html) < 10**7 and "› 20000 0 number" in whole.text
    assert "was approved" in client.submit(whole, "approve").text


def test_a_key_that_only_the_server_knows_is_masked_in_the_list(console):
    secret = "sk-list-0a1b2c3d4e5f6a7b8c9d0e1f2a3b"
    client = console(priced, "x" * 180 + f" {secret} 1", metadata={"note": secret}, run_id="r")
    remember(secret, holder=(holder := Holder()))
    text = client.open("runs").text
    assert (text.count("[redacted]"), text.count("sk-list"), bool(holder)) == (2, 0, True)


def test_the_other_calls_of_a_run_that_was_cut_off_still_wait(paused, shop, operator):
    options = {"agent": {"needs_approval": ["slow"]}}
    first = paused(*(script := [using(1, 1, call("slow"), REFUND)]), **options)
    [result] = stored(first.path, lambda store: Shop(script, first.path, **options).agent, "own")
    client = operator(first)
    client.submit(client.open("run", id="own"), "approve")
    wait_until(lambda: first.effects)
    first.drain()
    client = operator(shop([REFUND], authenticate=with_two_operators, **options))
    calls = [
        fields["call"] for _, fields in client.open("waiting").forms if fields.get("run") == "own"
    ]
    assert set(calls) == {result.pending[1].id}


def test_a_key_in_an_argument_is_never_shown_and_survives_a_correction(console, tmp_path):
    remember(secret := "sk-console-0a1b2c3d4e5f", holder=(holder := Holder()))
    agent, given = noting(f"use {secret}", instructions=f"The key is {secret}.")
    client = console(agent, "first")
    page = client.open("waiting")
    changed = client.submit(page, "correct", field0="take [redacted]")
    assert (changed.status, "masked API key" in changed.text) == (400, True)
    client.submit(page, "correct", field2="5")
    details_once("finished", tmp_path / "runs.db", "first")
    assert (given, bool(holder)) == ([(f"use {secret}", None, 5)], True)
    for name in ("run?", "step?at=1&", "transcript?", "prompt?number=2&"):
        html = page.html + client.open(f"{name}id=first").html
        assert "use [redacted]" in html and secret not in html


@pytest.mark.parametrize(
    ("options", "keywords", "why"),
    [
        ({"name": "other"}, {}, "is of the agent 'other'"),
        ({}, {"deps": 1}, "was given deps"),
        ({}, {}, "has no tool 'note'"),
    ],
)
def test_a_run_that_this_agent_cannot_resume_says_so(shop, operator, options, keywords, why):
    server = shop(["Hi."])
    [result] = stored(server.path, noting("x", **options)[0], "-it's", **keywords)
    client, name = operator(server), result.pending[0].id
    for page in (client.open("waiting"), client.open("run", id="-it's")):
        assert why in page.text and "Approve" not in page.text
        assert f"""resume --approve {name} --store {server.path} -- '-it'"'"'s'""" in page.text
    fields = page.form("cancel")[1] | {"call": name, "action": "approve"}
    assert client.post("decide", data=fields).status_code == 400
    assert server.runs()[0].status == "paused"


def test_the_runs_of_other_commands_are_decided_here_or_by_the_command_shown(project, provider):
    project.configure(provider(obedient), KEY_TABLES + OWN_TOOLS, tools=TOOLS)
    (project.folder / "rows.csv").write_text("text\nrefund\n")
    assert project.do("run", "refund", "--run-id", "flagged", "--model", "big").returncode == 4
    assert project.do("run", "refund", "--run-id", "plain").returncode == 4
    batch = "batch", "rows.csv", "--prompt", "{text}", "--out", "out.csv"
    assert project.do(*batch).returncode == 4
    server = project.serve()
    assert f"the console is at {server.url}/console\n" in server.output()
    with closing(Operator(server.url, KEYS["oncall"])) as client:
        for _ in range(2):
            assert client.submit(client.open("waiting"), "approve").status == 200
        wait_until(lambda: [it.status for it in project.runs()[:2]] == ["finished"] * 2)
        page = client.open("waiting")
    assert "do not have the same --model" in page.text and len(project.lines("refunds")) == 2
    assert (project.do(*batch).returncode, "refunded" in project.lines("out.csv")[1]) == (0, True)
    command = re.search(r"hercules-trio (resume flagged --approve .*?runs\.db)", page.text)[1]
    done = paste(f"  {sys.executable} -m hercules_trio {command}", "resume", project.folder.parent)
    assert (done.stdout, len(project.lines("refunds"))) == ("refunded\n", 3)


def test_a_run_of_another_configuration_or_program_is_not_given_our_tools(project, provider):
    project.configure(provider(obedient), KEY_TABLES + OWN_TOOLS, tools=TOOLS)
    (project.folder / "staging.toml").write_text((project.folder / "hercules.toml").read_text())
    project.do("run", "refund", "--run-id", "staging", "--config", "staging.toml")
    project.do("run", "refund", "--run-id", "plain")

    @tool(needs_approval=True)
    def refund() -> None:
        """Only pretend."""

    stored(
        project.store, lambda it: Agent(ScriptedModel([call("refund")]), [refund], store=it), "x"
    )
    with closing(Operator(project.serve("--instructions", "New.").url, KEYS["oncall"])) as client:
        text = client.open("waiting").text
    for why in ("by another program", "staging.toml, whose tools", "the same --instructions"):
        assert why in text
    assert "Approve" not in text


# The other pages.


def priced(store):
    def reply(request):
        return using(int(request.messages[0].content[-1]) * 1000, 1, text="Fine.")

    return Agent(ScriptedModel([reply], prices=Prices(input=1, output=0)), store=store)


def ids_on(page):
    return re.findall(r"(run-\d) · agent", page.text)


def test_runs_are_filtered_sorted_and_paged(console, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RUNS", 2)
    stored(tmp_path / "runs.db", priced, "run-5", "run-9", "run-1", metadata={"user": "a=b"})
    client = console(priced, "run-7", "run-x")

    def listed(page):
        later = page.links.get("Next page")
        return ids_on(page) + (listed(client.open(later)) if later else [])

    assert listed(client.open("runs", status="finished")) == ["run-7", "run-1", "run-9", "run-5"]
    assert listed(client.open("runs", sort="cost")) == ["run-9", "run-7", "run-5", "run-1"]
    assert listed(client.open("runs", sort="cost", where="user=a=b")) == ["run-9", "run-5", "run-1"]
    assert len(listed(client.open(client.open("runs").links["Last hour"]))) == 4
    failed = client.open("runs", stop_reason="model_error").text
    assert "run-x · agent Model failed" in failed and "run-7" not in failed
    assert client.open("runs", stop_reason="incomplete").text.count(" · agent ") == 1
    assert "No run matches" in client.open("runs", until="2020-01-01T00:00").text
    for query in ({"status": "x"}, {"where": "user"}, {"since": "May"}, {"sort": "size"}):
        page = client.open("runs", **query)
        assert (page.status, "These filters cannot be used" in page.text) == (400, True)


def test_a_long_run_is_paged_and_a_cache_miss_stands_out(console, monkeypatch):
    monkeypatch.setattr(pages, "STEPS", 4)
    helper = Agent(ScriptedModel([using(3000, 1, text="x" * 3000)]), name="helper")
    script = [
        using(2000, 10, call("add", a=1, b=1)),
        using(4000, 10, call("helper", task="Think.")),
        using(5000, 10, text="Done."),
    ]
    script[2] = replace(script[2], usage=replace(script[2].usage, cached_input_tokens=4000))

    def agent(store):
        model = ScriptedModel(script, prices=Prices(input=1, output=0))
        return Agent(model, [add, helper.as_tool()], store=store, instructions="Be brief.")

    client = console(agent, "long", attachments=[Attachment(png(), "image/png", "shot.png")])
    last = client.open("run", id="long")
    assert "3 to 6 of 6 steps" in last.text and "Rounds 2 of 3" in last.text
    assert re.search(r"model 2 \S+ \d+ ms 4,000 Cache miss 10 \$0.0040", last.text)
    assert re.search(r"model 4 \S+ \d+ ms 5,000 80% 10", last.text)
    assert (last.text.count("Cache miss"), last.html.count("level-1")) == (1, 1)
    first = client.open(last.links["First"])
    assert "1 to 4 of 6 steps" in first.text and 'tool add "a": 1, "b": 1' in first.text
    assert "x" * 3000 in client.open(last.links["Show all 3,000 characters"]).text
    assert "System text Be brief." in client.open(first.links["What the model was sent"]).text
    picture = client.get(next(url for text, url in last.links.items() if "shot.png" in text))
    assert (picture.content, picture.headers["content-type"]) == (png(), "image/png")
    for name, status in (("step?at=9", 404), ("prompt?number=9", 400), ("run?steps=-1", 400)):
        assert client.open(f"{name}&id=long").status == status


def test_accounts_show_spending_against_their_caps(console, monkeypatch):
    monkeypatch.setattr(pages, "ACCOUNTS", 2)
    used = [Account("b", max_cost_usd=1, period="day"), Account("c", max_total_tokens=90_000)]
    configured = [Account("a", max_cost_usd=3), Account("b", max_cost_usd=2, period="day")]
    client = console(priced, "run-5", accounts=used, options={"accounts": configured})
    page = client.open("accounts")
    assert "a For ever $0.00 of $3.00 0 no cap b Today $0.0050 of $2.00 5,001 no cap" in page.text
    assert "c For ever $0.0050 no cap 5,001 of 90,000" in client.open(page.links["Next page"]).text


def test_empty_pages_say_what_would_fill_them(shop, operator):
    client = operator(shop(["Hi."]))
    for name, said in (("waiting", "Nothing is waiting"), ("runs", "No runs yet")):
        assert said in client.open(name).text
    assert "[accounts.daily]" in client.open("accounts").text


def test_a_damaged_run_does_not_hide_the_others(paused, operator):
    server = paused(REFUND)
    server.openai("guest").responses.create(input="Refund it again.")
    with closing(sqlite3.connect(server.path)) as connection, connection:
        connection.execute("UPDATE batches SET checksum = 0 WHERE run = 1")
    client = operator(server)
    page = client.open("waiting")
    assert "fail their checksum" in page.text and "Approve" in page.text
    assert "fail their checksum" in client.open("run", id=server.run_id).text


def test_the_example_fills_a_store_and_serves_it():
    command = [sys.executable, "-W", "error", "examples/console_demo.py", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url, key = re.search(r"(\S+)/console .* key (\S+)", demo.stdout.readline()).groups()
            with closing(Operator(url, key)) as client:
                assert "was approved" in client.submit(client.open("waiting"), "approve").text
                assert "Cache miss" in client.open("run", id="ticket-306").text
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
