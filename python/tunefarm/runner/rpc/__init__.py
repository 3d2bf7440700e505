"""Timing on a farm's devices."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"runner": ["RPCRunner"]})
