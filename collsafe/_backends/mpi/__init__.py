"""The back end for MPI, through mpi4py. Nothing in this folder may import torch.

On torch, collsafe sees every collective and can release a blocked peer by matching its operation.
MPI allows neither: a rank that has entered a collective stays there until all have. So ranks vote
*before* each collective of a block, and enter the real call only once all are known to come. A rank
that has failed refuses the vote, and its peers raise instead of entering the call.

Terms:

block
    A ``with`` statement whose outcome several ranks must agree on. Its end is its *exit*.
team
    The ranks that a block spans. Here those are the ranks of one communicator.
thread of the blocks
    The user's thread that enters blocks. On MPI only one thread at a time may be in a block.
guarded communicator
    What ``collsafe.guard(comm)`` returns: the user's communicator, with methods that vote first.
control communicator
    collsafe's private duplicate of one of the user's communicators. It carries votes and letters.
vote
    A non-blocking all-reduce on a control communicator. It passes if all ranks name the same
    *subject*, such as a certain collective or the end of a certain block.
letter
    A point-to-point message on a control communicator, such as the news that a block has failed.
stop
    The letter that says that a block has failed. It gives the block's height, and the number of the
    vote that will be refused on the block's control communicator.
``Unwind``
    The exception that carries a rank to the exit of a block that has failed on another rank.
height
    A number that orders the open blocks alike on all their ranks. A block on more ranks is higher,
    and among blocks on the same ranks the outer one is.
roll call
    One rank asks all the others where they are, to find out why a wait lasts.

Files, from the user's side down:

- ``guarded`` builds guarded communicators from the wrappers in ``collectives``, ``messaging`` and
  ``persistent``. ``wrapping`` has what those share, and ``copies`` sends a message from a copy.
- ``team`` enters and leaves blocks, and gets the ranks in step again after a failure. ``p2p_log``
  takes back the sends and receives of a failed block.
- ``process`` starts the job and its monitor, and ends both. ``exits`` sees the program end.
- ``monitor`` is the thread that reads letters and holds roll calls. ``lookout`` and
  ``unguarded_calls`` tell it what the user's thread is doing, and ``tallies`` counts its calls.
- ``job`` holds the state of this process, and ``control_comm`` that of one communicator.

``_runtime/cpython/module_marks.py`` explains the marks below the imports, such as
``__protected__``.
"""
