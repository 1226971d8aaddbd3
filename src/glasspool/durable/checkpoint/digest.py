"""A digest of what decides a function's answers: its code, and the values and helpers it uses.

The program's own code is followed, and a library's is known by its name. What that code writes to
is state, such as a counter or a cache, and is left out. In doubt, a value is counted in.
"""

import dataclasses
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Mapping, MappingView, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, get_args, get_origin

from glasspool.durable.checkpoint.reads import Use, nested, steps, uses
from glasspool.durable.codec.identity import closure_of
from glasspool.durable.codec.objects import attributes, is_model, is_named_tuple
from glasspool.durable.codec.tags import tag_of, type_name

_MUTATORS = re.compile(
    r"(append|extend|pop)(left)?|add|update|insert|remove|discard|clear|setdefault"
)
_MUTABLE = (MutableMapping, MutableSequence, MutableSet)
#: A credential is rotated without changing any answer. This matches one's name and value, and
#: leaves alone a `SORT_KEY`, a `STOP_TOKEN` and a secret that may be the salt of a hash.
_CREDENTIAL = re.compile(
    r"""(?ix) [\w-]{0,64}? ( (api.?key|access.?key(_id)?|client.?secret|password|authorization)=
                      | token=[\w.~+/=-]{16,}$ | key=sk- )"""
)
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]*):[^\s/]+@")
#: The names under which a library's object may keep a credential.
_SECRET = re.compile(r"(?i)(key|token|secret|password|credentials?)(_id)?$")
#: The objects of these packages only coordinate or report.
_PLUMBING = ("glasspool", "threading", "asyncio", "queue", "logging", "concurrent", "tqdm")
_STANDARD = sysconfig.get_path("stdlib")
_MISSING: Any = object()


def digest_of(function: object, id: object) -> tuple[str, dict[str, str]]:
    """Return the digest, and a shorter one for each name in it, which can show what changed."""
    reader = _Reader(function)
    for _ in range(2):  # The first pass finds what is written to.
        reader.parts, reader.seen = {}, {}
        reader.note("the function", reader.describe(function))
        reader.note("id=", reader.describe(id))
    parts = {name: _hash(values, 4) for name, values in reader.parts.items()}
    return _hash(reader.parts, 6), parts


def _hash(data: object, size: int) -> str:
    return hashlib.blake2b(ascii(data).encode(), digest_size=size).hexdigest()


