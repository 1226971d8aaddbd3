"""Arguments come back from a file exactly, or are marked and never replayed."""

import collections
import enum
import json
import pickle
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glasspool import DeadLetterFile
from glasspool.durable.codec import CallCodec
from glasspool.durable.letterfile import record
from tests.batch.helpers import letter, records

PARIS = ZoneInfo("Europe/Paris")
EXACT = [
    *(None, True, 0, -(2**70), 1.0, -0.0, 1e300, float("nan"), float("-inf"), 1 - 2j),
    *("", "é\u2028\x1b[2J\n", "😀", "\udce9", b"\x00\xff", bytearray(b"a"), range(1, 9, 2)),
    *((), (1, (2, [3])), {1}, frozenset({(1, 2)}), {"b": 1, "a": 2}, {1: "a", (2,): None}),
    *({"$tuple": [1]}, {"$unsaved": "x"}, {"$set": {"a": 1}, "$inc": 2}, {"\udce9": 1}),
    *(Decimal("1.10"), Decimal("-0E+3"), Decimal("sNaN"), Fraction(1, 3), UUID(int=7)),
    *(date(2024, 2, 29), time(1, 2, 3, 4), time(1, tzinfo=UTC), time(1, tzinfo=PARIS)),
    *(datetime.min, datetime(2024, 1, 1, tzinfo=UTC), timedelta.max, timedelta(microseconds=-1)),
    datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=1), "CET")),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(seconds=-1))),
    *(Path("a/b c"), PurePosixPath("/a")),
]


class Colour(enum.IntEnum):
    RED = 1


class Text(str):
    pass


class Zone(tzinfo):
    def utcoffset(self, when):
        return timedelta(0)


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = []
    value += [value, value]
    return value


MARKED = {
    "object": (object(), "args[1] is of type object"),
    "enum": (Colour.RED, "Colour"),
    "str subclass": (Text("a"), "Text"),
    "subclass as a key": ({Text("a"): 1}, "a value in args[1] is of type"),
    "named tuple": (collections.namedtuple("Row", "id")(1), "Row"),
    "defaultdict": (collections.defaultdict(list), "collections.defaultdict"),
    "deep inside": ((1, {"a": [print]}), "a value in args[1] is of type builtin_function"),
    "own time zone": (datetime(2024, 1, 1, tzinfo=Zone()), "time zone of type"),
    "odd offset": (time(1, tzinfo=timezone(timedelta(microseconds=1))), "time zone"),
    "split pair": (chr(0xD83D) + chr(0xDE00), "surrogate"),
    "broken repr": (Unprintable(), "Unprintable"),
    "cycle": (cycle(), "contains itself"),
    "very deep": (nested(2000), "nested over"),
}


def round_trip(*args, **kwargs):
    line, _ = record.write(letter(*args, **kwargs))
    json.loads(line, parse_constant=pytest.fail)  # strict JSON
    assert line.decode("ascii").isprintable()
    return record.arguments(record.read(line), CallCodec(None))


@pytest.mark.parametrize("value", EXACT, ids=ascii)
def test_a_standard_value_comes_back_as_it_was(value):
    assert repr(round_trip(value, name=[value])) == repr(((value,), {"name": [value]}))


def test_a_number_too_long_to_print_comes_back():
    assert round_trip(-(10**5000)) == ((-(10**5000),), {})


def test_a_keyword_may_look_like_a_tag():
    assert round_trip(**{"$tuple": [1]}) == ((), {"$tuple": [1]})


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.decimals()),
    *(st.uuids(), st.dates(), st.timedeltas(), st.fractions(), st.complex_numbers()),
    st.datetimes(timezones=st.none() | st.just(UTC) | st.just(PARIS)),
    st.times(timezones=st.none() | st.just(UTC)),
)
KEYS = st.sampled_from(["$tuple", "$dict", "$", "a", 1, None, (1,), b"k"])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.recursive(LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v)))
def test_any_mix_of_standard_values_comes_back(value):
    assert repr(round_trip(value)[0][0]) == repr(value)


@pytest.mark.parametrize("case", MARKED)
def test_any_other_value_is_kept_marked_and_reported(case, make_pool, path):
    value, reason = MARKED[case]
    DeadLetterFile(path)(letter("kept", value))
    before, ran = path.read_bytes(), []
    report = make_pool(1).task(lambda *args: ran.append(args), name="load").replay_file(path)
    assert (ran, report.skipped, report.complete) == ([], 1, False)
    assert reason in report.problems[0].reason
    assert path.read_bytes() == before
    [kept] = records(path)
    assert (kept["replayable"], kept["args"][0]) == (False, "kept")


def test_removing_the_mark_does_not_replay_a_stand_in():
    marked = record.read(record.write(letter(Colour.RED))[0])
    with pytest.raises(record.Unusable, match=r"only the text of <Colour\.RED: 1>"):
        record.arguments({**marked, "replayable": True}, CallCodec(None))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"$pickle": pickle.dumps(1).hex()}, "$pickle is not a known tag"),
        ({"$tuple": "abc"}, "$tuple must hold a list"),
        ({"$decimal": 1.1}, "$decimal must hold a string"),
        ({"$decimal": "1,10"}, "$decimal is not valid"),
        ({"$date": "01/02/2024"}, "$date is not valid"),
        ({"$bytes": "a*b="}, "$bytes is not valid"),
        ({"$set": [[1]]}, "$set is not valid"),
        ({"$datetime": ["2024-01-01T00:00+01:00", {"zone": "this/x"}]}, "no time zone 'this/x'"),
        ({"$datetime": ["2024-01-01T00:00+05:00", {"zone": "Europe/Paris"}]}, "another offset"),
    ],
)
def test_a_bad_tag_is_named_and_imports_nothing(value, reason):
    with pytest.raises(record.Unusable) as caught:
        record.arguments({"args": [value], "kwargs": {}}, CallCodec(None))
    assert reason in str(caught.value)
    assert "this" not in sys.modules


def test_a_version_1_file_still_replays(make_pool, path):
    path.write_bytes(Path(__file__).with_name("version-1.jsonl").read_bytes())
    calls = []
    task = make_pool(1).task(lambda *args, **kwargs: calls.append((args, kwargs)), name="load")
    report = task.replay_file(path)
    row = (7, "Zoë", Decimal("19.90"), datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1), None)
    assert repr(calls) == repr([((row,), {"table": "orders"}), ((EXACT,), {})])
    assert (report.succeeded, report.skipped, report.others) == (2, 1, {"send": 1})
    assert [each["task"] for each in records(path)] == ["send", "load"]
