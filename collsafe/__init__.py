"""One rank fails, every rank gets the real error, and nobody hangs in a collective."""

from .blocks import Step, agree_raise, agreed
from .errors import DivergenceError, Failure, RankError, RankLostError, StallError
from .integrations import guard
from .watchdog import Watchdog

__all__ = [
    "DivergenceError",
    "Failure",
    "RankError",
    "RankLostError",
    "StallError",
    "Step",
    "Watchdog",
    "agree_raise",
    "agreed",
    "guard",
]
