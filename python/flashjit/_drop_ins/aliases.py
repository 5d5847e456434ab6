"""Lets `import flash_attn` and `import flash_attn_interface` find flashjit's modules."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from flashjit._drop_ins.handle import Replacement
from flashjit._errors import InvalidArgument
from flashjit.flash_attn import __version__ as _version_2

_VERSION_2_MODULES = ("", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary")
_MODULES = {
    **{f"flash_attn{name}": f"flashjit.flash_attn{name}" for name in _VERSION_2_MODULES},
    "flash_attn_interface": "flashjit.flash_attn_interface",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "flashjit.flash_attn_interface",
}


class _Distribution(importlib.metadata.Distribution):
    """transformers and diffusers believe in a package only if it seems to be installed."""

    def __init__(self, name: str, version: str, *packages: str) -> None:
        self._texts = {
            "METADATA": f"Name: {name}\nVersion: {version}\nSummary: Provided by flashjit\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1].joinpath(path)


_DISTRIBUTIONS = (
    _Distribution("flash_attn", _version_2, "flash_attn"),
    _Distribution("flash_attn_3", "3.0.0", "flash_attn_3", "flash_attn_interface"),
)


class _Finder(importlib.metadata.DistributionFinder):
    """Also the loader. An alias is a module of its own, with the contents of ours."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in _MODULES:
            return None
        is_package = any(name.startswith(f"{fullname}.") for name in _MODULES)
        return ModuleSpec(fullname, self, origin="flashjit", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if name := _MODULES[module.__name__]:
            ours = vars(importlib.import_module(name))
            vars(module).update(ours | vars(module))

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for each in _DISTRIBUTIONS:
            if wanted is None or wanted.lower().replace("-", "_") == each.name:
                yield each


_FINDER = _Finder()


def _remove() -> None:
    sys.meta_path.remove(_FINDER)
    for name in _MODULES:
        sys.modules.pop(name, None)


def replace_flash_attn() -> Replacement:
    """From now on, importing FlashAttention 2 or 3 gives flashjit's drop-ins, installed or not.

    Call it before importing the libraries that use them. If it is in force already, nothing
    changes, and the result has nothing to remove.
    """
    if _FINDER in sys.meta_path:
        return Replacement()
    if imported := [name for name in _MODULES if sys.modules.get(name) is not None]:
        raise InvalidArgument(
            f"{imported[0]} is imported already, and its users would keep it; call "
            "flashjit.replace_flash_attn() before importing it or the libraries that use it"
        )
    sys.meta_path.insert(0, _FINDER)
    return Replacement(_remove)
