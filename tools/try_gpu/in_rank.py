"""What a rank does before its check."""

from __future__ import annotations

import importlib.util
import pickle
import sys
from collections.abc import Callable
from typing import Any


def prepare_and_call(function: Callable[[], object]) -> object:
    # The selftest and the trainers would import it. That is slow, and it compiles code.
    sys.modules["deepspeed"] = None
    if importlib.util.find_spec("numpy") is None:
        from torch.distributed import distributed_c10d

        distributed_c10d._tensor_to_object = _unpickle_without_numpy
    return function()


def _unpickle_without_numpy(tensor: Any, size: Any, *_: object, **__: object) -> object:
    """torch's collectives on objects, which the checks use, get their bytes through NumPy."""
    return pickle.loads(bytes(tensor.cpu().tolist())[:size])
