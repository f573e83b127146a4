"""What runs in a contestant's own process. It needs only the standard library."""
