"""The budget tree, cancel scopes, threads and lifetimes."""
