"""Python types as JSON: their schemas and their validation, by msgspec or by pydantic."""
