"""The package as a whole: what importing it costs, and that it installs."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from .multiproc.support import free_port, run

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "module", ["collsafe", "collsafe.testing", "collsafe.testing.plugin", "collsafe.cli"]
)
def test_importing_is_light(module):
    heavy = "torch", "accelerate", "deepspeed", "mpi4py", "transformers", "lightning", "numpy"
    heavy += () if "plugin" in module else ("pytest",)
    code = (
        f"import sys, threading, {module}; "
        f"print([m for m in {heavy} if m in sys.modules], threading.active_count())"
    )
    assert run("-c", code).stdout == "[] 1\n"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_commands_run_when_installed_elsewhere(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def call(*command):
        done = subprocess.run(
            list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = tmp_path / "project"
    shutil.copytree(
        ROOT / "collsafe", project / "collsafe", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(ROOT / "tests/simdevice", project / "tests/simdevice")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (origin,) = project.glob("dist/*.whl")
    else:
        git = [
            "git",
            "-C",
            project,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
        ]
        for step in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
            call(*git, *step)
        origin = f"git+{project.as_uri()}"

    # An environment of its own, which borrows the dependencies so that nothing is downloaded.
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    call(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        origin,
    )
    shutil.rmtree(project)
    assert call(python, "-c", "import collsafe; print(collsafe.__file__)").startswith(
        str(site_packages)
    )
    assert (site_packages / "collsafe/py.typed").exists() and not list(
        site_packages.rglob("simdevice")
    )

    code = "import sys; print('collsafe._program.startup' in sys.modules)"
    assert call(tmp_path / "env/bin/collsafe", "run", python, "-c", code) == "True\n"

    without, _, guarded = call(tmp_path / "env/bin/collsafe", "demo").partition("With collsafe")
    assert "rank 0 hung at demo.py:" in without
    assert guarded.count("caught torch.OutOfMemoryError") == 2
    assert "The group still works" in guarded
    assert (
        guarded.count(", in 2 pieces") == 1
        and "The weights differ from those of a run with no OOM" in guarded
    )
    assert "waiting for a new process: lost rank 1" in guarded
    assert "bit-identical to those of a run with no kill" in guarded
    # The demo has run the job with a killed rank, which costs two more interpreters.
    (tmp_path / "selftest.py").write_text(
        "from collsafe.cli import killed_rank, main\n"
        "killed_rank.obstacle = lambda: 'it is left out'\n"
        "raise SystemExit(main(['selftest']))"
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert "passed" in call(
        python, *launcher, f"--master-port={free_port()}", tmp_path / "selftest.py"
    )
    told = call(
        tmp_path / "env/bin/collsafe", "report", ROOT / "tests/journal_v1", "--html", "page.html"
    )
    assert "RankLostError" in told and "RankLostError" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("in_ci", [False, True])
def test_without_a_compiler_the_summary_says_what_was_left_out(in_ci):
    chosen = "tests/contract/test_contract.py::test_loop_helpers[sim]"
    settings = {"CXX": "no-such-compiler", "CI": "1" * in_ci, "COLLSAFE_TEST_BACKENDS": "sim"}
    result = run("-m", "pytest", "-p", "no:cacheprovider", chosen, cwd=ROOT, **settings)
    assert result.returncode == in_ci, result.stdout
    assert (
        "CI must run the tests on the" if in_ci else "Tests that were left out: 1, because"
    ) in result.stdout
