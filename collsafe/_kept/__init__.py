"""Kept batches: remembering a step's batches, writing one to a file, and reading it back.

- A *note* is a batch as its step found it, with the random state of that moment. It holds
  references to the batch's tensors, and no copies. ``notes`` has those of one step.
- An *outline* is the part of a note that describes the batch: its containers and plain values as
  JSON, and a list of its *data*, which are tensors, arrays and bytes. ``outline`` makes one, and
  ``rebuilding`` turns it back into a batch.
- An *entry* is the file that holds one note. ``entry`` has its format, and docs/keeping.md
  describes that. ``tensors`` and ``random_state`` know how to store those.
- A *caveat* is a sentence in an entry that says how it differs from what the step had.

``folder`` decides whether an entry may be added, and adds it whole. ``writer`` does that in a
thread, since both the device and the disk may hang. Which notes a failure concerns is decided in
``_recovery/keeping.py``.

Only ``tensors`` imports torch.
"""
