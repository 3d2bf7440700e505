"""Plug-ins for TVM's own tuning loop. Each loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from tunefarm.tvm_api.values import import_as_user_would

if TYPE_CHECKING:
    from tunefarm.metaschedule.builder import Builder
    from tunefarm.metaschedule.cost_model import CostModel
    from tunefarm.metaschedule.database import Database
    from tunefarm.metaschedule.runner import Runner
    from tunefarm.metaschedule.stock_builder import LocalBuilder
    from tunefarm.metaschedule.stock_runners import LocalRunner, RPCRunner

__all__ = ["Builder", "CostModel", "Database", "LocalBuilder", "LocalRunner", "RPCRunner", "Runner"]
_HOMES = {
    "Builder": "builder",
    "CostModel": "cost_model",
    "Database": "database",
    "Runner": "runner",
    "LocalBuilder": "stock_builder",
    "LocalRunner": "stock_runners",
    "RPCRunner": "stock_runners",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_as_user_would()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
