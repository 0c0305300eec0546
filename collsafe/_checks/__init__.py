"""The checks of training: mistakes that raise no error, and make no rank hang.

A *checked update* is update 1, 2, 4, 8 and so on of one optimizer. There each rank takes a few
checksums, and puts a *report* into the store. Whichever rank comes last compares the reports, and
logs what it finds. So the checks issue no collective, and no rank waits for another. A *finding*
is only ever a warning, since it may be meant.

The user's thread runs these:

``hooks``      The patches, which keep every fault of the checks from the program.
``trainee``    What is known of one optimizer from check to check.
``model``      Which wrappers an optimizer trains, and on which ranks.
``readings``   Checksums, and how they reach the host without a wait.
``inputs``     The batch that a wrapper is given.
``samplers``   The passes of a ``DistributedSampler``.
``scalers``    The scale of a ``GradScaler``.

``exchange`` takes the ``reports`` through the store in a thread, and ``findings`` judges them.

This file does not import torch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence

from collsafe._checks.exchange import leave_learning_to_guard

__all__ = ["leave_learning_to_guard", "start"]
__protected__ = False


def start(ignore: Sequence[object] = ()) -> None:
    """Check the program's training from now on, if it has imported torch. A repeat is cheap.

    ``ignore`` are things that may differ between ranks, as ``agreed`` takes them.
    """
    if sys.modules.get("torch"):
        _installer()(ignore)


@functools.cache
def _installer() -> Callable[[Sequence[object]], None]:
    from collsafe._checks import hooks

    return hooks.install
