"""Makes the database fixtures available to the tests of the store."""

from tests.fixtures.support_desk import desk
from tests.support.databases import connect, database

__all__ = ["connect", "database", "desk"]
