"""Collecting measurements, learning from them, and the commands that use what was learnt."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from gcodec.compiler import reference
from gcodec.compiler.costs.bench import Hosts, Measurement, Pair
from gcodec.compiler.costs.system import PREDICTOR, CostsFolder
from gcodec.runtime import load
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.search.predictor.collect import collect
from gcodec.search.predictor.ranking import Ranker, open_ranker
from gcodec.search.predictor.records import Records
from gcodec.search.predictor.scores import evaluate, scores
from gcodec.search.predictor.training import Recipe, train
from gcodec.search.predictor.trials import Draws, lifelike
from gcodec.search.space import Space
from support.bundles import CLASSIFIER, GCODEC, NODE_LABELLER, output_of, refusal, save, uniform
from support.costs import DRAWS, machine_table, pretend_to_collect, profiled_folder
from support.models import COMMUNICATE, aggregate, combine, knn, make_source, points, pool

SMALL_SPACE = """slots = 2
heads = [[]]
[[choices]]
op = "combine"
dim = [16]
[[choices]]
op = "pool"
reduce = [["max"]]
"""


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = profiled_folder(tmp_path_factory.mktemp("costs"), watts=lambda _: 6.0, idle_watts=2.0)
    pretend_to_collect(folder, 200)
    train(folder, Recipe(epochs=60, width=16))
    return folder


def test_both_predictors_learn_what_the_table_misses(learnt):
    report = evaluate(learnt, Recipe(epochs=1, width=8))
    for quantity in ("seconds", "joules"):
        errors = {method: found["idle edge"]["mean_error"] for method, found in report[quantity].items() if found}
        assert errors["residual GIN"] < 0.4 * errors["table only"]
        assert {"one-hot GIN", "enhanced GCN", "enhanced GIN"} < errors.keys()
    assert "fixed power" in report["joules"]


def test_held_out_measurements_do_not_reach_the_predictor(learnt, tmp_path):
    folder, files = CostsFolder("pi4", "i7", shutil.copytree(learnt.path, tmp_path / "costs")), []
    for factor in (1, 50):
        records = Records(folder)
        header = records.path.read_text().splitlines()[0]
        changed = [
            x.model_copy(update={"seconds": x.seconds * factor}) if x.split == "test" else x for x in records.items
        ]
        records.path.write_text("\n".join([header, *(x.model_dump_json(by_alias=True) for x in changed)]))
        train(folder, Recipe(epochs=2, width=8))
        files.append((folder.path / PREDICTOR).read_bytes())
    assert files[0] == files[1] and 0.2 < np.mean([x.split == "test" for x in records.items]) < 0.4


def test_ranking_uses_the_predictor_only_for_inputs_that_it_knows(learnt):
    ranker, link = open_ranker(learnt), Conditions(40e6, 1e-3)
    architecture = DRAWS.record(1000, ranker.system).architecture
    best = ranker.best(architecture, link).expected
    assert (best.source, best.energy_basis) == ("by the trained predictor", "predicted")
    assert best.seconds > Ranker(ranker.system).best(architecture, link).expected.seconds
    assert ranker.expect(NODE_LABELLER.architecture, link).source == "from the measured table"
    network = ranker.predictor.networks["seconds"]
    network.head[-1].bias.data.fill_(-9)
    floor = float(network.floor) * ranker.system.expect(architecture, link).seconds
    assert 0.5 < network.floor <= 1 and ranker.expect(architecture, link).seconds == pytest.approx(floor)


def test_a_stale_or_damaged_predictor_is_refused(learnt, tmp_path):
    folder = profiled_folder(tmp_path, factor=3)
    content = (learnt.path / PREDICTOR).read_bytes()
    for stored, cause in [(content, "another table"), (content[:-5], "not a whole predictor")]:
        (tmp_path / PREDICTOR).write_bytes(stored)
        with pytest.raises(GcodecError, match=f"{cause}; renew it with `gcodec predictor train --device pi4"):
            open_ranker(folder)
    assert not open_ranker(profiled_folder(tmp_path)).predictor and (tmp_path / "predictor.old").exists()
    shutil.copy(learnt.path / "measurements.jsonl", tmp_path)
    with pytest.raises(GcodecError, match=r"made for pi4 .*`gcodec predictor collect --restart --device pi5"):
        Records(CostsFolder("pi5", "i7", tmp_path))


def test_scores():
    found = scores(np.array([1.05, 0.9, 2.5, 4]), np.array([1, 1.2, 2, 4]))
    assert (found["within_10_percent"], found["pairs_ranked"], found["close_pairs_ranked"]) == (0.5, 5 / 6, 0)


def test_lifelike_weights_leave_half_of_each_relu_zero():
    layer = {"dim": 8, "norm": "batch", "act": "relu"}
    architecture = make_source(points(64), knn(4), aggregate("source", "max", layer), combine(**layer)).architecture
    zeros = (reference.evaluate(lifelike(architecture, 0).graph, uniform(64, 3)) == 0).mean(axis=0)
    assert zeros.min() > 0.2 and zeros.max() < 0.8


def test_a_collection_keeps_what_it_measured_and_skips_a_failure(tmp_path, monkeypatch):
    folder = profiled_folder(tmp_path, "host", "host")
    (tmp_path / "space.toml").write_text(SMALL_SPACE)
    draws = Draws(Space(tmp_path / "space.toml"), CLASSIFIER.architecture.input, 4, (5e6, 50e6), loaded=0.5)
    time, install, batches = Pair.time, Pair.install, []

    def counted(self, sources):
        batches.append(len(sources))
        install(self, sources)

    def troubled(self, position, conditions):
        if len(batches) == 2:
            raise KeyboardInterrupt
        if (len(batches), position) == (1, 1):
            raise GcodecError("it broke")
        return time(self, position, conditions)

    monkeypatch.setattr(Pair, "time", troubled)
    monkeypatch.setattr(Pair, "install", counted)
    monkeypatch.setattr(Pair, "_slowness", lambda _: [1, 1])
    monkeypatch.setattr("gcodec.search.predictor.collect._BATCH", 3)
    with pytest.raises(KeyboardInterrupt):
        collect(folder, draws, 6, Hosts(threads=1))
    before = Records(folder)
    assert [(x.index, x.error) for x in before.items] == [(0, None), (1, "it broke"), (2, None)]
    with before.path.open("ab") as file:
        file.write(b'{"index":3,"bits_per')
    after = collect(folder, draws, 6, Hosts(threads=1))
    assert after.items[:3] == before.items and Records(folder).items == after.items and batches == [3, 3, 3, 1]
    assert [x.index for x in after.measured] == [0, 2, 3, 4, 5] and after.items[-1].is_repeat
    with pytest.raises(GcodecError, match="2 threads here"):
        collect(folder, draws, 7, Hosts(threads=2))
    with pytest.raises(GcodecError, match="5 measurements are too few"):
        train(folder, Recipe(1, 8))


def test_a_run_of_failures_stops_a_collection_and_is_tried_again(tmp_path, monkeypatch):
    folder, good = profiled_folder(tmp_path, "host", "host"), Measurement(1.0, None, 1.0, 0.0, 0)
    monkeypatch.setattr(Pair, "measure", lambda *_: [good, *[GcodecError("unplugged")] * 4, good])
    monkeypatch.setattr("gcodec.search.predictor.collect.lifelike", lambda *_: None)
    with pytest.raises(GcodecError, match=r"4 architectures in a row failed.*unplugged"):
        collect(folder, DRAWS, 6, Hosts(threads=1))
    assert [x.index for x in Records(folder).items] == [0, 5]


def offloading_folder(path):
    """A device so slow that everything is better done on the edge."""
    folder = profiled_folder(path, "host", "host")
    table, slow = folder.system().table, machine_table(folder.device, 1e5).grids
    table.device.grids.update({name: slow[name] for name in ("knn", "dense", "pooled_dense")})
    folder.keep(table, print)
    return "--device", "host", "--edge", "host", "--costs", path


def test_compile_maps_only_when_asked(tmp_path):
    system, file = offloading_folder(tmp_path / "costs"), save(CLASSIFIER, tmp_path / "arch.json")
    x, outputs = uniform(200, 3), []
    for options, first in [((), ["sample0", "local"]), (("--map", "latency", "--bandwidth", "1Gbps"), [])]:
        said = output_of(GCODEC, "compile", file, *system, *options, "-o", tmp_path / "bundle")
        assert (
            "the file's cuts" in said and "(predicted from the measured table)" in said and "device (estimated)" in said
        )
        described = json.loads(output_of(GCODEC, "inspect", tmp_path / "bundle", "--json"))
        assert described["plans"][0]["partitions"][0]["operations"] == first
        with load(tmp_path / "bundle") as model:
            outputs.append(model(x))
    assert np.allclose(*outputs, atol=1e-5)
    raw = save(make_source(points(9), COMMUNICATE, combine(2)), tmp_path / "raw.json")
    assert "send the raw input" in refusal(GCODEC, "compile", raw, *system, "--keep-input-local")
    assert "all three" in refusal(GCODEC, "compile", raw, *system, "--map", "latency", "--allow-codecs", "int8")


def test_a_lossy_codec_is_used_only_if_the_data_allows(tmp_path):
    wide = make_source(points(2000, 2), combine(64), combine(2), pool("mean"), labels=["a", "b"])
    weights = {name: np.zeros_like(value) for name, value in wide.weights.items()}
    weights["combine0.weight"][0, 1], weights["combine1.weight"][:, 0] = 1, (-1, 1)
    # The class is the sign of a mean that int8's steps round away, and fp16's do not.
    x, y = np.zeros((8, 2000, 2), np.float32), np.arange(8) % 2
    x[:, 3:, 1], x[:, :3, 1] = (y[:, None] - 0.5) * 1e-3, (2, -1, -1)
    np.savez(tmp_path / "data.npz", points=x, labels=y)
    options = "--map", "latency", "--bandwidth", "1Mbps", "--allow-codecs", "fp16,int8", "--data", tmp_path / "data.npz"
    file = save(replace(wide, weights=weights), tmp_path / "arch.json")
    said = output_of(GCODEC, "compile", file, *offloading_folder(tmp_path / "costs"), *options, "-o", tmp_path / "out")
    assert "With int8, accuracy is 50.00% against 100.00%" in said and "cut at the start in fp16" in said


def test_a_picture_keeps_names_as_text(tmp_path):
    name = "<b>$x^$</b>"
    file = save(
        make_source(points(99), combine(8, id=name), COMMUNICATE, pool("max"), name=name), tmp_path / "arch.json"
    )
    output_of(GCODEC, "inspect", file, "--picture", tmp_path / "a.svg", "--device", "pi4", "--edge", "i7")
    drawn = (tmp_path / "a.svg").read_text()
    assert "&lt;b&gt;$x^$&lt;/b&gt;: 8" in drawn and "<b>" not in drawn
    assert all(words in drawn for words in ("3,176 bytes", "all on the edge", "estimated from the specification"))
    assert ".svg, .png or .pdf" in refusal(GCODEC, "inspect", file, "--picture", tmp_path / "a.gif")
