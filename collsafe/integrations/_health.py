"""Whether a guarded run is learning: its losses, its gradients, and the updates that were dropped."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import finite
from .._exchange import add_up, team_of
from .._pieces import note_shapes
from .._protocol.sums import Key
from .._protocol.text import clip, printable
from .._runtime import journal
from .._settings import log, seconds
from ._evidence import NO_LABELS, Batch, Extremes, watching_gradients, watching_outputs
from ._options import Options

METRIC = "frac_nonfinite_loss"
_ZERO_STEPS = 10
_DROPPED_UPDATES = 25
"""A loss scaler that starts at 2**32 drops up to 20 or so while it finds its scale."""
_LOSSES, _FLAWED, _NOTICE = "losses", "flawed", "notice:"


class Health:
    """One rank's watch over one loop. The ranks compare notes at the end of each step."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._model: nn.Module = nn.Module()
        self._batch = Batch()
        self._scaled = self._in_float16 = False
        self._gradients, self._outputs = Extremes(), Extremes()
        self._losses = self._flawed = 0
        """This rank's, in this step."""
        self._zeros: set[bool] = set()
        self._notices: dict[str, str] = {}
        self._window = 0.0, 0.0
        """The non-finite losses and all losses, of all ranks, since the last log."""
        self._zero_steps = self._dropped_updates = 0
        self._reported: set[str] = set()

    @property
    def is_on(self) -> bool:
        return self.options.nonfinite != "ignore"

    def restart_window(self) -> None:
        self._losses = self._flawed = 0
        self._zeros = set()

    @contextlib.contextmanager
    def forward(self, model: nn.Module, inputs: object, losses: int = 1) -> Iterator[None]:
        """Around a micro-batch. Its loss counts from now, so that the share does not depend on how far a peer got."""
        note_shapes(inputs)
        if not self.is_on:
            yield
            return
        self._model, self._batch = model, Batch(inputs)
        self._losses += losses
        self._outputs.clear()
        self._gradients.clear()
        with watching_outputs(model, self._outputs) if self.options.locate else contextlib.nullcontext():
            yield

    def check_loss(self, loss: object, in_float16: bool = False, trains: bool = True) -> None:
        """``trains``: whether an update is at stake. If none is, it only warns."""
        is_due = self.is_on and finite.is_checked()
        values = finite.floats_of(loss) if is_due and isinstance(loss, torch.Tensor) else None
        if values is None:
            return
        self._in_float16 = in_float16 or values.dtype is torch.float16
        is_finite, is_zero, is_supervised = finite.read(
            [values.isfinite().all(), (values == 0).all(), self._batch.is_supervised()]
        )
        self._zeros.add(is_zero)
        if not is_supervised and trains:
            self._notice("labels", NO_LABELS)
        if not is_finite:
            self._flawed += 1
            self._losses = max(self._losses, self._flawed)  # A batch may have several, or evaluate its own again.
            self._found("loss", lambda: str(finite.flaws([("the loss", loss)])[0]), trains)

    @contextlib.contextmanager
    def backward(self, model: nn.Module, scaled: bool) -> Iterator[None]:
        """``scaled``: a loss scaler is in use, which expects gradients to overflow and then drops the update."""
        self._model, self._scaled = model, scaled
        if scaled or not (self.is_on and finite.is_checked()):
            yield
            return
        with watching_gradients(model, self._gradients):
            yield
        self._check_own_gradients()

    def _check_own_gradients(self) -> None:
        if flaw := self._gradients.take_first_flaw():
            self._found("gradients", lambda: flaw)

    def before_update(self, vote: Callable[[], None]) -> None:
        """The last look, at what the optimizer is about to use."""
        if self._scaled or not self.is_on:
            return
        self._check_own_gradients()
        vote()  # So that the rank which a NaN came from is named, and not all that it has reached since.
        for name, parameter in self._model.named_parameters():
            if parameter.grad is not None:
                self._gradients.note(f"the final gradient of {name}", parameter.grad)
        if flaw := self._gradients.take_first_flaw():
            self._found("update", lambda: flaw)

    def _found(self, kind: str, describe: Callable[[], str], trains: bool = True) -> None:
        raises = trains and self.options.nonfinite == "raise"
        if not raises and ("value" in self._reported or "value" in self._notices):
            return
        parts = [describe()]
        if self.options.locate and (first := self._outputs.take_first_flaw()):
            parts.append(f"The first non-finite output is that of {first.rpartition(' has ')[0]}")
        parts += [f"Likely cause: {cause}" for cause in self._batch.likely_causes(self._model, self._in_float16)]
        if len(parts) == 1 and kind == "loss" and not self.options.locate:
            parts.append("The inputs and weights are finite. guard(..., locate=True) names the module")
        if raises:
            raise finite.error_for(". ".join(parts) + ".")
        # A final gradient may have it from any rank, and then that rank's notice is the one to log.
        self._notice("value, late" if kind == "update" else "value", ". ".join(parts))

    def _notice(self, kind: str, text: str) -> None:
        if kind not in self._reported:
            self._notices.setdefault(kind, text)

    def end_step(self, target: object, dropped: bool | None = None, trains: bool = True) -> None:
        """On every rank. ``dropped``: whether the scaler or ZeRO dropped the update. None if none was due."""
        if not self.is_on:
            return
        if dropped is not None:
            self._zero_steps = self._zero_steps + 1 if self._zeros == {True} else 0
            self._dropped_updates = self._dropped_updates + 1 if dropped else 0
            self._zeros = set()
        if self._zero_steps >= _ZERO_STEPS:
            advice = "Check the labels, and that the loss depends on the model"
            self._notice("zero", f"the loss has been exactly 0 for {_ZERO_STEPS} steps in a row. {advice}")
        if self._dropped_updates >= _DROPPED_UPDATES:
            self._notice(
                "dropped",
                f"the loss scaler or ZeRO has dropped {_DROPPED_UPDATES} updates in a row for non-finite gradients, "
                "so the model is not learning. Try bfloat16 or a lower learning rate",
            )
        own: dict[Key, float] = {_FLAWED: self._flawed} if self._flawed else {}
        own[_LOSSES] = self._losses
        own |= {f"{_NOTICE}{kind}": 1.0 for kind in self._notices}
        notices, self._notices, self._losses, self._flawed, self._batch = self._notices, {}, 0, 0, Batch()
        team, timeout = team_of(target), self.options.timeout
        sums = add_up(team, "the health check", lambda: own, None if timeout is None else seconds(timeout))
        flawed = sums.pop(_FLAWED, None)
        self._window = self._window[0] + (flawed.total if flawed else 0), self._window[1] + sums.pop(_LOSSES).total
        # One that was raised is on record as that.
        if (
            flawed
            and flawed.first == team.rank
            and journal.is_on()
            and (self.options.nonfinite == "warn" or not trains)
        ):
            message = f"{flawed.total:.0f} of the losses, on {flawed.ranks} of the ranks, had NaN or Inf"
            journal.record("nonfinite", {team.rank: socket.gethostname()}, cause="NonFiniteError", message=message)
        for key, found in sorted(sums.items()):
            kind = str(key).removeprefix(_NOTICE)
            if found.first == team.rank and kind.partition(",")[0] not in self._reported:
                who = f"rank {team.rank}" + (f" and {found.ranks - 1} more" if found.ranks > 1 else "")
                log.warning("collsafe: on %s, %s. This is reported once.", who, printable(clip(notices[kind], 2000)))
            self._reported |= {kind, kind.partition(",")[0]}

    def take_share(self, prefix: str = "") -> dict[str, Any]:
        """The metric for the steps since it was last taken, the same on every rank. Empty if there was no loss."""
        (flawed, losses), self._window = self._window, (0.0, 0.0)
        return {prefix + METRIC: flawed / losses} if losses else {}
