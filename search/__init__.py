"""Makes and judges architectures. Only this package needs torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcodec.search.importing.pyg import from_pyg

__all__ = ["from_pyg"]


def __getattr__(name: str) -> Any:
    """Loads torch only for those who ask for what needs it."""
    if name != "from_pyg":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gcodec.search.importing.pyg import from_pyg

    return from_pyg
