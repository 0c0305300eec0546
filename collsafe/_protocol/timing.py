"""Every duration that collsafe chooses, in seconds.

``ORDER``, at the end, says which must be shorter than which, and why. A test checks it.

Read a duration as ``timing.NAME`` and do not import the name, so that a benchmark can stretch it.
A *look* is one turn of a monitor, in which it checks what its rank's thread is doing.
"""

# Defaults of the settings
TIMEOUT = 1800.0
"""How long ranks wait while none of them makes progress."""
WARN_AFTER = 60.0
"""How long ranks wait before the first log line."""
GRACE = 10.0
"""How long a process may take to end, or a device may stand still after a failure."""

# Pauses between two looks
TICK = 0.2
"""The longest that any thread waits before it looks around."""
POLL = 0.02
"""The pause while the answers to a roll call come in."""
SOON = 0.001
"""The pause while a report is nearly ready, or a device is being asked."""
JOIN_POLL = 0.05
"""The pause while ranks wait for each other to join a team or an election."""
THREAD_POLL = 0.005
"""The pause while a recovery waits for the user's other threads."""
LONGEST_GAP = 2.0
"""A longer gap between two looks means that the job was suspended. Only this much of it counts."""

# Telling where a thread waits
HELD_AFTER = 0.4
"""How long a call into C may last, before the monitor asks whether it waits for the device."""
EXPOSED_HELD_AFTER = 0.01
"""Replaces ``HELD_AFTER`` for a thread that filler is about to reach."""
OTHER_STREAM = 5.0
"""How long the host must wait for its device, to show that it waits for some other stream."""
BUSY_MARGIN = 0.5
"""How long after its timeout a busy rank logs its stack.

The margin is there so that, if a peer waits for the rank, the timeout's error usually comes first.
"""
WORKER_WAIT = 0.25
"""How long a loader's workers may take to tell their stacks."""
WORKER_DEATH_WAIT = 1.0
"""How long a loader's worker may take to end, once its connection has closed."""
UNUSED_WAIT = 0.4
"""How long the search for parameters without a gradient may take."""
START_POLL = 0.5
"""The pause while a rank has yet to get through ``init_process_group``."""

# Roll calls
FIRST_CALL = 1.0
"""A rank that has waited this long asks where the others are."""
COVERED = 0.7
"""A rank needs no roll call of its own if a peer's comes at least this long into its wait."""
PROOF_MARGIN = 0.25
"""A wait counts towards a deadlock if it began this long before the call went out."""
ANSWER_WAIT = 0.75
"""How long a caller waits for the answers. A large team is given more."""
CALL_INTERVAL = 2.0
"""The time between two calls during one long wait. A large team is given more."""
CALL_RETRY = 0.3
"""The shortest time between two calls by a rank whose wait is overdue or broken."""
INQUIRY_WAIT = 2.25
"""How long a watchdog waits for a roll call to begin."""
BROKEN_FOR = 3.0
"""How long to look for a better explanation, before a broken connection ends the job."""
PROBE_INTERVAL = 2.0
"""With nobody to ask: the time between two tests of the connections to missing ranks."""
GROUP_TIMEOUT_MARGIN = 3.0
"""collsafe ends the job at least this long before a group's own timeout would end the process."""

# Recovery
ISSUE_WAIT = 0.25
"""How long the freeze waits for an operation that is being issued, and may yet be refused."""
LEEWAY = 1.0
"""How long a thread that filler will reach may run on, before it is interrupted anywhere."""
WITHDRAWAL_WAIT = 0.5
"""In strict mode: how long a claim that differs may take to be withdrawn."""
STREAM_WAIT = 0.05
"""How long a stream may take to show that it is free, before another is tried as well."""
READ_WAIT = 1.0
"""How long a read of a device that stands at a collective may hang, before it is given up."""
OTHER_THREAD_WAIT = 2.0
"""How long another thread may take to come to its first collective, and then to get through it."""
FORGET_SEND_AFTER = 10.0
"""How long a send or receive that nobody awaits is followed, once no ledger holds it."""

# The journal
TOTALS_INTERVAL = 900.0
"""How often the journal gets a rank's totals, in case it is killed."""

