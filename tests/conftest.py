import gc
import importlib
import os
import signal
import sys

import hypothesis
import pytest

from . import sampling, simdevice, warm

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite(
    "tests.contract.wires", "tests.multiproc.support", "tests.multiproc.sweep"
)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=300
)
hypothesis.settings.load_profile("seeded")

LEFT_OUT = "left out"


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(items):
    sampling.mark_the_rest_slow(items)

    # The ranks of marked tests are forked from this process as it is after collection.
    if "deepspeed" in sys.modules and not warm.IS_OFF:
        importlib.import_module(warm.WITH_DEEPSPEED)

    # Each retry collects garbage, and would walk through all that the frameworks have imported.
    gc.collect()
    gc.freeze()


def pytest_sessionstart():
    # A shell starts a background job with SIGINT ignored, and the tests' ranks would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report their frozen objects as leaks.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    reason = item.get_closest_marker("simulated") and simdevice.unavailable()
    if reason and os.environ.get("CI"):
        pytest.fail(f"CI must run the tests on the simulated device, but {reason}.", pytrace=False)
    if reason:
        pytest.skip(f"{LEFT_OUT}: {reason}")


@pytest.fixture(autouse=True)
def no_earlier_skips():
    """Blocks without a target count their skips in a row together, so one test's would add up."""
    skips = sys.modules.get("collsafe._recovery.skips")
    if skips is not None:
        skips.forget()


def pytest_terminal_summary(terminalreporter):
    count = sum(
        f"{LEFT_OUT}: " in str(report.longrepr)
        for report in terminalreporter.stats.get("skipped", ())
    )
    if count:
        terminalreporter.section("nothing ran on the simulated device", red=True)
        terminalreporter.line(
            f"Tests that were left out: {count}, because {simdevice.unavailable()}."
        )
