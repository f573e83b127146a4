"""Rows, owners and a database thread. What a record means is unknown here: it is bytes."""
