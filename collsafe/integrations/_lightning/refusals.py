"""The options that a run of Lightning would refuse once it is under way."""

from __future__ import annotations

import inspect
from typing import Any

from collsafe.integrations._lightning import rescue
from collsafe.integrations._shared.options import Options


def raise_early(trainer: Any, module: Any, options: Options) -> None:
    """Raise ``TypeError`` or ``ValueError`` now, if fitting this module would."""
    if options.rescue or options.stop_on:
        rescue.folder_of(trainer)
    if not options.retry:
        return
    takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
    if takes_iterator or not module.automatic_optimization:
        raise TypeError(
            "guard cannot cut a step that updates by itself or takes dataloader_iter. "
            "Use collsafe.attempts inside training_step."
        )
