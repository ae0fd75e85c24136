"""Runs compiled bundles. It needs only NumPy, and Python 3.8 or later."""

from gcodec.runtime.errors import BundleError, GcodecError, InputError, LinkError
from gcodec.runtime.model import Model, load

__all__ = ["BundleError", "GcodecError", "InputError", "LinkError", "Model", "load"]
