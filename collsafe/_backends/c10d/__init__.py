"""The back end for ``torch.distributed``: it joins the runtime to the job's store and to the tap.

The *tap* is where collsafe sees each of torch's collectives as it is issued. ``job`` holds what
collsafe keeps for one life of the default process group. ``current`` starts that job and closes it,
and ``program`` adds what ``collsafe run`` needs, with ``meetings``.

Importing this package imports torch.
"""

from collsafe._backends.c10d.current import close_current, team_for
from collsafe._backends.c10d.program import finish, last_error, watch

__all__ = ["close_current", "finish", "last_error", "team_for", "watch"]
