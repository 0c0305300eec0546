"""The protocol over the job's store, the key-value server through which torch's ranks first meet.

Ranks agree through the store and never through a process group, since after a failure the groups
are what is stuck. Nothing here imports torch: the back end supplies a connection
(``client.Connection``) and a view of its collectives (``operations.Operations``).

A *team* is the ranks that a block spans. On each rank, two threads work for a team:

* The *thread of the blocks* is the user's. At a block's exit it casts a *ballot*, and waits for the
  *gate*, a key that is set once all ranks have voted alike. A healthy exit needs nothing more. A
  team on one host votes in a *ballot box* instead, which is in memory that its ranks share.
* The *monitor* does all the rest, since the other thread may be blocked in a collective. It follows
  the *log*, the events that all ranks read in one order. After a failure it takes part in *rounds*:
  each rank files a report, and the last to file posts the conclusion. During a long wait it makes a
  *roll call*, which asks all ranks where they are.

A rank's *ledger* lists the operations that it has issued since the team last found them matched.
After a failure each rank *freezes*: it publishes its ledger, and issues nothing more. Ranks that
are behind then issue *stand-ins*, operations on zeros that release their peers. The values that
stand-ins give the peers are *filler*, and a rank that will receive filler is *exposed*.

The files, from the bottom up:

* Reaching the store: ``sockets``, ``tcpstore``, ``client``, ``guests``, ``access``.
* What is kept in it: ``keys``, ``handshake``, ``event_log``, ``tree``, ``rollcall``, ``leftovers``.
* The monitor: ``monitor`` is the loop. It uses ``lookout``, ``gatekeeper``, ``filer``,
  ``roll_caller`` and ``farewell``.
* The thread of the blocks: ``team`` is the entry point. It uses ``waiter``, ``vote`` (with
  ``host_relay``) or ``box_vote`` (with ``ballot_box``), ``recovery`` and ``strict``.
  ``whole_program`` adds what ``collsafe run`` needs.
* Before there is a process group: ``start_watch``, with its keys in ``start_board``.
"""
