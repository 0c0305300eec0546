"""A program that knows nothing of collsafe, in a process that ``collsafe run`` has reached.

``watch`` starts the back ends once the program imports their libraries, and tells them of its end.
"""
