"""`bench`: its report, its emulated link, and the power sensors."""

import itertools
import json
import os
import time

import pytest

from gcodec.runtime import load
from gcodec.runtime.bench.energy import Meter, find_sensor
from gcodec.runtime.bench.measure import measure, random_samples
from gcodec.runtime.cost import Load, Power
from gcodec.runtime.link.emulator import Link
from support.bundles import GCODEC, output_of, refusal, rewrite_manifest

RAPL = "class/powercap/intel-rapl/intel-rapl:"
OLD_INA, NEW_INA = "bus/i2c/drivers/ina3221x/0-0041/iio:device1/", "bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3/"


def sensor_in(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return find_sensor(root)


def zone(folder, name, microjoules):
    return {f"{folder}/name": name, f"{folder}/energy_uj": microjoules, f"{folder}/max_energy_range_uj": 10_000_000}


def rail(index, name, millivolts, milliamps):
    values = {f"in{index}_label": name, f"in{index}_input": millivolts, f"curr{index}_input": milliamps}
    return {NEW_INA + key: value for key, value in values.items()}


def test_an_emulated_link_is_reported_by_stage_and_traced(bundle, tmp_path):
    link = "--bandwidth", "10Mbps", "--rtt", "5ms", "--trace", tmp_path / "trace.json"
    report = json.loads(output_of(GCODEC, "bench", bundle, *link, "--json", "--requests", 12))
    assert [x["place"] for x in report["stages"]] == ["device", "to_edge", "edge_queue", "edge", "to_device", "device"]
    assert report["ran_on"] == "edge" and "emulated" in report["link"] and report["peak_memory_mb"] > 10
    sizes = report["wire_bytes"].values()
    assert report["latency_ms"]["p50"] > 5 + 0.8e3 * sum(
        map(Link(10e6).seconds, sizes)
    )  # a floor, which load cannot break
    events = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert len(events) == 2 * 12 * 6
    for before, after in itertools.pairwise(sorted((x["pid"], x["tid"], x["ts"], x["dur"]) for x in events)):
        assert before[:2] != after[:2] or before[2] + before[3] <= after[2] + 1e-3


def test_bad_settings_are_named(bundle):
    for arguments, message in [
        ([bundle, "--bandwidth", "10"], "such as 10Mbps"),
        ([bundle, "--bandwidth", "10MBps"], "such as 10Mbps"),
        ([bundle, "--rtt", "5"], "such as 5ms"),
        ([bundle / "device", "--rtt", "5ms"], "needs an edge"),
        ([bundle, "--trace", bundle / "none/trace.json"], "folder that exists"),
    ]:
        assert message in refusal(GCODEC, "bench", *arguments)


def test_a_total_rail_is_never_added_to_its_parts(tmp_path):
    old = {"rail_name_0": "POM_5V_IN", "in_power0_input": 4100, "rail_name_1": "POM_5V_GPU", "in_power1_input": 900}
    assert sensor_in(tmp_path / "a", {OLD_INA + key: value for key, value in old.items()}).read() == [4.1]
    assert sensor_in(tmp_path / "b", rail(1, "VDD_IN", 5000, 1200) | rail(2, "VDD_SOC", 5000, 300)).read() == [6]
    parts = rail(1, "CPU", 20000, 100) | rail(2, "GPU", 20000, 200) | rail(7, "Sum of shunt voltages", 9, 9)
    assert sensor_in(tmp_path / "c", parts).read() == [2, 4]


def test_rapl_wraps_and_leaves_out_sub_zones(tmp_path):
    core = f"{RAPL}0/intel-rapl:0:0"
    sensor = sensor_in(tmp_path, zone(f"{RAPL}0", "package-0", 9_000_000) | zone(core, "core", 0))
    with Meter(sensor._replace(seconds=60)) as meter:
        sensor_in(tmp_path, zone(f"{RAPL}0", "package-0", 2_000_000) | zone(core, "core", 1_000_000))
    assert meter.joules == 3


def test_a_pi_5_s_rails_are_added_up(tmp_path, monkeypatch):
    lines = (
        "3V3_SYS_A current(1)=0.5A",
        "VDD_CORE_A current(7)=2.0A",
        "3V3_SYS_V volt(9)=3.0V",
        "VDD_CORE_V volt(15)=0.75V",
    )
    (tmp_path / "vcgencmd").write_text(
        f"#!/bin/sh\nprintf '  %s\\n' {' '.join(map(repr, lines))} 'EXT5V_V volt(24)=5.1V'"
    )
    (tmp_path / "vcgencmd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    start = time.perf_counter()
    with Meter(sensor := find_sensor(tmp_path)) as meter:
        time.sleep(0.05)
    assert sensor.read() == [1.5, 1.5] and 3 * 0.05 <= meter.joules <= 3 * (time.perf_counter() - start)


def test_energy_says_where_it_came_from_and_is_never_a_silent_zero(copy, tmp_path):
    def energy(sensor):
        with load(copy / "device") as model:
            return measure(model, random_samples(model.info), 1, 5, sensor)[0]["energy"]

    for name, files, basis, source in [
        ("a", rail(1, "VDD_IN", 5000, 1200), "measured", "INA3221"),
        ("b", zone(f"{RAPL}0", "package-0", 5), "modelled", "showed no use"),
        ("c", zone(f"{RAPL}0", "package-0", "denied"), "modelled", "cannot be read"),
        ("d", {}, "modelled", "no power sensor"),
    ]:
        found = energy(sensor_in(tmp_path / name, files))
        assert found["basis"] == basis and source in found["source"] and found["mj"] > 0
    rewrite_manifest(copy / "device", lambda manifest: manifest["target"].update(power=None))
    assert energy("no sensor")["mj"] is None


def test_the_cost_formula():
    load, power = Load(device=0.01, to_edge=0.02, edge=0.05, to_device=0.01), Power(2, 5, 3, "")
    assert load.throughput == 20 and load.joules(power, 0.09) == pytest.approx(5 * 0.01 + 3 * 0.03 + 2 * 0.05)
