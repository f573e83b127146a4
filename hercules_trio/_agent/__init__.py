"""The agent: what it offers, and how it sets up each run."""
