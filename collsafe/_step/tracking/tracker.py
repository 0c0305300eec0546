"""The ``StepTracker``, which follows passes and updates for all the steps that are open."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from collsafe._batches import shapes
from collsafe._frameworks import registry
from collsafe._runtime import journal, patches
from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._runtime.patches import Patch
from collsafe._step.restore import gradients
from collsafe._step.restore.history import TrainingHistory
from collsafe._step.restore.loop import Loop
from collsafe._step.restore.scaler import ScalerPart
from collsafe._step.tracking import hooks, update_vote
from collsafe._step.tracking.observer import BackwardCall, LoopObserver, Observer
from collsafe._step.tracking.reach import Terms
from collsafe._step.tracking.state import StepState
from collsafe._step.tracking.surroundings import Surroundings
from collsafe._step.tracking.update_vote import Voter
from collsafe._torch import internals

__protected__ = True

PATCHES = (Patch.WRAPPERS, Patch.UPDATES, Patch.BACKWARD, Patch.SCALER)
"""The patches that ``StepTracker.install`` makes."""

_WATCHFUL_PASSES = 4
"""How many backward passes after a failure are searched for nodes that the failed step made."""
_FAILED_STEPS_REMEMBERED = 16


class _OptimizerStep(NamedTuple):
    """A call of ``optimizer.step`` that has not returned."""

    optimizer: object
    open_steps: Sequence[StepState]
    voters: list[Voter]


class _ThreadSteps(threading.local):
    """What the tracker knows of one thread. Autograd numbers each thread's nodes separately."""

    def __init__(self) -> None:
        self.open_steps: list[StepState] = []
        """The outermost comes first."""
        self.first_nodes: dict[StepState, int] = {}
        """By open step: the number of the first autograd node that could be its own."""
        self.failed_nodes: deque[range] = deque(maxlen=_FAILED_STEPS_REMEMBERED)
        self.watchful_passes = 0
        self.optimizer_steps: list[_OptimizerStep] = []


