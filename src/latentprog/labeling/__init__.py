"""Tasks, sandboxes and snapshots, and the evaluation of program versions.

Names load on first use: defining a task needs no extra, and running one needs `agents`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
