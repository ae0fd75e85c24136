"""From data to a compiled model."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from gcodec.compiler.source import read_source
from gcodec.runtime import GcodecError
from gcodec.search.batches import collate
from gcodec.search.data.dataset import Example
from gcodec.search.evaluation import evaluate
from gcodec.search.hoisted import HoistedModel
from gcodec.search.model import GnnModel
from gcodec.search.recipe import make_recipe
from gcodec.search.trainer import Trainer
from gcodec.search.training import train
from support import needs
from support.bundles import GCODEC, ROOT, build, execute, output_of, uniform
from support.models import aggregate, combine, graph, knn, make_source, points, pool

LAYER = {"dim": 16, "norm": "batch", "act": "leaky_relu"}
LOSSY = {"op": "communicate", "codec": "int8"}
SHAPES = points(24), knn(4), aggregate("target relative", "max", LAYER), LOSSY, pool("max", "mean"), combine(2)


def written(folder, spec, *ops, **keys):
    (folder / "model.json").write_text(json.dumps({"input": spec, "ops": ops, **keys}))
    return folder / "model.json"


@pytest.fixture
def shapes(tmp_path):
    """Poles and plates, in millimetres and far from the origin."""
    for name, size in (("plate", [1, 1, 0.05]), ("pole", [0.05, 0.05, 1])):
        for index in range(50):
            path = tmp_path / "shapes" / name / ("test" if index < 10 else "train") / f"{index}.xyz"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(path, uniform(15 + index, 3, seed=index) * size * 1000 + 5e6)
    return tmp_path / "shapes"


def test_train_compile_and_eval_as_users_type_them(tmp_path, shapes):
    options = "--data", shapes, "--epochs", 15, "--up", "z", "--batch-size", 8
    printed = output_of(GCODEC, "train", written(tmp_path, *SHAPES), *options, cwd=tmp_path)
    assert "epoch 15/15" in printed and "100.00% overall" in printed
    source = read_source(tmp_path / "trained/model/arch.json")
    info = source.architecture.info()
    assert (info.labels, info.normalize, info.fields, info.up) == (["plate", "pole"], "unit_sphere", list("xyz"), "z")
    bundle = build(source, tmp_path / "trained/model")
    (shapes / "pole/test/empty.ply").touch()
    result = execute(GCODEC, "eval", bundle, "--data", shapes, "--json")
    assert (
        result.returncode == 1 and "empty.ply: it is empty" in result.stderr and (bundle / "arch.safetensors").exists()
    )
    assert [json.loads(result.stdout)[key] for key in ("overall", "balanced")] == pytest.approx(
        [20 / 21, (1 + 10 / 11) / 2]
    )


def test_a_killed_run_resumes_exactly_and_never_reads_the_test_split(tmp_path, shapes):
    def run(name, killed_at=9, **settings):
        def advance(done):
            if done > killed_at:
                raise KeyboardInterrupt

        said = []
        train(
            written(tmp_path, *SHAPES), shapes, tmp_path / name, epochs=4, advance=advance, say=said.append, **settings
        )
        return (tmp_path / name / "arch.safetensors").read_bytes(), said

    whole, _ = run("a")
    for path in shapes.glob("*/test/*"):
        path.write_text("damaged")
    with pytest.raises(KeyboardInterrupt):
        run("b", killed_at=0.6)
    resumed, said = run("b")
    assert resumed == whole != run("c", seed=1)[0] and "resuming after epoch 2" in said[0]
    with pytest.raises(GcodecError, match="seed differs"):
        run("a", seed=1)
    with pytest.raises(KeyboardInterrupt):
        run("a", killed_at=0.9, seed=1, restart=True)
    assert (tmp_path / "a/arch.safetensors").read_bytes() == whole
    torch.save({"code": print}, tmp_path / "a/arch.checkpoint.safetensors")
    with pytest.raises(GcodecError, match="not a checkpoint"):
        run("a")


def test_what_does_not_fit_is_named_before_any_training(tmp_path, shapes):
    def refused(message, *model, output="out", **settings):
        with pytest.raises(GcodecError, match=message):
            train(written(tmp_path, *(model or SHAPES)), shapes, tmp_path / output, **settings)
        assert not (tmp_path / "out").exists()

    refused("dim to 2", *SHAPES, combine(3))
    refused("add a pool", points(9), combine(2))
    refused("in the way", output="model.json")
    refused("epochs", epochs=0)
    refused("up axis", up="Y")
    refused("no such file", test="missing")
    (shapes / "pole/train/cut.off").write_text("OFF\n3 1 0\n0 0 0\n")
    refused(r"cut\.off: it is cut short")
    (shapes / "cup").mkdir()
    refused('"cup" has no training samples')


def test_sentences_from_training_to_a_bare_device(tmp_path):
    random, moods = np.random.default_rng(0), {"bad": ["dull", "awful"], "good": ["witty", "gorgeous"]}
    rows = [
        f"{mood},a {random.choice(words)} {random.choice(['film', 'plot'])}"
        for mood, words in moods.items()
        for _ in range(60)
    ]
    (tmp_path / "reviews.csv").write_text("\n".join(["label,text", *rows]))
    model = written(
        tmp_path, graph(9, 40, 8), combine(8, act="relu"), aggregate("source", "mean"), LOSSY, pool("max"), combine(2)
    )
    path, accuracy = train(
        model, tmp_path / "reviews.csv", tmp_path / "out/mood.json", epochs=40, learning_rate=0.02, batch_size=16
    )
    device = shutil.copytree(build(read_source(path), tmp_path / "bundle") / "device", tmp_path / "alone")
    assert accuracy.overall == 1 and accuracy == evaluate(device, tmp_path / "reviews.csv", split="test")
    _, tuned = train(path, tmp_path / "reviews.csv", tmp_path / "tuned", fine_tune=True, epochs=1, learning_rate=1e-6)
    assert tuned.overall == 1
    (tmp_path / "review.txt").write_text("\ufeffA dull\r\nplot.")
    texts = "--text", "A Gorgeous, witty film", "--text", "zzz"
    result = execute(needs.oldest_python(), device / "gcodec.pyz", "run", "review.txt", *texts, cwd=tmp_path)
    assert result.stdout == "review.txt: bad\nA Gorgeous, witty film: good\n" and "zzz: it has no word" in result.stderr


@pytest.mark.parametrize("kind", ["points", "graph"])
def test_labels_for_each_node_from_a_pyg_data_set(tmp_path, kind):
    if kind == "points":
        data = [Data(pos=(x := torch.tensor(uniform(90, 3, seed=seed))), y=(x[:, 2] > 0).long()) for seed in range(30)]
        model = points(40), combine(2)
    else:
        x, sources, is_test = torch.tensor(uniform(300, 3)), torch.arange(300).roll(7), torch.arange(300) < 50
        edges = torch.stack([sources, torch.arange(300)])
        data = [Data(x, edges, y=(x[sources, 0] > 0).long(), train_mask=~is_test, test_mask=is_test)]
        model = graph(300, 300, 3), aggregate("source", "sum"), combine(2)
    path, accuracy = train(written(tmp_path, *model), data, tmp_path / "out", epochs=60, learning_rate=0.1, say=len)
    assert accuracy.overall > 0.9 and accuracy.labels == (120 if kind == "points" else 50)
    assert evaluate(build(read_source(path), tmp_path / "bundle"), data, split="test") == accuracy


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "sum"])
@pytest.mark.parametrize("message", ["target relative", "source", "relative distance"])
@pytest.mark.parametrize(("layers", "width"), [(0, 5), (1, 5), (1, 40)], ids=["no layer", "widening", "narrowing"])
def test_the_faster_algebra_has_the_same_outputs_gradients_and_statistics(reduction, message, layers, width):
    source = make_source(
        points(30), combine(width), knn(4), aggregate(message, reduction, *[LAYER] * layers), pool(reduction)
    )
    x, results = torch.tensor(uniform(90, 3)), []
    for model in (GnnModel(source.architecture), HoistedModel(source.architecture)):
        model.load_weights(source.weights)
        (output := model(x, batch=torch.arange(90) // 30)).tanh().mean().backward()
        results.append([output, *model.state_dict().values(), *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "data"), [("modelnet40", "modelnet"), ("modelnet40-quick", "modelnet"), ("mr", "mr")])
def test_the_examples_are_small_and_score_as_recorded(tmp_path, name, data):
    folder = ROOT / "examples" / name
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 5e6
    recorded = json.loads((folder / "arch.training.json").read_text())["test"]["overall"]
    accuracy = evaluate(build(read_source(folder / "arch.json"), tmp_path), needs.data() / data)
    assert abs(accuracy.overall - recorded) <= 0.001 and not accuracy.errors


def test_a_step_on_an_accelerator_reads_nothing_back():
    """The meta device has no values, so any read of one fails."""
    ops = knn(4), aggregate("target relative", "max", LAYER), aggregate("relative", "mean"), pool("max"), combine(2)
    architecture, meta = (
        make_source(points(24), *ops).architecture.with_input(normalize="unit_sphere"),
        torch.device("meta"),
    )
    batch = collate([Example("", uniform(24, 3), None, np.asarray(label)) for label in (0, 1, 1)], meta)
    trainer = Trainer(architecture, make_recipe("points", {}), torch.device("cpu")).to(meta)
    trainer._loss(batch, may_graft=True).backward()
    assert all(weight.grad.shape == weight.shape for weight in trainer.parameters())
