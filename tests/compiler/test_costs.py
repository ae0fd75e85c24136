"""Cost tables: how they are measured, read and used."""

import json
import math
import socket
import sys
from dataclasses import replace

import numpy as np
import pytest

from gcodec.compiler.costs import work
from gcodec.compiler.costs.bench import Hosts, open_pair
from gcodec.compiler.costs.cuts import describe_cuts
from gcodec.compiler.costs.profile import profile
from gcodec.compiler.costs.system import MEASUREMENTS, CostsFolder, System
from gcodec.compiler.costs.table import TABLE, Grid, Machine
from gcodec.compiler.costs.work import Work, estimate
from gcodec.compiler.fused import Aggregate, Dense
from gcodec.compiler.plans import make_plans
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.targets.deploy.ssh import Access
from gcodec.targets.target import builtin_names, find_target
from support import sshd
from support.bundles import CLASSIFIER, save
from support.costs import machine_table, profiled_folder
from support.in_process import fails, succeeds
from support.models import COMMUNICATE, combine, make_source, points, pool, random_source, with_codecs

PI = find_target("pi4")


@pytest.mark.parametrize("name", builtin_names())
def test_every_target_has_an_estimate(name):
    target = find_target(name)
    expected = System(target, target).expect(CLASSIFIER.architecture, Conditions(10e6))
    assert (expected.basis, expected.energy_basis) == ("estimated", "estimated") and target.name in expected.source
    assert 0 < expected.seconds < 1 and target.power.idle_watts <= expected.joules / expected.seconds


@pytest.mark.parametrize("seed", range(80))
def test_the_costed_layers_are_those_that_the_passes_leave(seed, monkeypatch):
    source = random_source(seed)
    nodes = source.architecture.input.nodes
    compiled = 0
    for node in (node for part in make_plans(source)[0].fused for node in part.nodes):
        if isinstance(node.op, Dense):
            compiled += node.op.weight.size * (nodes if node.inputs[0].type.kind.value == "node" else 1)
        elif isinstance(node.op, Aggregate):
            graph = node.inputs[0].type
            edges = nodes * graph.degree(nodes) if graph.width else source.architecture.input.edges
            compiled += edges * sum(layer.weight.size for layer in node.op.layers)
    rows = {"dense": 1, "pooled_dense": 1, "vector": 1, "edge_layer": work.EDGE_LAYER_K}
    monkeypatch.setattr(Machine, "_seconds", lambda _, x: math.prod(x.sizes) * rows.get(x.family, 0))
    costed = sum(effort.seconds for item in System(PI, PI).items(source.architecture)[1] for effort in item.efforts)
    # A pooled vector that is joined to every node is multiplied once, which the cost model does not know.
    is_broadcast = any(type(node.op).__name__ == "Repeat" for node in source.graph.nodes)
    assert costed == pytest.approx(compiled) or (is_broadcast and costed > compiled)


def test_a_table_is_exact_at_its_entries_and_between_them_elsewhere():
    table = machine_table(PI)
    sizes = [(16, 4), (16, 64), (1024, 4), (1024, 64)]
    seconds = [
        factor and factor * estimate(PI, Work("pool", x)) for x, factor in zip(sizes, (1, 4, 2, None), strict=True)
    ]
    table.grids["pool"] = Grid(axes=[[16, 1024], [4, 64]], seconds=seconds)
    machine = Machine(PI, table)

    def factor(*sizes):
        return machine.seconds(Work("pool", sizes)) / estimate(PI, Work("pool", sizes))

    assert [factor(*x) for x in sizes] == pytest.approx([1, 4, 2, 2])
    assert [machine.basis(Work("pool", x)) for x in (*sizes[2:], (16, 16))] == ["measured", "predicted", "predicted"]
    assert (factor(16, 16), factor(128, 4), factor(1, 1), factor(16, 9999)) == pytest.approx((2, 2**0.5, 1, 4))


