"""Have a newcomer write a checkpoint that its predecessor has begun, or even finished."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from collsafe.integrations._shared.wrapping import Wrapping, wrapped

_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
"""The methods of a trainer that write into the folder in their first argument."""


@contextlib.contextmanager
def once_more(trainer: Any, checkpoint: Path) -> Iterator[None]:
    """Put this around ``_save_checkpoint``.

    The checkpoint may be whole, and by ``save_total_limit`` the only one. Trainer would overwrite
    its files in place, so they are written in a hidden folder, and then moved.
    """
    stage = checkpoint.with_name(f".{checkpoint.name}-rank-{trainer.args.process_index}")

    def write_aside(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (args and args[0] and Path(args[0]).is_relative_to(checkpoint)):
            return plain(*args, **kwargs)
        if stage.exists():
            shutil.rmtree(stage)  # An earlier newcomer has died as it wrote there.
        stage.mkdir()
        result = plain(str(stage / Path(args[0]).relative_to(checkpoint)), *args[1:], **kwargs)
        _move_files(stage, checkpoint)
        return result

    wrappings: list[Wrapping] = []
    if checkpoint.is_dir():
        wrappings += [(trainer, name, write_aside) for name in _WRITERS if hasattr(trainer, name)]
        wrappings.append((trainer.state, "save_to_json", write_aside))
        if trainer.args.should_save:
            _restore_ages(checkpoint)
    with wrapped(wrappings):
        yield


def _move_files(stage: Path, checkpoint: Path) -> None:
    for written in sorted(stage.rglob("*")):
        final = checkpoint / written.relative_to(stage)
        if written.is_dir():
            final.mkdir(exist_ok=True)
        else:
            written.replace(final)
    shutil.rmtree(stage, ignore_errors=True)


def _restore_ages(checkpoint: Path) -> None:
    """Give each other checkpoint the time of its newest file, if its folder's is later.

    Trainer deletes the folders with the earliest times. One that the predecessor has half deleted
    has become recent by that, and a whole one would go in its place.
    """
    for other in checkpoint.parent.glob("checkpoint-*"):
        with contextlib.suppress(OSError):  # It is no folder, or another program is moving it.
            written_at = max((file.stat().st_mtime for file in other.iterdir()), default=0.0)
            if other != checkpoint and written_at < other.stat().st_mtime:
                os.utime(other, (written_at, written_at))
