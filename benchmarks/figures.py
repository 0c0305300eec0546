"""What the benchmarks share: timing, printing figures, and a port."""

import contextlib
import random
import socket
import statistics
import time
from collections.abc import Callable, Sequence


def microseconds(action: Callable[[], object], repeats: int) -> float:
    action()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - began) / repeats * 1e6


def spread(values: Sequence[float]) -> str:
    digits = int(statistics.median(values) < 20)
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(statistics.median(values), min(values), max(values), d=digits)


def compare(title: str, own: Sequence[float], rivals: dict[str, Sequence[float]]) -> None:
    print(f"  {title}: collsafe {spread(own)}")
    for name, values in rivals.items():
        ratio = (
            paired(own, values)
            if len(own) == len(values)
            else f"{statistics.median(own) / statistics.median(values):.3g}"
        )
        print(f"    {name}: {spread(values)}, ratio {ratio}", flush=True)


def paired(own: Sequence[float], rival: Sequence[float]) -> str:
    """The median of the ratios of neighbours in time, with its 95% confidence interval."""
    ratios = sorted(one / other for one, other in zip(own, rival, strict=True))
    edge = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return f"{statistics.median(ratios):.3f} ({ratios[edge]:.3f} to {ratios[-1 - edge]:.3f})"


def free_port() -> int:
    """Below those that the system hands out, so that no connection takes it before its server has started."""
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")
