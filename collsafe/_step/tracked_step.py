"""The training step inside one block. This is all that the recovery layer knows of this folder.

Modules that import torch are imported only where they are needed, since a block on MPI works with
no torch installed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from collsafe._protocol.messages import Verdict
from collsafe._runtime.block import TrainingState
from collsafe._runtime.team import Team
from collsafe._step.restore.generators import GeneratorsPart
from collsafe._step.restore.loop import loop_of
from collsafe._step.restore.named import NamedPart
from collsafe._step.restore.part import Part
from collsafe._step.tracking.state import StepState, TargetState

if TYPE_CHECKING:
    import torch

    from collsafe._step.tracking.keeper import Keeper
    from collsafe._step.tracking.tracker import StepTracker
    from collsafe._step.tracking.window import Window

__protected__ = True


@functools.cache
def _tracker() -> StepTracker:
    """Call it only once the program has imported torch."""
    from collsafe._step.tracking.tracker import tracker

    return tracker


def install_hooks() -> None:
    """Patch torch and the frameworks now, and not only when the first step begins."""
    _tracker().install()


def note_drift(roots: Iterable[torch.nn.Module], have_drifted: bool) -> None:
    """Note whether the modules differ between ranks. If so, no rescue may save them."""
    drifted = _tracker().history.drifted
    for root in roots:
        if have_drifted:
            drifted.add(root)
        else:
            drifted.discard(root)


def update_count() -> int:
    """How many updates this process has finished inside blocks."""
    return _tracker().history.update_count


def untracked(parts: Sequence[Part]) -> TrainingState:
    """The state behind the target of a block that is no step, and puts nothing back."""
    return TargetState(parts)


class SharedStart:
    """For a step of several blocks: a failure in any of them goes back to before the first."""

    def __init__(self) -> None:
        self._parts: list[Part] = []

    def join(self, parts: Sequence[Part]) -> None:
        """Have a block's parts take over what the previous block saved. Keep them for the next."""
        for part, earlier in zip(parts, self._parts, strict=False):
            part.resume(earlier)
        for part in parts:
            part.share()
        self._parts = list(parts)

    def clear(self) -> None:
        """The step is over, so the next block starts a new one."""
        self._parts = []


class TrackedStep:
    """Follows the step of one block from its entry to its exit."""

    def __init__(
        self,
        target: object,
        parts: Sequence[Part],
        team: Team,
        *,
        timeout: float,
        ignore: Sequence[object],
        restore: Sequence[object],
        is_one_step: bool,
        drops_window: bool,
        may_recover: bool,
        failures_before_new_seed: int,
        before_update: Callable[[], None] | None,
        shared_start: SharedStart | None,
    ) -> None:
        """Without ``is_one_step``, the block spans many steps, and only its target is followed."""
        self._target_parts = parts
        self._window: Window | None = None
        self.state = StepState(parts, team, timeout, ignore, drops_window, may_recover)
        self.state.before_update = before_update

        self.owner: object = team
        """What stays the same from step to step of one loop: the target's first member."""
        if parts:
            self.owner = target[0] if isinstance(target, (list, tuple)) else target

        loop = None
        if is_one_step:
            loop = loop_of(self.owner, target)
            generators = GeneratorsPart(ignore, loop.failures, failures_before_new_seed, restore)
            self.state.parts.append(generators)
        if is_one_step and restore:
            self.state.named = NamedPart(restore)
            self.state.parts.append(self.state.named)
        if sys.modules.get("torch"):
            _tracker().open_step(self.state, loop)
        if shared_start is not None:
            shared_start.join(self.state.parts)

    def finish_body(self) -> None:
        """Call this when the body has ended without an error, just before the ranks meet."""
        if self.state.surroundings is not None:
            self.state.surroundings.before_exit()

    def keep_window(self) -> None:
        """Override ``drops_window``, for a block that runs no backward pass on any rank."""
        self.state.has_begun_backward = False

    def close(self, has_failed: bool) -> None:
        if sys.modules.get("torch"):
            _tracker().close_step(self.state, has_failed)
        for part in self.state.parts:
            part.end(not has_failed)

    def rewind(self) -> None:
        """Undo the counting of the failure, since the step was put back and will be retried."""
        self.state.rewind()

    def is_intact(self, verdict: Verdict) -> bool | Callable[[], bool] | None:
        """Whether this rank holds a whole model as after an update. None if it has not looked.

        Where the answer is costly and seldom wanted, it is a function to be called later.
        """
        if self.state.surroundings is None:
            return None
        return self.state.surroundings.window_start.is_intact(verdict, self.is_updating)

    @property
    def is_updating(self) -> bool:
        return self.state.is_half_updated

    def watch_earlier_gradients(self) -> bool:
        """Prepare for ``had_earlier_gradients``. Returns False if the process has no torch."""
        if not sys.modules.get("torch"):
            return False
        from collsafe._step.tracking.window import Window

        self._window = Window(self.state)
        return True

    def had_earlier_gradients(self) -> bool | None:
        """Whether gradients were there when backward began. None before that. Reads the device."""
        return None if self._window is None else self._window.had_gradients()

    def weights_with_spent_gradients(self) -> list[torch.Tensor]:
        """The weights whose gradient was already spent when backward began. Reads the device.

        ``tracking.spent`` defines that term.
        """
        return [] if self._window is None else self._window.weights_with_spent_gradients()

    def keep_last_update(self, check: Callable[[], None], is_told: bool) -> Keeper | None:
        """For a rescue: keep the state as after the latest update. None without torch.

        ``check`` is called wherever the loop can stop, and may raise. With ``is_told``, the caller
        says when each step is over.
        """
        if not sys.modules.get("torch"):
            return None
        from collsafe._step.tracking.keeper import Keeper

        keeper = Keeper(
            self._target_parts,
            _tracker().history,
            team_size=len(self.state.team.ranks),
            ignore=self.state.ignore,
            check=check,
            is_told=is_told,
        )
        self.state.parts.append(keeper)
        self.state.observers.append(keeper.observer)
        self.state.keeper = keeper
        return keeper


def is_in_optimizer_step() -> bool:
    """Whether this thread is inside a call of ``optimizer.step``, as its closure is."""
    return bool(sys.modules.get("torch") and _tracker().thread.optimizer_steps)


def inside_piece(is_last: bool, is_empty: bool) -> contextlib.AbstractContextManager[None]:
    """A context around one piece. Only the last may update, and an empty one adds no gradient."""
    if not sys.modules.get("torch") or (is_last and not is_empty):
        return contextlib.nullcontext()
    from collsafe._step.tracking import window

    return window.piece(is_last, is_empty)


def free_outputs_of_failed_steps(variables: Iterable[object]) -> None:
    """Free the activations that these values keep alive, if a failed step has computed them."""
    if sys.modules.get("torch"):
        from collsafe._step.tracking import leftovers

        leftovers.release(variables)
