"""What is read from the answers to a roll call."""

from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.messages import Answer, State


def test_a_roll_call_that_finds_all_ranks_gone_has_no_wait_to_tell_of():
    farewells = {rank: Answer(1, rank, "host", State.LEFT, idle=3.0) for rank in range(2)}
    roll = Roll(team=(0, 1), caller=0, answers=farewells, hosts={}, took=0.1)
    assert (roll.idle, roll.late) == (0, [])
