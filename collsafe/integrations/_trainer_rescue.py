"""``guard(trainer, rescue=True)`` for ``transformers.Trainer``: an ordinary checkpoint, from whichever rank is left."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..rescues import RescueInfo, Saved
from . import _ending
from ._wrapping import wrapped

_LAST_FILE = "trainer_state.json"


def save(trainer: Any, run: _ending.Run, info: RescueInfo, settled_at: int) -> Saved:
    """``settled_at`` is the global step at which the run last settled."""
    if not info.updates:
        return _ending.NOTHING_NEW
    trainer.state.global_step = settled_at + run.has_updated_since
    # The scheduler has been put back to the moment of the update. A scheduler that needs a metric steps elsewhere.
    if run.has_updated_since and not hasattr(trainer.lr_scheduler, "num_bad_epochs"):
        trainer.lr_scheduler.step()
    folder, step, rank = Path(trainer._get_output_dir(None)), trainer.state.global_step, trainer.args.process_index
    final = folder / f"checkpoint-{step}"
    if info.together:
        return _with_all(trainer, folder, final, run.token)
    if (final / _LAST_FILE).exists():
        return Saved(f"found {final} written already")
    with _ending.staging(folder, f"{run.token}-{rank}") as stage:
        if run.has_only_weights:
            final = folder / f"rescued-weights-{step}"
            with _as_the_only_rank(trainer):
                trainer._save(str(stage / final.name), _ending.weights_of(trainer.model))
            (stage / final.name / "NOT_A_CHECKPOINT.txt").write_text(_ending.NO_CHECKPOINT)
            _ending.publish(stage / final.name, final)
            return Saved(f"saved the weights in {final}. They are no full checkpoint")
        with _as_the_only_rank(trainer):
            _write(trainer, stage)
        trainer._save_rng_state(str(written := stage / final.name))
        # The others' are lost. Trainer starts all ranks from one seed, so this is often just what they had.
        for other in set(range(trainer.args.world_size)) - {rank}:
            shutil.copyfile(written / f"rng_state_{rank}.pth", written / f"rng_state_{other}.pth")
        _replace_unfinished(written, final)
    return Saved(f"saved {final}")


def _with_all(trainer: Any, folder: Path, final: Path, token: str) -> Saved:
    meet = dist.barrier if trainer.args.world_size > 1 else lambda: None
    with _ending.staging(folder, token, trainer.args.should_save) as stage:
        _write(trainer, stage)
        meet()
        if trainer.args.should_save:
            _replace_unfinished(stage / final.name, final)
    return Saved(f"saved {final}")


def _write(trainer: Any, stage: Path) -> None:
    """In a folder of its own, so that it rotates no other checkpoint away."""
    methods: list[Any] = [
        (trainer, "_get_output_dir", lambda *_, **__: str(stage)),
        (trainer, "_push_from_checkpoint", lambda *_: None),
    ]
    with wrapped(methods):
        trainer._save_checkpoint(trainer.model_wrapped, None)


def _replace_unfinished(written: Path, final: Path) -> None:
    """A rank may have died in the midst of that very checkpoint, and a resume would pick it."""
    if final.exists() and not (final / _LAST_FILE).exists():
        with contextlib.suppress(OSError):  # Another saver may have done it.
            final.rename(written.with_name("unfinished"))
    _ending.publish(written, final)


@contextlib.contextmanager
def _as_the_only_rank(trainer: Any) -> Iterator[None]:
    shared = vars(trainer.args.distributed_state)
    own = {"process_index": 0, "local_process_index": 0, "distributed_type": type(shared["distributed_type"]).NO}
    before = {name: shared[name] for name in own}
    shared.update(own)
    try:
        with _ending.alone():
            yield
    finally:
        shared.update(before)
