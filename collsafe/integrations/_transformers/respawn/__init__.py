"""``collsafe run --respawn`` for ``transformers.Trainer``. ``_respawn`` defines the terms.

Each step has two marks: one before its batches are fetched, and one at its update.

- From the first mark to the update, a loss takes each survivor out of Trainer's loop over the
  epoch. It goes back to the mark, and enters that loop again with the batches that it has kept.
- From the update to the next step, a survivor is held where it is. So it logs, evaluates and saves
  only once, and the newcomer does its share of that.

A newcomer enters the loop as a resume would. If its mark is an update, it first takes a *run-up*:
Trainer goes through the step with no batches and no callbacks, as far as that update.

- ``attributes`` copies what an object of the user's has in it, and ``progress`` all that a trainer
  carries from step to step.
- ``reading`` follows the loader, and brings a newcomer's to the same place.
- ``limits`` says which trainers cannot be covered.
- ``marks`` leaves a mark and goes back to one, and ``update`` has that of the update.
- ``newcomer`` catches up and takes over. ``meetings`` gives it the model, and compares replicas.
- ``saving`` lets a newcomer repeat a checkpoint without breaking it.
- ``epochs`` runs Trainer's loop, and enters it again.
- ``cover`` hands Trainer's calls to these. It is all that the guard sees.
"""
