"""Runs compiled bundles. It needs only NumPy, and Python 3.8 or later."""

from gcodec.runtime.errors import BundleError, GcodecError, InputError, LinkError, Refusal, Unreachable
from gcodec.runtime.model import Model, load
from gcodec.runtime.output import Output

__all__ = ["BundleError", "GcodecError", "InputError", "LinkError", "Model", "Output", "Refusal", "Unreachable", "load"]
