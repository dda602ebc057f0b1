"""From reading to acting: live monitoring, steering, ablation, patching, and experiments on them.

Names load on first use. Only `steering_experiment` needs the extra `agents`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
