"""The loop behind ``steps``, which gives batches again after a retry or a lost rank.

course
    One run of that loop, over all epochs.
entry
    A batch that has been fetched. It may be *given* to the user's code several times.
window
    The entries since the last update. Their gradients add up, so a failure can cost all of them.
rewind
    To put everything back to the window's start, and give its entries again.
belongings
    The models, optimizers and other state of the loop.

``_respawn`` defines mark, newcomer and rehearsal, and ``_uneven`` defines turn and padding.

- ``course`` is the loop. It takes batches from ``feed``, and holds them in ``window``, ``kept`` as
  they were fetched. These four need no torch.
- ``rewinder`` adds what a retry in the midst of a window needs. It takes a ``snapshot`` of the
  ``belongings``, of which ``modules`` has the buffers and attributes. ``leftovers`` and ``rhythm``
  find the loops in which a rewind would not be exact.
- ``marker`` adds what ``--respawn`` does in a sound run. It leaves the ``marks``, with the step's
  ``variables``, and ``writes`` tells it whether the step has saved. Its steps are ``givings``.
- ``cover`` adds what each rank does after a loss: a ``rehearsal``, and the ``handover`` and the
  ``comparison`` of the model. The ``tallies`` go with it.
- ``takeover`` adds what only a newcomer does, such as its ``rereading`` of the data. ``stale``
  notices whether it uses a value that it could not get.
"""
