"""Temporal, which places runs on workers and notices dead ones. It knows runs by id alone."""
