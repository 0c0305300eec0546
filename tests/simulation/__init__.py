"""The real state machine, monitor, vote and store client, on a simulated store and clock, in seeded interleavings.

Only the collectives are modelled. Each thread is a real one, but they run one at a time, in the order that the seed
gives, and may change over at every lock, request and wait.
"""
