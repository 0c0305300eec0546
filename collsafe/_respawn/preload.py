"""Have the supervisor import ``torch._dynamo``, which would take each newcomer a second or more.

Every optimizer imports that module. It reads its settings from variables, which the program may set
after it has imported torch. So the supervisor waits for the first worker's import, and uses the
same variables.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings

from collsafe._imports import after_import
from collsafe._respawn.locker import Locker

__protected__ = True

_MODULE = "torch._dynamo"
_WITHOUT_STARTING_A_DEVICE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def follow(locker: Locker) -> None:
    """Call it in the first worker."""
    pid = os.getpid()

    def note_variables() -> None:
        if os.getpid() == pid:
            locker.preload.put(dict(os.environ))

    after_import(_MODULE, note_variables)


def catch_up(locker: Locker) -> None:
    """Call it often in the supervisor. It does nothing until the rank can be replaced."""
    if _MODULE in sys.modules or locker.contact.get() is None:
        return
    variables = locker.preload.get()
    if variables is None:
        return
    locker.preload.clear()
    own_variables = dict(os.environ)
    _set_variables(variables | _WITHOUT_STARTING_A_DEVICE)
    # The worker has shown the warnings, and a newcomer would meet an error by itself.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(_MODULE)
    _set_variables(own_variables)


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
