"""Frees the models that the program has replaced.

A step holds the attributes and hooks of the modules that it has saved. Under FSDP2 and Accelerate's
autocast, those lead back to the model. Only the garbage collector can free such a model, and it
could not while a step is open, which in a training loop is nearly always.
"""

from __future__ import annotations

import gc

from collsafe._step.inventory import inventory

__protected__ = True


class Collections:
    """Collects the garbage before a step, when the process has something new to train.

    A program may make a model or an optimizer in every step, and a collection is slow. So each
    collection that frees no module doubles the number of new things until the next one.
    """

    def __init__(self) -> None:
        self._revision: object = None
        self._news_count = 0
        """How often there was something new since a collection last freed a module."""
        self._due_at = 1

    def before_step(self) -> None:
        earlier_revision = self._revision
        self._revision = inventory.revision()
        if earlier_revision in (None, self._revision):
            return
        if not gc.isenabled():
            return  # The program chooses its own moments.
        self._news_count += 1
        if self._news_count < self._due_at:
            return

        module_count = len(inventory.modules.references())
        gc.collect()
        self._revision = inventory.revision()
        if len(inventory.modules.references()) < module_count:
            self._news_count = 0
            self._due_at = 1
        else:
            self._due_at *= 2


collections = Collections()
