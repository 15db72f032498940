"""Two corpora without a network: the code of Python's library, and its prose."""

import ast
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Shorter pieces are mostly stock phrases, which recur all over the library.
FEWEST_CHARACTERS = 80


def _definitions(node: ast.AST) -> Iterator[ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef]:
    """A module's functions and classes, with the methods of those."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield child
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child)


def code_documents(source: str) -> Iterator[str]:
    """Each function and method, without its docstring and comments."""
    for node in _definitions(ast.parse(source)):
        if not isinstance(node, FUNCTIONS):
            continue
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        text = ast.unparse(node)
        if len(text) >= FEWEST_CHARACTERS:
            yield text


def prose_documents(source: str) -> Iterator[str]:
    """Each docstring."""
    module = ast.parse(source)
    for node in (module, *_definitions(module)):
        text = ast.get_docstring(node) or ""
        if len(text) >= FEWEST_CHARACTERS:
            yield text.encode(errors="replace").decode()
