"""pytest inside a rank: run one collected test, and send its reports to the main process."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import pytest

SHARED = pytest.StashKey[Path]()
_REPORTING = (
    *("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish"),
    *("pytest_warning_recorded", "pytest_exception_interact"),
)
_session: pytest.Session | None = None


def is_rank_of(config: pytest.Config) -> bool:
    return SHARED in config.stash


def temporary_directories(config: pytest.Config) -> pytest.TempPathFactory:
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    return factory


def prepare(session: pytest.Session) -> None:
    """In the server: let go of what is shared with the main process, which is the one that reports."""
    global _session
    _session = session
    capture: Any = session.config.pluginmanager.getplugin("capturemanager")
    if capture is not None:
        # A rank's output goes down a pipe, so that it survives a hang or a crash.
        _detach_log_handlers(capture._global_capturing)
        capture.stop_global_capturing()
        capture._method = "no"
        capture.start_global_capturing()
    with open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), 1)
    for name in _REPORTING:
        for implementation in getattr(session.config.hook, name).get_hookimpls():
            if not (implementation.wrapper or implementation.hookwrapper):
                implementation.function = lambda *args: None


def _detach_log_handlers(capturing: Any) -> None:
    """A library that was imported during collection logs to pytest's capture files, which are about to close."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    for fd, part in ((1, capturing.out), (2, capturing.err)):
        for handler in (handler for logger in loggers for handler in getattr(logger, "handlers", ())):
            if part and isinstance(handler, logging.StreamHandler) and handler.stream is part.tmpfile:
                handler.setStream(open(fd, "w", buffering=1, errors="backslashreplace", closefd=False))  # noqa: SIM115


class _Forwarder:
    def __init__(self, config: pytest.Config) -> None:
        from ._rank import tell

        self._config, self._tell = config, tell

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tell("report", self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # Registering replays the earlier ones.
            each = warning_message
            self._tell("warning", (str(each.message), each.category.__name__, each.filename, each.lineno))


def run_test(nodeid: str, directory: Path) -> None:
    assert _session is not None
    config = _session.config
    item = next(item for item in _session.items if item.nodeid == nodeid)
    config.stash[SHARED] = directory / "shared"
    own = temporary_directories(config)._basetemp = directory / f"rank{os.environ['RANK']}"
    own.mkdir()
    config.pluginmanager.register(_Forwarder(config))
    try:
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    finally:
        coverage = sys.modules.get("coverage")
        measuring = coverage and coverage.Coverage.current()
        if measuring:
            measuring.stop()
            measuring.save()
