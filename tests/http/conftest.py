from contextlib import ExitStack

import pytest

from tests.support.http_command import Project
from tests.support.http_server import Shop


@pytest.fixture
def shop(tmp_path):
    """Start a server. Several in one test share a store, as replicas do."""
    with ExitStack() as stack:
        yield lambda script, **options: stack.enter_context(
            Shop(script, tmp_path / "runs.db", **options).open()
        )


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project
