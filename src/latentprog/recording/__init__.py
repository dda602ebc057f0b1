"""Model access, chat rendering, the recorder and the store.

Names load on first use, so that reading a store does not import transformers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
