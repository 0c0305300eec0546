"""Where the test harness listens to blocks. With nobody listening, a block pays for one look at an empty list."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from ._settings import launched_as

listeners: list[Callable[[str, str], None]] = []
"""Called with ``enter`` or ``exit`` and the block's name, just inside the block."""

around_mpi: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] | None = None
"""Makes a guarded communicator's collective calls, given the method and its arguments."""

_looked = False


def arm_from_environment() -> None:
    """Arm the faults in ``COLLSAFE_INJECT``, once. The harness sits above the blocks, so it is loaded by name."""
    global _looked
    if not _looked:
        _looked = True
        if os.environ.get("COLLSAFE_INJECT", "").strip():
            importlib.import_module("collsafe.testing._injector").arm_from_environment()


# A rank arms at import, so that steps count from the same point as under the harness. Any other process may be a
# launcher that only passes the variable on, and arms when it first enters a block.
if launched_as() is not None:
    arm_from_environment()
