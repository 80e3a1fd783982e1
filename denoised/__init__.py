"""Pictures from trained diffusion models: a web service, and `load` for notebooks and scripts."""

import importlib
from typing import TYPE_CHECKING, Any

from denoised.errors import UserError

if TYPE_CHECKING:
    from denoised.library import Model, Withheld, load

__all__ = ["Model", "UserError", "Withheld", "load"]


def __getattr__(name: str) -> Any:
    """The library needs torch, which takes seconds to import, and which the API's image lacks."""
    if name in __all__:
        return getattr(importlib.import_module("denoised.library"), name)
    raise AttributeError(f"module 'denoised' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