def test_energy_goes_by_operation_and_the_edge_costs_idle_power(tmp_path):
    watts = {"watts": lambda family: 9.0 if "dense" in family else 3.0, "idle_watts": 2.0}
    system = profiled_folder(tmp_path, **watts).system()
    heavy = [combine(512, act="relu"), combine(512), pool("max")]
    local = system.expect(make_source(points(1024), *heavy).architecture, Conditions())
    assert local.energy_basis == "predicted" and 8.9 < local.joules / local.seconds < 9
    remote = system.expect(
        make_source(points(1024), {"op": "communicate"}, *heavy).architecture, Conditions(1e12, 0, 100)
    )
    assert 2 < remote.joules / remote.seconds < 2.1


def test_a_table_for_anything_else_is_refused_with_the_command_that_renews_it(tmp_path):
    profiled_folder(tmp_path)
    with pytest.raises(
        GcodecError, match=r"made for pi4 .* not pi5 .*`gcodec profile --device pi5 --edge i7 --costs /"
    ):
        CostsFolder("pi5", "i7", tmp_path).system()
    whole = (tmp_path / TABLE).read_text()
    good = json.loads(whole)
    for content, cause in [
        (json.dumps(good | {"kernel_version": 0}), "version 0 of the kernels"),
        (json.dumps(good | {"edge": good["edge"] | {"grids": {}}}), "no whole grid for call"),
        (whole.replace('"seconds":[', '"seconds":[1,', 1), "a time for each combination"),
        (whole.replace('"seconds":[', '"seconds":[1e308,', 1), r"device.grids.input.seconds\[0\]: .* past the limit"),
        (whole.replace('"watts"', '"wats"', 1), 'grids.input.wats: unknown key; did you mean "watts"'),
        (whole[:-9], "not valid JSON"),
    ]:
        (tmp_path / TABLE).write_text(content)
        with pytest.raises(GcodecError, match=f"{cause}.*renew it with `gcodec profile --device pi4"):
            CostsFolder("pi4", "i7", tmp_path).system()
    with pytest.raises(GcodecError, match="there is no"):
        CostsFolder("pi4", "i7", tmp_path / "misspelt").system()
    with pytest.raises(GcodecError, match="give the folder"):
        CostsFolder("pi4", "i7", tmp_path / TABLE)


def test_profiling_again_loses_nothing_and_mixes_no_measurements(tmp_path):
    folder = profiled_folder(tmp_path)
    table, first = folder.system().table, (tmp_path / TABLE).read_bytes()
    (tmp_path / MEASUREMENTS).write_text("an hour's work")
    profiled_folder(tmp_path, factor=3)
    assert (tmp_path / "table.old").read_bytes() == first and (tmp_path / MEASUREMENTS).exists()
    folder.keep(table.model_copy(update={"edge": table.edge.model_copy(update={"threads": 4})}), print)
    assert [path.read_text() for path in tmp_path.glob("measurements.*.old")] == ["an hour's work"]
    assert not (tmp_path / MEASUREMENTS).exists()


@pytest.fixture
def uncompiled(monkeypatch):
    """What `compile` would have built."""
    sources = []

    def stop(source, *_, **__):
        sources.append(source)
        raise GcodecError("stopped")

    monkeypatch.setattr("gcodec.compiler.bundle.write.compile_bundle", stop)
    return sources


def test_a_layer_that_only_selects_columns_does_not_hide_the_input(tmp_path, uncompiled):
    heavy = combine(64, act="relu"), combine(1024), pool("max")
    source = make_source(points(1024, 6), combine(3), COMMUNICATE, *heavy)
    options = "--device", "pi3", "--edge", "i7", "--keep-input-local"
    fails("compile", save(source, tmp_path / "mixes.json"), *options, "--map", "latency")
    source.weights["combine0.weight"] = np.eye(3, 6, dtype=np.float32)
    file = save(source, tmp_path / "selects.json")
    assert "send the raw input" in fails("compile", file, *options)
    fails("compile", file, *options, "--map", "latency", "--bandwidth", "1Gbps")
    assert [describe_cuts(x.architecture) for x in uncompiled] == ["cut after combine0", "cut after combine1"]


