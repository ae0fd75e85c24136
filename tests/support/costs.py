"""A made-up system: a table in which every kernel takes a known multiple of its estimate, and measurements to match."""

import itertools

import numpy as np

from gcodec.compiler.arch import PointsInput
from gcodec.compiler.costs.system import CostsFolder
from gcodec.compiler.costs.table import Grid, LinkTable, MachineTable, Table
from gcodec.compiler.costs.work import FAMILIES, OVERHEAD_AXES, Work, estimate
from gcodec.search.predictor.records import Records
from gcodec.search.predictor.trials import Draws
from gcodec.search.space import Space

DRAWS = Draws(Space.builtin("points"), PointsInput(kind="points", nodes=1024, features=3), 40)


def grid(target, family, axes, factor, watts=None):
    seconds = [factor * estimate(target, Work(family, sizes)) for sizes in itertools.product(*axes)]
    return Grid(axes=[list(axis) for axis in axes], seconds=seconds, watts=watts)


def machine_table(target, factor=2.0, watts=lambda family: None, idle_watts=None):
    axes = {name: list(family.axes.values()) for name, family in FAMILIES.items()}
    axes |= {name: [OVERHEAD_AXES[name]] for name in ("call", "pack")}
    grids = {name: grid(target, name, own, factor, watts(name)) for name, own in axes.items()}
    return MachineTable(host="made up", threads=1, idle_watts=idle_watts, sensor=idle_watts and "a test", grids=grids)


def profiled_folder(path, device="pi4", edge="i7", **power):
    folder = CostsFolder(device, edge, path)
    path.mkdir(parents=True, exist_ok=True)
    visit = grid(folder.device, "visit", [OVERHEAD_AXES["visit"]], 1.0)
    link = LinkTable(is_loopback=False, bits_per_second=80e6, round_trip=1e-3, visit=visit)
    machines = {"device": machine_table(folder.device, **power), "edge": machine_table(folder.edge)}
    folder.keep(Table(**folder.made.model_dump(), **machines, link=link), print)
    return folder


def pretend_to_collect(folder, count):
    """The truth is that a kNN takes three times what the table says, and uses three times the energy."""
    system, records, random = folder.system(), Records(folder), np.random.default_rng(0)
    for index in range(count):
        record = DRAWS.record(index, system)
        _, items = system.items(record.architecture)
        tripled = [x for item in items for x in [item] * (3 if item.kind == "knn" else 1)]
        truth, noise = system.total(tripled, record.conditions), random.normal(1, 0.005)
        joules = truth.joules * noise if truth.energy_basis == "predicted" else None
        sent = sum(item.transfer.size for item in items if item.transfer)
        records.add(record.model_copy(update={"seconds": truth.seconds * noise, "joules": joules, "wire_bytes": sent}))
    return records
