"""This machine's power sensors: a Jetson's INA3221, x86's RAPL, or a Pi 5's PMIC."""

from __future__ import annotations

import re
import shutil
import subprocess
import threading
from pathlib import Path
from time import perf_counter
from typing import Callable, NamedTuple

_TOTAL_RAILS = ("VDD_IN", "POM_5V_IN")
# One is not connected, and on an AGX Orin the other is part of VIN_SYS_5V0.
_SKIPPED_RAILS = ("NC", "VDDQ_VDD2_1V8AO")
_FAULTS = (OSError, ValueError, subprocess.SubprocessError)


class Sensor(NamedTuple):
    """`read` gives watts for each rail or, if there are `wraps`, the joules on counters that start again at those."""

    name: str
    seconds: float  # between readings
    read: Callable[[], list[float]]
    wraps: list[float] | None = None


def find_sensor(root: Path = Path("/sys")) -> Sensor | str:
    """A sensor that can be read, or why there is none."""
    reason = "this machine has no power sensor"
    for find in (_ina3221, _rapl, _pmic):
        try:
            sensor = find(root)
            if sensor and sensor.read():
                return sensor
        except _FAULTS as error:
            reason = f"its power sensor cannot be read ({error})"
    return reason


def _number(path: Path) -> float:
    return float(path.read_text())


def _ina3221(root: Path) -> Sensor | None:
    # For each rail, the files whose product is its power in thousandths: mW on JetPack 4, and later mV and mA.
    rails: dict[str, list[Path]] = {}
    for path in root.glob("bus/i2c/drivers/ina3221x/*/iio:device*/rail_name_[0-2]"):
        rails[path.read_text().strip()] = [path.with_name(f"in_power{path.name[-1]}_input")]
    for path in root.glob("bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label"):
        rails[path.read_text().strip()] = [path.with_name(f"{kind}{path.name[2]}_input") for kind in ("in", "curr")]
    names = [name for name in rails if name in _TOTAL_RAILS] or sorted(set(rails) - set(_SKIPPED_RAILS))

    def watts(first: Path, second: Path | None = None) -> float:
        return _number(first) / 1e3 * (_number(second) / 1e3 if second else 1)

    return Sensor(f"INA3221 ({', '.join(names)})", 0.02, lambda: [watts(*rails[name]) for name in names])


def _rapl(root: Path) -> Sensor | None:
    found = root.glob("class/powercap/intel-rapl/intel-rapl:*/energy_uj")
    zones = {path.with_name("name").read_text().strip(): path for path in sorted(found)}
    zones = {"psys": zones["psys"]} if "psys" in zones else zones  # the platform, which includes the packages
    wraps = [_number(path.with_name("max_energy_range_uj")) / 1e6 for path in zones.values()]
    return Sensor(f"RAPL ({', '.join(zones)})", 0.5, lambda: [_number(path) / 1e6 for path in zones.values()], wraps)


def _pmic(_: Path) -> Sensor | None:
    def read() -> list[float]:
        text = subprocess.run(["vcgencmd", "pmic_read_adc"], capture_output=True, text=True, timeout=5).stdout
        amps, volts = (dict(re.findall(rf"(\w+)_{unit} \w+\(\d+\)=([\d.]+){unit}", text)) for unit in "AV")
        return [float(amps[rail]) * float(volts[rail]) for rail in amps if rail in volts]

    return Sensor("PMIC (its rails, which leave out USB)", 0.1, read) if shutil.which("vcgencmd") else None


class Meter:
    """Adds up the energy used inside a `with` block. `joules` stays `None` if the sensor fails or shows nothing."""

    def __init__(self, sensor: Sensor | None) -> None:
        self.joules: float | None = None
        self._sensor, self._started, self._stopped = sensor, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gcodec meter", daemon=True)

    def __enter__(self) -> Meter:
        self._thread.start()
        self._started.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            if self._sensor:
                self.joules = self._integrate(self._sensor) or None
        except _FAULTS:
            pass
        finally:
            self._started.set()

    def _integrate(self, sensor: Sensor) -> float:
        before, then, total, is_last = sensor.read(), perf_counter(), 0.0, False
        self._started.set()
        while not is_last:
            is_last = self._stopped.wait(sensor.seconds)
            now, after = perf_counter(), sensor.read()
            if sensor.wraps:
                total += sum((new - old) % wrap for new, old, wrap in zip(after, before, sensor.wraps))
            elif not after:
                raise ValueError("the sensor gave no reading")
            else:
                total += (sum(before) + sum(after)) / 2 * (now - then)
            before, then = after, now
        return total
