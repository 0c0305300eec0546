"""Follow what the body of a loop does, and object where padding could spoil a result.

An objection is found on one rank, often in the midst of a collective or a backward pass. It is kept
until the loop's next exchange, which raises it on all ranks. While a rank pads, there is one before
each update of shared weights.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import Key
from collsafe._runtime import contacts
from collsafe._uneven.pace import Pace
from collsafe._uneven.turn import Turn

if TYPE_CHECKING:
    from collsafe._torch.tap.calls import Request

__protected__ = True

BOTH_CHOICES = (
    "Either leave it out yourself wherever `batches.padding` is true, with "
    "`batches = collsafe.together(loader)`, or pass pad=False to stop when the first rank runs out."
)
_PADDING_NEVER_READ = (
    "This rank has run out of data, and has run the loop on padding to keep up with the others. "
    "With no backward pass, collsafe cannot keep the padding out of the loop's results. "
    + BOTH_CHOICES
)


def running() -> Body | None:
    """The body of the innermost loop that the calling thread is in."""
    for listener in reversed(contacts.listeners):
        if isinstance(listener, Body) and listener.is_own_thread():
            return listener
    return None


class Body(contacts.Listener):
    """Follows one loop's body. It hears of contacts from ``begin_turn`` to ``end_turn``."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._thread = threading.get_ident()
        self.pace = Pace()
        self._has_passed_over_padding = False
        """Whether a turn on padding has had no backward pass."""
        self._objection = ""
        self._has_raised = False
        self.has_read_padding = False
        """Whether the loop has read ``padding`` or ``weight``, and so looks after its results."""

        # The present turn
        self.turn = Turn(0)
        self.call: Callable[[], None] | None = None
        """Calls the idle ranks. None if there are none, or if they have been called."""
        self.passes = 0
        """How many backward passes have begun."""
        self.has_run_inner_loop = False
        """Whether another ``together`` has begun, as for an evaluation on data of its own."""
        self.has_failed = False
        """Whether a block has failed, and is not retried."""
        self.has_failed_here = False
        """Whether this rank was a cause of that failure."""
        self._has_entered_block = False
        self._has_issued_operation = False

    def begin_turn(self, turn: Turn, call: Callable[[], None] | None) -> None:
        self.turn = turn
        self.call = call
        self.passes = 0
        self.has_run_inner_loop = False
        self.has_failed = False
        self.has_failed_here = False
        self._has_entered_block = False
        self._has_issued_operation = False
        self._thread = threading.get_ident()
        contacts.add(self)

    def void_turn(self) -> None:
        """The body has not seen its item, or is going to run on it again. Draw no conclusion."""
        self.has_failed = True

    def end_turn(self) -> None:
        contacts.remove(self)
        if self.has_failed and not self.has_trained:
            return  # The failed turn may have been on its way to a backward pass.
        # A turn with a block and no backward pass is one that the ranks have agreed to pass over.
        if self.has_trained or not self._has_entered_block:
            self.pace.note(self.turn, self.passes)
        if self.turn.is_padding and not self.has_trained:
            self._has_passed_over_padding = True
            # A turn that has not needed the peers may be one that a resumed loop passes over.
            if self._has_entered_block or self._has_issued_operation:
                self.object_unless_training()

    @property
    def may_have_counted_padding(self) -> bool:
        """Whether padding has run in a loop that has neither trained nor asked about it so far."""
        return self._has_passed_over_padding and not (self.pace.trained or self.has_read_padding)

    def object_unless_training(self) -> None:
        if self.may_have_counted_padding:
            self.raise_later(_PADDING_NEVER_READ)

    @property
    def has_trained(self) -> bool:
        """Whether a backward pass has begun in this turn."""
        return self.passes > 0

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    # Contacts

    def call_idle_ranks(self) -> None:
        """Tell the idle ranks to pad, if they still wait. Returns once all are in the body."""
        # Another thread could not hold the exchange, and what it does is no part of the body.
        call = self.call
        if call is not None and self.is_own_thread():
            self.call = None  # Clear it first, since the call's own exchange is a contact too.
            call()

    def before_contact(self) -> None:
        self._has_entered_block = True
        self.call_idle_ranks()

    def before_operation(self, ranks: tuple[int, ...], request: Request) -> None:
        self._has_issued_operation = True
        # Call them even for an operation among ranks with data only. The peer that this operation
        # waits for may be calling the idle ranks, and that exchange needs this rank too.
        if self.call is not None and len(ranks) > 1:
            self.call_idle_ranks()

    def after_failure(self, verdict: Verdict, is_retried: bool) -> None:
        if not self.is_own_thread():
            return
        if is_retried:
            # The same failure may have been told already, by an exchange inside the block.
            self.has_failed = False
            self.has_failed_here = False
            return
        self.has_failed = True
        self.has_failed_here |= any(self._rank in cause.ranks for cause in verdict.causes)

    # What the padding is kept out of

    @property
    def gives_metrics(self) -> bool:
        """Whether this rank's values count in ``reduce_metrics``."""
        return not self.turn.is_padding or self.has_run_inner_loop

    def may_be_of_padding(self, value: object) -> bool:
        """Whether a number or a tensor may come from the padding, and not be the model's state."""
        if not self.turn.is_padding:
            return False
        if not self.has_trained:
            return True
        # A single number, such as the norm of the gradients, is checked by the ranks with data.
        is_output = getattr(value, "grad_fn", None) is not None
        return is_output or not getattr(value, "ndim", 0)

    # Objections

    @property
    def objection(self) -> str:
        """Why the loop must not go on, unless that has been raised. Otherwise it is empty."""
        return "" if self._has_raised else self._objection

    @property
    def must_end(self) -> bool:
        return bool(self._objection)

    def raise_later(self, reason: str) -> None:
        self._objection = self._objection or reason

    def raise_later_unless_padding_was_read(self, reason: str) -> None:
        if not self.has_read_padding:
            self.raise_later(reason)

    def check(self) -> dict[Key, float]:
        """Raise the objection, if there is one. Call it inside an exchange. It adds no values."""
        # It is kept, since a block in the body may skip the error, and the loop must still end.
        if self._objection:
            self._has_raised = True
            raise RuntimeError(self._objection)
        return {}
