"""Running a model as an agent on mini-swe-agent's loop, keeping its tokens and its edits.

Names load on first use, and need the extra `agents`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
