"""Run a failed step again, in a way that needs less memory and gives the same gradient.

There are two ways. The *whole* batch can run with its activations on the host, which is exact for
every loss. Or it can run in *pieces*, which is exact only if the loss is a mean or a sum over rows
that do not affect each other. So pieces are checked first, by runs that end before the update.

A NaN, an Inf or a spike is another matter. The run that had it is repeated once, just as it was.
That *rerun* tells a passing fault, such as one of the hardware, from bad data.

- ``runs`` says what one run of the step is, and how it can end.
- ``tries`` decides on the order of the runs, and gives a block for each.
- ``check`` decides which runs a check takes, and what follows from them.
- ``runner`` carries one run out, inside its block.
- ``splitting`` is ``attempt.split``, for a loop of the user's own.
- ``advice`` tells the user when most steps need a retry.
- ``contributions`` notes what a rank puts into its collectives, so that two runs can be compared.
- ``transients`` records a fault that a rerun did not bring back, and finds the rank that it was on.
"""
