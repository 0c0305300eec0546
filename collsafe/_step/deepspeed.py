"""A ``DeepSpeedEngine``: putting ZeRO back between steps."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from .._protocol.messages import Fact
from .._protocol.verdict import UPDATED
from .part import BACKWARD, Part, values_of

_CHECKED_VERSION = (0, 20)
"""What is reset below is private to DeepSpeed, and a missed piece would give wrong weights without a sign."""
_MICRO_STEPS, _EXTERNAL = "micro-steps", "external parameters"


def is_engine(target: object) -> bool:
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and isinstance(target, getattr(deepspeed, "DeepSpeedEngine", ()))


def is_pipeline(engine: object) -> bool:
    return isinstance(engine, sys.modules["deepspeed"].PipelineEngine)


class EnginePart(Part):
    def __init__(self, engine: Any, key: str) -> None:
        self._engine, self.key = engine, key
        self._stage = int(engine.zero_optimization_stage())

    def roots(self) -> list[torch.nn.Module]:
        return [self._engine]

    def is_updated_by(self, updater: object) -> bool:
        return updater is self._engine

    def begin(self) -> None:
        self._micro_steps: int = self._engine.micro_steps
        self._modules_entered = len(_forward_stack()) if self._stage == 3 else 0

    def facts(self) -> Iterator[Fact]:
        yield Fact(_MICRO_STEPS, str(self._engine.micro_steps), self.key)
        external = sum(len(getattr(each, "_external_params", ())) for each in self._engine.modules())
        yield Fact(_EXTERNAL, str(external), self.key)

    def obstacle(self, facts: Collection[Fact]) -> str:
        engine, deepspeed = self._engine, sys.modules["deepspeed"]
        if is_pipeline(engine):
            return "the stages of a DeepSpeed pipeline have read different amounts of data, and cannot be put back"
        if (deepspeed.__version_major__, deepspeed.__version_minor__) != _CHECKED_VERSION:
            checked = ".".join(map(str, _CHECKED_VERSION))
            return f"discarding a step is known to be exact on DeepSpeed {checked}, and this is {deepspeed.__version__}"
        if len(values_of(facts, _EXTERNAL, self.key)) > 1:
            return "ZeRO 3 had found parameters that are used outside their module on some ranks and not yet on others"
        optimizer, zero = engine.optimizer, ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
        known = type(optimizer).__name__ in zero or (isinstance(optimizer, torch.optim.Optimizer) and not self._stage)
        features = {
            f"the {type(optimizer).__name__}": BACKWARD in facts and not known,
            "offloading": engine.zero_offload_optimizer() is not None
            and engine.zero_offload_optimizer().device != "none",
            "parameter offloading": engine.zero_offload_param() is not None
            and engine.zero_offload_param().device != "none",
            "mixture-of-experts layers": engine.has_moe_layers,
            "DeepCompile": engine.is_deepcompile_enabled(),
            "Muon": any(getattr(parameter, "use_muon", False) for parameter in engine.module.parameters()),
            "hierarchical partitioning": engine.zero_hpz_partition_size() > 1,
            "unmanaged gradient accumulation": not engine.managed_gradient_accumulation(),
        }
        return next(
            (f"DeepSpeed with {name} cannot be put back exactly" for name, used in features.items() if used), ""
        )

    def discard(self, facts: Collection[Fact]) -> None:
        engine, dropped = self._engine, BACKWARD in facts
        for timer in getattr(engine.timers, "timers", {}).values():
            timer.reset()
        engine.tput_timer.started = engine._running_engine_step = engine._manual_backward_expected = False
        count = max(map(int, values_of(facts, _MICRO_STEPS, self.key))) if UPDATED in facts else self._micro_steps
        engine.micro_steps = count - count % engine.gradient_accumulation_steps() if dropped else count
        if self._stage == 3:
            _release_parameters(engine, dropped)
            del _forward_stack()[self._modules_entered :]
        if dropped:
            engine.losses = None
            engine.zero_grad()
        if dropped and self._stage:
            _drop_zero_gradients(engine.optimizer, self._stage)


def _forward_stack() -> list[object]:
    stack: list[object] = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
    return stack


def _drop_zero_gradients(optimizer: Any, stage: int) -> None:
    hooks = optimizer._backward_hook_state
    hooks.reset_for_new_step()
    hooks.backward_active_depth = hooks.remaining_grad_acc_hooks = 0
    optimizer.zero_grad()  # Under ZeRO 3 this also has the next gradients overwrite the accumulated ones.
    reduced = optimizer.params_already_reduced
    for key in list(reduced) if isinstance(reduced, dict) else range(len(reduced)):
        reduced[key] = False
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear_params() if stage == 3 else bucket.clear()
    if stage == 3:
        return
    optimizer.extra_large_param_to_reduce.clear()
    optimizer._clear_previous_reduced_grads()
    optimizer._release_ipg_buffers()
    optimizer._release_preflattened_grad_buffers()
    for sums in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
        sums.update(dict.fromkeys(sums))
    optimizer.micro_step_id = sys.modules[type(optimizer).__module__].INITIAL_MICRO_STEP_ID


def _release_parameters(engine: Any, dropped: bool) -> None:
    """Each rank stopped with other parameters gathered, and at another place in the trace that prefetching follows."""
    # An engine that is not trained has no optimizer around this.
    coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()

    def private(name: str) -> Any:
        return getattr(coordinator, f"_PartitionedParameterCoordinator__{name}")

    for name in ("inflight_param_registry", "active_backward_submodules", "ongoing_fetch_leaf_module_events"):
        private(name).clear()
    for parameter in engine.module.parameters():
        if parameter.ds_status.name == "INFLIGHT":
            parameter.ds_status = type(parameter.ds_status).AVAILABLE  # Only so that it can be let go of.
    coordinator.release_and_reset_all(engine.module)
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for module in engine.module.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
        if dropped:
            getattr(module, "ds_recompute_parameters", set()).clear()
            module.applied_pre_backward_ref_cnt = module.ds_grads_remaining = 0
