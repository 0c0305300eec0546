/* The vote, the audit, the alarm and catch-up of protocol.md, for three ranks and two blocks with one collective each.
 *
 * Any rank may fail before or after its collective, leave it unawaited, or be interrupted after it has voted. In the
 * first block a reset may hide whether a ballot was counted, and a second alarm may come. Rank 1 votes through rank 0,
 * its host's relay. Ranks and the store never die. With IN_BOX the ranks share a ballot box instead: each casts its own
 * ballot, none is lost, and anyone can read off that the vote has passed. The first block's ledgers may then differ.
 *
 * Each move(before, event, after) is a row of PHASES in collsafe/_protocol/machine.py. A test compares the two.
 * spin checks the assertions, and that every process ends. Each WITHOUT_ flag takes a safeguard away, and must fail.
 */
#define N 3
#define BLOCKS 2
#define all_issued(k) (issued[0] >= k && issued[1] >= k && issued[2] >= k)

/* In rising order, from OPEN. */
mtype = { FAILED, ACKED, DRAFTED, REPORTED, RELEASED, READY, PLANNED, FROZEN, ALARMED, PASSED, AUDITED, AUDITING, OPEN };

/* The store. An event can be posted only by a rank that has heard all before it, so the log is a set. */
#define Audit 1
#define Passed 2
#define Alarm 4
#define Again 8
#define Plan 16
#define Release 32
#define Draft 64
#define Final 128
byte votes[BLOCKS], log[BLOCKS], filed[BLOCKS];
bool objected[BLOCKS], gate[BLOCKS], handed_in[BLOCKS], exposes[BLOCKS];
byte most[BLOCKS];  /* In the plan: the longest of the frozen ledgers. */

/* Each rank. Those from `phase` on are for its current block. */
byte block[N], issued[N];
mtype phase[N] = OPEN;
bool inside[N], voted[N], alarm[N], audit[N], shut[N], heard_again[N], exposed[N];

/* For the checks alone */
bool filler[BLOCKS], raised[BLOCKS];
mtype outcome[BLOCKS];

#define m block[me]
#define logged(event) ((log[m] & event) != 0)
#define frozen (phase[me] >= FROZEN)
#define alarmed (phase[me] >= ALARMED)
#define move(before, event, after) assert(phase[me] == before); phase[me] = after

inline leave(how) {
    assert(outcome[m] == 0 || outcome[m] == how);  /* One outcome. */
    assert(how == FAILED || !raised[m]);           /* No failure is lost. */
    assert(how == FAILED || !filler[m]);
    outcome[m] = how;
    inside[me] = false; voted[me] = false; alarm[me] = false; audit[me] = false; shut[me] = false;
    heard_again[me] = false; exposed[me] = false;
    m++;
    if  /* Once all have left a block, forget it. */
    :: block[0] >= m && block[1] >= m && block[2] >= m ->
        votes[m - 1] = 0; objected[m - 1] = false; log[m - 1] = 0; most[m - 1] = 0; outcome[m - 1] = 0;
        gate[m - 1] = false; handed_in[m - 1] = false; exposes[m - 1] = false;
        filler[m - 1] = false; raised[m - 1] = false
    :: else
    fi
}

inline cast(count) {
#ifdef IN_BOX
    votes[m]++;
    if
    :: gate[m] = votes[m] == N && !objected[m]
    :: m == 0 && votes[m] == N && !objected[m] -> objected[m] = true; audit[me] = true  /* The ledgers differ. */
    fi;
#else
    if
    :: votes[m] = votes[m] + count; opens = votes[m] == N && !objected[m]
    :: m == 0 -> votes[m] = votes[m] + count; audit[me] = true  /* The reply is lost. */
    :: m == 0 -> audit[me] = true                               /* The ballot is. */
    fi;
#endif
    voted[me] = true
}

inline file(conclusion) {
    filed[m]++;
    if
    :: filed[m] == N -> filed[m] = 0; log[m] = log[m] | conclusion
    :: else
    fi
}

