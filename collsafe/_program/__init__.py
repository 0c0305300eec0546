"""A program that knows nothing of collsafe, in a process that ``collsafe run`` has reached.

The command puts the folder ``on_path`` on ``PYTHONPATH``, so that every Python process beneath it
runs the ``sitecustomize`` there. Most of those are no ranks, and must pay nothing. So a process is
*dormant* at first: it has loaded only ``startup`` and what that imports, and not even the package
``collsafe`` itself. It *wakes* when it turns out to be a rank.

- ``startup`` waits for the signs of that.
- ``watch`` starts the back ends once the program imports their libraries.
- ``endings`` sees how the program ends, and has the peers told.
- ``options`` reads the command's options, and ``guards`` applies them to trainers and engines.
- ``unwatched`` tells the user if no process has ever been a rank.
"""
