"""What a step puts back is no damage, even if the device was read from a block further inside."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist

from collsafe import agree_raise, agreed

from ..multiproc.support import ddp, make_model
from .accelerators import Fault, on_device, ones


@on_device()
def test_a_weight_that_is_put_back_causes_no_refusal_from_an_inner_block(wire):
    model = ddp(make_model(buffers=False))
    weight = next(model.parameters())
    for fault in (Fault(), Fault(1)):
        before = weight.tolist()
        with agreed(model, skip=ValueError) as step:
            weight.data.mul_(0.5)
            fault.strike()
            with agree_raise():
                dist.all_reduce(total := ones())
                fault.ahead()
                total.item()
    assert step.skipped and weight.tolist() == before
