"""``agree_raise`` and ``agreed``: if one rank raises, all raise.

Both only check their arguments. The work is done by a ``StepBlock``.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta

from collsafe._recovery.options import Folder, Scope, checked_options
from collsafe._recovery.policy import Kinds
from collsafe._recovery.statement import Statement
from collsafe._recovery.step import Step

__all__ = ["Step", "agree_raise", "agreed"]


class agree_raise(Statement[None]):
    """A context manager and decorator: if any rank raises inside it, every rank raises that error.

    Every rank of ``target`` must enter the block. All leave it the same way, also those that were
    already waiting in one of its collectives, and the process groups work afterwards. The exception
    is both a ``RankError`` and an instance of the class that was raised. After a failure, the
    outputs of the block's collectives are undefined.

    Args:
        target: The ranks that take part: None for all, or a ProcessGroup, DeviceMesh, module, list
            of modules and optimizers, Accelerator, PartialState, DeepSpeedEngine or mpi4py
            intracommunicator.
        name: Shown in errors. Ranks that leave blocks of different names have diverged.
        timeout: How long to wait while no rank makes progress. The default is
            ``COLLSAFE_TIMEOUT``, else 30 minutes or the longest timeout of any process group.
        strict: Compare each collective with that of the other ranks before it is issued.

    Raises:
        RankError: A rank raised. It is a ``DivergenceError`` if the ranks disagree on what comes
            next, a ``StallError`` at the timeout, and a ``RankLostError`` if one has died.
    """

    def __init__(
        self,
        target: object = None,
        *,
        name: str | None = None,
        timeout: float | timedelta | None = None,
        strict: bool = False,
    ) -> None:
        options = checked_options(Scope.CODE, name=name, timeout=timeout, strict=strict)
        super().__init__(target, options)


class agreed(Statement[Step]):
    """``agree_raise`` for a training step. It yields a ``Step``.

    No rank starts to update shared weights until all have come that far. After a failure the
    half-done step is discarded on every rank, whether the error is skipped or caught. That covers
    its gradients, what it did to the buffers and attributes of modules and to the default random
    generators, and the state of DDP, FSDP or ZeRO. So training can go on as if it had never seen
    the batch. Where that cannot be done exactly, the error is not ``recoverable``.

    Args:
        target, name, timeout, strict: As for ``agree_raise``. The target's parameters count as
            shared.
        skip: Exception classes. If every failure is one of them or was raised from one, and came
            before the update, nothing is raised and ``step.skipped`` is set. But all ranks raise if
            one was leaving the block by ``return``, ``break`` or ``continue``.
        max_skips: How many steps in a row may be skipped. The next failure is raised.
        ignore: Modules, optimizers, tensors and generators that are not put back, and are no reason
            to refuse.
        restore: More things to put back: modules and optimizers with their weights, tensors, NumPy
            arrays, generators, and objects with ``state_dict``. They are copied in every step.
        keep: A folder. A rank that fails saves there the batch that ``step.note`` has named, with
            its random state, for ``replay``. The default is ``COLLSAFE_KEEP``, else none.

    Raises:
        RankError: As for ``agree_raise``, unless the step is skipped.
        TypeError, ValueError: A bad option, which it names.
    """

    def __init__(
        self,
        target: object = None,
        *,
        name: str | None = None,
        timeout: float | timedelta | None = None,
        strict: bool = False,
        skip: Kinds = (),
        max_skips: int = 10,
        ignore: Iterable[object] | object = (),
        restore: Iterable[object] | object = (),
        keep: Folder | None = None,
    ) -> None:
        options = checked_options(
            Scope.STEP,
            name=name,
            timeout=timeout,
            strict=strict,
            skip=skip,
            max_skips=max_skips,
            ignore=ignore,
            restore=restore,
            keep=keep,
        )
        super().__init__(target, options)
