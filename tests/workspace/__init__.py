"""Tests of the workspace: its sandbox, its file tools and its commands."""