proctype thread(byte me) {
    bool opens;
    do
    :: m == BLOCKS -> break
    :: atomic { m < BLOCKS -> inside[me] = true }
        if
        :: goto fail
        :: atomic { frozen -> goto stop }
        :: atomic { !frozen -> assert(issued[me] == m); issued[me]++ }  /* The group is level again. */
        fi;
        if
        :: goto fail
        :: skip  /* Asynchronous, and not waited for. */
        :: skip;
           atomic {
               all_issued(m + 1);
               if
               :: exposed[me] -> goto stop
               :: else -> assert(!filler[m])  /* User code never runs on filler. */
               fi
           }
        fi;
        if
        :: atomic { alarmed -> goto stop }
        :: else
        fi;
        if
#ifdef IN_BOX
        :: atomic { cast(1) }
        :: alarm[me] = true; atomic { alarmed -> goto stop }  /* Ctrl-C, just before its ballot. */
#else
        :: atomic { me == 1 -> handed_in[m] = true; voted[me] = true }
        :: atomic { me == 2 -> cast(1) }
        :: me == 0 ->
            if
            :: atomic { handed_in[m] -> cast(2) }
            :: alarmed
            :: alarm[me] = true  /* Ctrl-C, while it holds its follower's ballot. */
            fi
#endif
        fi;
        if
        :: atomic { opens -> gate[m] = true; opens = false }
        :: atomic { opens -> alarm[me] = true; opens = false }  /* Ctrl-C, before it could open the gate. */
        :: !opens
        :: atomic { !opens -> alarm[me] = true }                /* Ctrl-C, while it waits. */
        fi;
        atomic {
            if
            :: gate[m] && !alarmed -> move(OPEN, GateOpened, PASSED)
            :: phase[me] == PASSED
            :: alarmed -> goto stop
            fi;
            move(PASSED, Left, OPEN);
            leave(PASSED);
            goto next
        }
fail:   atomic { raised[m] = true; alarm[me] = true }
stop:   atomic {
            phase[me] == RELEASED;
            if
            :: issued[me] < most[m] -> issued[me]++; filler[m] = true
            :: else
            fi;
            move(RELEASED, REPORT, REPORTED);
            file(Draft)
        }
        atomic {
            phase[me] == DRAFTED;
            move(DRAFTED, ACK, ACKED);
            file(Final)
        }
        atomic {
            phase[me] == FAILED;
            assert(issued[me] == most[m]);
            issued[me] = m + 1;  /* Positions count afresh. */
            move(FAILED, Left, OPEN);
            leave(FAILED)
        }
next:   skip
    od
}

proctype monitor(byte me) {
    do
    :: m == BLOCKS -> break
    :: atomic {
        m < BLOCKS && (alarm[me] || audit[me]) && phase[me] == OPEN && !shut[me] && !gate[m];
#ifdef WITHOUT_OBJECTION
        shut[me] = true
#else
        if
        :: votes[m] == N && !objected[m] -> gate[m] = true
        :: else -> objected[m] = true; shut[me] = true
        fi
#endif
       }
    :: atomic { audit[me] && !alarm[me] && shut[me] && log[m] == 0 -> log[m] = Audit }
    :: atomic { alarm[me] && shut[me] && log[m] < Passed -> log[m] = log[m] | Alarm; filed[m] = 0 }
    :: atomic { m == 0 && me == 2 && phase[me] == ALARMED && !logged(Again) -> log[m] = log[m] | Again }

    :: atomic { m < BLOCKS && phase[me] == OPEN && logged(Audit) -> shut[me] = true; move(OPEN, Audit, AUDITING) }
    :: atomic {
        phase[me] == AUDITING && voted[me];
        move(AUDITING, AUDIT, AUDITED);
        if
        :: !logged(Alarm) -> file(Passed)
        :: else
        fi
       }
    :: atomic { phase[me] == AUDITED && logged(Passed) -> move(AUDITED, Passed, PASSED) }

    :: atomic { m < BLOCKS && phase[me] == OPEN && logged(Alarm) && !logged(Audit) -> move(OPEN, Alarm, ALARMED) }
    :: atomic { phase[me] == AUDITING && logged(Alarm) -> move(AUDITING, Alarm, ALARMED) }
    :: atomic { phase[me] == AUDITED && logged(Alarm) -> move(AUDITED, Alarm, ALARMED) }
    :: atomic { phase[me] == ALARMED && logged(Again) && !heard_again[me] -> heard_again[me] = true; move(ALARMED, Alarm, ALARMED) }
    :: atomic { phase[me] == FROZEN && logged(Again) && !heard_again[me] -> heard_again[me] = true; move(FROZEN, Alarm, FROZEN) }
    :: atomic {
        phase[me] == ALARMED && inside[me];
        most[m] = (issued[me] > most[m] -> issued[me] : most[m]);
        move(ALARMED, FREEZE, FROZEN);
        file(Plan);
        exposes[m] = logged(Plan) && most[m] > m && !all_issued(m + 1)
       }
    :: atomic {
        phase[me] == FROZEN && logged(Plan) && heard_again[me] == logged(Again);
        move(FROZEN, Plan, PLANNED);
#ifndef WITHOUT_READY
        exposed[me] = exposes[m] && issued[me] == m + 1;
#endif
        if
        :: !exposes[m] -> move(PLANNED, Release, RELEASED)
        :: else
        fi
       }
    :: atomic { phase[me] == PLANNED -> move(PLANNED, READY, READY); file(Release) }
    :: atomic { phase[me] == READY && logged(Release) -> move(READY, Release, RELEASED) }
    :: atomic { phase[me] == REPORTED && logged(Draft) -> move(REPORTED, Draft, DRAFTED) }
    :: atomic { phase[me] == ACKED && logged(Final) -> move(ACKED, Final, FAILED) }
    od
}

init {
    assert(OPEN < ALARMED && ALARMED < FROZEN);
    atomic { run thread(0); run thread(1); run thread(2); run monitor(0); run monitor(1); run monitor(2) }
}