class _Reader:
    """Walks all that a function can reach, and keeps a hash of each named thing in `parts`."""

    def __init__(self, function: Any) -> None:
        self.parts: dict[str, list[str]] = {}
        self.seen: dict[object, object] = {}  # The values keep their ids from being used again.
        self._written: dict[object, object] = {}  # Its keys are ids, or an owner's id and a name.
        while (inner := getattr(function, "__wrapped__", getattr(function, "func", None))) and (
            isinstance(function, partial) or inspect.isroutine(function)
        ):
            function = inner
        # A program may itself be installed among the libraries.
        home = str(getattr(function, "__module__", ""))
        self._package = _package_of(getattr(sys.modules.get(home), "__dict__", {"__name__": home}))

    def note(self, name: str, description: object) -> None:
        self.parts.setdefault(name, []).append(_hash(description, 16))

    def describe(self, value: Any, args: tuple[Any, ...] = (), keywords: Any = None) -> object:
        """Describe a value as plain data. A function has `args` and `keywords` bound into it."""
        kind = type(value)
        if kind is str:
            return _URL_PASSWORD.sub(r"\1@", value)
        if value is None or kind in (bytes, bool, int, float):
            return hex(value) if kind is int else value
        if id(value) in self._written:
            return "state"
        keywords = dict(sorted((keywords or {}).items()))
        visit = id(value), *map(id, args), *map(id, keywords.values())
        if visit in self.seen:
            return "seen"
        self.seen[visit] = value, args, keywords
        try:
            if parameters := get_args(value):  # It is a type such as `list[Answer]`.
                return self.describe([get_origin(value), *parameters])
            if callable(value) and (found := self._callable(value, args, keywords)) is not None:
                return found
            bound = [*map(self.describe, args), self._members(keywords, keywords)]
            return type_name(value).rpartition(".")[2], self._data(value), bound
        except Exception:  # A proxy may raise anything, and data may be nested without end.
            return type_name(value)
        finally:
            if kind in (tuple, frozenset):  # Python shares equal constants as it sees fit.
                del self.seen[visit]

    def _callable(self, value: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        kind = type(value)
        if issubclass(kind, partial):
            return self.describe(value.func, (*value.args, *args), value.keywords | keywords)
        if kind is MethodType:
            return self.describe(value.__func__, (value.__self__, *args), keywords)
        if kind is FunctionType and self._is_own(value.__globals__):
            return self._function(value, args, keywords)
        if issubclass(kind, type):
            return value.__name__, self._class(value), self.describe([args, keywords])
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            return self.describe(value.__wrapped__, args, keywords)
        if inspect.isroutine(value):  # A library's decorator may hold the program's function.
            held = [each for each in closure_of(value).values() if type(each) is FunctionType]
            owner = getattr(value, "__self__", None)
            return value.__qualname__, self.describe([owner, held, args, keywords])
        if self._is_own_class(kind):
            return self.describe(kind.__call__, (value, *args), keywords)
        return None

    def _function(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        scope = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        scope |= (function.__kwdefaults__ or {}) | closure_of(function) | keywords
        scope |= dict(zip(positional, args, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for inner in nested(code):
            program = steps(inner)
            text = [(step.opname, _operand(step.argval)) for step in program]
            self.note(f"the code of {code.co_name}", [text, inner.co_exceptiontable])
            for name in [step.argval for step in program if step.opname == "IMPORT_NAME"]:
                self._import(name, function.__globals__, inner)
            if {"environ", "getenv"} & {*inner.co_names}:
                for name in inner.co_consts:
                    if type(name) is str and name.isidentifier() and name in os.environ:
                        self.note(f"${name}", self._named(name, os.environ[name]))
            for use in uses(inner):
                names = function.__globals__ if use.is_global else scope
                if use.name in names and (use.is_global or use.name in cells or not use.assigned):
                    self._use(use, names if use.is_global else cells.get(use.name), names[use.name])
                elif use.is_global and use.assigned:
                    self._written[id(names), use.name] = names
        # These go to `*args` and `**kwargs`.
        rest = args[len(positional) :], {k: v for k, v in keywords.items() if k not in named}
        return self.describe(list(rest))

    def _use(self, use: Use, owner: object, value: Any) -> None:
        """Follow an expression as far as that runs no code, and note the value that it reaches."""
        label, place, changes = use.name, (id(owner), use.name), use.stored
        for how, key in use.path:
            if (owner is not None and place in self._written) or id(value) in self._written:
                return
            if (found := self._member(value, how, key)) is _MISSING:
                if how == "." and _MUTATORS.fullmatch(key) and issubclass(type(value), _MUTABLE):
                    changes = True
                elif use.stored and (how == "." or type(value) is dict):
                    found = None  # The first write will make this member.
            if found is _MISSING:
                break
            owner, value = _namespace(value), found
            label, place = label + (f".{key}" if how == "." else f"[{key!r}]"), (id(owner), key)
        if (use.assigned or changes) and owner is not None:
            self._written[place] = owner
        if changes and type(value).__hash__ is None:  # Other names may lead to this container.
            self._written[id(value)] = value
        if not (use.assigned or changes or place in self._written):
            self.note(label, self._named(place[1], value))

    def _named(self, name: object, value: Any) -> object:
        """Describe the value of a variable, an attribute or a key, unless it is a credential."""
        is_credential = type(name) is type(value) is str and _CREDENTIAL.match(f"{name}={value}")
        return "credential" if is_credential else self.describe(value)

    def _member(self, value: Any, how: str, key: Any) -> Any:
        kind = type(value)
        if kind.__name__ == "DataFrame" and key in value.columns and not hasattr(kind, str(key)):
            return value[key]  # The results may since have become another column.
        if how == "[]":
            return value.get(key, _MISSING) if kind is dict else _MISSING
        if key.isupper():  # This is a constant, even of a lazy object such as Django's settings.
            with suppress(Exception):
                return getattr(value, key)
        if kind is ModuleType:
            known = self._is_own(vars(value)) or (value is sys and key == "argv")
            return vars(value).get(key, _MISSING) if known else _MISSING
        if kind is FunctionType:
            return value.__doc__ if key == "__doc__" else vars(value).get(key, _MISSING)
        is_class = issubclass(kind, type)
        if not (self._is_own_class(value if is_class else kind) or _is_record(kind)):
            return _MISSING
        found = inspect.getattr_static(kind, key, None)
        if isinstance(found, property | cached_property) and not is_class:
            getter = found.fget if isinstance(found, property) else found.func
            return partial(getter, value) if getter else _MISSING
        found = inspect.getattr_static(value, key, _MISSING)
        if isinstance(found, FunctionType | classmethod | staticmethod | MemberDescriptorType):
            return getattr(value, key, _MISSING)
        return _MISSING if hasattr(type(found), "__get__") else found

    def _import(self, name: str, scope: dict[str, Any], code: CodeType) -> None:
        """Note what a function takes from a module of the program that it imports itself."""
        for full_name in (name, f"{scope.get('__package__')}.{name}".rstrip(".")):
            with suppress(Exception):
                spec: Any = importlib.util.find_spec(full_name.partition(".")[0])
                if self._is_own({"__name__": spec.name, "__file__": spec.origin}):
                    module = importlib.import_module(full_name)
                    for each in code.co_names:
                        self._use(Use(name, True, [(".", each)], False, False), None, module)

    def _data(self, value: Any) -> object:
        kind: type = type(value)
        if issubclass(kind, Enum):
            return value.name, self.describe(value.value)
        if kind is ModuleType:
            names = vars(value) if self._is_own(vars(value)) else {}
            public = {name: item for name, item in names.items() if not name.startswith("__")}
            return value.__name__, self._members(value, public)
        if kind is re.Pattern:
            return value.pattern, value.flags
        if issubclass(kind, Mapping) and value is not os.environ:
            return self._members(value, dict(value))
        if is_named_tuple(kind):
            return self._members(value, dict(zip(value._fields, value, strict=True)))
        if issubclass(kind, list | tuple | deque | MappingView):
            return [self.describe(item) for item in tuple(value)]
        if issubclass(kind, set | frozenset):
            return sorted(ascii(self.describe(item)) for item in tuple(value))
        if issubclass(kind, str | int | float):
            return str(value)
        if type_name(value) == "numpy.ndarray" and value.dtype.hasobject:
            return self.describe(value.tolist())
        if (tag := tag_of(value)) is not None:
            return _hash(tag.pack(value), 16)
        if (package := kind.__module__.partition(".")[0]) == "pandas":
            return _hash(value.to_csv() if hasattr(value, "to_csv") else str(value), 16)
        if package in ("numpy", "operator", "sqlalchemy"):
            bound = value.compile().params if hasattr(kind, "compile") else None  # of a statement
            return _without_addresses(str(value)), self.describe(bound)
        state = dict(value) if is_model(kind) else attributes(value)
        if self._is_own_class(kind) or _is_record(kind):
            return self._members(value, state), self.describe(kind)
        # A library's object is known by its text and the constructor's arguments that it keeps.
        given = getattr(getattr(kind.__init__, "__code__", None), "co_varnames", ())
        settings = {
            name: item
            for name, item in state.items()
            if package not in _PLUMBING and not (name.startswith("_") or _SECRET.search(name))
            if name in given or type(item) in (str, FunctionType) or hasattr(type(item), "nbytes")
        }
        return self._members(value, settings)

    def _members(self, owner: object, members: dict[Any, Any]) -> list[object]:
        place = id(_namespace(owner))
        return [
            (self.describe(name), self._named(name, item))
            for name, item in members.items()
            if (place, name) not in self._written
        ]

    def _class(self, kind: Any) -> list[object]:
        """Describe a class of the program, with a model's schema, which may go into a prompt."""
        found: list[object] = []
        for base in filter(self._is_own_class, kind.__mro__):
            members = {
                name: getattr(item, "fget", None) or getattr(item, "__func__", item)
                for name, item in vars(base).items()
                if not name.startswith(("__", "_abc_")) or type(item) is FunctionType
                if not name.startswith("__annotate")  # From Python 3.14, annotations are functions.
            }
            found += self._members(base, members)
        if self._is_own_class(kind) and is_model(kind):
            for name, field in kind.model_fields.items():
                found += name, _without_addresses(repr(field)), kind.__doc__
                found.append(self.describe(field.annotation))
        elif self._is_own_class(kind) and dataclasses.is_dataclass(kind):
            found += [field.name for field in dataclasses.fields(kind)]
        return found

    def _is_own_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self._is_own(vars(module))

    def _is_own(self, scope: Mapping[str, Any]) -> bool:
        """Whether the module with these globals is part of the program, and not of a library."""
        package, file = _package_of(scope), scope.get("__file__") or ""
        if package == "glasspool":
            return False
        if "site-packages" in file or "dist-packages" in file:
            return package == self._package
        return not (file.startswith(_STANDARD) if file else package in sys.stdlib_module_names)


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _package_of(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__package__") or scope.get("__name__")).partition(".")[0]


def _is_record(kind: type) -> bool:
    is_namespace = issubclass(kind, SimpleNamespace | Namespace)
    return is_namespace or dataclasses.is_dataclass(kind) or is_model(kind)


def _namespace(value: Any) -> object:
    """Return what owns a value's attributes. A module's are also the globals of its functions."""
    return vars(value) if type(value) is ModuleType else value


def _operand(value: object) -> object:
    """Describe an instruction's operand without the address or set order of this process."""
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return value.co_name if isinstance(value, CodeType) else value
