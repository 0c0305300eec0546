"""What each rank of a drill runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from collsafe import _settings
from collsafe._imports import after_import
from collsafe.cli import _script


def run_script(command: Sequence[str], timeout_limit: float = math.inf) -> None:
    """Run the user's script. ``sys.exit(0)`` counts as returning."""
    _settings.timeout_limit = timeout_limit
    after_import("torch", _keep_connections_open)
    try:
        _script.run_as_main(command)
    except SystemExit as stop:
        if stop.code:
            raise


def _keep_connections_open() -> None:
    """Make the default group's connections outlive ``destroy_process_group``.

    Gloo notices a peer that destroys its group in a ``finally`` clause, where NCCL would hang. The
    drill runs on Gloo, and must find that hang.
    """
    # Imported here, since the script must be the one to import torch.
    import torch.distributed as dist

    from collsafe._torch import internals
    from collsafe.testing._rank import kept_alive

    def keeping_backends(initialise: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(initialise)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            initialise(*args, **kwargs)
            default_group = dist.distributed_c10d._get_default_group()
            kept_alive.extend(internals.backends(default_group).values())

        return init_process_group

    internals.wrap_initialisation(keeping_backends, lambda destroy: destroy)
