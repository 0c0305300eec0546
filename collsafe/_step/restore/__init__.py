"""The last good state of a training loop, and how each part of it is put back.

A ``RestorePoint`` (in ``point``) is the state at one moment between steps. It is made of:

- ``marks``, which notice writes to weights. Weights are too large to copy.
- ``buffers``, ``attributes``, ``schedules`` and ``generators``, which are copied. The first two
  each have a layout that makes this fast, and ``tensors`` has the rule for large tensors.

A step saves more. ``saved_modules`` adds the ``contents`` of attributes, and finds each ``change``
to ``members``, ``hook_tables`` and ``parameter_groups``. ``optimizer_state`` has the optimizers'
tables, and ``early_writes`` copies the weights that a step writes to. ``witnesses`` notice the
writes that marks miss, and so do the ``samples`` of weights that are ``exposed``.

``intact`` says whether a rank can go back to such a point after the job has failed. It rests on the
``history`` of updates, and on what collectives have ``written``.

A ``Part`` (in ``part``) is state that all ranks must put back in concert, given each other's facts.
Those are ``modules``, a ``driver``, a ``scaler``, the frameworks' ``snapshots``, and what the user
has ``named``.

``loop`` holds what lasts from one step to the next, ``gradients`` tells a step's own gradients from
others, and ``damage`` remembers the weights that could not be put back.
"""
