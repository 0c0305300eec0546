"""What a spike is, and what a loop remembers in order to see one. Nothing here imports torch.

A *history* is the recent values of one name, such as the loss. A *spike* is a value far above them.
A *rise* is a run of spikes, after which the higher values are the new normal.

- ``history.py``: the rule that tells a spike from a sound value.
- ``memory.py``: all histories of one loop, and the count that tells a rise from a lone spike.
- ``watches.py``: the memories of ``check_spike``, and what a block's failure does to them.
"""
