"""A *trainee* is an optimizer whose updates are checked. This makes its reports."""

from __future__ import annotations

import enum
import hashlib
import socket
import sys
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from collsafe._checks import readings
from collsafe._checks.findings import CHECKS_IN_A_ROW, STRETCHES_IN_A_ROW
from collsafe._checks.inputs import Batch
from collsafe._checks.model import Model
from collsafe._checks.readings import Reading
from collsafe._checks.reports import Checksum, Report, Share, Stretch, Symptom
from collsafe._runtime import progress
from collsafe._runtime.cpython import frames
from collsafe._torch import survey

__protected__ = False

_MAX_CHECKSUMS = 2048
_WEIGHTS_SEARCHED_FOR_NAN = 8
"""A NaN soon spreads to all weights in use, so a few of them are enough."""
_LEAST_UPDATES = 16
"""Until then only the labels are judged, since a schedule may begin with a learning rate of 0."""


class _Label(enum.Enum):
    """What a value in a reading is, unless it is the checksum of a replica."""

    INPUT = enum.auto()
    IS_SUPERVISED = enum.auto()
    WEIGHT = enum.auto()
    IS_NAN = enum.auto()
    HAS_GRADIENT = enum.auto()
    IS_DROPPED = enum.auto()


class _Replica(NamedTuple):
    """The label of a replica's checksum."""

    name: str
    is_wrapped: bool


@dataclass
class _Check:
    """One checked update, from just before it until its values have reached the host."""

    report: Report
    """As far as it is known without the values."""
    reading: Reading[_Label | _Replica] = field(default_factory=Reading)
    text_checksum: int | None = None
    """That of the batch's strings. None if the batch is unknown."""
    are_weights_known: bool = True
    are_gradients_known: bool = True


class _Signs(NamedTuple):
    """What one check has shown of whether the optimizer learns."""

    has_no_labels: bool
    has_nan: bool
    has_gradient_tensors: bool
    has_no_gradients: bool
    """Whether all gradients are zero or missing."""
    is_dropped: bool
    """Whether a loss scaler has told a fused optimizer to leave the update out."""
    weights: int | None


def blank_report(rank: int, optimizer: Any, update: int) -> Report:
    site = frames.site(sys._getframe())
    name = type(optimizer).__name__ + (f" at {site}" if site else "")
    return Report(rank, socket.gethostname(), update, name)


