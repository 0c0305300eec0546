"""What the benchmarks share: timing, printing figures, and a port."""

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
        print(
            f"    {name}: {spread(values)}, ratio {statistics.median(own) / statistics.median(values):.3g}", flush=True
        )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
