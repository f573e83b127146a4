"""Makes the support desk available to the tests of the fleet."""

from tests.fixtures.support_desk import desk

__all__ = ["desk"]
