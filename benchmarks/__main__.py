"""``python -m benchmarks [NAME ...]``: each measure beside its rivals, as medians and ranges."""

import argparse
import importlib
import os
import subprocess
import sys

NAMES = (
    "votes",
    "block_calls",
    "mpi",
    "tap",
    "collective_calls",
    "generation",
    "steps",
    "step_calls",
    "unchanged",
    "device",
    "surroundings",
    "replicas",
    "faults",
    "restarts",
    "respawn",
    "retries",
    "leaks",
)
NAMES += ("spikes", "harness", "report", "profiles", "scale")

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"the default is all: {', '.join(NAMES)}"
)
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no {unknown.pop()!r}. Choose from: {', '.join(NAMES)}")
if len(names) > 1:
    # Each in a process of its own, so that none inherits another's imports or memory.
    for name in names:
        subprocess.run([sys.executable, "-m", __package__, name], check=True)
else:
    module = importlib.import_module(f".{names[0]}", __package__)
    heading = " ".join(module.__doc__.split())
    print(f"\n{names[0]}: {heading}", flush=True)
    module.main()
