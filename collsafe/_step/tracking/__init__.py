"""Following a step as it runs, and discarding it after a failure.

- ``tracker`` has the one ``StepTracker`` of the process. It installs the ``hooks`` on torch and the
  frameworks, and passes what they see on to the steps that are open.
- ``state`` has one open step, as a list of parts.
- ``surroundings`` is the part for all that the target does not name. ``reach`` says what that is,
  and ``sharing`` which ranks share it. ``baseline`` saves it and puts it back, with the help of
  ``weight_changes``, ``outside_gradients`` and the program's ``accesses``. ``wrapper_usage``
  follows the wrappers, and ``accumulation`` and ``window_start`` the accumulation window.
- ``flags`` finds the attributes that must go with a write to an unshared weight.
- ``aftermath`` says which replicas to compare again once a step has been put back.
- ``update_vote`` has the ranks vote before any of them changes a shared weight.
- ``keeper`` keeps a restore point for a rescue, and ``hand_changes`` watches its weights.
  ``sample_history`` finds the writes that are hidden from that.
- ``window`` and ``leftovers`` serve retries.
"""
