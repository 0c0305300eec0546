"""What the process trains, whether or not a target names it.

- ``inventory`` lists the modules, optimizers, schedulers and tensors, in a ``register`` each.
- ``activity`` knows which modules are in use, and in which thread.
- ``garbage`` frees the models that the program has replaced.
- ``wrappers`` finds the modules that talk to other ranks, and ``groups`` the ranks that they span.
- ``replicas`` lists the tensors that must be equal on several ranks, and takes their fingerprints.
- ``purposes`` tells which parameters a collective is for.
- ``ignored`` reads the user's ``ignore=``.
"""
