"""``collsafe run`` with a module or a command, in processes that never become ranks."""

import os
import pickle
import signal
import subprocess
import sys

import pytest

import collsafe
from collsafe._protocol.causes import lineage
from collsafe._recovery.policy import ErrorClasses
from collsafe.cli import main
from collsafe.integrations._shared import names

from .multiproc.support import finish, run, start, write_script

RUN = "-m", "collsafe", "run"
UNWATCHED = "collsafe: no rank was watched"


def with_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_a_command_keeps_its_arguments_status_and_ignored_signals(tmp_path):
    command = "sh", "-c", 'printf "[%s]" "$@"; grep SigIgn /proc/$$/status; exit 7', "sh"
    arguments = "--skip", "a b", "", "--", "-m"
    result = run(*RUN, "--skip", "oom", *command, *arguments, TMPDIR=tmp_path)
    plain = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, plain.stdout)
    assert result.stderr.count(UNWATCHED) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_signal_reaches_the_command_itself():
    with start(*RUN, "sh", "-c", "echo $$; exec sleep 60") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGUSR1)
        assert finish(process, timeout=30).returncode == -signal.SIGUSR1


@pytest.mark.parametrize("launcher", [(), (sys.executable,)], ids=["script", "command"])
def test_a_killed_program_leaves_no_file(launcher, tmp_path):
    script = write_script(tmp_path, "import os; os.killpg(0, 9)")
    assert run(*RUN, *launcher, script, TMPDIR=tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize(
    "words",
    [
        ["replaces_itself.py"],
        [sys.executable, "-I", "-c", "print('ran')"],
        [sys.executable, *RUN, sys.executable, "-c", "print('ran')"],
    ],
    ids=["exec", "isolated", "nested"],
)
def test_that_no_rank_was_watched_is_said_once(words, tmp_path):
    code = """import os, sys; os.execl(sys.executable, sys.executable, "-c", "print('ran')")"""
    write_script(tmp_path, code, "replaces_itself.py")
    result = run(*RUN, *words, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert len(result.stderr.splitlines()) == result.stderr.count(UNWATCHED) == 1


def test_a_python_that_is_no_rank_loads_next_to_nothing_and_keeps_its_sitecustomize(tmp_path):
    write_script(tmp_path, "mark = 'theirs'", "sitecustomize.py")
    code = "import sys, sitecustomize as own; print(own.mark, sys.path); print(*sys.modules)"
    plain = run("-c", code, PYTHONPATH=with_path(tmp_path))
    result = run(*RUN, "--skip=oom", sys.executable, "-c", code, PYTHONPATH=with_path(tmp_path))

    (plain_line, plain_modules), (line, modules) = (
        ran.stdout.splitlines() for ran in (plain, result)
    )
    assert line == plain_line and line.startswith("theirs")
    added = set(modules.split()) - set(plain_modules.split()) - {"__future__", "atexit"}
    assert len(added) == 5 and all(name.startswith("collsafe._") for name in added), added
    assert result.stderr.count(UNWATCHED) == 1


def test_a_python_without_collsafe_runs_as_ever(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    only_collsafes_folder = 'PYTHONPATH=${PYTHONPATH%%:*} exec "$@"'
    code = "import sys; print([name for name in sys.modules if 'collsafe' in name])"
    command = "sh", "-c", only_collsafes_folder, "sh", tmp_path / "bin/python", "-c", code
    result = run(*RUN, "--rescue", *command)
    assert (result.returncode, result.stdout) == (0, "[]\n")
    (warning,) = result.stderr.splitlines()
    assert "in a Python that has no collsafe" in warning


@pytest.mark.parametrize("module", ["job", "job.__main__"])
def test_a_module_runs_as_under_python(module, tmp_path):
    (tmp_path / "job").mkdir()
    write_script(tmp_path / "job", "value = 5", "__init__.py")
    code = """
    import sys
    from . import value
    print(__name__, __spec__.name, __file__, sys.argv, sys.path[0], sys.modules[__name__].value)
    sys.exit(value)
    """
    write_script(tmp_path / "job", code, "__main__.py")
    words = "-m", module, "--strict", "--", "-m"
    result = run(*RUN, *words, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (5, run(*words, cwd=tmp_path).stdout)


def test_a_file_is_a_script_unless_it_is_executable(tmp_path):
    write_script(tmp_path, "print('python')", "plain")
    write_script(tmp_path, "echo shell", "executable").chmod(0o700)
    for name, output in (("plain", "python\n"), ("executable", "shell\n")):
        assert run(*RUN, name, cwd=tmp_path).stdout == output


def test_flags_become_variables_and_come_before_them(tmp_path):
    flags = "--skip", "OOM, KeyError", "--skip=nonfinite", "--rescue", "--journal=logs", "--retry="
    variables = {"COLLSAFE_SKIP": "OSError", "COLLSAFE_RETRY": "oom", "COLLSAFE_STOP_ON": "usr1"}
    result = run(*RUN, *flags, "env", cwd=tmp_path, **variables)
    assert {
        "COLLSAFE_SKIP=OOM, KeyError,nonfinite",
        "COLLSAFE_RETRY=oom",
        "COLLSAFE_RESCUE=1",
        "COLLSAFE_STOP_ON=usr1",
        f"COLLSAFE_JOURNAL={tmp_path}/logs",
    } <= set(result.stdout.splitlines())
    assert "has no effect" not in result.stderr


def test_options_as_people_type_them(tmp_path):
    line = "--retry OOM, NonFinite, KeyError --stop-on usr1, TERM --skip oom, env A=1"
    result = run(*RUN, *line.split(), cwd=tmp_path, COLLSAFE_JOURNAL="logs", COLLSAFE_RESCUE="Yes")
    values = dict(line.partition("=")[::2] for line in result.stdout.splitlines())
    assert names.words_in(values["COLLSAFE_RETRY"]) == ["OOM", "NonFinite", "KeyError"]
    assert names.words_in(values["COLLSAFE_STOP_ON"]) == ["usr1", "TERM"]
    assert names.words_in(values["COLLSAFE_SKIP"]) == ["oom"]
    assert (values["COLLSAFE_JOURNAL"], values["A"]) == (f"{tmp_path}/logs", "1")


def test_switched_off_it_changes_nothing():
    result = run(*RUN, "--skip=oom", "env", COLLSAFE_DISABLE=1)
    assert "on_path" not in result.stdout and result.stderr == ""


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        (["--skip", "out-of-memory", "true"], {}, "--skip: it takes oom, nonfinite"),
        (["--retry", "keyboardinterrupt", "true"], {}, "a subclass of Exception"),
        (["--stop-on", "SIGSOON", "true"], {}, "not 'SIGSOON'"),
        (["--stop-on", "kill", "true"], {}, "signals that can be caught"),
        (["--journal", "on", "true"], {}, "must be a folder"),
        (["true"], {"COLLSAFE_RESCUE": "maybe"}, "COLLSAFE_RESCUE must be 1"),
        (["no-such-command"], {}, "there is no file or command 'no-such-command'"),
        (["--rescue", "yes", "train.py"], {}, "--rescue takes no value"),
        (["absent.py"], {}, "there is no file 'absent.py'"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(
    words, variables, complaint, capsys, monkeypatch
):
    monkeypatch.setattr(os, "execv", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert complaint in capsys.readouterr().err


def test_a_missing_module_is_named():
    result = run(*RUN, "-m", "absent.train")
    assert result.returncode == 2 and "there is no module 'absent.train'" in result.stderr
    assert UNWATCHED not in result.stderr


def test_errors_are_named_in_any_letter_case():
    torch = pytest.importorskip("torch")
    text = " OOM,outofmemoryerror  NonFinite, valueerror,,collsafe.rankerror "
    assert list(map(names.error_class, names.checked_error_names(text, "it"))) == [
        torch.OutOfMemoryError,
        torch.OutOfMemoryError,
        collsafe.NonFiniteError,
        ValueError,
        collsafe.RankError,
    ]
    assert names.checked_signals("term, SIGusr1 15", "it") == (signal.SIGTERM, signal.SIGUSR1)


def test_a_name_covers_a_class_that_is_defined_later_and_only_in_its_package():
    anywhere, in_tests, elsewhere = (
        ErrorClasses.checked(pickle.loads(pickle.dumps(names.error_class(word))), "skip")
        for word in ("lateerror", "tests.LateError", "other.LateError")
    )
    assert names.correction_of("ooom") == "oom" and names.correction_of("lateerror")

    class LateError(Exception):
        pass

    class Subclass(LateError):
        pass

    assert anywhere.covers(lineage(Subclass)) and in_tests.covers(lineage(Subclass))
    assert not elsewhere.covers(lineage(Subclass)) and not anywhere.covers(lineage(KeyError))
    assert names.correction_of("lateerror") is None