def test_each_figure_says_what_it_is_for_and_where_it_is_from(tmp_path):
    folder = profiled_folder(tmp_path / "costs", "host", "host")
    table = folder.system().table
    folder.keep(table.model_copy(update={"link": table.link.model_copy(update={"is_loopback": True})}), print)
    file = save(with_codecs(make_source(points(99), COMMUNICATE, pool("max")), "int8"), tmp_path / "arch.json")
    command = "compile", file, "--device", "host", "--edge", "host", "--costs", folder.path, "-o", tmp_path / "out"
    said = succeeds(*command, "--map", "latency", "--bandwidth", "10Gbps")
    assert "for 99 nodes (the bound), at 10,000 Mbps and a round trip of 1 ms (assumed)" in said
    assert "pipelined (predicted from the measured table)" in said and "cuts are lossy (int8)" in said
    assert "past the architecture's bound of 99" in fails(*command, "--nodes", 100)


@pytest.fixture
def few_sizes(monkeypatch):
    for name, family in work.FAMILIES.items():
        axes = {axis: sizes[: 1 + (axis == "nodes")] for axis, sizes in family.axes.items()}
        monkeypatch.setitem(work.FAMILIES, name, replace(family, axes=axes))


def test_profiling_over_ssh_with_a_simulated_sensor(tmp_path, few_sizes):
    rail = tmp_path / "sys/bus/i2c/drivers/ina3221x/0-0041/iio:device1"
    rail.mkdir(parents=True)
    (rail / "rail_name_0").write_text("VDD_IN\n")
    (rail / "in_power0_input").write_text("4000\n")
    folder = CostsFolder("host", "host", tmp_path)
    with sshd.machines(tmp_path) as config:
        access = Access(python=sys.executable, config=config)
        with open_pair(folder.device, folder.edge, Hosts("pi-a", "server", access, None, 1, tmp_path / "sys")) as pair:
            folder.keep(profile(pair), print)
            good, bad = pair.measure([(CLASSIFIER, Conditions(2e6)), (replace(CLASSIFIER, weights={}), Conditions())])
            with socket.socket() as closed, pytest.raises(GcodecError, match=r"cannot reach the edge.*--address"):
                closed.bind(("127.0.0.1", 0))
                pair.device.call("time_connecting", address=f"127.0.0.1:{closed.getsockname()[1]}")
        for hosts, cause in [
            (Hosts("offline", None, access), "offline: .*ssh"),
            (Hosts("pi-a", None, access), "x86_64"),
        ]:
            with pytest.raises(GcodecError, match=cause), open_pair(PI, folder.edge, hosts):
                pass
    system = folder.system()
    assert not system.link.is_loopback and system.link.round_trip > 0
    assert system.power[:3] == pytest.approx((4, 4, 4), rel=0.5) and "INA3221" in system.power.source
    assert system.expect(CLASSIFIER.architecture, Conditions(2e6)).basis == "predicted"
    assert good.seconds > 8 * good.wire_bytes / 2e6 > 0 and good.joules / good.seconds == pytest.approx(4, rel=0.5)
    assert "the compiler failed: KeyError" in str(bad)


def test_a_side_that_cannot_run_here_stays_estimated(tmp_path, few_sizes, monkeypatch):
    folder, said = CostsFolder("pi4", "host", tmp_path), []
    with open_pair(folder.device, folder.edge) as pair:
        folder.keep(profile(pair, said.append), print)
    assert "The device stays estimated" in said[0] and "--device-host" in said[0]
    expected = folder.system().expect(CLASSIFIER.architecture, Conditions(1e6))
    assert (expected.basis, expected.source) == ("estimated", "from the specification of pi4")
    monkeypatch.setenv("GCODEC_CUDA_DRIVER", str(tmp_path / "absent.so"))
    with open_pair(PI, find_target("cuda")) as pair, pytest.raises(GcodecError, match="cannot run code for pi4"):
        profile(pair)
    assert "no NVIDIA GPU" in pair.places[1].problem
