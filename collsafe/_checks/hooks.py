"""The patches by which the checks hear of updates, batches and samplers.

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
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DistributedSampler

from collsafe._checks import findings, readings
from collsafe._checks.exchange import Exchange
from collsafe._checks.model import Model
from collsafe._checks.samplers import Samplers
from collsafe._checks.trainee import Trainee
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

_optimizer_numbers = itertools.count()


@dataclass
class _Count:
    """The updates of one optimizer."""

    number: int
    """Tells the optimizer from all others."""
    trainee: Trainee | None = None
    updates: int = 0
    is_stepping: bool = False
    node_number: int = -1
    """Autograd's count of nodes at the last update. It moves with each forward pass."""


class _Checks:
    """The state of the checks, for one job or for a process that is in none."""

    def __init__(self, job: TorchJob | None, samplers: Samplers) -> None:
        self._job = None if job is None else weakref.ref(job)
        self.samplers = samplers
        self.awaited_wrappers: dict[int, list[Trainee]] = {}
        """By a wrapper's id: the trainees that want the inputs of its next pass."""
        self._rank = 0 if job is None else job.rank
        self._exchange = Exchange(None if job is None else job.access)
        self._counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
        self._optimizer_count = 0
        self._subjects: Counter[str] = Counter()
        self._last_counted: _Count | None = None
        if job is not None:
            job.before_closing.append(self._exchange.finish)

    def is_for(self, job: TorchJob | None) -> bool:
        if job is None or self._job is None:
            return job is None and self._job is None
        return self._job() is job

    def before_update(self, optimizer: Any) -> None:
        count = self._counts.get(optimizer) or self._add(optimizer)
        count.is_stepping = True
        if count.trainee and _is_checked(count.updates + 1) and not readings.is_capturing():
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
            self._look_at_samplers(optimizer, count, trainee)
        if _is_checked(count.updates + 1):
            for adapter in trainee.model.adapters():
                self.awaited_wrappers.setdefault(id(adapter.wrapper), []).append(trainee)
        if (_is_checked(count.updates) or trainee.unsent) and not readings.is_capturing():
            self._report(optimizer, count, trainee)

    def before_pass(self, wrapper: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if id(wrapper) not in self.awaited_wrappers:
            return
        if not torch.is_grad_enabled() or in_backward() or readings.is_capturing():
            return
        arguments = [argument for argument in args if argument is not wrapper]
        for trainee in dict.fromkeys(self.awaited_wrappers.pop(id(wrapper))):
            trainee.was_wrapper_run = True
            with readings.unobserved():
                trainee.batch.add(None, (arguments, kwargs))

    def _add(self, optimizer: Any) -> _Count:
        count = self._counts[optimizer] = _Count(next(_optimizer_numbers))
        self._optimizer_count += 1
        if self._optimizer_count > _MAX_TRAINEES:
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

    def _look_at_samplers(self, optimizer: Any, count: _Count, trainee: Trainee) -> None:
        epoch = self.samplers.after_update(count.number)
        if epoch is not None:
            report = trainee.blank_report(optimizer, count.updates)
            self._exchange.say([findings.same_epoch(report, epoch)])

    def _report(self, optimizer: Any, count: _Count, trainee: Trainee) -> None:
        with readings.unobserved():
            if _is_checked(count.updates):
                trainee.after_update(optimizer, count.updates, self.samplers.share)
            reports = list(trainee.take_reports())
        for report in reports:
            self._exchange.send(report, trainee.subject, trainee.model.ranks)


def _is_checked(update: int) -> bool:
    """Whether the number is a power of two."""
    return update & (update - 1) == 0


_checks: _Checks | None = None
_ignored_ids: set[int] = set()
"""What any block has been given in ``ignore=``, and all that it holds."""


def _current() -> _Checks:
    global _checks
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
            if _checks is not None and _checks.awaited_wrappers:
                _harmlessly(_Checks.before_pass, framework.wrapper_of(owner, args), args, kwargs)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced():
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
    handler_codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))