class StepTracker:
    """Owns the hooks on torch and the frameworks, the open steps, and the count of updates."""

    def __init__(self) -> None:
        self.history = TrainingHistory()
        self.thread = _ThreadSteps()
        # These two are for all threads, since backward may go on in a thread of autograd's.
        self._all_open_steps: dict[StepState, None] = {}
        self._muting: list[contextlib.ExitStack] = []
        """For each open ``without_gradients``, the hooks that it has to remove."""
        self.loop_observers: tuple[LoopObserver, ...] = ()
        """Outermost first. The tuple is replaced, never altered, as other threads loop over it."""
        self._imported_module_count = 0

    def install(self) -> None:
        """Make the patches. Each step calls this, since a framework may be imported late."""
        is_first_call = patches.is_new(Patch.WRAPPERS)
        if not is_first_call and self._imported_module_count == len(sys.modules):
            return
        self._imported_module_count = len(sys.modules)

        hooks.watch_wrappers(self._before_entry)
        hooks.watch_engine_updates(self._before_engine_update, self._after_update)
        if patches.is_new(Patch.UPDATES):
            hooks.watch_optimizers(self._before_optimizer_step, self._after_optimizer_step)
            hooks.watch_backward(self._before_backward)
            hooks.watch_scalers(self._before_scaler)

    # Steps

    def open_step(self, step: StepState, loop: Loop | None) -> None:
        """Begin to follow a step. Without a ``loop``, only the step's target is followed."""
        self.install()
        self._before_pass()
        thread = self.thread

        # A loader's worker has a copy of every model, and trains none.
        if loop is not None and torch.utils.data.get_worker_info() is None:
            terms = Terms(
                step.team,
                step.timeout,
                step.ignore,
                step.named,
                step.may_recover,
                step.drops_window,
            )
            outer = [other.surroundings for other in thread.open_steps if other.surroundings]
            step.surroundings = Surroundings(
                step.parts, loop, self.history, step.snapshots, terms, outer
            )
            step.parts.append(step.surroundings)
        for part in step.parts:
            part.begin(step.snapshots)

        thread.first_nodes[step] = _next_node_number()
        thread.open_steps.append(step)
        self._all_open_steps[step] = None

    def close_step(self, step: StepState, has_failed: bool) -> None:
        thread = self.thread
        self._all_open_steps.pop(step, None)
        if thread.open_steps and thread.open_steps[-1] is step:
            thread.open_steps.pop()
            # An optimizer's step that raised never ran its closing hook.
            while thread.optimizer_steps and step in thread.optimizer_steps[-1].open_steps:
                thread.optimizer_steps.pop()

        first_node = thread.first_nodes.pop(step, None)
        if has_failed and first_node is not None:
            thread.failed_nodes.append(range(first_node, _next_node_number()))
            thread.watchful_passes = _WATCHFUL_PASSES

    def forget_open_steps(self) -> None:
        """Forget the open steps in a forked child, which has no part in its parent's steps."""
        self.thread.open_steps.clear()
        self._all_open_steps.clear()
        self.loop_observers = ()

    def is_of_failed_step(self, node: Any) -> bool:
        """Whether a step of this thread that failed has made the autograd node."""
        if node is None:
            return False
        return any(node._sequence_nr() in numbers for numbers in self.thread.failed_nodes)

    # Forward

    def _before_pass(self) -> None:
        self.history.note_pass()
        for step in self.thread.open_steps:
            if step.keeper is not None:
                step.keeper.before_pass()

    def _before_entry(
        self, wrapper: Any, entry: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[hooks.AfterEntry]:
        open_steps = self.thread.open_steps
        adapters = []
        for step in open_steps:
            adapter = step.snapshots.of(wrapper)
            adapter.running(entry, args, kwargs)
            adapters.append(adapter)
        if not isinstance(wrapper, torch.nn.Module):
            return []
        for observer in self.loop_observers:
            observer.before_wrapper(wrapper, args, kwargs)

        if open_steps and journal.is_on():
            inputs: dict[object, Any] = dict(enumerate(args))
            inputs.update(kwargs.items())
            shapes.note_shapes(inputs, replaces=False)
        wrapper_class: type = type(wrapper)
        framework = registry.framework_for(wrapper_class)
        if framework is None or entry not in framework.entries_without_pass:
            self._before_pass()
            self.history.has_wrapper_run = True

        callbacks = []
        for step, adapter in zip(open_steps, adapters, strict=False):
            if step.surroundings is not None:
                callback = step.surroundings.before_entry(adapter)
                if callback is not None:
                    callbacks.append(callback)
        return callbacks

    def _before_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """A scaler is part of the step whether or not the target names it."""
        for step in self.thread.open_steps:
            if any(isinstance(part, ScalerPart) and part.scaler is scaler for part in step.parts):
                continue
            scaler_part = ScalerPart(scaler)
            step.parts.append(scaler_part)
            scaler_part.begin(step.snapshots)

    # Backward

    def _before_backward(self, call: BackwardCall, is_for_weights: bool) -> None:
        thread = self.thread
        outputs = call.outputs
        if thread.watchful_passes:
            self._refuse_outputs_of_failed_steps(outputs)
            thread.watchful_passes -= 1

        if is_for_weights:
            for observer in self._observers():
                observer.before_backward(call)
            if call.is_left_out:
                return
            self.history.note_pass()
            for step in thread.open_steps:
                step.begin_backward()
            for step in thread.open_steps:
                if step.surroundings is not None:
                    graph_size = _next_node_number() - thread.first_nodes.get(step, 0)
                    step.surroundings.before_backward(outputs, graph_size)

        for loop_observer in self.loop_observers:
            if internals.in_backward():
                loop_observer.before_inner_backward(call)
            elif is_for_weights:
                loop_observer.before_backward(call)

        if self._muting:
            for leaf in gradients.leaves_behind(outputs):
                handle = leaf.register_hook(_zeros_like)
                self._muting[-1].callback(handle.remove)

    def _observers(self) -> list[Observer]:
        """The observers of this thread's steps. Autograd's threads may work for any open step."""
        steps = self.thread.open_steps
        if not steps and internals.in_backward():
            steps = list(self._all_open_steps)
        return [observer for step in steps for observer in step.observers]

    def _refuse_outputs_of_failed_steps(self, outputs: Any) -> None:
        for node in gradients.nodes_behind(outputs):
            # Casts are exempt. Autocast keeps its casts of the weights for as long as its context
            # lasts, so a later step may rightly use one that the failed step made.
            if node.name() != "ToCopyBackward0" and self.is_of_failed_step(node):
                raise RuntimeError(
                    "backward() was called on an output of a collsafe.agreed block that failed. "
                    "That step has been discarded on every rank, so go on to the next batch: "
                    "if step.skipped: continue"
                )

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Inside this context, backward adds zeros to the gradients.

        Each gradient is replaced by zeros, since multiplying it by 0 would let a NaN through.
        """
        with contextlib.ExitStack() as removals:
            self._muting.append(removals)
            removals.callback(self._muting.remove, removals)
            yield

    # Updates

    def _before_engine_update(self, engine: object) -> list[Voter]:
        return self._begin_update(engine)

    def _before_optimizer_step(self, optimizer: object, args: Any, kwargs: Any) -> Any:
        """Returns the step's new arguments, or None. ``args`` begin with the optimizer."""
        if internals.in_backward():
            self._begin_update(optimizer)
            return None
        thread = self.thread
        if not (thread.open_steps or self.loop_observers):
            return None

        voters: list[Voter] = []
        if thread.open_steps:
            thread.optimizer_steps.append(_OptimizerStep(optimizer, thread.open_steps[:], voters))
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            voters += self._begin_update(optimizer)
            return None

        # The closure runs forward and backward, and may fail. So the vote has to follow it.
        @calls_users_code
        def closure_then_vote() -> Any:
            loss = closure()
            # This adds nothing when L-BFGS calls the closure again between its updates.
            voters.extend(self._begin_update(optimizer))
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_vote}
        return (args[0], closure_then_vote, *args[2:]), kwargs

    def _begin_update(self, updater: object) -> list[Voter]:
        for observer in self._observers():
            observer.before_update(updater)
        if internals.in_backward():
            update_vote.note_update_in_backward(list(self._all_open_steps), updater)
            return []
        for loop_observer in self.loop_observers:
            loop_observer.before_update(updater)
        return update_vote.begin(self.thread.open_steps, updater)

    def _after_optimizer_step(self, optimizer: object) -> None:
        optimizer_steps = self.thread.optimizer_steps
        if optimizer_steps and optimizer_steps[-1].optimizer is optimizer:
            self._after_update(optimizer, optimizer_steps.pop().voters)
        else:
            self.history.note_update(optimizer)

    def _after_update(self, updater: object, voters: list[Voter]) -> None:
        self.history.note_update(updater)
        update_vote.end(voters)


def _next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def _zeros_like(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


tracker = StepTracker()

if hasattr(os, "register_at_fork"):  # A single process on Windows may use blocks.
    os.register_at_fork(after_in_child=tracker.forget_open_steps)
