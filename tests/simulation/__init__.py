"""The real state machine, monitor, vote and store client, on a simulated store and clock.

Each thread is a real one, but they run one at a time, and may change over at every lock, request
and wait. A seed gives the order, so any interleaving that fails can be run again.

* ``scheduler`` has the threads and the clock.
* ``network`` has the store, the relay of each host, and the ballot box.
* ``program`` has the statements that the ranks run.
* ``world`` has the ranks, and a model of their collectives.
* ``processes`` lets all threads of a rank be halted at once, and replies be late.
* ``respawning`` has a job whose lost ranks are replaced, with its supervisors.
* ``planting`` puts a fault into the real code.
"""
