"""Keeps the import paths of earlier releases alive, without importing anything until a program asks for one."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class OldPaths(MetaPathFinder):
    """`moved` gives a module's new path. `lost_names` gives the modules that have the names which one has lost."""

    def __init__(self, moved: dict[str, str], lost_names: dict[str, tuple[str, ...]]) -> None:
        self.moved, self.lost_names = moved, lost_names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.moved:
            return ModuleSpec(name, _Alias(self.moved[name]))
        if name not in self.lost_names or (spec := PathFinder.find_spec(name, path)) is None or not spec.origin:
            return None
        spec.loader = _Forwarding(name, spec.origin, self.lost_names[name])
        return spec


class _Alias(Loader):
    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.target)


class _Forwarding(SourceFileLoader):
    def __init__(self, name: str, path: str, others: tuple[str, ...]) -> None:
        super().__init__(name, path)
        self.others = others

    def exec_module(self, module: ModuleType) -> None:
        def look_elsewhere(name: str) -> Any:
            if name == "__all__":  # For `from module import *`.
                sources = [module, *map(import_module, self.others)]
                return sorted({x for source in sources for x in vars(source) if not x.startswith("_")})
            if not name.startswith("_") and not _is_submodule(module, name):
                for other in map(import_module, self.others):
                    if name in vars(other):
                        return vars(other)[name]
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        super().exec_module(module)
        vars(module)["__getattr__"] = look_elsewhere


def _is_submodule(package: ModuleType, name: str) -> bool:
    """`from package import name` asks for the attribute first."""
    return "__path__" in vars(package) and PathFinder.find_spec(name, package.__path__) is not None
