/* The membership of protocol.md, for three ranks and a loop of one step. BUDGET is how many may be replaced.
 *
 * Any process may be killed at any point, twice in all, and its supervisor reports that at any later time. A
 * process may also end on purpose, and rank 0 may refuse. A step and a meeting are each one vote, of which protocol.pml
 * has the details. The store and the supervisors never die, and an eviction is a kill like any other.
 *
 * Each move(before, change, after) is a row of PRESENCES in collsafe/_protocol/membership.py. A test compares the two.
 * spin checks the assertions, and that every process ends. Each WITHOUT_ flag takes a safeguard away, and must fail.
 */
#define N 3
#define STEPS 1
#define DEATHS 2
#ifndef BUDGET
#define BUDGET 2
#endif
#define NONE 255

mtype = { MEMBER, PAUSED, BEHIND, CLOSED, RUNS, PAUSES, FAILS };

/* The log of departures: how many it has, and the refusal that ends it. */
byte length;
bool refused, is_over_budget;
byte refusers_meeting = NONE;  /* The last that it has finished. NONE for a supervisor. */

/* The job of each generation. Once a vote is shut, a Fatal follows in that job's log of events. */
byte passed[BUDGET + 1], votes[BUDGET + 1];
bool shut[BUDGET + 1];
byte standing[BUDGET + 1] = NONE;  /* The mark that the survivors bring to the meeting. */

bool gone[N];

/* For the checks alone */
byte deaths;
bool is_excused;  /* Whether the loop may stay unfinished. */
byte last_mark = NONE, last_generation = NONE;

#define g generation
#define move(before, change, after) assert(presence == before); presence = after
#define has_met (met_in == g)
#ifdef WITHOUT_SUPERVISORS_REFUSAL
#define is_hopeless (refusers_meeting < g)
#else
#define is_hopeless (refusers_meeting < g || refusers_meeting == NONE && !has_met)
#endif

inline refuse() {
    if
    :: !refused -> refused = true; refusers_meeting = met_in
    :: else
    fi
}

inline end_job() {
    if
    :: presence == MEMBER && heard < BUDGET -> move(MEMBER, PAUSE, PAUSED); job = PAUSES
    :: presence == BEHIND -> move(BEHIND, PAUSE, BEHIND); job = PAUSES
    :: else -> job = FAILS; refuse()
    fi
}

inline forget() {
    presence = MEMBER; job = PAUSES; g = 0; met_in = 0; heard = 0; exit = 0; voted = false; mark = NONE
}

proctype rank(byte me) {
    mtype presence = MEMBER, job = RUNS;
    byte generation, met_in, heard, exit, mark;
    bool voted;

live:
    do
    /* The thread of the blocks */
    :: d_step {
        job == RUNS && !voted && mark != STEPS;
        if
        :: !has_met && mark != NONE -> assert(standing[g] == NONE || standing[g] == mark); standing[g] = mark
        :: else
        fi;
        voted = true;
        votes[g]++;
        if
        :: votes[g] == N && !shut[g] -> votes[g] = 0; passed[g]++
        :: else
        fi
       }
    :: d_step {
        voted && passed[g] > exit;
        voted = false;
        exit++;
        if
        :: has_met -> mark++
        :: else -> mark = standing[g]; met_in = g
        fi
       }
#ifdef WITHOUT_OUTCOME
    :: d_step { voted && job != RUNS -> voted = false }
#else
    :: d_step { voted && job != RUNS && shut[g] && passed[g] == exit -> voted = false }
#endif
    :: d_step {
        job == PAUSES && !voted && mark != STEPS && presence == BEHIND && heard > g;
        move(BEHIND, MOVE_ON, MEMBER);
        g = heard; job = RUNS; exit = 0
       }
    :: d_step { me == 0 && !voted && !refused && mark != STEPS -> is_excused = true; refuse() }
    :: atomic {
        mark == STEPS || !voted && job != RUNS && presence == CLOSED;
        refuse();
        if
        :: mark != NONE ->
            assert(mark == STEPS || is_excused);                 /* Nothing else ends a run. */
            assert(last_mark == NONE || last_mark == mark);      /* All end alike. */
            last_mark = mark
        :: else
        fi;
        if
        :: mark == STEPS -> assert(last_generation == NONE || last_generation == g); last_generation = g
        :: else
        fi;
        gone[me] = true; forget(); goto done
       }

    /* The monitor. It objects once the job has ended, hears a Fatal, and finds a closed connection. */
    :: d_step { job != RUNS && voted && passed[g] == exit && !shut[g] -> shut[g] = true }
    :: d_step { job == RUNS && shut[g] && passed[g] == exit -> end_job() }
    :: d_step { job == RUNS && has_met && (gone[0] || gone[1] || gone[2]) -> end_job() }

    /* The thread that reads the log of departures */
    :: d_step {
        heard < length;
        heard++;
        if
        :: presence == MEMBER -> move(MEMBER, DEPARTURE, BEHIND)
        :: presence == PAUSED -> move(PAUSED, DEPARTURE, BEHIND)
        :: else -> move(BEHIND, DEPARTURE, BEHIND)
        fi
       }
    :: d_step {
        heard == length && refused && presence != CLOSED;
        if
        :: presence == MEMBER -> move(MEMBER, REFUSAL, CLOSED)
        :: presence == PAUSED -> move(PAUSED, REFUSAL, CLOSED)
        :: else -> move(BEHIND, REFUSAL, CLOSED)
        fi
       }
    :: d_step { job == RUNS && (heard > g || presence == CLOSED && (is_over_budget || is_hopeless)) -> end_job() }

    :: atomic { deaths < DEATHS -> deaths++; is_excused = is_excused || deaths > BUDGET; gone[me] = true; forget(); break }
    od;

    /* The supervisor */
    atomic {
        if
        :: refused
        :: !refused -> refused = true; is_excused = true  /* The worker has ended on purpose. */
        :: !refused && length == BUDGET -> refused = true; is_over_budget = true
        :: !refused && length < BUDGET -> g = length; length++; gone[me] = false; goto live
        fi
    }
done:
    skip
}

init {
    atomic { run rank(0); run rank(1); run rank(2) }
}
