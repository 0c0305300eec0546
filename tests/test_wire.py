"""Messages survive the wire as they were, and nothing read from the store is trusted."""

import contextlib
import dataclasses
import enum
import json
import math
import pickle
import sys
import typing
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collsafe._protocol import exceptions, wire
from collsafe._protocol.bundles import Bundle
from collsafe._protocol.messages import (
    Alarm,
    Answer,
    Cause,
    Draft,
    Event,
    Intent,
    Plan,
    State,
    Verdict,
)
from collsafe._protocol.messages.letters import Letter, Sent
from collsafe._protocol.sums import Sums

CAUSE = Cause(
    ranks=(1,),
    hosts=("host",),
    type_name="ValueError",
    message="boom",
    traceback="Traceback",
    lineage=("builtins:ValueError",),
    attributes=(("errno", 2),),
)
EVENT = Event(3, Draft(Verdict((CAUSE,), "step", places=(("waiting", (0, 2)),))))
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["Event", "Cause"]), inner)
    ),
    max_leaves=6,
)
OUTERMOST_MESSAGES = (Event, Bundle, Intent, Letter, Sent, Sums)
"""Every other message is a part of one of these."""


def record(**message):
    return json.dumps({"version": wire.FORMAT_VERSION, **message}).encode()


def examples(annotation):
    """Values of a type in which no field is empty. Together they use each member of each union."""
    scalars = {str: "text", int: 7, float: 0.5, bool: True, type(None): None}
    if annotation in scalars:
        return [scalars[annotation]]
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple:
        return rows_of([argument for argument in arguments if argument is not ...])
    if arguments:
        return [value for option in arguments for value in examples(option)]
    if issubclass(annotation, enum.Enum):
        return list(annotation)
    return [annotation(*row) for row in rows_of(typing.get_type_hints(annotation).values())]


def rows_of(annotations):
    """Tuples with a value of each type, and enough of them to use every example."""
    columns = [examples(annotation) for annotation in annotations]
    row_count = max(map(len, columns), default=1)
    return [tuple(column[row % len(column)] for column in columns) for row in range(row_count)]


def describe_format(annotation, lines):
    """Add to ``lines`` each field of each class in a type, with its default."""
    for argument in typing.get_args(annotation):
        describe_format(argument, lines)
    if dataclasses.is_dataclass(annotation):
        defaults = {field.name: field.default for field in dataclasses.fields(annotation)}
    elif hasattr(annotation, "_field_defaults"):
        defaults = annotation._field_defaults
    else:
        return
    for name, hint in typing.get_type_hints(annotation).items():
        default = defaults.get(name, dataclasses.MISSING)
        shown = "required" if default is dataclasses.MISSING else repr(default)
        lines.add(f"{annotation.__name__}.{name} = {shown}")
        describe_format(hint, lines)


# What is written


@pytest.mark.parametrize("kind", OUTERMOST_MESSAGES)
def test_every_field_of_every_message_survives(kind):
    for message in examples(kind):
        # An ``Op`` is equal only to itself, and a NamedTuple is equal to a plain tuple.
        assert repr(wire.decode(wire.encode(message), kind)) == repr(message)


def test_a_record_has_a_version_and_names_its_fields():
    assert wire.encode(Event(3, Alarm(1))) == (
        b'{"version":2,"Event":{"exit_number":3,"body":{"Alarm":{"level":1}}}}'
    )


def test_the_version_changes_with_the_fields():
    """A default is not written, so ranks that differ in one would misread each other silently."""
    lines = set()
    for kind in OUTERMOST_MESSAGES:
        describe_format(kind, lines)
    checksum = zlib.crc32("\n".join(sorted(lines)).encode())
    assert (wire.FORMAT_VERSION, checksum) == (2, 1540731753), (
        "a message has changed: raise wire.FORMAT_VERSION, and put both new numbers here"
    )


def test_false_is_not_taken_for_a_default_of_none():
    answer = Answer(0, 1, "host", State.RUNNING, is_working=False)
    assert wire.decode(wire.encode(answer), Answer).is_working is False


