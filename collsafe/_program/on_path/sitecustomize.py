"""What every Python process under ``collsafe run`` imports as it starts.

That may be any Python on the machine, also a very old one, or one that has no collsafe. So this
file keeps to syntax that all of them know, and does nothing of its own in those.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys


def _run_other_sitecustomize():
    """Step out of the way, and import the module that this one hides, if there is one."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own_module)  # The import that is under way expects one.


def _folder_of_collsafe():
    """Where this Python's own collsafe is, if it has one that can start like this."""
    for finder in sys.meta_path:
        spec = finder.find_spec("collsafe", None) if hasattr(finder, "find_spec") else None
        for folder in getattr(spec, "submodule_search_locations", None) or ():
            if os.path.exists(os.path.join(folder, "_program", "startup.py")):
                return folder
    return None


def _start_collsafe():
    folder = _folder_of_collsafe()
    if folder is None:
        return
    # Importing the package takes several times as long as Python's own start. So an empty one
    # stands in for it, while the few modules of a dormant process are imported.
    stand_in = type(sys)("collsafe")
    stand_in.__path__ = [folder]
    sys.modules.setdefault("collsafe", stand_in)
    try:
        from collsafe._program import startup
    finally:
        if sys.modules["collsafe"] is stand_in:
            del sys.modules["collsafe"]
    startup.start()


try:
    _run_other_sitecustomize()
finally:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _start_collsafe()
