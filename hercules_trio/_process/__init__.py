"""Process trees that end when told to: commands, workers and the supervisor beneath both."""
