"""What becomes of a failed step: it is raised, skipped, retried or rescued.

The layers below bring all ranks to one *verdict*: the same account of what failed, and of how far
the step had come. This layer acts on it.

- ``block.py`` has ``StepBlock``, the one block behind ``agree_raise``, ``agreed``, ``attempts``,
  ``rescue`` and ``guard``. They differ only in the ``StepOptions`` that they give it.
- ``policy.py`` has ``decide``, which turns a verdict into a decision and does nothing else.
- ``skips.py``, ``retrying/`` and ``rescuer.py`` carry out the three kinds of recovery.
- ``spikes/`` remembers recent values, and takes back what a failed step has added to them.
"""
