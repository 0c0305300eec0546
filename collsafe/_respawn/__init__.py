"""Replace a lost rank while the others keep their model, under ``collsafe run --respawn``.

supervisor, worker
    The process that the launcher has started forks as it imports torch. It stays behind as the
    supervisor, and its child, the worker, runs the program.
newcomer, spare
    A worker in the place of one that has died. It runs the program from its start, *alone*: its
    collectives get the results that the first worker has recorded on a *tape*. A spare is a
    newcomer that has done so ahead of need.
mark
    A point of the training loop at which a newcomer can take over. Each rank leaves what only it
    has in its supervisor's *locker*, and the next vote *confirms* the mark on all ranks or on none.
stretch
    What a rank has done with its peers since the latest mark, apart from an unfinished step.
rehearsal
    A run of a step's body alone, whose results are thrown away. It takes a newcomer to the line
    at which the survivors wait.

A loss finds a survivor in one of two kinds of place:

- In a step, before its update. The step is given up, and its batches are given again.
- Anywhere else, as in an evaluation. The program cannot be unwound from there, so the survivor is
  *held* in its collective or block. It then repeats its stretch with copies of its inputs, while
  the newcomer comes through the same code for the first time.

The files, from the bottom up:

- Without torch: ``supervisor``, with its ``locker``, its ``workers``, its ``aide`` and its
  ``reporter``. ``forking`` says whether there can be one, and ``preload`` what it imports.
- ``calls`` copies and answers operations. ``tape`` and ``stretch`` hold such copies.
- ``member`` has this process's state, and ``meeting`` takes it into the next generation. ``link``
  carries tensors from a survivor to a newcomer.
- ``detour`` lies ahead of every operation, and ``team`` ahead of every block. ``installing`` puts
  them there, and ``hosting`` takes the store out of rank 0's worker.

The loop's own part is in ``_course``, and the agreement on who is there in
``_protocol/membership.py``.
"""
