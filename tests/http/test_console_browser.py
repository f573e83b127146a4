"""The console in Chromium. These tests need Playwright and `chromium`, and skip without them."""

import shutil
from contextlib import ExitStack

import pytest
from starlette.responses import HTMLResponse

from hercules_trio.testing import call
from tests.support.agents import echo
from tests.support.console import details_once, with_two_operators
from tests.support.http_server import serving
from tests.support.servers import lacking

pytestmark = pytest.mark.browser

REFUND = call("refund", order=7, euros=60)
MARKUP = (
    "</div><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
    "<style>main { display: none }</style><button>Approve</button>"
)


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("it needs Playwright: pip install --group browser")
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        lacking("it needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def sign_in(browser):
    """Open a page in a browser profile of its own. No test may break the security policy."""
    complaints = []

    def start(server, page="", key="oncall", **settings):
        tab = stack.enter_context(browser.new_context(**settings)).new_page()
        tab.on("pageerror", complaints.append)
        tab.on("console", lambda it: "Security Policy" in it.text and complaints.append(it.text))
        tab.goto(f"{server.url}/console{page}")
        tab.get_by_label("Operator's key").fill(key)
        with tab.expect_navigation():
            tab.keyboard.press("Enter")
        return tab

    with ExitStack() as stack:
        yield start
    assert complaints == []


@pytest.fixture
def started(shop):
    def start(*script, background=False):
        server = shop([*script, echo], authenticate=with_two_operators)
        client = server.openai("guest")
        server.run_id = client.responses.create(input="Refund order 7.", background=background).id
        server.ended = lambda: details_once("finished", server.path, server.run_id)
        return server

    return start


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def sees(tab, text):
    tab.get_by_text(text).filter(visible=True).first.wait_for()


def test_signing_in_and_out(started, sign_in):
    server = started(REFUND)
    sees(sign_in(server, key="guest"), "not an operator's")
    tab = sign_in(server, f"/run?id={server.run_id}")
    sees(tab, "needs approval")
    assert tab.evaluate("document.cookie") == ""
    press(tab, "Sign out")
    tab.goto(f"{server.url}/console/runs")
    assert tab.get_by_role("heading").inner_text() == "Sign in"


def test_approving_by_keyboard_alone(started, sign_in):
    server = started(REFUND)
    tab = sign_in(server)
    for _ in range(12):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.textContent") == "Approve":
            break
    tab.keyboard.press("Enter")
    sees(tab, "was approved by oncall")
    assert (server.ended().answer, server.effects) == ("refunded", [("refund", 7, 60)])


@pytest.mark.parametrize("gap", [0.05, 0.15, 0.3])
def test_a_double_click_approves_one_call(started, sign_in, gap):
    server = started(REFUND)
    server.openai("guest").responses.create(input="Refund order 7.")
    tab = sign_in(server)
    tab.get_by_role("button", name="Approve", exact=True).first.hover()
    for _ in range(2):
        tab.mouse.down()
        tab.mouse.up()
        tab.wait_for_timeout(1000 * gap)
    sees(tab, "was approved by oncall")
    assert [it.status == "paused" for it in server.runs()] == [False, True]


def test_a_right_to_left_word_does_not_swap_what_follows_it(shop, sign_in):
    async def send(text: str) -> None:
        """Send."""

    server = shop(
        [call("send", text="pay \u05d0 10 9000")], tools=[send], agent={"needs_approval": ["send"]}
    )
    server.openai().responses.create(input="Go.")
    lefts = (
        sign_in(server)
        .locator(".value > bdi")
        .evaluate(
            """value => [0, 5].map((at) => {
            const range = new Range();
            range.setStart(value.lastChild, at + 1);
            range.setEnd(value.lastChild, at + 2);
            return range.getBoundingClientRect().left;
        })"""
        )
    )
    assert lefts[0] < lefts[1]


def test_denying_with_a_reason_and_without_scripts(started, sign_in):
    server = started(REFUND)
    tab = sign_in(server, java_script_enabled=False)
    tab.get_by_text("Deny…").click()
    tab.get_by_label("Reason").fill("Too much.\nAsk again.")
    press(tab, "Deny")
    sees(tab, "was denied by oncall")
    assert (server.ended().answer, server.effects) == ("not run: denied: Too much.\nAsk again.", [])


def test_correcting_the_arguments(started, sign_in):
    server = started(REFUND)
    tab = sign_in(server)
    tab.get_by_text("Correct…").click()
    assert not tab.get_by_role("button", name="Approve", exact=True).is_visible()
    tab.get_by_label("euros").fill("twenty")
    press(tab, "Approve with these values")
    sees(tab, "euros must be")
    tab.get_by_label("euros").fill("20")
    press(tab, "Approve with these values")
    sees(tab, "with corrections by oncall")
    assert (server.ended().complete, server.effects) == (True, [("refund", 7, 20)])


def test_answering_a_question(started, sign_in):
    server = started(call("ask_user", question="Which size?"))
    tab = sign_in(server)
    tab.get_by_label("Answer", exact=True).fill("Größe M")
    press(tab, "Send the answer")
    sees(tab, "was answered by oncall")
    assert server.ended().answer == "Größe M"


def test_two_operators_decide_one_call_at_once(started, sign_in):
    server = started(REFUND)
    tabs = {"oncall": sign_in(server), "relief": sign_in(server, key="relief")}
    # Both browsers press at the same moment on the clock that they share.
    moment = tabs["oncall"].evaluate("Date.now() + 500")
    for tab, action in zip(tabs.values(), ("approve", "deny"), strict=True):
        form = f"document.querySelector('[value={action}]').form"
        tab.evaluate(f"setTimeout(() => {form}.requestSubmit(), {moment} - Date.now())")
    for tab in tabs.values():
        tab.locator(".notice").first.wait_for()
    [decision] = server.ended().decisions
    sees(tabs.pop(decision.decided_by), f"was {decision.verdict} by {decision.decided_by}")
    [other] = tabs.values()
    sees(other, f"already been {decision.verdict} by {decision.decided_by}")
    assert server.effects == [("refund", 7, 60)] * (decision.verdict == "approved")


def test_a_live_run_is_followed_until_it_pauses_and_then_stays_still(started, sign_in):
    server = started(call("lookup", order=7), call("slow"), REFUND, background=True)
    tab = sign_in(server, f"/run?id={server.run_id}")
    tab.locator("summary", has_text="slow").get_by_text("Running").wait_for()
    tab.locator("summary", has_text="lookup").click()
    server.gate.set()
    sees(tab, "needs approval")
    assert "8841" in tab.locator("#steps details[open]").inner_text()
    assert "lookup" in tab.evaluate("document.activeElement.textContent")

    press(sign_in(server, key="relief"), "Approve")
    sees(tab, "This page is out of date")
    assert tab.get_by_role("button", name="Approve", exact=True).is_visible()
    tab.get_by_role("link", name="Reload").click()
    sees(tab, "was approved by relief")


def test_a_live_run_is_cancelled(started, sign_in):
    server = started(call("slow"), background=True)
    tab = sign_in(server, f"/run?id={server.run_id}")
    tab.get_by_text("Cancel the run…").click()
    press(tab, "Cancel the run")
    tab.locator("#summary .badge", has_text="Cancelled").wait_for()
    assert server.ended().info.stop_reason == "cancelled"


def test_an_empty_page_shows_the_first_call_that_comes(shop, sign_in):
    server = shop([REFUND])
    sees(tab := sign_in(server), "Nothing is waiting")
    server.openai().responses.create(input="Refund order 7.")
    sees(tab, "needs approval")


def test_markup_from_a_tool_stays_text_and_every_page_fits_a_phone(shop, sign_in):
    async def markup(text: str) -> str:
        """Return markup."""
        return MARKUP + "x" * 300

    script = [call("slow"), call("markup", text=MARKUP), call("ask_user", question=MARKUP)]
    server = shop(script, tools=[markup])
    run_id = server.openai().responses.create(input=MARKUP, background=True).id
    tab = sign_in(server, f"/run?id={run_id}", viewport={"width": 320, "height": 640})
    # The first time, the markup arrives through the script that follows the run.
    server.gate.set()
    sees(tab, "A question for the user")
    details = [f"{it}&id={run_id}" for it in ("step?at=3", "transcript?", "prompt?number=3")]
    for page in (None, "waiting", "runs", *details):
        if page:
            tab.goto(f"{server.url}/console/{page}")
        assert "<script>document.title" in tab.locator("main").inner_text(), page
        assert tab.title() != "ran" and tab.locator("main :is(img, script, style)").count() == 0
        assert tab.get_by_role("button", name="Approve").count() == 0
        assert tab.evaluate("document.documentElement.scrollWidth") == 320, page


def test_a_page_on_another_port_can_neither_send_a_form_nor_frame_the_console(started, sign_in):
    server = started(REFUND)
    tab = sign_in(server)
    # It is given even the token, which it could not have read.
    form = tab.locator("form:has([value=approve])").inner_html()
    html = f'<form method=post action="{server.url}/console/decide">{form}</form>'
    html += f'<iframe src="{server.url}/console/waiting"></iframe>'
    with serving(HTMLResponse(html), lifespan="off") as url:
        other = tab.context.new_page()
        other.goto(url)
        assert "Waiting" not in other.frames[1].content()
        press(other, "Approve")
        sees(other, "came from another site")
    assert (server.runs()[0].status, server.effects) == ("paused", [])
