"""How ranks reach each other. ``base`` is the interface; nothing here imports torch outside ``c10d``."""
