"""All that a step may touch besides its target's gradients, whether or not the user named it.

``_step/__init__.py`` points to the terms, and ``inventory.py`` defines a *loose* weight.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Framework
from collsafe._protocol.facts import BACKWARD, LOST, REPLICATED, UPDATED, values_of
from collsafe._protocol.messages import Fact
from collsafe._step.inventory import inventory, replicas, wrappers
from collsafe._step.inventory.replicas import Replica
from collsafe._step.restore import gradients
from collsafe._step.restore.history import TrainingHistory
from collsafe._step.restore.loop import Loop, Sharers
from collsafe._step.restore.part import Part, Snapshots
from collsafe._step.tracking import accesses
from collsafe._step.tracking.accumulation import Accumulation
from collsafe._step.tracking.aftermath import Aftermath, Progress
from collsafe._step.tracking.baseline import Baseline
from collsafe._step.tracking.reach import Reach, Terms
from collsafe._step.tracking.sharing import Sharing
from collsafe._step.tracking.window_start import WindowStart
from collsafe._step.tracking.wrapper_usage import WrapperUsage

__protected__ = True

_MAX_GRAPHS_SEARCHED = 64
"""How many of a loop's autograd graphs are searched for loose weights."""

_is_stateless = operator.methodcaller("is_stateless")


