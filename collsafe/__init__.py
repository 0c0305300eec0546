"""One rank fails, every rank gets the real error, and nobody hangs in a collective."""

from .blocks import Step, agree_raise, agreed
from .errors import DivergenceError, Failure, NonFiniteError, RankError, RankLostError, StallError
from .finite import check_finite
from .integrations import guard
from .loops import any_rank, reduce_metrics, together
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
    "check_finite",
    "guard",
    "reduce_metrics",
    "together",
]
