"""After a skip, weights and optimizer state are bit-identical to those of a run that never saw the
batch.

By default this takes a seeded sample of the failure points. ``tox -e sweep`` takes them all on
Gloo, and ``tox -e sweep-sim`` on the simulated device. ``COLLSAFE_TEST_SAMPLE=N`` takes N of them
for every stack.
"""

import contextlib
import functools

import pytest

from ..contract.wires import QUEUED, backends, launch_on
from .stacks import STACKS
from .sweep import FULL, SAMPLE, sweep

with contextlib.suppress(ImportError):
    import deepspeed  # noqa: F401  Here, so that the ranks are forked with it loaded.

TIMEOUT = 3000 if FULL else 280
IS_WIDE = bool(SAMPLE)
SAMPLED_ON_A_DEVICE = ("ddp", "ddp_scaler", "fsdp_offload", "fsdp1_offload_orig_bf16")
SAMPLED_OF_THE_SLOW = (
    "zero1_accumulate",
    "zero2_offload_bf16",
    "zero3_offload",
    "zero0_pipeline",
    "accelerate_zero2",
)


def shapes(on_device=False):
    for index, name in enumerate(STACKS):
        if on_device and not (
            name.startswith(("ddp", "fsdp")) if IS_WIDE else name in SAMPLED_ON_A_DEVICE
        ):
            continue  # Accelerate and DeepSpeed know only the devices that they list.
        if "zero" in name and not (IS_WIDE or name in SAMPLED_OF_THE_SLOW):
            continue
        if "offload_orig" in name and not on_device:
            # Where the host is the device, FSDP1 itself then adds the last step's gradients to the
            # next.
            continue
        is_whole = any(word in name for word in ("closure", "pipe", "1f1b"))
        for scope in (
            ("step", "forward")
            if not is_whole and (IS_WIDE or name.endswith("no_sync"))
            else ("step",)
        ):
            # With three ranks the order of a sum depends on the bucket layout, so that is the
            # harder case.
            sizes = (2, 3) if FULL else (3 if name.startswith("ddp") or index % 4 == 0 else 2,)
            for size in (4,) if "2d" in name else (2,) if "pipeline" in name else sizes:
                marks = [] if on_device else [pytest.mark.ranks(size, timeout=TIMEOUT)]
                yield pytest.param(name, scope, size, marks=marks, id=f"{name}-{scope}-{size}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "scope", "size"), list(shapes()))
def test_a_skipped_batch_leaves_no_trace(name, scope, size):
    sweep(name, scope, size)


@pytest.mark.ranks(2, timeout=TIMEOUT)
def test_nor_does_it_on_a_torch_whose_fsdp2_has_no_reset(monkeypatch):
    monkeypatch.delattr("torch.distributed.fsdp.FSDPModule.reset_iter_state", raising=False)
    sweep("fsdp_no_sync", "step", 2)


@pytest.mark.parametrize("backend", backends(*QUEUED))
@pytest.mark.parametrize(("name", "scope", "size"), list(shapes(on_device=True)))
def test_nor_does_it_on_a_device(name, scope, size, backend):
    launch_on(backend, functools.partial(sweep, name, scope, size), size, timeout=TIMEOUT).values()
