"""The `serve` command's server. Its interface is the wire, which `docs/serve.md` describes."""
