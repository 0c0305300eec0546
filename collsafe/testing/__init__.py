"""Run code on real ranks, inject failures by name, and see that no peer hangs."""

from ._faults import fault
from ._injector import site
from ._launch import launch
from ._outcomes import FaultNotFired, Outcome, Outcomes

__all__ = ["FaultNotFired", "Outcome", "Outcomes", "fault", "launch", "site"]