class Surroundings(Part):
    """The part for the rest of the process: modules, schedules, other gradients, other wrappers.

    It has two restore points. A discarded step goes back to the block's *entry*. A rank that has to
    go back alone loses the whole window, and returns to the *window's start*.
    """

    def __init__(
        self,
        target: Sequence[Part],
        loop: Loop,
        history: TrainingHistory,
        snapshots: Snapshots,
        terms: Terms,
        outer: Sequence[Surroundings],
    ) -> None:
        """``outer`` has the surroundings of the steps that enclose this one."""
        accesses.install()
        self._reach = Reach(target, loop, history, terms)
        self._snapshots = snapshots
        self._outer = outer
        self.sharing = Sharing(self._reach)
        self.baseline = Baseline(self._reach, self.sharing)
        self.window_start = WindowStart(self._reach, self.baseline)
        self._accumulation = Accumulation(loop, history, terms.team, terms.timeout)
        self._wrapper_usage = WrapperUsage(terms.team.ranks, snapshots)

        self._has_run_backward = False
        self._has_come_to_update = False
        self._has_dropped_gradients = False
        self._is_part_of_longer_step = False

    def begin(self, snapshots: Snapshots) -> None:
        accesses.start_telling(self.baseline)

    def share(self) -> None:
        self._is_part_of_longer_step = True

    def resume(self, earlier: Part) -> None:
        if isinstance(earlier, Surroundings):
            self.baseline.resume(earlier.baseline)

    # While the step runs

    def before_entry(self, adapter: Framework) -> Callable[[bool], None] | None:
        """A wrapper is about to run. May return a callback for when it has returned or raised."""
        self._wrapper_usage.note_run(adapter)
        if not adapter.syncs_buffers:
            return None
        return self.baseline.before_sync(adapter)

    def earlier_batches(self) -> int:
        """How many batches are lost with this one if the gradients are dropped."""
        return self._accumulation.earlier_batches(self._reach.trained_weights)

    def _protects_window(self) -> bool:
        terms = self._reach.terms
        return bool(self.earlier_batches()) and terms.may_recover and not terms.drops_window

    def before_gradients_change(self) -> None:
        """Backward or an update is about to begin. Raises if a peer has failed before that."""
        if self._protects_window():
            self._accumulation.await_peers()

    def before_exit(self) -> None:
        """The body has ended without an error."""
        if not self._has_run_backward and self._protects_window():
            self._accumulation.release_peers()

    def before_backward(self, outputs: Any, graph_size: int) -> None:
        """``graph_size`` is how many autograd nodes the step has made."""
        self._has_run_backward = True
        if self.sharing.written is not None:
            self.sharing.written.note_new_gradients()

        # A graph of another size may be another branch, with loose weights not yet seen.
        searched_sizes = self._reach.loop.searched_graph_sizes
        if graph_size in searched_sizes or len(searched_sizes) >= _MAX_GRAPHS_SEARCHED:
            return
        searched_sizes.add(graph_size)
        new_leaves = inventory.adopt(gradients.leaves_behind(outputs))
        for surroundings in (self, *self._outer):
            surroundings.baseline.add_loose(new_leaves)

    def sharers_of(self, updater: object) -> Sharers:
        """Who shares the weights of an updater that is not the target's."""
        sharers = self.sharing.sharers_of(updater)
        if id(updater) in self.sharing.private_optimizers:
            self.baseline.changes.forget_state_of(updater)
        return sharers

    def before_update(self, updater: object) -> None:
        self._wrapper_usage.before_update(updater)
        if self._has_come_to_update:
            return
        self._has_come_to_update = True
        self._reach.loop.update_count += 1
        # Looking takes a pass over the weights, so do it only when the count is a power of two.
        if self._reach.loop.update_count.bit_count() != 1:
            return
        self._reach.loop.exposure = None
        if self._reach.terms.may_recover:
            self.baseline.changes.learn(self._reach.weights(), self.sharing.shared_ids())

    def begin_update(self) -> None:
        """The vote has passed, so the step can no longer be put back."""
        accesses.stop_telling(self.baseline)
        self.baseline.changes.forget_all()
        self.sharing.begin_update()

    def end(self, has_passed: bool) -> None:
        accesses.stop_telling(self.baseline)
        loop = self._reach.loop
        self.baseline.learn()
        if has_passed and self.sharing.written is not None:
            loop.summed_ids = self.sharing.written.ids_summed_so_far() or loop.summed_ids
        if self._is_part_of_longer_step:
            self.baseline.keep_for_later_blocks()

        if has_passed and self._has_run_backward:
            is_hidden = not all(map(_is_stateless, self._snapshots.adapters()))
            self._accumulation.note_batch(self._reach.trained_weights, is_hidden)
        elif self._has_dropped_gradients:
            self._accumulation.note_loss()

        are_gradients_kept = has_passed or not self._has_dropped_gradients
        self.window_start.pass_on(self._has_run_backward, are_gradients_kept)
        if has_passed and self._has_run_backward:
            self.baseline.gradients.pass_on()

    # Discarding the step on all ranks

    def facts(self) -> Iterator[Fact]:
        accesses.stop_telling(self.baseline)
        left_alone = self._reach.left_alone()
        written = self.sharing.written or self.sharing.new_written()
        outside = self.baseline.gradients
        yield from outside.facts(written, left_alone)

        covered = [module for part in self._reach.target for module in part.covered()]
        yield from self._wrapper_usage.facts(covered, left_alone, outside.own_ids)
        if covered or self.sharing.summed() or wrappers.outermost():
            yield REPLICATED
        yield from self.baseline.facts(written, left_alone)

    def obstacle(self, facts: Collection[Fact]) -> str:
        losses = values_of(facts, LOST)
        if losses and UPDATED not in facts:
            return min(losses)
        return self._wrapper_usage.obstacle(facts)

    def release(self, facts: Collection[Fact]) -> None:
        self._wrapper_usage.release(facts)

    def before_discard(self, facts: Collection[Fact]) -> None:
        """Put attributes and ``requires_grad`` back before the frameworks discard their part.

        The frameworks keep attributes on modules too, and DDP goes by ``requires_grad``.
        """
        if UPDATED not in facts:
            self.baseline.restore_attributes()

    def discard(self, facts: Collection[Fact]) -> None:
        left_alone = self._reach.left_alone()
        if BACKWARD in facts:
            self._has_dropped_gradients = True
            self.baseline.gradients.drop(left_alone)
        self._wrapper_usage.discard(facts)
        if UPDATED in facts:
            return

        self.baseline.restore_the_rest(left_alone)
        if not self._reach.terms.drops_window:  # Otherwise a trainer's guard sees to it.
            for driver in registry.DRIVERS:
                self._reach.history.at_next_pass.append(driver.announce_no_update())

    def rewind(self) -> None:
        self._reach.history.note_pass()

    def replicas(self, facts: Collection[Fact]) -> Iterator[Replica]:
        """What the ranks compare once they have discarded the step."""
        synced_ids = set() if UPDATED in facts else self.baseline.synced_ids()
        yield from replicas.at_risk(self._wrapper_usage.touched(facts), synced_ids)

        summed = self.sharing.summed()
        paths = inventory.names() if summed else {}
        for weight, share, _ in summed.values():
            name = inventory.name_of(weight, paths)
            yield Replica(share.ranks, name, weight, weight, key=share.key)

    def aftermath(self, facts: Collection[Fact]) -> Aftermath:
        """For a step that has been discarded: what is to be compared again after later ones."""
        return Aftermath(
            self._wrapper_usage.touched(facts),
            self.sharing.summed(),
            self._reach.ignored_ids,
            self._reach.history,
        )

    def progress(self) -> Progress:
        """Return what this step has done, for an ``Aftermath``. The step must have passed."""
        return Progress(
            self.baseline.entry.update_count,
            self._wrapper_usage.averaging(),
            self.baseline.changes.early_writes.has_changed,
            self.sharing.summed(),
        )
