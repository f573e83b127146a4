"""Uses the console's pages and forms as a browser without scripts would."""

from html.parser import HTMLParser
from urllib.parse import urljoin

import httpx2
import trio

from hercules_trio import Store, http
from tests.support.http_server import CALLERS, wait_until

OPERATORS = CALLERS | {"relief": http.Caller("relief", operator=True)}


async def with_two_operators(request):
    return OPERATORS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


class Page(HTMLParser):
    """A reply, with the text of its main part, its links, and the fields of each of its forms."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status, self.html = response, response.status_code, response.text
        self.links, self.forms, self.tags = {}, [], []
        self._pieces, self._link, self._area = [], None, None
        self.feed(self.html)
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        given = dict(attrs)
        self.tags.append((tag, given))
        if tag == "main":
            self._pieces = []
        elif tag == "a":
            self._link = urljoin(str(self.response.url), given["href"]), len(self._pieces)
        elif tag == "form":
            self.forms.append((urljoin(str(self.response.url), given["action"]), {}))
        elif tag == "input":
            self.forms[-1][1][given["name"]] = given.get("value", "")
        elif tag == "textarea":
            self._area = given["name"], len(self._pieces)

    def handle_endtag(self, tag):
        if tag == "a":
            self.links.setdefault("".join(self._pieces[self._link[1] :]).strip(), self._link[0])
        elif tag == "textarea":
            text = "".join(self._pieces[self._area[1] :]).removeprefix("\n")
            self.forms[-1][1][self._area[0]] = text.replace("\n", "\r\n")
        elif tag in ("td", "th", "div", "dt"):
            self._pieces.append(" ")

    def handle_data(self, data):
        self._pieces.append(data)

    def form(self, action):
        """The first form that is sent to this name, or that makes this decision."""
        return next(
            (url, fields)
            for url, fields in self.forms
            if action in (fields.get("action"), url.rpartition("/")[2])
        )


class Operator(httpx2.Client):
    def __init__(self, url, key="oncall"):
        super().__init__(base_url=f"{url}/console/", follow_redirects=True, timeout=30)
        if key is not None:
            assert self.submit(self.open("waiting"), "sign-in", key=key).status == 200

    def open(self, page, **query):
        return Page(self.get(page, params=query or None))

    def submit(self, page, action, headers=None, **typed):
        url, fields = page.form(action)
        return Page(self.post(url, data=fields | typed, headers=headers))


def details_once(status, path, run_id):
    """Wait until a run has this status, and return its details."""
    wait_until(lambda: trio.run(Store(path).info, run_id).status == status)
    return trio.run(Store(path).details, run_id)
