/* The vote, the alarm and catch-up of protocol.md, for three ranks and two blocks with one collective each.
 *
 * Any rank may fail before or after its collective, leave it unawaited, or be interrupted after it has voted.
 * Rank 1 votes through rank 0, its host's hub. Account and consent are one round here. Ranks and the store never die.
 * spin checks the assertions, and that every process ends. Each WITHOUT_ flag takes a safeguard away, and must fail.
 */
#define N 3
#define BLOCKS 2
#define ALARM 1
#define PLAN 2
#define RELEASE 3
#define FINAL 4
#define PASSED 1
#define FAILED 2
#define all_issued(k) (issued[0] >= k && issued[1] >= k && issued[2] >= k)

/* The store */
byte votes[BLOCKS], objections[BLOCKS], log[BLOCKS], filed[BLOCKS];
bool gate[BLOCKS], handed_in[BLOCKS];
byte most[BLOCKS];  /* In the plan: the longest of the frozen ledgers. */

/* Each rank. Those from `heard` on are for its current block. */
byte block[N], issued[N];
bool inside[N];
byte heard[N], reported[N];
bool wanted[N], objected[N], shut[N], exposed[N], caught_up[N];

/* For the checks alone */
bool filler[BLOCKS], raised[BLOCKS];
byte outcome[BLOCKS];

#define m block[me]
#define frozen (reported[me] >= ALARM)

inline leave(how) {
    assert(outcome[m] == 0 || outcome[m] == how);  /* One outcome. */
    assert(how == FAILED || !raised[m]);           /* No failure is lost. */
    assert(how == FAILED || !filler[m]);
    outcome[m] = how;
    heard[me] = 0; reported[me] = 0; inside[me] = false;
    wanted[me] = false; objected[me] = false; shut[me] = false; exposed[me] = false; caught_up[me] = false;
    m++;
    if  /* Once all have left a block, forget it. */
    :: block[0] >= m && block[1] >= m && block[2] >= m ->
        votes[m - 1] = 0; objections[m - 1] = 0; log[m - 1] = 0; most[m - 1] = 0; outcome[m - 1] = 0;
        gate[m - 1] = false; handed_in[m - 1] = false; filler[m - 1] = false; raised[m - 1] = false
    :: else
    fi
}

inline cast(count) {
    votes[m] = votes[m] + count;
    opens = votes[m] == N && objections[m] == 0
}

inline file() {
    reported[me]++;
    filed[m]++;
    if
    :: filed[m] == N -> filed[m] = 0; log[m]++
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
        :: atomic { heard[me] -> goto stop }
        :: else
        fi;
        if
        :: me == 1 -> handed_in[m] = true
        :: me == 2 -> atomic { cast(1) }
        :: me == 0 ->
            if
            :: atomic { handed_in[m] -> cast(2) }
            :: shut[me] || wanted[me]
            :: wanted[me] = true  /* Ctrl-C, while it holds its follower's ballot. */
            fi
        fi;
        if
        :: atomic { opens -> gate[m] = true; opens = false }
        :: atomic { opens -> wanted[me] = true; opens = false }  /* Ctrl-C, before it could open the gate. */
        :: !opens
        :: !opens -> wanted[me] = true  /* Ctrl-C, while it waits. */
        fi;
        if
        :: atomic { gate[m] && !heard[me] -> leave(PASSED); goto next }
        :: heard[me] -> goto stop
        fi;
fail:   atomic { raised[m] = true; wanted[me] = true }
stop:   atomic {
            heard[me] >= RELEASE;
            if
            :: issued[me] < most[m] -> issued[me]++; filler[m] = true
            :: else
            fi;
            caught_up[me] = true
        }
        atomic {
            heard[me] == FINAL;
            assert(issued[me] == most[m]);
            issued[me] = m + 1;  /* Positions count afresh. */
            leave(FAILED)
        }
next:   skip
    od
}

proctype monitor(byte me) {
    do
    :: m == BLOCKS -> break
    :: atomic { m < BLOCKS && heard[me] < log[m] -> heard[me]++; shut[me] = true }
#ifdef WITHOUT_OBJECTION
    :: atomic { wanted[me] && !shut[me] -> shut[me] = true }
#else
    :: atomic {
           wanted[me] && !shut[me] && !objected[me];
           objected[me] = true;
           objections[m]++;
           if
           :: votes[m] < N -> shut[me] = true
           :: votes[m] == N && objections[m] == 1 -> gate[m] = true
           :: else
           fi
       }
#endif
    :: atomic { wanted[me] && shut[me] && log[m] == 0 -> log[m] = ALARM }
    :: atomic {
           heard[me] == ALARM && reported[me] == 0 && inside[me];
           most[m] = (issued[me] > most[m] -> issued[me] : most[m]);
           file()
       }
    :: atomic {
           heard[me] == PLAN && reported[me] == 1;
#ifndef WITHOUT_READY
           exposed[me] = issued[me] == m + 1 && !all_issued(m + 1);
#endif
           file()
       }
    :: atomic { heard[me] == RELEASE && reported[me] == 2 && caught_up[me] -> file() }
    od
}

init {
    atomic { run thread(0); run thread(1); run thread(2); run monitor(0); run monitor(1); run monitor(2) }
}
