"""The user's own classes come back from text as they were, or are refused at once."""

import enum
import functools
import ipaddress
import re
import threading
from collections import OrderedDict
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from math import inf, nan
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import pydantic
import pytest

from glasspool.durable.codec import CallCodec, fingerprint
from tests.support import run_python

T = TypeVar("T")


class Colour(enum.IntEnum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: float
    colour: "Colour | None" = None


@dataclass(frozen=True, slots=True)
class Row:
    score: float
    at: Point | None = None
    children: list["Row"] = field(default_factory=list)
    id: UUID = field(init=False, default_factory=uuid4)
    hidden: "OnlyForTypeCheckers" = None  # noqa: F821


@dataclass
class Box(Generic[T]):
    item: T


class Parcel(TypedDict):
    row: Row


class Hook(pydantic.BaseModel, extra="allow"):
    url: pydantic.HttpUrl
    cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)] = pydantic.Field(0, alias="€")
    sent: datetime | None = None
    point: Point | None = None
    body: Any = None
    token: pydantic.SecretStr | None = None
    _tries: int = 0


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Doubles:
    items: list[int]

    def __post_init__(self):
        self.items *= 2


@dataclass
class NeedsMore:
    secret: InitVar[str]


class Longer(Point):
    pass


@dataclass
class Price:
    cents: int
    currency: InitVar[str] = "USD"

    def __post_init__(self, currency):
        self.currency, self.lock, self.digits = currency, threading.Lock(), np.arange(self.cents)

    @functools.cached_property
    def moment(self):
        return uuid4()


@dataclass
class Named(list):
    name: str


class Aliased(pydantic.BaseModel, extra="allow"):
    id: int = pydantic.Field(alias="userId")


def having(value, **attributes):
    for name, item in attributes.items():
        object.__setattr__(value, name, item)
    return value


def taking(annotation):
    def job(value, again=None): ...

    job.__annotations__ = {"value": annotation}
    return CallCodec(job)


def hook():
    fields = {"€": 2, "sent": "2024-01-01T00:00:00Z", "body": {1: (Decimal(1), b"\xff")}, "more": 1}
    value = Hook(url="https://example.com/a", point=Point(1), **fields)
    value._tries = 3
    return value


EXACT = {
    "an int in a float field": (Row, Row(1)),
    "nested": (Row, Row(0.5, Point(1, Colour.RED), [Row(float("nan"))])),
    "in containers": (dict[Colour, list[Point]], {Colour.RED: [Point(2)]}),
    "flags": (set[Access], {Access.READ | Access.WRITE}),
    "no flag": (Access, Access(0)),
    "generic": (Box[Point], Box(Point(1))),
    "typed dict": (Parcel, {"row": Row(1)}),
    "literal": (Literal[Colour.RED], Colour.RED),
    "new type": (NewType("Spot", Point), Point(1)),
    "written as text": ("Annotated[Row | None, 1]", Row(1)),
    "inside a name for type checkers": ("OnlyForTypeCheckers[Point] | None", [Point(1)]),
    "beside such a name": (tuple[Point, "OnlyForTypeCheckers"], (Point(1), 2)),  # noqa: F821
    "generic model": (Page[Point], Page(items=[Point(1)])),
    "address": (ipaddress.IPv4Address, ipaddress.IPv4Address("192.0.2.1")),
    "pattern": (re.Pattern, re.compile("a+")),
    "array": (Any, np.arange(6, dtype="float32").reshape(2, 3).T),
    "records": (Any, np.array([(1, "a")], dtype=[("n", "i2"), ("text", "U3")])),
    "attributes that its constructor sets": (list[Price], [Price(3), having(Price(2), moment=1)]),
    "root model": (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
}


@pytest.mark.parametrize("case", EXACT)
def test_an_annotated_value_comes_back_as_it_was(case):
    annotation, value = EXACT[case]
    text = taking(annotation).encode([value], {"again": value})
    assert repr(taking(annotation).decode(text)) == repr(((value,), {"again": value}))


@pytest.mark.parametrize("value", [0, -(2**70), 2**3000, -0.0, 1e-7, inf, nan, True, '"$\n', "é"])
def test_the_short_cut_for_scalars_writes_the_same_text(value):
    codec = CallCodec(None)
    assert codec.encode([value, value])[:-3] == codec.encode([value, value], {"k": 1})[:-8]
    assert repr(codec.decode(codec.encode([value]))) == repr(((value,), {}))


def test_a_model_comes_back_without_being_validated_twice():
    [back], _ = taking(Hook).decode(taking(Hook).encode([hook()]))
    assert (back, back.cents, back._tries) == (hook(), 200, 3)
    assert back.model_dump(exclude_unset=True) == hook().model_dump(exclude_unset=True)


def test_classes_of_one_shape_and_name_are_told_apart():
    first, second = make_dataclass("Item", ["n"]), make_dataclass("Item", ["n"])
    second.__module__ = "other"
    codec = taking(first | second)
    assert codec.decode(codec.encode([first(1), second(1)]))[0] == (first(1), second(1))


def test_annotations_are_found_through_wrappers():
    class Sender:
        def __call__(self, prefix, row: Row): ...

    wrapped = functools.wraps(Sender().__call__)(lambda *args: None)
    for function in (Sender(), functools.partial(Sender(), 1), wrapped, Row):
        codec, row = CallCodec(function), Row(1)
        assert codec.rebuild(*codec.flatten([row], {})[:2])[0] == (row,)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.int64(3), 3),
        (np.float32(0.5), 0.5),
        (np.float64("inf"), float("inf")),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.datetime64("2024-01-02"), date(2024, 1, 2)),
        (np.datetime64("2024-01-02T03:00", "ns"), datetime(2024, 1, 2, 3)),
        (np.timedelta64(1000, "ns"), timedelta(microseconds=1)),
        (pd.Timestamp("2024-01-02", tz="UTC"), datetime(2024, 1, 2, tzinfo=UTC)),
        (pd.Timedelta(seconds=1), timedelta(seconds=1)),
        (pd.NA, None),
        (pd.NaT, None),
        (Point(np.int8(1)), Point(1)),
    ],
    ids=repr,
)
def test_a_numpy_or_pandas_scalar_comes_back_by_value(value, plain):
    codec = taking(Point)
    assert repr(codec.decode(codec.encode([value]))[0][0]) == repr(plain)


