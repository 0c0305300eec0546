"""Every Python example in the manual runs, and every console session shows real output."""

import functools
import gc
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe.testing import launch, site

from .support import batch, ddp, run, torchrun, write_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

EMA = "Keep an EMA"
GAN = "Train a GAN"
ACCELERATE = "Rescue an Accelerate checkpoint"


@dataclass(frozen=True)
class Example:
    """A block of Python in the manual."""

    page: Path
    heading: str
    lines_before: int
    code: str

    @property
    def runner(self):
        """Which of the tests below runs it. test_keeping.py has the recipes of its page."""
        if self.heading in (EMA, GAN, ACCELERATE) or self.page.name == "keeping.md":
            return "recipe"
        if "pytest" in self.code:
            return "pytest"
        if "mpi4py" in self.code:
            return "mpiexec"
        if "launch(" in self.code:
            return "script"
        return "ranks"

    def run(self, loader):
        """Run it on this rank, with the names that the manual assumes. Returns its variables."""
        model = ddp()
        variables = {
            "collsafe": collsafe,
            "dist": dist,
            "nn": nn,
            "Path": Path,
            "torch": torch,
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1),
            "loss_fn": nn.MSELoss(),
            "loader": loader,
        }
        # The blank lines make a traceback give the line of the page.
        exec(compile("\n" * self.lines_before + self.code, self.page, "exec"), variables)
        return variables


def examples_on(page):
    text = page.read_text()
    for match in re.finditer(r"(?s)```python\n(.*?)```", text):
        before = text[: match.start(1)]
        heading = re.findall(r"(?m)^#+ (.*)", before)[-1]
        yield Example(page, heading, before.count("\n"), match[1])


EXAMPLES = [example for page in PAGES for example in examples_on(page)]


def examples_for(runner):
    chosen = [example for example in EXAMPLES if example.runner == runner]
    assert chosen
    return chosen


def recipe(heading):
    (example,) = [example for example in EXAMPLES if example.heading == heading]
    return example


def batches(*numbers):
    return [(batch(number), torch.zeros(6, 1)) for number in numbers]


@pytest.mark.ranks(2)
def test_the_examples_on_two_ranks(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    for example in examples_for("ranks"):
        example.run(batches(0, 1, 2))
        gc.collect()  # Frees the example's model, so that the next example starts afresh.
        with collsafe.agree_raise():
            assert dist.get_world_size() == 2


def test_the_examples_that_launch_their_own_ranks(tmp_path):
    script = "\n".join(example.code for example in examples_for("script"))
    result = run(write_script(tmp_path, script))
    assert result.returncode == 0, result.stderr


def test_the_example_for_mpi():
    (example,) = examples_for("mpiexec")
    outcomes = launch(functools.partial(exec, example.code, {}), backend="mpi")
    assert outcomes.values() == [None, None]
    assert outcomes[1].output.endswith("1 skipped\n2 1.5\n")


def test_the_example_for_pytest(pytester):
    (example,) = examples_for("pytest")
    pytester.makepyfile(example.code)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


# Each recipe runs twice. In the first run, rank 1 runs out of memory once. The second run has no
# such fault, but rank 0 is killed after the last batch. What rank 1 then saves must be the state
# that the first run ended with.

KILL_RANK_0 = "kill@end_of_data:rank=0"


def run_until_rank_0_is_lost(example, loader):
    def then_lose_rank_0():
        yield from loader
        site("end_of_data")

    with pytest.raises(collsafe.RankLostError, match="Rank 1 saved the state"):
        example.run(then_lose_rank_0())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.inject("oom@backward:rank=1,step=1", KILL_RANK_0)
def test_the_ema_leaves_out_a_skipped_step_and_is_rescued(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    ema = recipe(EMA).run(batches(0, 1, 2))["ema"]
    assert ema.n_averaged == 2

    run_until_rank_0_is_lost(recipe(EMA), batches(0, 2))
    saved = torch.load("out/rescued-1/state.pt")["ema"]
    assert_same_bits(saved, ema.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.inject("oom@backward:rank=1,step=3", KILL_RANK_0)
def test_the_gan_retries_its_generators_step_and_is_rescued(shared_tmp_path, monkeypatch):
    """The fourth backward pass is the generator's second."""
    monkeypatch.chdir(shared_tmp_path)
    retried = recipe(GAN).run(batches(0, 1, 2))

    run_until_rank_0_is_lost(recipe(GAN), batches(0, 1, 2))
    saved = torch.load("out/rescued-1/state.pt")
    for name in ("generator", "discriminator"):
        torch.testing.assert_close(saved[name], retried[name].module.state_dict())
    for name in ("g_optimizer", "d_optimizer"):
        torch.testing.assert_close(saved[name]["state"], retried[name].state_dict()["state"])


@pytest.mark.ranks(2)
@pytest.mark.inject("oom@backward:rank=1,step=1", KILL_RANK_0)
def test_accelerate_loads_what_its_recipe_has_rescued(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    skipped = recipe(ACCELERATE).run(batches(0, 1, 2))
    untrained = recipe(ACCELERATE).run([])

    run_until_rank_0_is_lost(recipe(ACCELERATE), batches(0, 2))
    untrained["accelerator"].load_state("out/rescued-1")
    assert_same_bits(untrained["model"].state_dict(), skipped["model"].state_dict())
    assert_same_bits(
        untrained["optimizer"].state_dict()["state"], skipped["optimizer"].state_dict()["state"]
    )
    assert untrained["scheduler"].state_dict() == skipped["scheduler"].state_dict()


def sessions():
    """The ``console`` blocks of the manual. Each has commands after a ``$``, and their output."""
    for page in PAGES:
        for session in re.findall(r"(?s)```console\n(.*?)```", page.read_text()):
            script = re.search(r"(\w+)\.py", session)[1]
            yield pytest.param(session, id=f"{page.stem}-{script}")


def run_command(command, folder):
    """Run a ``collsafe`` or ``torchrun`` command, which may begin by setting one variable."""
    words = shlex.split(command)
    variables = {}
    if "=" in words[0]:
        name, value = words.pop(0).split("=", 1)
        variables[name] = value
    if words[0] == "collsafe":
        return run("-m", *words, cwd=folder, **variables)
    assert words[:3] == ["torchrun", "--nproc-per-node", "2"]
    return torchrun(*words[3:], cwd=folder, **variables)


@pytest.mark.parametrize("session", list(sessions()))
def test_a_console_session_shows_real_output(session, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in session.splitlines():
        if line.startswith("$ "):
            result = run_command(line.removeprefix("$ "), tmp_path)
            output = result.stdout + result.stderr
        else:
            assert line.removesuffix("[...]") in output, output


def test_the_drills_result_names_the_line_of_the_flag():
    """The whole drill takes too long to be run for the sake of this excerpt."""
    page = (ROOT / "docs/testing.md").read_text()
    line_number = int(re.search(r"hung at flag\.py:(\d+)", page)[1])
    lines = (ROOT / "examples/flag.py").read_text().splitlines()
    assert "dist.all_reduce(failed)" in lines[line_number - 1]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
