"""The errors that gcodec reports to its users. Each message names the place and the fix."""

from __future__ import annotations

CLOSED = "the model is closed; load it again"


def printable(text: str) -> str:
    """Someone else's text, with anything that a terminal would act on written as an escape."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class GcodecError(Exception):
    """A fault in what gcodec was given, rather than in gcodec."""

    # Where one stands for a stream's result: its input's position, and how many were skipped just before that.
    index: int | None = None
    skipped = 0


class BundleError(GcodecError):
    """A bundle that is missing, damaged, or built for another machine."""


class InputError(GcodecError, ValueError):
    """A sample or payload that the model cannot take."""


class LinkError(GcodecError):
    """The edge could not be reached, or refused the request."""


class Unreachable(LinkError):
    """The link is lost, or the edge is late or busy. Trying later may work."""


class Refusal(LinkError):
    """The edge answered, and will not do the work: the credentials, plan or protocol do not fit."""


class GpuError(GcodecError):
    """The GPU or its driver failed. After some failures, only a new process can use it again."""
