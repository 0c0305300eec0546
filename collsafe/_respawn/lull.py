"""Whether this process stands still for a good reason, of which a ``Watchdog`` must know.

This module needs no torch, as the watchdog needs none.
"""

from __future__ import annotations

from collections.abc import Callable

__protected__ = True

is_on: Callable[[], bool] = lambda: False  # noqa: E731
"""True in a spare, and on all ranks from a loss until the newcomer's first update."""
