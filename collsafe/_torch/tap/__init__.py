"""The tap, where collsafe sees each operation between ranks as it is issued.

One operation takes this way through the folder:

1. ``tap.py`` catches it in torch's dispatcher, and finds its route (``routes.py``). ``calls.py``
   reads the arguments in full only if no call has had the like before.
2. ``traffic.py`` decides which teams it belongs to and whether it may be issued, and enters it in
   their ledgers. ``records.py`` holds that state, and ``origins.py`` reads the stack.
3. Until it is known to have finished, it is *open*. ``open_ops.py`` holds it if it runs on the
   host, and ``backlog.py`` if it is *queued* on a device's stream.
4. Meanwhile a monitor may ask ``waits.py`` whether the thread is waiting for it.

The other files deal with special cases. These terms are used throughout:

team
    The ranks that a block spans.
channel
    A sequence in which the n-th operation of one rank meets the n-th of the others.
ledger
    A rank's operations on each channel, since its team last found them matched.
message
    A send or a receive, as opposed to a collective.
stand-in, filler
    After a failure, a rank issues operations on zeros that match those which its peers wait in.
    Those are stand-ins, and the values that the peers get from them are filler.
exposed
    Said of a rank that filler will reach. It must raise before the user's code can read the filler.
level
    Said of a channel, or of its ranks, when all of them have issued the same number of operations.

This is the hottest path in collsafe. Some functions here are long because each further call would
be paid for by every collective. ``tests/multiproc/test_collective_cost.py`` counts those calls.
"""
