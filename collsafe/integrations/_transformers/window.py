"""What the guard of a ``Trainer`` knows of one accumulation window."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from collsafe._recovery.retrying.tries import Tries
from collsafe.integrations._shared.replay import Replay
from collsafe.integrations._transformers import shorter_window
from collsafe.integrations._transformers.trl import GenerationPosition, MetricsSnapshot


@dataclass
class Window:
    """The accumulation window that is running."""

    tries: Tries | None = None
    """None if ``training_step`` is called outside ``train``, where there is no retry."""
    micro_batches: list[Any] = field(default_factory=list)
    """The window's micro-batches so far. They are kept only for a retry, which runs them again."""
    replay: Replay | None = None
    """None if a skip always costs the window."""
    calls: list[shorter_window.Call] = field(default_factory=list)
    """One for each batch in ``replay``."""
    backward_losses: list[torch.Tensor] = field(default_factory=list)
    """Those of the present micro-batch. They are kept only for a replay, which is compared."""
    size: int = 1
    """How many micro-batches it has, without those that were left out."""
    batches_to_come: list[Any] = field(default_factory=list)
    """They are listed only for a replay, which counts their tokens."""
    recounted_items: Any = None
    """The count of supervised tokens, once a micro-batch has been left out."""
    metrics: MetricsSnapshot | None = None
    """TRL's metrics at the window's start. They are kept only for a retry or a skip."""
    position: GenerationPosition | None = None
    """Where the window began. None unless the trainer generates its own data."""
    loss: torch.Tensor | float = 0.0
    """What Trainer has added to its logged loss for this window so far."""
    is_open: bool = False
    """Whether a micro-batch has run, and the window has yet to end."""
    is_skipped: bool = False
    is_quiet: bool = False
    """Whether ``Health.has_news`` was false on all ranks at the end of the latest block."""