# The status
STATUS_INTERVAL = 10.0
"""How often a rank writes its note unasked."""
STATUS_LEASE = 60.0
"""A rank that has not written for this long counts as dead, where nothing better can be known."""
STATUS_WAIT = 1.0
"""How long ``collsafe status`` waits for the ranks' answers."""
STATUS_STACKS_WAIT = 2.5
"""Replaces ``STATUS_WAIT`` when the stacks are asked for."""
STATUS_PATIENCE = 8.0
"""How long ``collsafe status`` waits for a file system that is slow, or hangs."""
STUCK_AFTER = 10.0
"""The least time without progress after which a job is called stuck."""
WATCH_INTERVAL = 2.0
"""The time between two questions of ``collsafe status --watch``."""

# The store
RELAY_WAIT = 1.0
"""After this long a rank asks the store itself, in case its host's relay was stopped."""
CONNECT_WAIT = 60.0
"""How long one attempt to connect may take."""
MEND_WAIT = 5.0
"""How long a store may take to answer on a new connection, after it has dropped the old one."""
PROBE_WAIT = 10.0
"""How long the first requests to a store may take, while many ranks may be connecting."""
REPLY_WAIT = 2.0
"""How long a request on a brief connection may take."""
KEEPALIVE = 60
"""How long a connection may be idle before TCP tests it. The socket option needs an integer."""
LEASE = 60.0
"""The store's host waits this long at exit for a sign of life from ranks that still use it."""
RENEW_LEASE = 5.0
"""How often the ranks that still use the store give its host a sign of life."""

# Replacing a rank
THREAD_END_WAIT = 0.5
"""How long a thread that has been joined may still be listed, and so seem to prevent a fork."""
BROADCAST_WAIT = 0.05
"""How long a signal for all processes of a job may take from a supervisor to its aide."""
EVICTION_POLL = 0.5
"""How often a supervisor asks whether its peers have found its worker stuck."""
WORD_WAIT = 20.0
"""How long a paused job waits for a supervisor to report a death, which may follow a core dump."""
PAUSED_OUTCOME_WAIT = 20.0
"""Replaces ``OUTCOME_WAIT`` if the job only pauses. It can go on only if no vote was split."""
ASYNC_WAIT = 3.0
"""How long a collective with ``async_op`` is awaited, so that it could be repeated."""
NEWCOMER_WAIT = 120.0
"""The least time that ranks wait for a newcomer, beyond twice what their own start has taken."""

# Ending
ANNOUNCE_WAIT = 3.0
"""How long a rank tries to end the job through the log, before it ends its own part."""
OUTCOME_WAIT = 0.5
"""Once the job has ended: how long a rank at an exit waits to learn whether that has passed."""
HEARD_WAIT = 0.3
"""How long an abort waits until all ranks know why it comes."""
ABORT_HOLD = 6.0
"""How long Gloo's abort of a process is held up. It is the number of SIGABRT, and so no choice."""
ABORT_WAIT = 2.0
"""How long aborting the process groups may take."""
COMPARISON_WAIT = 10.0
"""Under ``collsafe run``: how long a leaving rank waits for its operations to be compared."""
LATE_JOIN = 1.0
"""How long a rank waits for its team to form, as ``collsafe run`` starts or to say farewell."""
LINGER = 3.0
"""How long a rank waits at exit, after a failure, so that the others can report."""
LAST_WORDS = 5.0
"""How long SIGTERM is put off after a failure, so that the error gets printed."""
LEAST_SAVE = 30.0
"""How long a rescue's save may take, however short the timeout is. torchrun allows no more."""
RECENT_FAILURE = 60.0
"""A rank lingers only if it exits within this long of a failure."""
HOST_WAIT = 2.0
"""How long the store's host waits at exit, until the others have finished with the store."""
FAREWELL_WAIT = 5.5
"""How long a monitor that was stopped may take to leave its farewell in the store."""
LAST_STEP_WAIT = 6.0
"""How long each of the last steps of a process may take, such as its farewells."""
FLUSH_WAIT = 1.0
"""How long a write that may hang is waited for: output, the journal, or ``on_incident``."""
KEEP_WAIT = 5.0
"""How long a failed step waits for its batches to be read from the device and written."""
LAST_KEEP_WAIT = 30.0
"""The same before an error is raised, after which the process may end in mid-write."""
THREAD_JOIN_WAIT = 10.0
"""How long one of collsafe's threads may take to stop."""

