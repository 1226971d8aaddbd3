"""One function's arguments and results as text."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from glasspool.durable.codec.classes import Classes
from glasspool.durable.codec.values import Encoder, decode, dumps, scalars

Call = tuple[tuple[Any, ...], dict[str, Any]]

_MAX_SHAPES = 256

_parse = json.JSONDecoder().raw_decode

REMEDY = (
    "Use plain data such as an id or a dict, or a dataclass, named tuple, enum or pydantic model "
    "that the function's annotations name."
)


class CallCodec:
    """Encodes one function's calls, raising `TypeError`, and decodes them, raising `ValueError`."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function
        self._classes = Classes(function)
        self._result_classes = Classes(function, any_model=True)
        self._misfits: dict[object, str] = {}  # The answer of `misfit` for each shape of call.

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> str:
        if not kwargs and (text := scalars(args)) is not None:
            return f"[[{text}],{{}}]"
        *data, problem = self.flatten(args, kwargs or {})
        if problem is not None:
            raise TypeError(f"This job cannot be stored: {problem}. {REMEDY}")
        return dumps(data)

    def decode(self, text: str) -> Call:
        data = _loads(text)
        if type(data) is list and len(data) == 2:
            args, kwargs = data
            if type(args) is list and type(kwargs) is dict:
                return self.rebuild(args, kwargs) if '"$' in text else (tuple(args), kwargs)
        raise ValueError("it is not a list of arguments and an object of keywords")

    def misfit(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> str:
        """Say why the function cannot be called with these arguments, or return "" if it can."""
        shape = (len(args), *kwargs) if kwargs else len(args)
        if (why := self._misfits.get(shape)) is None:
            why = ""
            with suppress(TypeError, ValueError):  # There is no function, or it is built in.
                # A decorator may add or remove arguments, so only the outermost signature counts.
                signature = inspect.signature(self._function, follow_wrapped=False)  # type: ignore[arg-type]
                try:
                    signature.bind(*args, **kwargs or {})
                except TypeError as error:
                    why = str(error)
            if len(self._misfits) < _MAX_SHAPES:
                self._misfits[shape] = why
        return why

    def flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any], str | None]:
        """Turn any call into JSON's data, and give the reason if it will not come back."""
        encoder = Encoder(self._classes)
        flat_args, flat_kwargs, culprit = [], {}, None
        for position, value in enumerate(args):
            flat_args.append(encoder.encode(f"args[{position}]", value))
            if encoder.problem and culprit is None:
                culprit = self._parameter(position)
        for name, value in kwargs.items():
            flat_kwargs[name] = encoder.encode(f"kwargs[{name!r}]", value)
        return flat_args, flat_kwargs, encoder.problem and f"{culprit or ''}{encoder.problem}"

    def rebuild(self, args: list[Any], kwargs: dict[str, Any]) -> Call:
        args, values = _decode([args, list(kwargs.values())], self._classes)
        return tuple(args), dict(zip(kwargs, values, strict=True))

    def encode_result(self, value: Any) -> str:
        encoder = Encoder(self._result_classes)
        data = encoder.encode("the result", value)
        if encoder.problem is not None:
            raise TypeError(f"This result cannot be saved: {encoder.problem}. {REMEDY}")
        return dumps(data)

    def decode_result(self, text: str) -> Any:
        return _decode(_loads(text), self._result_classes)

    def _parameter(self, position: int) -> str:
        """Start a sentence with the name of a positional argument, if the function names it."""
        with suppress(Exception):
            assert self._function is not None
            parameter = list(inspect.signature(self._function).parameters.values())[position]
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                return f"for {parameter.name!r}, "
        return ""


def _decode(data: Any, classes: Classes) -> Any:
    try:
        return decode(data, classes)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def _loads(text: str) -> Any:
    try:
        data, end = _parse(text)
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if end != len(text):
        raise ValueError(f"it has extra data after character {end}")
    return data


def fingerprint(value: Any, where: str = "the value", fields_only: bool = False) -> bytes:
    """Digest a value, with the same answer in every process. Raises `TypeError` if it cannot."""
    encoder = Encoder(None, fields_only)
    data = encoder.encode(where, value)
    if encoder.problem is not None:
        raise TypeError(encoder.problem)
    return hashlib.blake2b(dumps(data).encode(), digest_size=16).digest()
