"""Settings and fixtures for the whole test suite.

Hypothesis is made deterministic here. The fixtures start providers, servers, processes and
terminals, using the helpers in `tests/support` and `tests/fixtures`, and stop them afterwards.
"""

import compileall
import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import hercules_trio
from tests.fixtures.launcher import launcher
from tests.support.provider import Provider
from tests.support.servers import new_database, programs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one worker more than there are cores, because many tests wait for a process or a lock."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_sessionstart(session):
    """Compile the package once.

    Under PYTHONDONTWRITEBYTECODE, each of hundreds of subprocesses would otherwise compile it
    again.
    """
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(hercules_trio.__path__[0], quiet=1)


def pytest_collection_finish():
    """Keep the garbage collector from walking all the modules and tests again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """Give SIGINT its usual effect, here and in the processes that the tests start.

    A background job of a shell script starts with SIGINT ignored, and its children inherit that.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def provider():
    """Starts loopback providers, and stops them after the test."""
    started = []

    def start(*script, **settings):
        started.append(Provider(*script, **settings))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture(scope="session")
def postgres():
    with programs("postgres", "psycopg", "initdb").PostgreSQL() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of a new, empty database."""
    return new_database(postgres)


@pytest.fixture(scope="session")
def temporal():
    with programs("temporal", "temporalio", "temporal").Temporal() as server:
        yield server


@pytest.fixture(scope="module")
def launch():
    """Starts an async function in a process of its own."""
    with launcher() as launch:
        yield launch


@pytest.fixture
def terminal(tmp_path):
    """Starts commands on pseudo-terminals, with a provider as their model if one is given."""
    from tests.support.terminal import Terminal

    started = []

    def start(server, *arguments, **settings):
        model = ("--base-url", server.url, "--model", "m") if server else ()
        started.append(Terminal(*arguments, *model, cwd=tmp_path, **settings))
        return started[-1]

    yield start
    for one in started:
        one.close()
