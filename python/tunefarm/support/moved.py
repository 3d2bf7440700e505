"""The former names of modules that have moved. Pickles and version-1 device requests hold them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "errors": "support.errors",
    "execute": "device",
    "execute.cores": "device.cores",
    "execute.request": "protocol.requests",
    "farm.local": "cli.local_farm",
    "kernels.blueprint": "kernels.spec",
    "pool.environment": "pool.stateful",
    "search.network": "models",
    "search.network.loaded": "models.loaded",
    "search.network.results": "models.results",
    "search.network.tuning": "models.tuning",
}


class _FormerNames:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved = _MOVED.get(name.removeprefix("tunefarm.")) if name.startswith("tunefarm.") else None
        return moved and ModuleSpec(name, self, origin=f"tunefarm.{moved}")  # type: ignore[arg-type, return-value]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)


def keep_former_names() -> None:
    sys.meta_path.insert(0, _FormerNames())