@pytest.mark.parametrize("key_count", [1, 1000], ids=["plain", "packed"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_metric_may_be_any_float(value, key_count):
    sent = Sums.of(0, dict.fromkeys(range(key_count), value))
    assert repr(wire.decode(wire.encode(sent), Sums)) == repr(sent)


def test_an_event_about_all_ranks_stays_short():
    event = Event(0, Plan(1, exposed=tuple(range(16_000))))
    data = wire.encode(event)
    assert len(data) < 400
    assert wire.decode(data, Event) == event


def test_a_message_over_the_limit_is_not_written():
    with pytest.raises(wire.MalformedRecord, match="over the limit"):
        wire.encode(Verdict(block="x" * wire.MAX_BYTES))


# What is refused


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff", pickle.dumps(EVENT), b"[" * 100_000, b" " * (wire.MAX_BYTES + 1)],
    ids=len,
)
def test_a_malformed_record(data):
    with pytest.raises(wire.MalformedRecord, match="expected a Event, found"):
        wire.decode(data, Event)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (record(version=999, Alarm={"level": 1}), "version 999.*different versions of collsafe"),
        (b'{"Alarm":[1,[]]}', "collsafe 0.2 or earlier.*different versions of collsafe"),
        (record(version=True, Alarm={"level": 1}), "no format version"),
        (record(Alarm={}), "Alarm lacks its field 'level'"),
        (record(Alarm={"level": 1, "colour": 2}), "Alarm has no field 'colour'"),
        (record(Alarm={"level": True}), "bool in place of int"),
        (record(Audit={}), "no Alarm"),
    ],
)
def test_a_refusal_says_why(data, reason):
    with pytest.raises(wire.MalformedRecord, match=reason):
        wire.decode(data, Alarm)


def test_a_packed_record_may_not_unpack_past_the_limit():
    with pytest.raises(wire.MalformedRecord, match="over the limit"):
        wire.decode(b"z" + zlib.compress(b" " * 4 * wire.MAX_BYTES), Event)


@given(st.data())
def test_a_changed_record_is_refused_or_can_be_raised(data):
    def with_one_part_replaced(value):
        keys = []
        if isinstance(value, dict):
            keys = list(value)
        elif isinstance(value, list):
            keys = list(range(len(value)))
        if not keys or data.draw(st.integers(0, 9)) == 0:
            return data.draw(ANY_JSON)
        key = data.draw(st.sampled_from(keys))
        value[key] = with_one_part_replaced(value[key])
        return value

    fields = json.loads(wire.encode(EVENT))["Event"]
    with contextlib.suppress(wire.MalformedRecord):
        event = wire.decode(record(Event=with_one_part_replaced(fields)), Event)
        assert type(event.exit_number) is int
        assert isinstance(exceptions.build(event.body.verdict), Exception)


@given(st.binary(max_size=40), st.integers(0, 300), st.booleans())
def test_any_bytes_are_a_record_or_are_refused(junk, offset, is_packed):
    ranks = tuple(range(2000 if is_packed else 2))
    data = wire.encode(Event(0, Draft(Verdict(places=(("waiting", ranks),)))))
    assert data.startswith(b"z") == is_packed
    damaged = data[:offset] + junk + data[offset + len(junk) :]
    with contextlib.suppress(wire.MalformedRecord):
        assert isinstance(wire.decode(damaged, Event), Event)


def plan_with_steps(steps):
    return b"z" + zlib.compress(record(Plan={"level": 1, "exposed": {"+": steps}}))


@given(ANY_JSON | st.lists(ANY_JSON, max_size=3))
def test_any_steps_are_integers_or_are_refused(steps):
    assert wire.decode(plan_with_steps([2, 1, 1]), Plan).exposed == (2, 3, 4)
    with contextlib.suppress(wire.MalformedRecord):
        plan = wire.decode(plan_with_steps(steps), Plan)
        assert all(type(rank) is int for rank in plan.exposed)


def test_a_class_name_from_the_store_is_never_imported():
    foreign = dataclasses.replace(CAUSE, lineage=("wave:Error", "os:system", "builtins:Exception"))
    assert exceptions.raisable_kinds(Verdict((foreign,))) == ("builtins:Exception",)
    assert "wave" not in sys.modules
