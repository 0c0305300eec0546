"""``python -m benchmarks [NAME ...]``: each measure beside its rivals, as medians with their range."""

import argparse
import importlib
import os

NAMES = ("votes", "mpi", "tap", "steps", "faults", "restarts", "leaks", "harness", "scale")

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"the default is all: {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no {unknown.pop()!r}. Choose from: {', '.join(NAMES)}")
for name in names:
    module = importlib.import_module(f".{name}", __package__)
    print(f"\n{name}: {module.__doc__}", flush=True)
    module.main()
