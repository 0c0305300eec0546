"""Kept batches in one process: what comes back, the folder, and the format."""

import collections
import dataclasses
import errno
import json
import math
import os
import random
import sys
import threading
import weakref
import zipfile
from pathlib import Path

import numpy
import pytest
import torch

import collsafe
from collsafe._kept import entry, folder, writer
from collsafe._protocol import timing

SAMPLE = Path(__file__).parent / "kept_v1/step0-rank0-00000000.zip"
KINDS_OF_RECORD = ("dataclass", "named tuple", "object")

Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass(frozen=True)
class Rows:
    values: torch.Tensor
    names: list


class Holder:
    def __init__(self):
        self.values = torch.ones(2)


def sample_batch():
    """What the sample holds. It was kept with every default generator seeded with 7."""
    return {
        "ids": torch.arange(6).view(2, 3),
        "half": torch.tensor([1.5, -2.0], dtype=torch.bfloat16),
        "pair": Pair(torch.tensor(True), torch.empty(0, 3)),
        "rows": Rows(torch.eye(2), ["é", "b"]),
        "array": numpy.arange(3, dtype=numpy.int16),
        "scalar": numpy.float32(0.5),
        (1, "key"): [None, math.inf, 2j, b"raw", Path("a/b.png"), {3}, (4,)],
        "function": print,
    }


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def seed(number):
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def fail_on(batch, place, body=lambda: None):
    # With a target of its own, the skip does not count against the blocks of other tests.
    with collsafe.agreed(torch.nn.Identity(), skip=KeyError, keep=place) as step:
        step.note(batch)
        body()
        raise KeyError("bad row")
    assert step.skipped


def only_entry(place):
    (path,) = place.iterdir()
    return collsafe.replay(path)


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "kept"


@pytest.mark.parametrize("is_new", [False, True])
def test_a_batch_comes_back_with_its_random_state(is_new, kept):
    seed(7)
    if is_new:
        fail_on(sample_batch(), kept, draws)
    seed(7)
    expected_draws = [draws(), draws()]
    seed(7)
    draws()

    replay = only_entry(kept) if is_new else collsafe.replay(SAMPLE)
    for _ in range(2):
        with replay as batch:
            assert draws() == expected_draws[0]
            assert repr(batch) == repr(sample_batch() | {"function": None})
            assert (type(batch["pair"]), type(batch["rows"])) == (Pair, Rows)
            batch.clear()
    assert draws() == expected_draws[1]
    assert (replay.rank, replay.world_size, replay.error.type_name) == (0, 1, "KeyError")
    assert "bad row" in replay.error.traceback
    (caveat,) = replay.caveats
    assert caveat.startswith("batch['function'] is left out")


def test_only_the_owner_can_read_it(kept):
    umask = os.umask(0)
    try:
        fail_on(torch.ones(1), kept)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (kept, *kept.iterdir())] == [0o700, 0o600]


def test_it_is_as_before_the_step_or_says_that_it_is_not(kept, caplog):
    batch = {"labels": [1, 2], "small": numpy.ones(2), "written": torch.ones(2)}
    batch |= {"large": numpy.ones(2**18), "sound": torch.ones(2)}

    def spoil():
        batch["labels"].clear()
        batch["small"][:] = 0
        batch["written"].zero_()
        batch.clear()

    fail_on(batch, kept, spoil)
    replay = only_entry(kept)
    with replay as back:
        assert back["labels"] == [1, 2] and back["small"].tolist() == [1, 1]
    assert [caveat.split()[0] for caveat in replay.caveats] == [
        "batch['written']",
        "batch['large']",
    ]
    assert "written to in place" in caplog.messages[-1]


def test_untidy_values_cost_only_themselves(kept, monkeypatch):
    class Unreadable(dict):
        def items(self):
            raise OSError

    monkeypatch.setattr(entry, "MAX_BYTES", 2**21)
    table = torch.arange(1e6).view(1000, 1000)
    rows = iter([1])
    batch = collections.UserDict(column=table[:, 5], holder=Holder(), rows=rows, huge=table)
    batch |= {"sparse": torch.eye(2).to_sparse(), "odd": Unreadable(a=1), "model": torch.nn.ReLU()}
    batch["conjugate"] = torch.tensor([1j]).conj()
    batch["itself"] = batch
    fail_on(batch, kept)

    replay = only_entry(kept)
    with replay as back:
        assert torch.equal(back.column, table[:, 5]) and back["conjugate"].item() == -1j
        assert back["holder"].values.tolist() == [1, 1]
        missing = [name for name, value in back.items() if value is None]
    assert missing == ["rows", "huge", "sparse", "odd", "model", "itself"]
    assert len(replay.caveats) == len(missing) and next(rows) == 1
    assert sum(path.stat().st_size for path in kept.iterdir()) < 30_000


def test_a_healthy_step_writes_nothing_and_lets_go_of_its_batch(kept):
    for place in (kept, None):
        batch = torch.ones(1)
        with collsafe.agreed(keep=place) as step:
            step.note(batch)
        reference = weakref.ref(batch)
        del batch
        assert reference() is None and not kept.exists()


