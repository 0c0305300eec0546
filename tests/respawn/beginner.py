"""A script at module level for what goes on before and at the start of the loop.

The arguments are a folder, a habit and the kills, each RANK:INDEX:PLACE.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import collsafe
from collsafe._respawn.member import Member

FOLDER = Path(sys.argv[1])
HABIT = sys.argv[2]
KILLS = sys.argv[3].split()
RANK = int(os.environ["RANK"])
WAIT_SECONDS = 60


def at(index, place):
    kill = f"{RANK}:{index}:{place}"
    if kill in KILLS and not (FOLDER / f"fired {kill}").exists():
        (FOLDER / f"fired {kill}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Batches:
    def __iter__(self):
        for index in range(6):
            at(index, "fetch")
            yield torch.full((2, 4), float(index + RANK))


def note_first_vote_late(member, note_vote=Member.note_vote):
    if member.serial == 0 and member.contact is not None:
        assert member.job.has_ended.wait(WAIT_SECONDS)
    note_vote(member)


if HABIT == "slow" and RANK == 0:
    Member.note_vote = note_first_vote_late

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

# Each of these is another one in a newcomer.
kill_count = len(list(FOLDER.glob("fired *")))
seed = torch.tensor(kill_count)
dist.broadcast(seed, 0)
names = ["run" + "+" * kill_count, kill_count]
dist.broadcast_object_list(names)

path = FOLDER / "checkpoint.pt"
next_index = [0]
if path.exists():
    saved = torch.load(path)
    model.module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    next_index = [saved["next_index"]]
dist.broadcast_object_list(next_index)
start = next_index[0]

for step in collsafe.steps(Batches(), model, optimizer):
    at(step.index, "top")
    if step.index < start:
        continue
    with step as batch:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if not step.error and RANK == 0:
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"next_index": step.index + 1}, FOLDER / "checkpoint.tmp")
        (FOLDER / "checkpoint.tmp").replace(path)
    at(step.index, "tail")

result = {
    "size": dist.get_world_size(),
    "weights": model.module.weight.tolist(),
    "chosen": [seed.item(), *names, start],
}
(FOLDER / f"result {RANK}").write_text(json.dumps(result))
dist.destroy_process_group()
