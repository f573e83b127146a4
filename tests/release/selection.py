"""Takes out of a test file whatever depends on the package's private names or layout."""

import ast
import re

# The package's `__file__` leads to its layout, which is as private as its modules' names.
_PRIVATE = re.compile(r"hercules_trio(\.\w+)*\.(_[a-z]|__file__)")
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def public_parts(sources: dict[str, str]) -> dict[str, tuple[str, list[str]]]:
    """Each module's source with its private statements blanked, and the tests among them.

    A top-level statement is private if it names something private, or uses a name or fixture that
    a private statement defines, in its own module or in one that it imports from. Every other
    statement keeps its text and its line numbers.
    """
    gone: set[str] = set()
    while True:
        parts = {module: _public_part(source, gone) for module, source in sources.items()}
        found = {f"{module}.{name}" for module, (_, names) in parts.items() for name in names}
        if found <= gone:
            return {
                module: (source, sorted(name for name in names if name.startswith("test_")))
                for module, (source, names) in parts.items()
            }
        gone |= found


def _public_part(source: str, gone: set[str]) -> tuple[str, set[str]]:
    statements = ast.parse(source).body
    private = {statement for statement in statements if _names_something_private(statement, gone)}
    while True:
        names = {name for statement in private for name in _defined(statement)}
        users = {statement for statement in statements if names & _used(statement)}
        if users <= private:
            break
        private |= users
    lines = source.split("\n")
    for statement in private:
        decorators = getattr(statement, "decorator_list", [])
        first = min(node.lineno for node in [statement, *decorators])
        lines[first - 1 : statement.end_lineno] = [""] * (statement.end_lineno - first + 1)
    return "\n".join(lines), names


def _names_something_private(statement: ast.stmt, gone: set[str]) -> bool:
    imported = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(statement)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    texts = [ast.unparse(statement), *imported]
    return any(map(_PRIVATE.search, texts)) or not gone.isdisjoint(imported)


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    return {
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _used(statement: ast.stmt) -> set[str]:
    # A test asks for a fixture by the name of a parameter.
    return {
        node.id if isinstance(node, ast.Name) else node.arg
        for node in ast.walk(statement)
        if isinstance(node, ast.Name | ast.arg)
    }
