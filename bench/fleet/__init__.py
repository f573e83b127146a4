"""A fleet of real processes on real servers, to time and to mistreat."""
