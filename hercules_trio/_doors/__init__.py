"""What `aio.Agent` and `sync.Agent` share. Each leads to a core `Agent` in the Trio thread."""
