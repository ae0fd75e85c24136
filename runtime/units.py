"""Quantities as users type them."""

from __future__ import annotations

import re

from gcodec.runtime.errors import GcodecError

_BITS = {"bps": 1, "kbps": 1e3, "Kbps": 1e3, "Mbps": 1e6, "mbps": 1e6, "Gbps": 1e9, "gbps": 1e9}
_BITS.update({"kbit": 1e3, "mbit": 1e6, "gbit": 1e9, "kbit/s": 1e3, "Mbit/s": 1e6, "Gbit/s": 1e9})
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1}
_JOULES = {"uJ": 1e-6, "mJ": 1e-3, "J": 1}


def parse_bandwidth(text: str) -> float:
    """In bits a second."""
    return _quantity(text, _BITS, 1e4, 1e11, "a bandwidth from 10kbps to 100Gbps, such as 10Mbps")


def parse_duration(text: str) -> float:
    return _quantity(text, _SECONDS, 0, 3600, "a time of at most 3600s with its unit, such as 5ms")


def parse_energy(text: str) -> float:
    return _quantity(text, _JOULES, 0, 1e6, "an energy of at most 1000000J with its unit, such as 50mJ")


def _quantity(text: str, units: dict[str, float], least: float, most: float, wanted: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([A-Za-z/]+)\s*", text)
    if not match or match[2] not in units or not least <= float(match[1]) * units[match[2]] <= most:
        raise GcodecError(f"{text!r} is not {wanted}")
    return float(match[1]) * units[match[2]]
