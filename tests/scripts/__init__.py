"""Tests of `run_script`."""
