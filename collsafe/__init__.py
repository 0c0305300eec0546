"""One rank fails, every rank gets the real error, and nobody hangs in a collective."""

import os

from . import _settings, _trace
from .blocks import Step, agree_raise, agreed
from .errors import DivergenceError, Failure, NonFiniteError, RankError, RankLostError, StallError
from .finite import check_finite
from .integrations import guard
from .loops import any_rank, reduce_metrics, together
from .replicas import check_replicas
from .rescues import rescue
from .retries import attempts
from .watchdog import Watchdog

__all__ = [
    "DivergenceError",
    "Failure",
    "NonFiniteError",
    "RankError",
    "RankLostError",
    "StallError",
    "Step",
    "Watchdog",
    "agree_raise",
    "agreed",
    "any_rank",
    "attempts",
    "check_finite",
    "check_replicas",
    "guard",
    "reduce_metrics",
    "rescue",
    "together",
]


def _arm_faults() -> None:
    if os.environ.get("COLLSAFE_INJECT", "").strip():
        from .testing import _injector

        _injector.arm_from_environment()


# A rank arms at import, so that steps count from the same point as under the harness. Any other process may be a
# launcher that only passes the variable on, and arms when it first enters a block.
_trace.at_first_use.append(_arm_faults)
if _settings.launched_as() is not None:
    _trace.first_use()
