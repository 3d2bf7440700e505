"""The modules beside a workload's file, imported under a package of that workload's own.

Two workloads in one process may each have an `ops.py`, and so may the program that loads them.
"""

import builtins
import io
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import cloudpickle

from tunefarm.support.mistakes import is_the_users

_packages: dict[str, "Helpers"] = {}


class Helpers:
    def __init__(self, identity: str, folders: Sequence[str]) -> None:
        self.package, self._folders = f"tunefarm_helpers_{identity}", list(folders)
        self.builtins = {**vars(builtins), "__import__": self._import}
        if not _packages:
            sys.meta_path.insert(0, _Finder())
        _packages[self.package] = self
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = self._folders
        sys.modules[self.package] = module_from_spec(spec)
        cloudpickle.register_pickle_by_value(sys.modules[self.package])  # No other process can import them.

    def name_of(self, module: str) -> str:
        top = module.partition(".")[0]
        if f"{self.package}.{top}" in sys.modules:
            return f"{self.package}.{module}"
        if top in sys.modules:
            file = getattr(sys.modules[top], "__file__", None)
            if not (file and is_the_users(file)):
                return module
        found = PathFinder.find_spec(top, self._folders)
        # A folder with no __init__.py gives way to an installed package, as it does on sys.path.
        is_own = found and (found.origin or not getattr(PathFinder.find_spec(top), "origin", None))
        return f"{self.package}.{module}" if is_own else module

    def unpickle(self, data: bytes) -> Any:
        name_of = self.name_of

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(name_of(module), name)
                return (lambda imported: found(name_of(imported))) if name == "subimport" else found

        return Unpickler(io.BytesIO(data)).load()

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        own = name if level else self.name_of(name)
        module = builtins.__import__(own, globals, locals, fromlist, level)
        return module if fromlist or own == name else sys.modules[f"{self.package}.{name.partition('.')[0]}"]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _packages else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, str(spec.origin))
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """From the source, since cached bytecode misses an edit that is made within a second."""
        vars(module)["__builtins__"] = _packages[self.name.partition(".")[0]].builtins
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))