# MPI, where nothing wakes a thread
MPI_TICK = 0.05
"""The monitor's pause between two looks."""
MPI_POLL = 0.002
"""The monitor's pause while a roll call is under way, or the process is exiting."""
MPI_SPIN = 0.05
"""How long a wait keeps its core, before it naps."""
MPI_NAP = 0.0005
"""The length of each nap."""
MPI_CLOSER_LOOK = 0.5
"""How long a thread must stand still, before its stack is searched for an unguarded call."""
MPI_FIRST_CALL = 0.75
"""A rank that has waited this long asks for a roll call."""
MPI_LONGEST_PAUSE = 10.0
"""The longest time between two roll calls during one wait."""
MPI_ANSWER_WAIT = 2.0
"""How long a caller waits for the answers."""
MPI_VOTE_SETTLED = 0.5
"""A wait for a vote counts towards a deadlock if it began this long before the call went out."""
MPI_SETTLED = 2.0
"""Like ``MPI_VOTE_SETTLED``, for any other wait.

A wait that has lasted this long is no longer put down to a message that is still on its way.
"""

# Each row holds a duration, one that must be longer, and the reason.
ORDER = (
    (TICK, LONGEST_GAP, "or time that a monitor has seen pass would not count"),
    (TICK, ANSWER_WAIT, "or a monitor that is merely between two looks would pass for silent"),
    (TICK + WORKER_WAIT, ANSWER_WAIT, "or a rank with a silent worker would pass for silent too"),
    (TICK + UNUSED_WAIT, ANSWER_WAIT, "or a rank that searches would pass for silent"),
    (
        CALL_INTERVAL + 2 * ANSWER_WAIT,
        ABORT_HOLD,
        "or a rank that Gloo aborts would be gone before it had been asked",
    ),
    (HELD_AFTER, FIRST_CALL, "so that the first call knows of a wait for a device"),
    (PROOF_MARGIN, COVERED, "or a call that serves for a wait could prove nothing about it"),
    (COVERED, FIRST_CALL, "so that ranks which began to wait together share one call"),
    (ANSWER_WAIT, CALL_INTERVAL, "so that calls do not overlap"),
    (
        ANSWER_WAIT + CALL_RETRY,
        BROKEN_FOR,
        "so that a lost rank is named before its peer's error is blamed",
    ),
    (
        ANSWER_WAIT + ABORT_WAIT,
        GROUP_TIMEOUT_MARGIN,
        "or the back end would end the process with no word of why",
    ),
    (ANSWER_WAIT + TICK, INQUIRY_WAIT, "since a call that is under way must end first"),
    (
        CALL_INTERVAL + 2 * ANSWER_WAIT,
        COMPARISON_WAIT,
        "since a first caller may leave, and a finding takes two calls",
    ),
    (ISSUE_WAIT, FIRST_CALL, "so that the freeze is not taken for a stall"),
    (HEARD_WAIT + ABORT_WAIT, GRACE, "or a rank would be ended before the abort had released it"),
    (LINGER + HOST_WAIT, FAREWELL_WAIT, "since a farewell may hold both"),
    (FAREWELL_WAIT, LAST_STEP_WAIT, "or a process that is ended would not finish its farewell"),
    (8 * STREAM_WAIT, READ_WAIT, "so that each of a device's usual queues is tried"),
    (3 * TICK, STATUS_WAIT, "since an ask may take three ticks to reach a rank on another host"),
    (WORKER_WAIT + 4 * TICK, STATUS_STACKS_WAIT, "or a silent worker would hide all stacks"),
    (STATUS_STACKS_WAIT, STATUS_PATIENCE, "or a sound file system would seem to hang"),
    (3 * STATUS_INTERVAL, STATUS_LEASE, "or one slow write would make a rank pass for dead"),
    (EVICTION_POLL + REPLY_WAIT, WORD_WAIT, "or a stuck rank would be given up before its end"),
    (RENEW_LEASE, LEASE, "or a rank that lives would lose its store"),
    (MPI_VOTE_SETTLED, MPI_FIRST_CALL, "so that the first call can prove a deadlock"),
    (MPI_SETTLED, GRACE, "so that a rank which nothing can release consents to the abort in time"),
)
