"""What a wait means: a slow rank, a lost one, a deadlock or a stall.

Like its parent, this package does no I/O. The time is an argument, so a simulation can be the
clock.

A monitor takes a *look* at its rank's thread several times a second. When a wait has lasted, it
holds a *roll call*: every rank's monitor answers where its thread is. The answers form a ``Roll``,
which may prove that the wait can never end. A rank that exits leaves a last answer, its *farewell*.
A rank is *late* if the others are waiting for it, and *silent* if it gave no answer.

Following a wait        ``looks``
When to ask and warn    ``timeouts`` (on a store), ``nudges`` (on MPI), ``offline`` (with nobody to
                        ask), ``comparisons`` (under ``collsafe run``)
Reading the answers     ``roll``, and ``roll_calls`` (on a store) or ``mpi_roll_calls``
The single findings     ``lost_ranks``, ``mismatches``, ``deadlock`` with ``wait_graph``, ``stalls``
Their deeper causes     ``group_calls``, ``unused``
Before there is a team  ``starts``
"""
