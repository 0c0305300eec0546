"""One rank fails, every rank gets the real error, and nobody hangs in a collective."""

import os
import typing

from collsafe import _trace
from collsafe._runtime import launchers as _launchers
from collsafe.blocks import Step, agree_raise, agreed
from collsafe.errors import (
    DivergenceError,
    Failure,
    NonFiniteError,
    RankError,
    RankLostError,
    SpikeError,
    StallError,
)
from collsafe.finite import check_finite
from collsafe.integrations import callbacks as _callbacks
from collsafe.integrations import guard
from collsafe.loops import any_rank, reduce_metrics, together
from collsafe.replays import replay
from collsafe.replicas import check_replicas
from collsafe.rescues import rescue
from collsafe.retries import attempts
from collsafe.spikes import check_spike
from collsafe.stepping import steps
from collsafe.watchdog import Watchdog

__all__ = [
    "DivergenceError",
    "Failure",
    "NonFiniteError",
    "RankError",
    "RankLostError",
    "SpikeError",
    "StallError",
    "Step",
    "Watchdog",
    "agree_raise",
    "agreed",
    "any_rank",
    "attempts",
    "check_finite",
    "check_replicas",
    "check_spike",
    "guard",
    "reduce_metrics",
    "replay",
    "rescue",
    "steps",
    "together",
]


# These two import their frameworks. So they are made on demand, and are not in ``__all__``.
if typing.TYPE_CHECKING:
    LightningCallback: typing.Any
    TrainerCallback: typing.Any
else:

    def __getattr__(name: str) -> type:
        if name not in _callbacks.CLASSES:
            raise AttributeError(f"module 'collsafe' has no attribute {name!r}")
        return _callbacks.CLASSES[name]()


def _arm_faults() -> None:
    """Set up the faults that ``COLLSAFE_INJECT`` asks for, if it is set."""
    if os.environ.get("COLLSAFE_INJECT", "").strip():
        # The import is late, so that importing collsafe stays light.
        from collsafe.testing import _injector

        _injector.arm_from_environment()


# Arming takes ``COLLSAFE_INJECT`` out of the environment. A process that is certainly a rank arms
# at import, so that its steps count from the same point as under the test harness. Any other
# process may be a launcher, which must pass the variable on, and so arms only when it first uses
# collsafe.
_trace.at_first_use.append(_arm_faults)
if _launchers.launched_as() is not None:
    _trace.first_use()
