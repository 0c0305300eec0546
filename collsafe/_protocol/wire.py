"""Write and read messages as *records*: versioned, size-limited JSON with checked types.

Anyone who can reach the store can write to it. So nothing read from it is unpickled, imported or
trusted to have the right shape.

A record holds the format's version and one message, in the form that ``json_form`` describes::

    {"version":2,"Event":{"exit_number":3,"body":{"Alarm":{"level":1}}}}

A large record is *packed*: it is the letter ``z``, followed by that JSON compressed with zlib. In
packed JSON, a long list of integers may be written as ``{"+": [...]}``, which lists the step from
each integer to the next, starting from 0.

NaN and the infinities are written as Python's ``json`` writes them, since metrics may hold them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import typing
import zlib
from typing import Any, TypeVar

from collsafe._protocol import json_form

FORMAT_VERSION = 2
"""Raise this whenever a message's fields, types or defaults change, or how they are written."""

MAX_BYTES = 6 << 20
"""The limit on a record's JSON. It is below the 8 MiB at which a TCPStore drops the connection."""

_VERSION_KEY = "version"
_PACKED_PREFIX = b"z"
_STEPS_KEY = "+"
_MAX_UNPACKED_BYTES = 4096
_MAX_INTEGERS_WITHOUT_STEPS = 32
_OPS_KEPT_WHEN_TOO_LARGE = (256, 16, 1)
_BYTES_QUOTED = 60

# The encoder is made once, since ``json.dumps`` with options makes a new encoder for each call.
_ENCODER = json.JSONEncoder(default=json_form.to_json, separators=(",", ":"))

_Message = TypeVar("_Message")


class MalformedRecord(Exception):
    """A record is not what this collsafe would have written, or is too large to write."""


# Writing


def encode(message: object) -> bytes:
    """The record for ``message``, which is a dataclass. Raises ``MalformedRecord`` if too large."""
    class_name = type(message).__name__
    record = {_VERSION_KEY: FORMAT_VERSION, class_name: json_form.fields_of(message)}
    data = _ENCODER.encode(record).encode()
    if len(data) > MAX_BYTES:
        raise MalformedRecord(
            f"a {class_name} of {len(data)} bytes is over the limit of {MAX_BYTES}"
        )
    if len(data) <= _MAX_UNPACKED_BYTES:
        return data
    return _pack(data)


def encode_with_pages(message: Any, limit: int = MAX_BYTES) -> bytes:
    """Encode a snapshot or an answer, dropping its ledger's oldest operations until it fits.

    If the record is over ``limit`` even with one operation on each page, only ``MAX_BYTES``
    applies.
    """
    for ops_kept in _OPS_KEPT_WHEN_TOO_LARGE:
        with contextlib.suppress(MalformedRecord):
            data = encode(message)
            if len(data) <= limit:
                return data
        pages = tuple(dataclasses.replace(page, ops=page.ops[-ops_kept:]) for page in message.pages)
        message = dataclasses.replace(message, pages=pages)
    return encode(message)


def _pack(data: bytes) -> bytes:
    """The shortest form of the JSON in ``data``.

    Every rank reads an event, so one that lists thousands of ranks must not grow with their number.
    The steps between ranks are nearly all the same, and so compress to almost nothing.
    """
    with_steps = _ENCODER.encode(_lists_to_steps(json.loads(data))).encode()
    shorter = min(with_steps, data, key=len)
    packed = _PACKED_PREFIX + zlib.compress(shorter, level=1)
    return min(data, packed, key=len)


def _lists_to_steps(value: Any) -> Any:
    """A copy of parsed JSON in which each long list of integers is written as its steps."""
    if isinstance(value, dict):
        return {name: _lists_to_steps(item) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) > _MAX_INTEGERS_WITHOUT_STEPS and all(type(item) is int for item in value):
        return {_STEPS_KEY: [after - before for before, after in itertools.pairwise([0, *value])]}
    return [_lists_to_steps(item) for item in value]


# Reading


def decode(data: bytes, kind: type[_Message]) -> _Message:
    """The message of class ``kind`` that ``data`` holds. Anything else is a ``MalformedRecord``."""
    try:
        record = json_form.expect(dict, _parse(data))
        version = record.pop(_VERSION_KEY, None)
        if type(version) is not int or version != FORMAT_VERSION:
            raise ValueError(_explain_version(version, record.get(kind.__name__)))
        message: _Message = json_form.reader_for(typing.cast(Any, kind))(record)
    except (ValueError, RecursionError, OverflowError, zlib.error) as error:
        raise MalformedRecord(
            f"expected a {kind.__name__}, found {data[:_BYTES_QUOTED]!r} ({error})"
        ) from None
    return message


def prepare(*kinds: Any) -> None:
    """Get ready to decode these classes.

    Reading their annotations takes milliseconds, which the first failure should not have to spend.
    """
    for message_class in kinds:
        json_form.reader_for(message_class)


def _explain_version(version: object, fields: object) -> str:
    """Say why a record of another version is refused. ``fields`` are those of its message."""
    if type(version) is int:
        theirs = f"format version {version}"
    elif version is None and isinstance(fields, list):
        # That format has no version, and no field names.
        theirs = "the format of collsafe 0.2 or earlier"
    else:
        return "it has no format version"
    return (
        f"it has {theirs}, and this rank reads version {FORMAT_VERSION}: "
        "the ranks run different versions of collsafe. Install the same one on every host"
    )


def _parse(data: bytes) -> Any:
    """Unpack ``data`` if it is packed, and parse its JSON."""
    is_packed = data.startswith(_PACKED_PREFIX)
    if is_packed:
        # A few bytes could unpack to gigabytes, so stop as soon as the limit is passed.
        data = zlib.decompressobj().decompress(data[len(_PACKED_PREFIX) :], MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
    if is_packed:
        return json.loads(data, object_hook=_steps_to_list)
    return json.loads(data)


def _steps_to_list(json_object: dict[str, Any]) -> Any:
    """Undo ``_lists_to_steps`` for one object. Any object without steps stays as it is."""
    if _STEPS_KEY not in json_object:
        return json_object
    steps = json_form.expect(list, json_object[_STEPS_KEY])
    return list(itertools.accumulate(json_form.expect(int, step) for step in steps))