class Trainee:
    """Follows one optimizer. It holds no reference to it."""

    def __init__(self, model: Model, rank: int, subject: str) -> None:
        """``subject`` is the name under which all of the model's ranks report."""
        self.model = model
        self.subject = subject
        self.batch = Batch()
        """That of the next checked update, as far as the wrappers have been given it."""
        self.unsent: deque[_Check] = deque()
        """The checks whose values have yet to reach the host, oldest first."""

        self._rank = rank
        self._open: _Check | None = None
        self._first_values: dict[str, int] = {}
        self._has_had_gradients = False
        self._inputs: deque[int | None] = deque(maxlen=CHECKS_IN_A_ROW)
        self._signs: deque[_Signs] = deque(maxlen=CHECKS_IN_A_ROW)
        self._stretches: deque[Stretch] = deque(maxlen=STRETCHES_IN_A_ROW)
        self._pace = progress.pace()

    def is_learning(self) -> bool:
        """Whether the optimizer has had gradients, and the last checks saw its weights move."""
        return self._has_had_gradients and len({signs.weights for signs in self._signs}) > 1

    # A checked update

    def before_update(self, optimizer: Any, update: int, ignored_ids: Container[int]) -> None:
        """Read the weights now, when whatever the program does to keep them equal has been done.

        If the step fails, the next try begins the check anew.
        """
        self._open = None
        report = replace(
            blank_report(self._rank, optimizer, update),
            position=self.model.position(),
            wrapper=self.model.wrapper_name,
            order=self.model.order() if update == 1 else (),
        )
        check = _Check(report)
        self._read_replicas(check, optimizer, ignored_ids)
        self._read_own_weights(check, optimizer)
        self._read_gradients(check, optimizer)
        overflows = getattr(optimizer, "found_inf", None)
        if isinstance(overflows, torch.Tensor):
            check.reading.add(_Label.IS_DROPPED, overflows.any())
        self._open = check

    def after_update(self, optimizer: Any, update: int, share: Share | None) -> None:
        """Read the gradients again, since the step of an optimizer with a closure computes them."""
        check, self._open = self._open, None
        batch, self.batch = self.batch, Batch()
        if check is None or check.report.update != update:
            return
        self._read_gradients(check, optimizer)
        for value in batch.supervised:
            check.reading.add(_Label.IS_SUPERVISED, value)
        if batch.is_known and batch.checksums:
            check.text_checksum = batch.text_checksum
            for value in batch.checksums:
                check.reading.add(_Label.INPUT, value)
        check.reading.download()

        earlier, self._pace = self._pace, progress.pace()
        self._stretches.append(
            Stretch(self._pace.seconds - earlier.seconds, self._pace.waiting - earlier.waiting)
        )
        check.report = replace(
            check.report,
            was_wrapper_run=batch.pass_count > 0,
            share=share if self.model.wrapper_name else None,
            stretches=tuple(self._stretches),
        )
        self.unsent.append(check)

    def _read_replicas(self, check: _Check, optimizer: Any, ignored_ids: Container[int]) -> None:
        weights = list(self.model.weights(optimizer, ignored_ids))
        # Keep the weights outside the wrappers first, since they are the likeliest to differ.
        for weight in sorted(weights, key=lambda weight: weight.is_wrapped)[:_MAX_CHECKSUMS]:
            for part in readings.parts(weight.values) or ():
                check.reading.add(_Replica(weight.name, weight.is_wrapped), readings.checksum(part))

    def _read_own_weights(self, check: _Check, optimizer: Any) -> None:
        floats = []
        for weight in survey.parameters_of(optimizer):
            parts = readings.parts(weight)
            if parts is None:
                check.are_weights_known = False
            for part in parts or ():
                check.reading.add(_Label.WEIGHT, readings.checksum(part))
                if weight.requires_grad and part.is_floating_point() and part.element_size() > 1:
                    floats.append(part)
        for part in floats[-_WEIGHTS_SEARCHED_FOR_NAN:]:
            check.reading.add(_Label.IS_NAN, part.amax().isnan())

    def _read_gradients(self, check: _Check, optimizer: Any) -> None:
        for weight in survey.parameters_of(optimizer):
            parts = [] if weight.grad is None else readings.parts(weight.grad)
            if parts is None:
                check.are_gradients_known = False
            for part in parts or ():
                check.reading.add(_Label.HAS_GRADIENT, readings.is_any_nonzero(part))

    # Once the values are on the host

    def take_reports(self) -> Iterator[Report]:
        while self.unsent and self.unsent[0].reading.has_arrived():
            yield self._complete(self.unsent.popleft())

    def _complete(self, check: _Check) -> Report:
        values = check.reading.values()
        inputs = None
        if check.text_checksum is not None:
            # The sum, since the order of a batch's keys may differ between ranks.
            inputs = check.text_checksum + sum(values[_Label.INPUT])
        self._inputs.append(inputs)

        has_gradient = any(values.get(_Label.HAS_GRADIENT, ()))
        self._has_had_gradients |= has_gradient
        are_nan = values.get(_Label.IS_NAN, [])
        signs = _Signs(
            has_no_labels=not any(values.get(_Label.IS_SUPERVISED, [True])),
            # A weight that is not in use may never have been given values.
            has_nan=sum(are_nan) > len(are_nan) / 2,
            has_gradient_tensors=_Label.HAS_GRADIENT in values,
            has_no_gradients=check.are_gradients_known and not has_gradient,
            is_dropped=any(values.get(_Label.IS_DROPPED, ())),
            weights=_digest(values.get(_Label.WEIGHT)) if check.are_weights_known else None,
        )
        self._signs.append(signs)
        return replace(
            check.report,
            checksums=tuple(self._checksums(values)),
            inputs=tuple(self._inputs),
            symptom=self._symptom(check.report.update),
        )

    def _checksums(self, values: dict[_Label | _Replica, list[int]]) -> Iterator[Checksum]:
        for label, sums in values.items():
            if isinstance(label, _Replica):
                value = sum(sums)
                first_value = None
                if not label.is_wrapped:
                    first_value = self._first_values.setdefault(label.name, value)
                yield Checksum(label.name, value, label.is_wrapped, first_value)

    def _symptom(self, update: int) -> Symptom | None:
        history = self._signs
        if len(history) < CHECKS_IN_A_ROW:
            return None
        if all(signs.has_no_labels for signs in history):
            return Symptom.NO_LABELS
        if update < _LEAST_UPDATES:
            return None
        if all(signs.has_nan for signs in history):
            return Symptom.NAN_WEIGHTS

        weights = {signs.weights for signs in history}
        are_still = len(weights) == 1 and None not in weights
        # Decay moves weights whose gradients are zero, and some optimizers use no gradients.
        uses_gradients = history[-1].has_gradient_tensors
        if all(signs.has_no_gradients for signs in history) and (are_still or uses_gradients):
            # Once there have been gradients, the loss is known to reach the weights. It may well be
            # flat for most batches, as a margin loss is.
            return None if self._has_had_gradients else Symptom.NO_GRADIENTS
        if any(signs.is_dropped for signs in history):
            return None  # The scaler is finding its scale. If it finds none, ``scalers`` sees that.
        return Symptom.STILL_WEIGHTS if are_still else None


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")
