"""The file of one kept batch, in format 1. docs/keeping.md describes it.

Later releases must read these files. So a field may be added, but none may be changed.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from collsafe._batches.walk import is_tensor
from collsafe._kept.outline import Datum, Outline, left_out
from collsafe._kept.rebuilding import rebuilt
from collsafe._protocol.causes import message_of
from collsafe._protocol.text import first_line
from collsafe.errors import Failure

if TYPE_CHECKING:
    from collsafe._kept.tensors import TensorReader

__protected__ = False

VERSION = 1
MAX_BYTES = 256 * 2**20
_INDEX = "entry.json"
_NESTS = ("batch", "random")
_BYTES_BESIDE_A_DATUM = 1024
"""Room for its description, its caveat and its headers."""
_RESERVED_BYTES = 2**20
"""Room for the random state and the error."""
_MAX_CAVEATS = 100


class Circumstances(NamedTuple):
    """Where a batch was running, and what went wrong."""

    time: float
    job: str
    rank: int
    world_size: int
    host: str
    step: int | None
    error: Failure
    """This rank's own failure, or else that of the rank which has found the bad value."""


class Contents(NamedTuple):
    """An entry that has been read."""

    circumstances: Circumstances
    batch: Any
    random_state: dict[str, Any]
    caveats: list[str]


# Writing


def write(
    file: IO[bytes], circumstances: Circumstances, batch: Outline, random_state: dict[str, Any]
) -> bytes:
    """Write an entry, one datum at a time. Returns the digest of the batch in it."""
    room = _room_for_data(batch)
    with zipfile.ZipFile(file, "w") as archive:
        of_random = _DataWriter(archive, "random", _RESERVED_BYTES)
        of_batch = _DataWriter(archive, "batch", room)
        index = {
            "collsafe_batch": VERSION,
            **circumstances._asdict(),
            "error": vars(circumstances.error),
            "random": of_random.write(Outline(random_state, "the random state")),
            "batch": of_batch.write(batch),
        }
        caveats = _shortened(of_random.caveats + of_batch.caveats)
        archive.writestr(_INDEX, json.dumps(index | {"caveats": caveats}))
    return of_batch.hash.digest()


def digest_of(batch: Outline) -> bytes:
    """What ``write`` would return."""
    of_batch = _DataWriter(None, "batch", _room_for_data(batch))
    of_batch.write(batch)
    return of_batch.hash.digest()


def _room_for_data(batch: Outline) -> int:
    room = MAX_BYTES - _RESERVED_BYTES - len(batch.data) * _BYTES_BESIDE_A_DATUM
    room -= len(json.dumps(batch.tree))
    if room < 0:
        raise ValueError(f"the batch's lists and texts take more than {MAX_BYTES // 2**20} MiB")
    return room


def _shortened(caveats: list[str]) -> list[str]:
    if len(caveats) <= _MAX_CAVEATS:
        return caveats
    return [*caveats[:_MAX_CAVEATS], f"There are {len(caveats) - _MAX_CAVEATS} more caveats."]


