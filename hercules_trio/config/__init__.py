"""Agents from `hercules.toml`."""

from ._build import load_agent

__all__ = ["load_agent"]
