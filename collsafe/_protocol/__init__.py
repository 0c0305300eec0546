"""Every decision that ranks must agree on, as pure functions and values: no torch, no I/O, no clock."""
