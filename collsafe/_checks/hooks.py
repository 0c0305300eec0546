"""The patches by which the checks hear of updates, batches, samplers and scalers.

They run in the midst of the user's code, which may be compiled. Between two checked updates they
only count. Like the user's code, they may be interrupted.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import signal
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DistributedSampler

from collsafe._checks import findings, readings
from collsafe._checks.exchange import Exchange
from collsafe._checks.findings import is_checked
from collsafe._checks.model import Model
from collsafe._checks.reports import Symptom
from collsafe._checks.samplers import Samplers
from collsafe._checks.scalers import Scalers
from collsafe._checks.trainee import Trainee, blank_report
from collsafe._frameworks.interface import Framework, class_named
from collsafe._runtime import patches, progress
from collsafe._runtime.patches import Patch
from collsafe._settings import log
from collsafe._step.inventory import groups, ignored
from collsafe._torch.internals import in_backward, is_traced, never_compiled
from collsafe.errors import RankError

if TYPE_CHECKING:
    from collsafe._backends.c10d.job import TorchJob

__protected__ = False

_Function = Callable[..., Any]

_MAX_TRAINEES = 16
"""A program may make an optimizer for each step, and each would have a first update to check."""

_SYMPTOMS_OF_REST = (Symptom.NO_GRADIENTS, Symptom.STILL_WEIGHTS)
"""One optimizer among several may be meant to show these, as a GAN's critic is until it joins."""

_optimizer_numbers = itertools.count()


@dataclass
class _Count:
    """The updates of one optimizer."""

    number: int
    """Tells the optimizer from all others."""
    first_node_number: int
    """Autograd's count of nodes at the first update. It moves with each forward pass."""
    trainee: Trainee | None = None
    updates: int = 0
    is_stepping: bool = False
    node_number: int = -1
    """That count at the last update."""


