"""Follow the torch side of a loop's body, and keep the padding out of the model.

The *corrections* begin with the first turn in which a rank is idle. Idle ranks then contribute zero
gradients, the other ranks scale theirs up to keep the average right, and changes that padding makes
to buffers are undone. Until that turn, this module only notes whether a turn has a backward pass,
and whether the program averages gradients *by hand*, with collectives of its own.

The package's docstring defines turn, idle, body and padding.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up
from collsafe._runtime import contacts, patches
from collsafe._runtime.patches import Patch
from collsafe._runtime.team import Relayed, Team
from collsafe._step.inventory import activity
from collsafe._step.restore.gradients import leaves_behind
from collsafe._step.tracking.observer import BackwardCall, LoopObserver
from collsafe._step.tracking.tracker import PATCHES, tracker
from collsafe._store.team import StoreTeam
from collsafe._torch import survey
from collsafe._torch.tap.calls import Request
from collsafe._uneven import averages, buffers, collectives, gradients
from collsafe._uneven.body import BOTH_CHOICES, Body, running
from collsafe._uneven.models import Models, Weights
from collsafe._uneven.step_check import StepCheck
from collsafe._uneven.turn import Turn

__protected__ = True

_MAX_TURNS_EXAMINED = 64
"""While no rank is idle, only the collectives of the first 64 turns are examined.

Examining costs time in every collective, and a program that averages by hand has usually done so by
then, even if it accumulates gradients over many turns.
"""
_MIN_GRADIENT_BUCKET_SIZE = 256
"""A sum of at least 256 floats is taken to hold gradients, even if some weight is larger.

A program may average its gradients in buckets that are smaller than its largest weight, while a sum
of metrics has only a few floats.
"""

_NEEDED_PATCHES = (Patch.PADDING, *PATCHES)
_OBJECTION = "objection"

_ENTERS_LOSS = (
    "This rank has run out of data and runs the loop on padding. Before its backward pass, the "
    "program has sent values from that padding to the other ranks, such as features or a count of "
    "tokens, and collsafe cannot keep those out of their losses. " + BOTH_CHOICES
)
_AVERAGED_TOO_LATE = (
    "A rank ran out of data before the loop had ever averaged its gradients, so collsafe took the "
    "model to be each rank's own, and has not scaled them. Pass pad=True to say that they are "
    "averaged. If it is the weights that are averaged, as in local SGD, pass pad=False to stop "
    "when the first rank runs out."
)
_NOT_AVERAGED = (
    "A rank has run out of data, and the loop is about to update shared weights with gradients "
    "that it has not averaged over the ranks, as in local SGD. collsafe cannot make up for the "
    "missing rank in such an update. Pass pad=False to stop when the first rank runs out."
)
_SUMMED = (
    "A rank has run out of data, and the loop sums its gradients over the ranks without dividing "
    "them by the number of ranks. collsafe has scaled them as for an average, which would make the "
    "update too large. Divide them by that number, or pass pad=True if the loss or the learning "
    "rate does so already, or pass pad=False to stop when the first rank runs out."
)
_ENTERS_BUFFER = (
    "This rank has run out of data and runs the loop on padding. The program has sent values from "
    "that padding to the other ranks, and has then changed the buffer {}, which they fit. "
    "collsafe cannot keep them out of the other ranks' buffers. " + BOTH_CHOICES
)
_TWO_LOOPS = (
    "A backward pass ran while an earlier together loop was still open, in which a rank has run "
    "out of data. So collsafe cannot tell whose gradients count. Use one loop, as in "
    "together(zip(first, second)), close the earlier loop's iterator, or pass it pad=False."
)


def trainings() -> list[Training]:
    """The ``Training`` of each loop whose body is running, in any thread, outermost first."""
    return [observer for observer in tracker.loop_observers if isinstance(observer, Training)]


def _own_trainings() -> list[Training]:
    return [training for training in trainings() if training.body.is_own_thread()]


def innermost_uneven() -> Training | None:
    """The ``Training`` of this thread's innermost loop in which a rank is idle."""
    uneven = [training for training in _own_trainings() if training.body.turn.idle_ranks]
    return uneven[-1] if uneven else None