REFUSED = {
    "not annotated": (Any, Point(1), "Point, which the function's annotations do not name"),
    "a subclass": (Point, Longer(1), "Longer, which the function's annotations do not name"),
    "a bad field": (Point, Point(print), "a value in args[0] is of type builtin_function"),
    "changed by its constructor": (Doubles, Doubles([1]), "its class changes the fields"),
    "needs more than its fields": (NeedsMore, NeedsMore("a"), "building NeedsMore raised"),
    "a secret": (Hook, Hook(url="http://a.example", token="hunter2"), "SecretStr"),
    "a container's subclass": (OrderedDict, OrderedDict(a=(1,)), "collections.OrderedDict"),
    "an array of objects": (Any, np.array([print]), "an array of Python objects"),
    "an InitVar that it keeps": (Price, Price(5, "JPY"), "attribute 'currency' is not a field"),
    "an attribute set later": (Box, [having(Box(1), dry_run=True)], "attribute 'dry_run'"),
    "a named tuple's attribute": (Longer, having(Longer(1), z=2), "attribute 'z'"),
    "a list with fields": (Named, Named("a"), "holds more than its fields"),
    "an extra named as a field": (Aliased, Aliased(userId=7, id="x"), "both a field and an extra"),
    "nanoseconds": (Any, pd.Timestamp(1), "Timestamp"),
    "numpy's nanoseconds": (Any, np.datetime64(1, "ns"), "datetime64"),
    "months": (Any, np.timedelta64(1, "M"), "timedelta64"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_argument_and_the_remedy(case):
    annotation, value, reason = REFUSED[case]
    before = repr(value)
    with pytest.raises(TypeError, match=r"for 'value', .*Use plain data") as caught:
        taking(annotation).encode([value])
    assert reason in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert repr(value) == before


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ('{"$object":["os.system","true"]}', "name no class 'os.system'"),
        ('{"$object":["Point",{"y":1}]}', "unexpected keyword argument 'y'"),
        ('{"$object":["Colour","BLUE"]}', "KeyError: 'BLUE'"),
        ('{"$object":["Hook",{}]}', "no value for ['url']"),
        ('{"$object":"Point"}', "must hold a list"),
        ("[" * 100_000 + '{"$int":"1"}' + "]" * 100_000, "too deep"),
        ("]", "extra data"),
    ],
    ids=lambda text: text[:30],
)
def test_text_that_no_longer_fits_is_a_value_error(value, reason):
    with pytest.raises(ValueError, match=reason.replace("[", r"\[")):
        taking(Hook).decode(f"[[{value}],{{}}]")


@pytest.mark.parametrize("text", ['[[1],{"new":2}]', "[[1,2,3],{}]", "[[],{}]"])
def test_a_call_from_code_with_other_parameters_is_a_misfit(text):
    codec = taking(int)
    assert codec.misfit((1,), {"again": 2}) == ""
    assert "argument" in codec.misfit(*codec.decode(text))


def test_a_field_that_a_model_lacks_is_never_dropped():
    with pytest.raises(ValueError, match="no field for"):
        taking(Page).decode('[[{"$object":["Page",{"items":[],"new":1}]}],{}]')


def test_only_a_result_may_be_a_model_that_no_annotation_names():
    codec, page = taking(int), Page[int](items=[1])
    text = codec.encode_result(page)
    assert taking(int).decode_result(text) == page
    with pytest.raises(ValueError, match="name no class"):
        codec.decode(f"[[{text}],{{}}]")
    with pytest.raises(ValueError, match="name no class"):
        codec.decode_result('{"$object":["subprocess:Popen",{"args":"true"}]}')


def test_a_fingerprint_sees_attributes_beside_the_fields():
    assert fingerprint(Price(1)) == fingerprint(Price(1)) != fingerprint(Price(1, "JPY"))


def test_a_fingerprint_follows_the_value_alone():
    assert fingerprint({"a": 1, "b": {2: 0, 3: 0}}) == fingerprint({"b": {3: 0, 2: 0}, "a": 1})
    assert fingerprint(np.int64(1)) == fingerprint(1)
    assert len(set(map(fingerprint, [1, 1.0, True, "1", [1], (1,), Point(1), Colour.RED]))) == 8
    source = (
        "from glasspool.durable.codec import fingerprint; print(fingerprint(set('abcdefgh')).hex())"
    )
    assert run_python(source).stdout.strip() == fingerprint(set("abcdefgh")).hex()


def test_a_dataclass_or_an_address_needs_no_other_library():
    result = run_python(
        """
        import dataclasses, ipaddress, sys
        from glasspool.durable.codec import CallCodec
        @dataclasses.dataclass
        class Row:
            id: int
        def job(row: Row, host: ipaddress.IPv4Address): ...
        CallCodec(job).encode([ipaddress.ip_address("192.0.2.1")])
        print(CallCodec(job).encode([Row(1)]), {"pydantic", "numpy"} & set(sys.modules))
        """
    )
    assert result.stdout == '[[{"$object":["Row",{"id":1}]}],{}] set()\n', result.stderr