def test_the_variable_is_the_default(kept, monkeypatch):
    monkeypatch.setenv("COLLSAFE_KEEP", str(kept))
    fail_on("text", None)
    with only_entry(kept) as batch:
        assert batch == "text"


def test_a_raised_error_keeps_one_entry_however_many_blocks_it_leaves(kept, caplog):
    with pytest.raises(KeyError), collsafe.agreed(keep=kept) as outer:
        outer.note("outer")
        with collsafe.agree_raise(), collsafe.agreed(keep=kept) as inner:
            inner.note("inner")
            raise KeyError
    with only_entry(kept) as batch:
        assert batch == "inner"
    assert caplog.text.count(str(kept)) == 1


def test_a_step_that_names_no_batch_is_told_so(kept, caplog):
    with collsafe.agreed(torch.nn.Identity(), skip=KeyError, keep=kept):
        raise KeyError
    assert "step.note(batch)" in caplog.text and not kept.exists()


@pytest.mark.parametrize("bad", [True, "", 3, b"kept"])
def test_keep_must_be_a_folder(bad):
    with pytest.raises(TypeError, match='keep="kept"'):
        collsafe.agreed(keep=bad)


# The folder


def test_at_the_limit_nothing_is_added_or_removed(kept, monkeypatch, caplog):
    monkeypatch.setattr(folder, "MAX_ENTRIES", 2)
    for number in range(2):
        for attempt in collsafe.attempts(retry=KeyError, keep=kept):
            with attempt:
                attempt.note(f"retried {number}")
                if attempt.number == 1:
                    raise KeyError
    for number in range(3):
        fail_on(f"skipped {number}", kept)

    batches = set()
    for path in kept.iterdir():
        with collsafe.replay(path) as batch:
            batches.add(batch)
    assert batches == {"retried 0", "skipped 0"}
    assert caplog.text.count("limit of 2 entries") == 1


def test_the_size_of_the_folder_has_a_limit(kept, monkeypatch):
    monkeypatch.setattr(folder, "MAX_BYTES", 150_000)
    for _ in range(2):
        fail_on(torch.ones(25_000), kept)
    assert len(list(kept.iterdir())) == 1


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_costs_the_file(has_unnamed_files, kept, monkeypatch, caplog):
    seen_while_writing = []

    def fsync(descriptor):
        seen_while_writing.append(os.listdir(kept))
        raise OSError(errno.ENOSPC, "No space left on device")

    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        abandoned = kept.with_name(".collsafe-batch-0")
        abandoned.touch()
        os.utime(abandoned, (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        fail_on(torch.ones(1), kept)
    assert seen_while_writing == [[]]  # So a kill leaves nothing there.
    assert list(kept.parent.rglob("*")) == [kept]
    assert "No space left" in caplog.text and "is kept in" not in caplog.text

    fail_on(torch.ones(1), kept)
    assert only_entry(kept).caveats == [] and list(kept.parent.iterdir()) == [kept]


def test_a_disk_that_hangs_is_waited_for_once(kept, monkeypatch, caplog):
    is_back = threading.Event()
    monkeypatch.setattr(timing, "KEEP_WAIT", 0.05)
    monkeypatch.setattr(os, "fsync", lambda descriptor: is_back.wait(60))
    fail_on("first", kept)
    fail_on("second", kept)
    assert "still hangs" in caplog.text and "is kept in" not in caplog.text

    is_back.set()
    writer._thread.join(60)
    with only_entry(kept) as batch:
        assert batch == "first" and "kept late" in caplog.text


# Reading


def altered_sample(path, change):
    with zipfile.ZipFile(SAMPLE) as sample, zipfile.ZipFile(path, "w") as altered:
        for name in sample.namelist():
            content = sample.read(name)
            if name == "entry.json":
                content = json.dumps(change(json.loads(content)))
            altered.writestr(name, content)
    return path


def test_a_newer_format_is_refused(tmp_path):
    path = altered_sample(tmp_path / "newer.zip", lambda index: {"collsafe_batch": 2})
    with pytest.raises(ValueError, match=r"in format 2, .* Upgrade collsafe"):
        collsafe.replay(path)


def test_a_damaged_file_is_refused(tmp_path):
    whole = SAMPLE.read_bytes()
    path = tmp_path / "damaged.zip"
    for content in (b"", whole[:-100], whole.replace(b"raw", b"war")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is no kept batch, or is damaged"):
            collsafe.replay(path)
    with pytest.raises(ValueError, match="is a folder"):
        collsafe.replay(tmp_path)


@pytest.mark.parametrize("class_name", ["this:Zen", f"{__name__}:Holder"])
def test_a_class_in_a_file_is_neither_imported_nor_called(class_name, tmp_path):
    tree = [{"type": kind, "class": class_name, "fields": {"a": 1}} for kind in KINDS_OF_RECORD]
    tree.append({"type": "mapping", "class": class_name, "items": [["a", 1]]})
    batch = {"batch": {"tree": tree, "data": []}}
    with collsafe.replay(altered_sample(tmp_path / "a.zip", lambda index: index | batch)) as back:
        assert [value.a for value in back] == [1] * 4
        assert not any(isinstance(value, Holder) for value in back)
    assert "this" not in sys.modules
