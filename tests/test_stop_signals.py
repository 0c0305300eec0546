"""Which signals ``stop_on`` accepts, given the launcher."""

import signal

import pytest

import collsafe


def test_a_signal_that_slurm_would_kill_torchrun_with_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(ValueError, match="--signals-to-handle"):
        collsafe.together([], stop_on=signal.SIGUSR1)

    monkeypatch.setenv("SLURM_STEP_ID", "0")
    collsafe.together([], stop_on=(signal.SIGTERM, signal.SIGURG))
    with pytest.raises(ValueError, match=r"--signals-to-handle \S+,SIGUSR1"):
        collsafe.together([], stop_on=(signal.SIGTERM, signal.SIGUSR1))

    monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM, SIGUSR1")
    collsafe.together([], stop_on=signal.SIGUSR1)