class Training(contacts.Listener, LoopObserver):
    """Listens to the body of one loop, and corrects its backward passes and buffers for padding.

    It hears of contacts, passes and updates from ``begin_turn`` to ``end_turn``.
    """

    def __init__(
        self, team: Team, body: Body, always_pads: bool, end_body: Callable[[], None]
    ) -> None:
        """``end_body`` ends the turn before the loop is closed, which a traceback may put off."""
        self._end_body = end_body
        self._has_refused_update = False
        self._team = team
        self.body = body
        self._assumes_average = always_pads or not isinstance(team, StoreTeam | Relayed)
        """Whether to assume, without evidence, that the program averages all of its gradients.

        collsafe sees every collective only if the team is a ``StoreTeam``, whose ranks meet through
        torch.distributed's store. On any other team, it cannot tell whether the program averages.
        """
        self._largest_sum = 0
        """The most floats that one of the program's own collectives has added up."""
        self._optimizer_sums = False
        """Whether an optimizer has added up floats in its own step, where no check can follow."""
        self._unscaled: list[torch.Tensor] = []
        """Weights whose gradients were not scaled, since they seemed to be this rank's alone."""

        self.step_check = StepCheck(body)
        self._models: Models | None = None
        self._buffers = buffers.SavedBuffers()
        self._broadcasting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The DDP wrappers that have synced buffers while a rank was idle, in order."""
        self._idle_in_last_step: frozenset[int] = frozenset()
        """The ranks that were idle in the last turn that did not fail. Their buffers are stale."""

        # The present turn
        self._pass: gradients.CorrectedPass | None = None
        self._trained: list[torch.Tensor] = []
        """The weights of the passes that this turn has corrected since its last update."""
        self._is_any_wrapped = False
        """Whether a framework averages the gradient of one of those."""
        self._by_hand: list[torch.Tensor] = []
        """Those of the weights that were scaled since the program seems to average by hand."""
        self._samples = averages.Samples()
        self._largest_trade = 0
        """The most floats that this rank has sent at once, since the first of those passes."""
        self._synced_ids: set[int] = set()
        self._has_peers_data = False
        """Whether this idle rank has traded values with ranks that have data, by hand."""
        self._may_be_in_loss = False
        """Whether this rank has sent values from its padding that may enter a peer's loss."""

    @property
    def models(self) -> Models:
        if self._models is None:
            self._models = Models()
        return self._models

    # A turn

    def begin_turn(self, turn: Turn) -> None:
        if turn.idle_ranks:
            self._begin_uneven(turn)
        contacts.add(self)
        tracker.loop_observers = (*tracker.loop_observers, self)
        patches.in_use.extend(_NEEDED_PATCHES)

    def _begin_uneven(self, turn: Turn) -> None:
        self._synced_ids = set()
        self._has_peers_data = False
        self._may_be_in_loss = False
        if not turn.is_padding:
            return
        self._buffers.begin_turn(_without_shared_statistics(self.models.modules(), turn))
        if self.models.may_be_hidden:
            activity.install()
            activity.call_listeners = (*activity.call_listeners, self._before_module)

    def before_wrapper(self, wrapper: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        turn = self.body.turn
        if not turn.idle_ranks or innermost_uneven() is not self:
            return
        if self.step_check.trail is not None:
            self.step_check.trail.note_model_call(args, kwargs)
        # Real data with no gradients needs no correction.
        if turn.is_padding or torch.is_grad_enabled():
            self._include(wrapper)

    def _before_module(self, module: nn.Module) -> None:
        if not self.models.has(module) and self.body.is_own_thread():
            self._include(module)

    def _include(self, root: nn.Module) -> None:
        """Add a model that is about to run to the known ones.

        The heap scan in ``Models`` misses those that were created after it, and those that
        ``gc.freeze`` hides.
        """
        unknown = self.models.include(root)
        if self.body.turn.is_padding:
            self._buffers.add(_without_shared_statistics(unknown, self.body.turn))

    def end_turn(self) -> None:
        contacts.remove(self)
        tracker.loop_observers = tuple(
            observer for observer in tracker.loop_observers if observer is not self
        )
        for patch in _NEEDED_PATCHES:
            patches.in_use.remove(patch)
        self._forget_passes()
        if not self.body.has_failed:
            self._idle_in_last_step = self.body.turn.idle_ranks
        if self.body.turn.is_padding:
            self._end_padding()

    def _forget_passes(self) -> None:
        if self._trained:
            self._trained = []
            self._is_any_wrapped = False
            self._by_hand = []
            self._samples = averages.Samples()
            self._largest_trade = 0

    def _end_padding(self) -> None:
        activity.call_listeners = tuple(
            listener for listener in activity.call_listeners if listener != self._before_module
        )
        trail = self.step_check.trail
        if not torch.is_grad_enabled() or (trail is not None and trail.has_reached_weights):
            # This is an evaluation, which may be left early, and no loop that resumes.
            self.body.object_unless_training()
        self.step_check.end_turn()
        self._object_to_what_was_sent()
        if self.body.has_trained:
            # ``_end_pass`` has restored all buffers already, and since then the loop may have
            # changed some on purpose. So restore only those that the padding is known to write to.
            self._buffers.restore_written()
        else:
            # With no backward pass, every change to a buffer is taken to come from the padding.
            self._buffers.restore()

    def _object_to_what_was_sent(self) -> None:
        if self._may_be_in_loss and self.body.has_trained:
            self.body.raise_later_unless_padding_was_read(_ENTERS_LOSS)
        taker = self._buffers.taker_of_sent()
        if taker:
            self.body.raise_later_unless_padding_was_read(_ENTERS_BUFFER.format(taker))

    def before_update(self, updater: object) -> None:
        """Raise any rank's objection on all ranks, before it can spoil weights that they share."""
        if not self._trained or not self.body.is_own_thread():
            return
        # Only where the ranks have traded gradients is it sure that all of them come here.
        is_shared = self._is_any_wrapped or _is_large_enough(self._largest_sum, self._trained)
        if not is_shared or self.body.turn.is_missed:
            self._forget_passes()
            return
        own = self._check_average(updater)
        self._forget_passes()
        if self._may_be_in_loss:
            self.body.raise_later_unless_padding_was_read(_ENTERS_LOSS)

        name = f"together(), before the update of item {self.body.turn.number}"
        if self.body.must_end:
            own[_OBJECTION] = 1.0
        sums = add_up(self._team, name, lambda: own, is_rare=True)
        is_summed = averages.show_a_sum(sums, len(self._team.ranks))
        if is_summed and self.body.turn.is_padding:
            self.body.raise_later(_SUMMED)
        if is_summed or _OBJECTION in sums:
            self._has_refused_update = True
            add_up(self._team, name, self.body.check)

    def _check_average(self, updater: object) -> dict[Key, float]:
        """Object to gradients that have stayed local. Returns a sample of those sent by hand."""
        if self._assumes_average or not isinstance(updater, torch.optim.Optimizer):
            return {}
        is_padding = self.body.turn.is_padding
        weights = list(survey.parameters_of(updater))
        if is_padding and self._are_gradients_local(weights):
            self.body.raise_later(_NOT_AVERAGED)
        if not self._by_hand:
            return {}
        loss_scale = averages.removed_loss_scale(self.models.scalers, updater)
        return self._samples.to_add_up(weights, is_padding, loss_scale)

    def _are_gradients_local(self, weights: list[torch.Tensor]) -> bool:
        """Whether some of these weights were scaled for an average that has not come."""
        updated_ids = set(map(id, weights)).intersection(map(id, self._trained))
        has_traded = self._optimizer_sums or _is_large_enough(self._largest_trade, self._trained)
        if not has_traded and not updated_ids.isdisjoint(map(id, self._by_hand)):
            return True
        return any(
            averages.keeps_gradients_local(module, has_traded)
            and not updated_ids.isdisjoint(map(id, module.parameters()))
            for module in self.models.modules()
            if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer")
        )

    def memory(self) -> tuple[frozenset[int], bool]:
        """The last step's idle ranks, and whether buffers have been synced while any were idle."""
        return self._idle_in_last_step, bool(self._broadcasting)

    def recall(self, idle_in_last_step: frozenset[int], synced_wrappers: Iterable[Any]) -> None:
        self._idle_in_last_step = idle_in_last_step
        for ddp in synced_wrappers:
            self._broadcasting[id(ddp)] = ddp

    def end_loop(self) -> None:
        """After the last turn, give each DDP wrapper's first rank the buffers of the last batch.

        Every rank must call it. The first rank needs those buffers because it writes the
        checkpoints, and because the next forward pass copies its buffers to all ranks.
        """
        for ddp in list(self._broadcasting.values()):
            source = buffers.first_with_data(ddp, self._idle_in_last_step)
            # With 0 the first rank has the buffers already, and with None no rank has newer ones.
            if source:
                buffers.broadcast_from(ddp, source)

    def after_failure(self, verdict: Verdict, is_retried: bool) -> None:
        # The block has put back the buffers that DDP had synced.
        self._synced_ids = set()
        self._buffers.withdraw_accepted()
        # While a step is open, it may yet be retried, and must then be refused again.
        if self._has_refused_update and not (is_retried or tracker.thread.open_steps):
            self._end_body()

    # The program's own collectives

    def before_operation(self, ranks: tuple[int, ...], request: Request) -> None:
        turn = self.body.turn
        if not turn.idle_ranks and turn.number >= _MAX_TURNS_EXAMINED:
            return
        if self._trained:
            self._largest_trade = max(self._largest_trade, collectives.sent_size(request))
        size = collectives.summed_size(request)
        # While no rank is idle, only a new largest sum is worth the look at the stack below.
        if size <= self._largest_sum and not turn.idle_ranks:
            return
        if not collectives.is_programs_own(sys._getframe()):
            return

        self._largest_sum = max(self._largest_sum, size)
        if size > 1 and not self._optimizer_sums:  # A single float may be a closure's loss.
            self._optimizer_sums = collectives.is_in_optimizer_step(sys._getframe())
        # If this averages gradients that ``_begin_pass`` has left unscaled, the average is wrong.
        if size and self._unscaled and _may_be_gradients(request, size, self._unscaled):
            self.body.raise_later(_AVERAGED_TOO_LATE)
        # The rest applies only if this rank pads, and is sending to a rank that has data.
        if turn.is_padding and not turn.idle_ranks.issuperset(
            collectives.recipients(ranks, request)
        ):
            if self._pass is None:
                self._note_sent(request)
            if self._pass is not None:
                # During backward, the ranks may be trading gradients of real data, as experts do.
                self._has_peers_data = True
            elif not self.body.has_trained and running() is self.body:
                # Before backward, a peer may compute its loss from what this rank sends.
                self._may_be_in_loss |= collectives.may_enter_loss(request, sys._getframe())
                self._has_peers_data |= self._may_be_in_loss

    def _note_sent(self, request: Request) -> None:
        if running() is not self.body or self.body.has_read_padding:
            return
        gradient_addresses = _addresses_of_gradients(self._trained)
        for tensor in request.inputs:
            if survey.is_plain(tensor) and tensor.data_ptr() not in gradient_addresses:
                self._buffers.note_sent(tensor)

    # Backward passes

    def before_backward(self, call: BackwardCall) -> None:
        if not self.body.is_own_thread():
            return
        self.body.passes += 1
        *outer, innermost = _own_trainings()
        if innermost is not self:
            return
        if any(training.body.turn.idle_ranks for training in outer):
            self.body.raise_later(_TWO_LOOPS)
        if self.body.turn.idle_ranks:
            self.step_check.before_pass()
            call.afterwards.append(self._end_pass)
            self._begin_pass(call)

    def _begin_pass(self, call: BackwardCall) -> None:
        """Begin to correct a pass, while a rank is idle."""
        turn = self.body.turn
        weights = Weights(self.models)
        leaves = _leaves_of(call)
        # No framework averages the gradients of these weights, though the program itself may.
        unwrapped = [
            leaf for leaf in leaves if weights.is_weight(leaf) and not weights.is_wrapped(leaf)
        ]
        if not call.accumulates:
            # A wrapper averages nothing of what ``autograd.grad`` returns.
            leaves = unwrapped
            if not unwrapped:
                return
        trained = [leaf for leaf in leaves if weights.is_weight(leaf)]
        self._trained += trained
        self._is_any_wrapped |= len(trained) > len(unwrapped)

        averages_by_hand = self._assumes_average or _is_large_enough(self._largest_sum, unwrapped)
        if averages_by_hand or weights.has_wrappers:
            # Tell the idle ranks to pad now. On a device, the pass issues its first collective from
            # one of autograd's threads, and only the loop's own thread can call them.
            self.body.call_idle_ranks()
        else:
            self._unscaled = unwrapped

        if averages_by_hand and unwrapped and not self._assumes_average:
            self._by_hand += unwrapped
            if call.accumulates:
                self._sample_after(call, unwrapped)

        self._pass = gradients.CorrectedPass(
            turn, weights, averages_by_hand, lambda: self._has_peers_data
        )
        self._pass.cover(leaves)
        if turn.is_padding:
            call.output_gradients = gradients.zeros_like(call.output_gradients)

    def _sample_after(self, call: BackwardCall, weights: list[torch.Tensor]) -> None:
        # Without an idle rank's sample, the ranks draw no conclusion.
        is_padding = self.body.turn.is_padding
        if not (is_padding and averages.is_divided_by(call.outputs, len(self._team.ranks))):
            call.afterwards.append(lambda: self._samples.take(weights))

    def _end_pass(self) -> None:
        if self._pass is None:
            return
        self._pass.close()
        self._pass = None
        if self.body.turn.is_padding:
            # Restore now, before the turn ends: the body may go on to evaluate or save the model.
            self._buffers.restore()

    def before_inner_backward(self, call: BackwardCall) -> None:
        corrected = self._pass
        if corrected is None:
            return
        if call.accumulates:
            corrected.cover(_leaves_of(call))
            return

        def end_grad_call() -> None:
            corrected.inner_grad_calls -= 1

        corrected.inner_grad_calls += 1
        call.afterwards.append(end_grad_call)

    # DDP's buffers

    def sync_buffers(self, ddp: Any, sync: Callable[[Any, int], None], usual_source: int) -> None:
        """Have DDP take the buffers from a rank whose last forward pass was on real data."""
        turn = self.body.turn
        group_ranks = dist.get_process_group_ranks(ddp.process_group)
        is_ddps_own_choice = ddp._join_config.enable or hasattr(ddp, "buffer_hook")
        if is_ddps_own_choice or not set(self._team.ranks).issuperset(group_ranks):
            sync(ddp, usual_source)
            return

        # A turn's first sync comes before its forward pass, and so spreads the buffers of the
        # previous step. They must come from a rank that had data then, even if it is idle now.
        idle = turn.idle_ranks if id(ddp) in self._synced_ids else self._idle_in_last_step
        self._synced_ids.add(id(ddp))
        self._broadcasting[id(ddp)] = ddp
        if turn.is_padding:
            self._buffers.restore()  # This rank may be the source.
        sync(ddp, buffers.first_with_data(ddp, idle) or 0)
        if turn.is_padding:
            self._buffers.accept(_without_shared_statistics(list(ddp.modules()), turn))


def _leaves_of(call: BackwardCall) -> list[torch.Tensor]:
    if call.inputs:
        return [leaf for leaf in call.inputs if isinstance(leaf, torch.Tensor) and leaf.is_leaf]
    return leaves_behind(call.outputs)


def _is_large_enough(size: int, weights: list[torch.Tensor]) -> bool:
    """Whether a sum of ``size`` floats is likely to hold gradients of these weights."""
    largest = max((weight.numel() for weight in weights), default=0)
    return 0 < min(largest, _MIN_GRADIENT_BUCKET_SIZE) <= size


def _may_be_gradients(request: Request, size: int, weights: list[torch.Tensor]) -> bool:
    if _is_large_enough(size, weights):
        return True
    addresses = {tensor.data_ptr() for tensor in request.inputs if survey.is_plain(tensor)}
    return not addresses.isdisjoint(_addresses_of_gradients(weights))


def _addresses_of_gradients(weights: list[torch.Tensor]) -> set[int]:
    held = (weight.grad for weight in weights)
    return {grad.data_ptr() for grad in held if grad is not None and survey.is_plain(grad)}


def _without_shared_statistics(modules: list[nn.Module], turn: Turn) -> Iterator[nn.Module]:
    """The modules, except each SyncBatchNorm that shares its statistics with a rank that has data.

    The running statistics of such a module come from the peers' real rows, and must not be undone.
    """
    return (module for module in modules if not buffers.syncs_with_data(module, turn.idle_ranks))
