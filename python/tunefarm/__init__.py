"""Fast, checked and fault-tolerant measurement for auto-tuning compute kernels.

docs/python.md lists what is public, here, in `tunefarm.pool` and in `tunefarm.metaschedule`.
The names are in __init__.pyi. Each loads on first use, so that importing the package stays cheap.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
