"""An open block, and what the runtime needs to know of the model that it guards."""

from __future__ import annotations

import enum
import threading
import traceback
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from collsafe._protocol.causes import message_of, raised_from
from collsafe._protocol.facts import NO_STEP
from collsafe._protocol.machine import StateMachine
from collsafe._protocol.messages import Fact, Print, Problem, Verdict
from collsafe._protocol.sums import Sums
from collsafe._runtime.cpython.unwind import Unwind

if TYPE_CHECKING:
    import torch

__protected__ = True

_SEARCHED_MESSAGE_CHARACTERS = 1000


class Learned(str, enum.Enum):
    """The kinds of tensor that hold what a process has learned."""

    WEIGHTS = "weights or the optimizer's state"
    BUFFERS = "buffers"


class TrainingState:
    """The tensors behind a block's target, and how to undo a failed step on them.

    This base class has none, and serves for a block without a model.
    """

    discards = False
    """Whether the block claims that a failed step leaves no trace."""

    # What filler may or may not reach. This folder's ``__init__.py`` defines filler.

    def buffers(self) -> Iterable[torch.Tensor]:
        """The tensors that are copied before filler flows, and put back afterwards."""
        return ()

    def buffer_storages(self) -> Sequence[torch.UntypedStorage | torch.Tensor]:
        """The memory of the buffers. A tensor stands for its storage.

        This is asked in every block, so it must be cheap. The result may miss some buffers.
        """
        return ()

    def weights(self) -> Iterable[torch.Tensor]:
        """Parameters and optimizer state, which filler must never reach."""
        return ()

    def replaceable(self) -> set[int]:
        """The ids of weights that filler may safely reach: gathered copies, and backed-up ones."""
        return set()

    def outputs_at(
        self, addresses: Container[int]
    ) -> Iterable[tuple[torch.Tensor, torch.Tensor | None]]:
        """The outputs of the block's collectives at these addresses, which are put back too.

        Each output comes with its values from before the collective, or with None if the caller has
        to copy it.
        """
        return ()

    def ignored(self) -> Container[int]:
        """The ids of the tensors that the user has told collsafe to leave alone."""
        return ()

    def wrote(self, tensors: Sequence[torch.Tensor], alike_on: tuple[int, ...]) -> None:
        """Take note that a collective's result lands in ``tensors``.

        ``alike_on`` are the collective's ranks, if they all get the same result.
        """

    # After a failure, in this order

    def facts(self) -> Iterable[Fact]:
        """How far this rank's step had come when it stopped."""
        return (NO_STEP,)

    def accounts_for(self, own_facts: Collection[Fact], after_broadcast: bool) -> set[Learned]:
        """The kinds of tensor for which ``discard`` undoes every write, or else refuses to go on.

        That must hold without a read of the device. ``after_broadcast`` says that filler may have
        come by a broadcast.
        """
        return set()

    def memory(self) -> dict[str, int]:
        """The device's figures in bytes, for the journal's record of running out."""
        return {}

    def discard(self, facts: Collection[Fact]) -> Problem | None:
        """Undo the failed step, given the facts of all ranks. Returns why that cannot be done."""
        return None

    def rewind(self) -> None:
        """After ``discard``: undo the counting of the failure, since the step is run again."""

    def prints(self, facts: Collection[Fact]) -> Iterable[Print]:
        """Fingerprints of what must be equal on several ranks, once the step is undone."""
        return ()

    def harm(self) -> Callable[[TrainingState], bool]:
        """After a step that could not be undone, return a test of whether a later block suffers.

        The test is given the later block's state. If it returns True, that block is refused.
        """
        return lambda later: True


@dataclass(slots=True, eq=False)
class Block:
    """One rank's record of a block, from its entry to its exit."""

    name: str
    timeout: float
    """How many seconds ranks may wait for each other without progress."""
    strict: bool
    """Whether each collective is compared with the other ranks' before it is issued."""
    state: TrainingState
    site: str
    """Where the user's code has entered the block, as ``train.py:12``."""
    frees_frames: bool = False
    """Whether a failure's traceback gives up its local variables."""
    is_expected: Callable[[Collection[str]], bool] = lambda lineage: False
    """Whether a failure of the classes with these names will be skipped, and logged as a skip."""
    sums: Sums | None = None
    """This rank's numbers, if the block adds any up. Once it has passed, those of all ranks."""
    is_rare: bool = False
    """Whether ``sums`` are nearly always empty on all ranks.

    Empty sums then cost nothing, and any others cost an audit (see ``_protocol/__init__.py``).
    """

    # Set on entry
    machine: StateMachine | None = None
    """The state machine of its team."""
    handled: BaseException | None = None
    """The exception that the thread was already handling on entry. The block did not raise it."""
    start: int = 0
    """The place in the ledger's order of the first operation that could be the block's own."""
    older: Sequence[torch.UntypedStorage | torch.Tensor] = ()
    """The memory of buffers that held their values before the block queued anything."""
    threads: Sequence[threading.Thread] = ()
    """The threads that were there before the block."""
    background: int = 0
    """How many collectives other threads had issued before the block."""


class Failed(NamedTuple):
    """The outcome of a block that has failed on some rank."""

    verdict: Verdict
    original: BaseException | None
    """What this rank raised, if anything."""


def is_about_memory(error: BaseException) -> bool:
    """Whether the error, or one that it was raised from, may be about running out of memory.

    Libraries have no common class for that, so this goes by the word in the name or the message.
    """
    for link in (error, *raised_from(error)):
        message = message_of(link)[:_SEARCHED_MESSAGE_CHARACTERS]
        if "memory" in f"{type(link).__name__} {message}".lower():
            return True
    return False


def free_frames(block: Block, error: BaseException) -> None:
    """Clear the local variables in an error's tracebacks, so that their tensors are freed.

    That is done only where the memory is needed, or nobody will look. Otherwise the variables are
    kept, for debugging after the fact.
    """
    should_free = block.frees_frames or isinstance(error, Unwind) or is_about_memory(error)
    if not should_free:
        return
    seen_ids: set[int] = set()  # Exceptions can refer to each other in a circle.
    pending: list[BaseException | None] = [error]
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen_ids:
            continue
        seen_ids.add(id(link))
        traceback.clear_frames(link.__traceback__)
        pending += [link.__cause__, link.__context__]
