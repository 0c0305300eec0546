"""What the trainers' checkpoints have in common: their names, and weights that are saved alone."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from collsafe._recovery.saving import Saved
from collsafe._recovery.staging import rename_unless_taken

ONLY_WEIGHTS_NOTE = (
    "These are only weights. The optimizer's state was lost with a rank, "
    "so no run can resume from here.\n"
)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The model's state on the host, with each tensor in memory of its own.

    Under ZeRO each weight is a view of one large tensor, which would otherwise be saved whole.
    """
    weights = {}
    for name, value in model.state_dict().items():
        if torch.is_tensor(value):
            value = value.detach().cpu().clone()
        weights[name] = value
    return weights


def publish_weights(written: Path, folder: Path) -> Saved:
    final = publish(written, folder / written.name)
    return Saved(f"saved the weights in {final}. They are no full checkpoint", str(final))


def free_name(usual: Path) -> Path:
    """``usual`` if that name is free, or else with "-v1", "-v2" and so on added."""
    path = usual
    versions = itertools.count(1)
    while os.path.lexists(path):
        path = usual.with_stem(f"{usual.stem}-v{next(versions)}")
    return path


def publish(written: Path, usual: Path) -> Path:
    """Give a finished file or folder a free name, and return that. It replaces nothing."""
    final = free_name(usual)
    while not rename_unless_taken(written, final):
        final = free_name(usual)  # Another saver was faster.
    return final


def replace(written: Path, final: Path, keeps_extras: bool = False) -> None:
    """Put a finished file or folder in the place of an older or a broken one.

    With ``keeps_extras``, what only the old folder has is moved to the new one.
    """
    if not written.is_dir():
        os.replace(written, final)
        return

    # It is deleted with the stage (see ``_recovery/staging.py``).
    old = written.with_name("replaced")
    with contextlib.suppress(FileNotFoundError):
        final.rename(old)
    try:
        # If the name is taken, another saver has just put its copy there.
        is_ours = rename_unless_taken(written, final)
    except OSError:
        if old.exists():
            old.rename(final)
        raise
    if keeps_extras and is_ours and old.exists():
        for entry in old.iterdir():
            rename_unless_taken(entry, final / entry.name)
