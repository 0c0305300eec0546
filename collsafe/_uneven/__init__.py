"""The loop behind ``together``, in which ranks have different amounts of data.

turn
    One step of the loop, in which each rank takes its next item.
idle
    Said of a rank that has run out of data.
body
    The user's code inside the ``for`` statement.
padding
    An item on which an idle rank runs the body, only so that it takes part in what its peers do.
call
    The message by which a rank with data tells the idle ranks to pad. Until it comes, they run no
    body at all.
contact
    Anything in the body that needs other ranks: a collective, a send or receive, or a block's
    entry. See ``_runtime/contacts.py``.
exchange
    A meeting of all ranks in which they add up numbers. See ``add_up`` in
    ``_recovery/exchange.py``.
spare
    The item that a rank keeps to pad with.
objection
    A reason why padding could spoil a result. The next exchange raises it on all ranks.

- ``loop`` is the protocol between the ranks. It takes items from ``source``, and signals from
  ``stopper``. ``spare`` keeps an item to pad with, and ``lending`` gives one to a rank with none.
- ``body`` follows what the body does, and objects where padding could spoil a result. ``pace``
  counts its turns with no backward pass.
- ``training`` does the same for torch, and keeps the padding out of the model, with ``gradients``,
  ``averages``, ``buffers``, ``models``, ``collectives`` and ``hooks``. It hears of passes and
  updates from the ``StepTracker``. ``step_check`` and ``trail`` find out which item a pass is on.
  Only these nine import torch.
"""
