"""Finding in a function's bytecode which outside values it reads, and which it writes to."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_STORES = ("STORE_SUBSCR", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
_LOCALS = ("LOAD_FAST", "LOAD_DEREF", "STORE_DEREF")
_PADDING = ("NOP", "EXTENDED_ARG", "COPY")


class Use(NamedTuple):
    """An expression such as `config.limits["rows"]`."""

    name: str
    is_global: bool
    path: list[tuple[str, Any]]  # Each step is `(".", attribute)` or `("[]", key)`.
    assigned: bool  # The name itself is assigned to.
    stored: bool  # The expression begins the target of an assignment, such as `cache[key] = value`.


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def steps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _PADDING]


def uses(code: CodeType) -> Iterator[Use]:
    program = steps(code)
    # In the source, the target of an assignment starts where the name at its root does.
    targets = {_start(each) for each in program if each.opname in _STORES} - {None}
    for index, step in enumerate(program):
        if step.opname not in _GLOBALS and not any(each in step.opname for each in _LOCALS):
            continue
        # From Python 3.13, one instruction may handle two local names.
        *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
        yield from (Use(other, False, [], False, False) for other in others)
        path, last = [], step
        while "LOAD" in step.opname and index + 2 < len(program):
            first, second = program[index + 1 : index + 3]
            if first.opname in _ATTRIBUTES:
                path.append((".", first.argval))
                index, last = index + 1, first
            elif first.opname == "LOAD_CONST" and _is_subscript(second):
                path.append(("[]", first.argval))
                index, last = index + 2, second
            else:
                break
            if last.opname in _STORES:
                break
        assigned = "LOAD" not in step.opname
        yield Use(name, step.opname in _GLOBALS, path, assigned, _start(last) in targets)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname.endswith("_SUBSCR") or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)
