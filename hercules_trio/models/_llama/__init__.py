"""The embedded model: llama.cpp's server on loopback, in a child process."""

from ._serve import DEFAULT_MODEL, Endpoint, serve

__all__ = ["DEFAULT_MODEL", "Endpoint", "serve"]
