"""``keep=`` with untidy loops, odd folders and files, and the rarer ways to turn it on."""

import errno
import math
import os
import threading
import time
import weakref
import zipfile

import pytest
import torch

import collsafe
from collsafe._kept import entry, folder
from collsafe._protocol import timing

from ..contract.wires import on_ranks
from ..test_kept import altered_sample, fail_on, only_entry
from . import stacks
from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from .test_keeping import (
    assert_only_that_call_is_kept,
    on_two_ranks,
    run_example,
    spoil_call,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_retry_gets_an_entry_only_if_its_batch_is_another(tmp_path, caplog):
    values = iter([1.0, 1.0, 2.0])
    options = {"retry": KeyError, "skip": KeyError, "tries": 3, "keep": tmp_path}
    for attempt in collsafe.attempts(torch.nn.Identity(), **options):
        with attempt:
            attempt.note(torch.tensor(next(values)))
            raise KeyError

    kept = []
    (line,) = [line for line in caplog.messages if "skipped a step" in line]
    for path in tmp_path.iterdir():
        replay = collsafe.replay(path)
        with replay as batch:
            kept.append((batch.item(), str(path) in line, "in a retry" in str(replay.caveats)))
    assert sorted(kept) == [(1.0, False, False), (2.0, True, True)]


def test_a_note_holds_no_graph(tmp_path):
    def drop_batch():
        batch.pop("rows").add_(1)
        assert activation() is None

    saved = torch.ones(2)
    batch = {"rows": torch.ones(2, requires_grad=True) * saved}
    activation = weakref.ref(saved)
    del saved
    fail_on(batch, tmp_path, drop_batch)
    replay = only_entry(tmp_path)
    with replay as back:
        assert back["rows"].requires_grad and "written to in place" in replay.caveats[0]


@pytest.mark.parametrize("is_first", [True, False])
def test_of_two_ranks_that_take_the_last_room_the_first_stays(is_first, tmp_path, monkeypatch):
    peers = tmp_path / folder.new_name(0, 1)
    link = os.link

    def link_beside_peer(source, path, **options):
        if not is_first:
            peers.touch()
        link(source, path, **options)
        if is_first:
            deadline = time.monotonic() + 10
            peers.touch()
            while peers.stat().st_ctime <= os.stat(path).st_ctime and time.monotonic() < deadline:
                peers.touch()

    monkeypatch.setattr(folder, "MAX_ENTRIES", 1)
    monkeypatch.setattr(os, "link", link_beside_peer)
    monkeypatch.setattr(os, "rename", link_beside_peer)
    fail_on("text", tmp_path)
    assert peers.exists() and len(list(tmp_path.glob("*-rank0-*"))) == is_first


def test_a_folder_that_no_file_can_be_moved_into(tmp_path, monkeypatch):
    rename = os.rename

    def rename_within_folder(source, path):
        if os.path.dirname(source) != os.path.dirname(path):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, path)

    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(os, "rename", rename_within_folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    fail_on("text", "~/kept")
    with only_entry(tmp_path / "kept") as batch:
        assert batch == "text" and os.listdir(tmp_path) == ["kept"]


def test_a_file_in_the_folders_place_is_left_alone(tmp_path, caplog):
    (tmp_path / "kept").write_text("mine")
    fail_on("text", tmp_path / "kept")
    assert "it is no folder" in caplog.text and (tmp_path / "kept").read_text() == "mine"


def test_what_would_hang_or_fill_the_memory_is_refused(tmp_path, monkeypatch):
    def repeated(index):
        index["batch"]["data"] *= 2
        return index

    with pytest.raises(ValueError, match="names a member twice"):
        collsafe.replay(altered_sample(tmp_path / "repeated.zip", repeated))

    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no regular file"):
        collsafe.replay(tmp_path / "pipe")

    monkeypatch.setattr(entry, "MAX_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "huge.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("entry.json", " " * 2000)
    with pytest.raises(ValueError, match="larger than any entry"):
        collsafe.replay(tmp_path / "huge.zip")


def test_the_debuggers_recipe_suits_a_real_model(tmp_path):
    sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 4, "vocab_size": 4}
    model = hf.transformers.GPT2LMHeadModel(hf.transformers.GPT2Config(**sizes))
    model.transformer.h[0].mlp.c_proj.bias.data[0] = math.nan
    ids = torch.tensor([[1, 2, 3]])
    fail_on({"input_ids": ids, "labels": ids, "attention_mask": ids < 3}, tmp_path)
    with pytest.raises(collsafe.NonFiniteError, match=r"h\.0\.mlp\.c_proj"):
        run_example("To the same NaN in a debugger", path=next(tmp_path.iterdir()), model=model)


@on_two_ranks
def test_no_rank_raises_before_a_slow_disk_has_the_entry(shared_tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "KEEP_WAIT", 0.0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: threading.Event().wait(0.5))
    with pytest.raises(KeyError), collsafe.agreed(keep=shared_tmp_path) as step:
        step.note("text")
        if torch.distributed.get_rank() == 1:
            raise KeyError
    assert only_entry(shared_tmp_path).rank == 1


@pytest.mark.slow
@on_ranks("mpi", ranks=2)
def test_mpi_ranks_keep_a_batch(wire, tmp_path):
    with collsafe.agreed(wire.target, skip=KeyError, keep=tmp_path) as step:
        step.note([wire.rank])
        if wire.rank == 1:
            raise KeyError
        wire.sum(1)
    replay = only_entry(tmp_path)
    with replay as batch:
        assert step.skipped and (batch, replay.rank, replay.world_size) == ([1], 1, 2)


@on_two_ranks
def test_lightnings_callback_keeps_a_batch(shared_tmp_path):
    module = lit.Unbuffered()
    calls = spoil_call(module.body, 1)
    trainer = lit.make_trainer()
    trainer.callbacks.append(
        collsafe.LightningCallback(skip="nonfinite", keep=str(shared_tmp_path))
    )
    lit.fit(trainer, range(3), lambda: module)
    assert_only_that_call_is_kept(shared_tmp_path, calls[1])


@pytest.mark.slow
@on_two_ranks
def test_a_pipeline_refuses_keep_and_trains_under_its_variable(shared_tmp_path, monkeypatch):
    stack = stacks.ZeroPipeline(1)
    with pytest.raises(TypeError, match="cannot keep a pipeline's batches"):
        collsafe.guard(stack.model, keep=shared_tmp_path)
    monkeypatch.setenv("COLLSAFE_KEEP", str(shared_tmp_path))
    collsafe.guard(stack.model)
    stack.begin_window(0)
    stack.whole_step(0)
    assert stack.model.global_steps == 1