class _DataWriter:
    """Writes the data of one outline as members of the archive, if there is one, and hashes it."""

    def __init__(self, archive: zipfile.ZipFile | None, prefix: str, room: int) -> None:
        self._archive = archive
        self._prefix = prefix
        self._room = room
        self._tensor_reader: TensorReader | None = None
        self.caveats: list[str] = []
        self.hash = hashlib.sha256()

    def write(self, outline: Outline) -> dict[str, Any]:
        """Returns the outline's field in the index."""
        self.caveats += outline.caveats
        data = [self._write_datum(number, datum) for number, datum in enumerate(outline.data)]
        field = {"tree": outline.tree, "data": data}
        self.hash.update(json.dumps(field).encode())
        return field

    def _write_datum(self, number: int, datum: Datum) -> dict[str, Any] | None:
        try:
            description, content = self._read(datum.value)
        except Exception as error:  # One value that cannot be read must not cost the others.
            reason = first_line(message_of(error)).removesuffix(".") or type(error).__name__
            self.caveats.append(left_out(datum.name, reason))
            return None

        # Look only after the read, since the step may be running again by now.
        if datum.version is not None and datum.value._version != datum.version:
            self.caveats.append(
                f"{datum.name} may not be as the step found it, since it was written to in place, "
                "or a tensor that shares its memory was."
            )
        if not datum.is_watched:
            self.caveats.append(
                f"{datum.name} is as the step left it: a write to so large an array does not show."
            )
        member = f"{self._prefix}/{number}"
        if self._archive is not None:
            self._archive.writestr(member, content)
        self.hash.update(content)
        self._room -= len(content)
        return description | {"member": member}

    def _read(self, value: Any) -> tuple[dict[str, Any], bytes | bytearray]:
        if is_tensor(value):
            from collsafe._kept.tensors import TensorReader

            self._tensor_reader = self._tensor_reader or TensorReader()
            return self._tensor_reader.read(value, self._room)

        size = len(value) if type(value) is bytes else value.nbytes
        if size > self._room:
            raise ValueError("the entry has no room for it")
        if type(value) is bytes:
            return {"type": "bytes"}, value

        import numpy

        buffer = io.BytesIO()
        numpy.save(buffer, value, allow_pickle=False)
        kind = "scalar" if isinstance(value, numpy.generic) else "array"
        return {"type": kind}, buffer.getvalue()


# Reading


class _NewerFormat(Exception):
    """Its argument is the version."""


def read(path: str) -> Contents:
    """Raises ``ValueError`` for a file that is no entry, is damaged, or is of a newer format."""
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Give the path of one of the files in it.")
    if os.path.exists(path) and not os.path.isfile(path):  # To open a pipe would wait for ever.
        raise ValueError(f"{path} is no kept batch, since it is no regular file.")
    with open(path, "rb") as file:
        try:
            return _contents_of(zipfile.ZipFile(file))
        except _NewerFormat as newer:
            raise ValueError(
                f"{path} is a kept batch in format {newer}, and this release of collsafe reads "
                f"only format {VERSION}. Upgrade collsafe to read it."
            ) from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # The file may hold anything.
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            raise ValueError(f"{path} is no kept batch, or is damaged ({reason}).") from error


def _contents_of(archive: zipfile.ZipFile) -> Contents:
    index = _index_of(archive)
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise ValueError("it is larger than any entry")
    members = [datum["member"] for key in _NESTS for datum in index[key]["data"] if datum]
    if len(set(members)) < len(members):  # Otherwise a small file could fill the memory.
        raise ValueError("it names a member twice")
    fields = {name: index[name] for name in Circumstances._fields}
    fields["error"] = Failure(**{name: index["error"][name] for name in Failure.__match_args__})
    return Contents(
        Circumstances(**fields),
        _nest_from(archive, index["batch"]),
        dict(_nest_from(archive, index["random"])),
        list(map(str, index["caveats"])),
    )


def _index_of(archive: zipfile.ZipFile) -> dict[str, Any]:
    if archive.getinfo(_INDEX).file_size > MAX_BYTES:
        raise ValueError("it is larger than any entry")
    index: dict[str, Any] = json.loads(archive.read(_INDEX))
    version = index["collsafe_batch"]
    if version > VERSION:
        raise _NewerFormat(version)
    return index


def _nest_from(archive: zipfile.ZipFile, field: dict[str, Any]) -> Any:
    data = [description and _datum_from(archive, description) for description in field["data"]]
    return rebuilt(field["tree"], data)


def _datum_from(archive: zipfile.ZipFile, description: dict[str, Any]) -> Any:
    content = archive.read(description["member"])
    if description["type"] == "bytes":
        return content
    if description["type"] == "tensor":
        from collsafe._kept.tensors import tensor_from

        return tensor_from(description, content)

    import numpy

    array = numpy.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    return array[()] if description["type"] == "scalar" else array
