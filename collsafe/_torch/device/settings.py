"""torch's settings for GPUs that collsafe changes, since their defaults would defeat it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from collsafe._runtime import patches

__protected__ = True
__may_wait_for_device__ = True

_STATIC_LAUNCHER = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
_STATIC_LAUNCHER_SETTING = "use_static_cuda_launcher"
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_NO_HANDLING = "0"
_ABORT_GROUP_ONLY = "2"
_INDUCTOR_CONFIG = "torch._inductor.config"


def free_the_gil_in_compiled_launches() -> None:
    """Have Inductor use Triton's launcher for what it compiles from now on, unless the user chose.

    Inductor's own launcher keeps the GIL. Behind a stuck collective the launch queue fills up, and
    a launch then blocks. That would stop the monitor, which is the thread that could get the
    collective released.
    """
    if _STATIC_LAUNCHER in os.environ:
        return
    _set_variable(_STATIC_LAUNCHER, "0")
    config = sys.modules.get(_INDUCTOR_CONFIG)  # It reads the variable when it is imported.
    if getattr(config, _STATIC_LAUNCHER_SETTING, False):
        _use_static_launcher(config, False)
        undo = functools.partial(_use_static_launcher, config, True)
        patches.on_removal(patches.Patch.SETTINGS, _INDUCTOR_CONFIG, undo)


def _use_static_launcher(config: Any, is_used: bool) -> None:
    setattr(config, _STATIC_LAUNCHER_SETTING, is_used)
    # In newer versions of torch that holds only for this thread. The others get the default.
    config._config[_STATIC_LAUNCHER_SETTING].default = is_used


def keep_watchdog_from_ending_process() -> None:
    """Have the watchdog of each later NCCL group abort only that group after an error.

    By default the watchdog ends the process, perhaps in the midst of a rescue. Call this only where
    collsafe watches the whole program, and so ends the job in the watchdog's place.
    """
    names = (_ERROR_HANDLING, _ERROR_HANDLING.removeprefix("TORCH_"))
    if all(os.environ.get(name, "").strip() != _NO_HANDLING for name in names):
        _set_variable(_ERROR_HANDLING, _ABORT_GROUP_ONLY)


def _set_variable(name: str, value: str) -> None:
    before = os.environ.get(name)
    os.environ[name] = value

    def undo() -> None:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before

    patches.on_removal(patches.Patch.SETTINGS, name, undo)