class _Checks:
    """The state of the checks, for one job or for a process that is in none."""

    def __init__(self, job: TorchJob | None, samplers: Samplers) -> None:
        self._job = None if job is None else weakref.ref(job)
        self.samplers = samplers
        self.awaited_wrappers: dict[Trainee, set[int]] = {}
        """For each trainee whose next update is checked: the ids of its wrappers."""
        self._scalers = Scalers()
        self._rank = 0 if job is None else job.rank
        self._exchange = Exchange(None if job is None else job.access)
        self._counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
        self._optimizer_count = 0
        self._subjects: Counter[str] = Counter()
        self._last_counted: _Count | None = None
        if job is not None:
            job.before_closing.append(self._exchange.finish)

    def has_open_job(self) -> bool:
        job = None if self._job is None else self._job()
        return job is not None and not job.closed

    def is_for(self, job: TorchJob | None) -> bool:
        if job is None or self._job is None:
            return job is None and self._job is None
        return self._job() is job

    def before_update(self, optimizer: Any) -> None:
        count = self._counts.get(optimizer) or self._add(optimizer)
        count.is_stepping = True
        if count.trainee and is_checked(count.updates + 1) and not readings.is_capturing():
            with readings.unobserved():
                count.trainee.before_update(optimizer, count.updates + 1, _ignored_ids)

    def after_update(self, optimizer: Any) -> None:
        count = self._counts.get(optimizer)
        # The step of a subclass may call that of its base, and the hooks then run twice.
        if count is None or not count.is_stepping:
            return
        count.is_stepping = False
        trainee = count.trainee
        node_number = torch.autograd._get_sequence_nr()
        if node_number == count.node_number and trainee and trainee.model.steps_in_parts:
            return
        # Optimizers that step on the gradients of one pass make one update of the program.
        last = self._last_counted
        is_of_same_pass = last is not None and last is not count and last.node_number == node_number
        count.node_number = node_number
        count.updates += 1
        if not is_of_same_pass:
            self._last_counted = count
            progress.note_update()

        if trainee is None:
            return
        if self.samplers.open_passes and not is_of_same_pass:
            self._look_at_samplers(optimizer, count)
        self.awaited_wrappers.pop(trainee, None)
        if is_checked(count.updates + 1):
            wrapper_ids = {id(adapter.wrapper) for adapter in trainee.model.adapters()}
            self.awaited_wrappers[trainee] = wrapper_ids
        if (is_checked(count.updates) or trainee.unsent) and not readings.is_capturing():
            self._report(optimizer, count, trainee)

    def before_pass(self, wrapper: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Take in every pass of a checked update, since one micro-batch may well have no label."""
        trainees = [trainee for trainee, ids in self.awaited_wrappers.items() if id(wrapper) in ids]
        if not trainees or not torch.is_grad_enabled() or in_backward() or readings.is_capturing():
            return
        arguments = [argument for argument in args if argument is not wrapper]
        for trainee in trainees:
            if trainee.batch.is_full:
                del self.awaited_wrappers[trainee]
                continue
            with readings.unobserved():
                trainee.batch.add_pass((arguments, kwargs))

    def before_scaled_step(self, scaler: Any, optimizer: Any) -> None:
        steps = self._scalers.before_step(scaler)
        if steps is not None:
            report = blank_report(self._rank, optimizer, steps)
            self._exchange.say([findings.dropped_updates(report)])

    def _add(self, optimizer: Any) -> _Count:
        count = _Count(next(_optimizer_numbers), torch.autograd._get_sequence_nr())
        self._counts[optimizer] = count
        self._optimizer_count += 1
        job = self._job and self._job()
        # After a replacement the ranks no longer count their updates alike.
        if self._optimizer_count > _MAX_TRAINEES or (job and job.generation):
            return count
        with readings.unobserved():
            model = Model(optimizer, has_peers=self._job is not None)
        for adapter in model.adapters():
            _watch_passes(type(adapter))

        # All ranks arrive at this name without talking to each other.
        description = repr((model.ranks, model.wrapper_name, type(optimizer).__name__))
        name = hashlib.blake2b(description.encode(), digest_size=6).hexdigest()
        self._subjects[name] += 1
        count.trainee = Trainee(model, self._rank, f"{name}.{self._subjects[name]}")
        return count

    def _look_at_samplers(self, optimizer: Any, count: _Count) -> None:
        epoch = self.samplers.after_update(count.number)
        if epoch is not None:
            report = blank_report(self._rank, optimizer, count.updates)
            self._exchange.say([findings.same_epoch(report, epoch)])

    def _report(self, optimizer: Any, count: _Count, trainee: Trainee) -> None:
        with readings.unobserved():
            if is_checked(count.updates):
                trainee.after_update(optimizer, count.updates, self.samplers.share)
            reports = list(trainee.take_reports())
        for report in reports:
            if report.symptom in _SYMPTOMS_OF_REST and self._does_another_learn(count):
                report = replace(report, symptom=None)
            self._exchange.send(report, trainee.subject, trainee.model.ranks)

    def _does_another_learn(self, count: _Count) -> bool:
        """Only optimizers that step alongside this one count, and not those of an earlier run."""
        return any(
            other.trainee and other.trainee.is_learning()
            for other in self._counts.values()
            if other is not count and other.node_number > count.first_node_number
        )


_checks: _Checks | None = None
_ignored_ids: set[int] = set()
"""What any block has been given in ``ignore=``, and all that it holds."""


def _current() -> _Checks:
    global _checks
    if _checks is not None and _checks.has_open_job():
        return _checks  # This spares each step the questions below.
    job = _job_finder()() if groups.is_initialized() else None
    if _checks is None or not _checks.is_for(job):
        # A sampler's pass begins before its first block, and so may begin before the job.
        _checks = _Checks(job, Samplers() if _checks is None else _checks.samplers)
    return _checks


@functools.cache
def _job_finder() -> Callable[[], TorchJob | None]:
    """Import the back end on first use, so that a process without a group never does."""
    from collsafe._backends.c10d.current import current_job

    return current_job


def _forget() -> None:
    global _checks
    _checks = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


# The patches


def install(ignore: Sequence[object]) -> None:
    if ignore and not _ignored_ids.issuperset(map(id, ignore)):
        _ignored_ids.update(ignored.ids_of(ignore))
    if not patches.is_new(Patch.CHECKS):
        return
    patches.on_removal(Patch.CHECKS, None, _forget)
    for handle in (
        register_optimizer_step_pre_hook(_before_step),
        register_optimizer_step_post_hook(_after_step),
    ):
        patches.on_removal(Patch.CHECKS, handle, handle.remove)
    patches.replace(Patch.CHECKS, DistributedSampler, "__iter__", _wrap_sampler)
    patches.replace(Patch.CHECKS, torch.amp.GradScaler, "step", _wrap_scaler)


@never_compiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # In backward, each parameter has an optimizer of its own, and the ranks are at no one point.
    if not is_traced() and not in_backward():
        _harmlessly(_Checks.before_update, optimizer)


@never_compiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_traced():
        _harmlessly(_Checks.after_update, optimizer)


def _watch_passes(framework: type[Framework]) -> None:
    """Patch the entry that a wrapper's inputs pass through, which is the first of its entries."""

    def wrap(original: _Function) -> _Function:
        @never_compiled
        def tell(owner: Any, args: Any, kwargs: Any) -> None:
            _harmlessly(_Checks.before_pass, framework.wrapper_of(owner, args), args, kwargs)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and _checks is not None and _checks.awaited_wrappers:
                tell(self, args, kwargs)
            return original(self, *args, **kwargs)

        return never_compiled(method, nor_its_callees=False)

    for class_name, entries in framework.entries.items():
        owner = class_named(class_name)
        if owner:
            patches.replace(Patch.CHECKS, owner, entries[0], wrap)


def _wrap_sampler(original: _Function) -> _Function:
    def begin_pass(checks: _Checks, sampler: Any, indices: Iterator[int]) -> None:
        checks.samplers.begin_pass(sampler, indices)

    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        indices = original(self)
        # A subclass with a method of its own may do anything with these indices.
        if type(self).__iter__ is DistributedSampler.__iter__ and not is_traced():
            _harmlessly(begin_pass, self, indices)
        return indices

    return never_compiled(iterate)


def _wrap_scaler(original: _Function) -> _Function:
    @never_compiled
    def tell(scaler: Any, optimizer: Any) -> None:
        _harmlessly(_Checks.before_scaled_step, scaler, optimizer)

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._enabled and not is_traced():
            tell(self, optimizer)
        return original(self, optimizer, *args, **kwargs)

    return never_compiled(step, nor_its_callees=False)


def _harmlessly(act: Callable[..., None], *arguments: object) -> None:
    """Call ``act`` with the checks. Its failure, as from a full device, costs only one check."""
    try:
        act(_current(), *arguments)
    except Exception as error:
        if _is_from_outside(error):
            raise
        # The record must not keep the frames alive, and with them the program's tensors.
        log.debug("collsafe: a check of training was given up.\n%s", traceback.format_exc())


def _is_from_outside(error: Exception) -> bool:
    """Whether the error is meant for the program: the job has ended, or a signal has come."""
    if isinstance(error, RankError):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    handler_codes = list(map(_code_of, handlers))
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    """The code that a call of a function, a method, a partial or a callable object runs first."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
