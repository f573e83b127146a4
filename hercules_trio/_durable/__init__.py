"""Runs in a store: their records as bytes and back, and the decisions that they wait for."""
