"""Carries calls between the one Trio thread and its callers, on asyncio or in plain threads."""
