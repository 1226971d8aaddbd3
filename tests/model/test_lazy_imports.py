"""An import inside a function can meet a fork on another thread, and must hold it back."""

import ast
from pathlib import Path

import glasspool

PACKAGE = Path(glasspool.__file__).parent


def unguarded(node, in_function=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.With) and "no_fork()" in ast.unparse(child.items[0]):
            continue
        if in_function and isinstance(child, ast.Import | ast.ImportFrom):
            yield child.lineno
        is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)
        yield from unguarded(child, in_function or is_function)


def test_every_import_inside_a_function_of_the_library_is_under_no_fork():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "cli")
        for line in unguarded(ast.parse(path.read_text()))
    ]
    assert found == []
