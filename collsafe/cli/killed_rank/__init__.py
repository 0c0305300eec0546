"""A small job under ``collsafe run --respawn``, whose last rank is killed in a backward pass.

``demo`` shows it, and ``selftest`` checks it. Its ranks have to be new processes, since a rank can
be replaced only if collsafe has been there since its import of torch.

``launching`` starts the ranks, and reads the ``results`` that they leave in the job's store. Each
rank runs ``script``, which leads to ``training``. Only this file imports no torch.
"""

from __future__ import annotations

import sys

KILLED_IN_STEP = 3


def obstacle() -> str | None:
    """Why no rank can be replaced on this host, or None if one can."""
    return None if sys.platform == "linux" else "--respawn works only on Linux"
