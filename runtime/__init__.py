"""Runs compiled bundles. It needs only NumPy, and Python 3.8 or later."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gcodec.runtime.errors import BundleError, GcodecError, InputError, LinkError, Refusal, Unreachable

__all__ = ["BundleError", "GcodecError", "InputError", "LinkError", "Model", "Output", "Refusal", "Unreachable", "load"]

if TYPE_CHECKING:
    from gcodec.runtime.model import Model, load
    from gcodec.runtime.output import Output
else:

    def __getattr__(name: str) -> Any:
        """Loads NumPy only for those who ask for what needs it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("gcodec.runtime.model"), name)
