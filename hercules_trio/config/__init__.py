"""Agents from `hercules.toml`, and skills from their folders."""

from ._build import load_agent
from ._skills import load_skills

__all__ = ["load_agent", "load_skills"]
