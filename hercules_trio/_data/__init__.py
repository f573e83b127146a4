"""Structs, text and errors. It imports nothing else of the package."""
