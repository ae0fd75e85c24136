"""From a data set and a system to a zoo."""

import os
import secrets
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from gcodec.compiler.arch import GraphInput, PointsInput, TextInput
from gcodec.compiler.costs.cuts import single_cuts
from gcodec.compiler.costs.system import CostsFolder
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.zoo import read_zoo
from gcodec.runtime import GcodecError
from gcodec.runtime.cost import Conditions
from gcodec.search.cosearch.checking import choose_finalists
from gcodec.search.cosearch.exploring import Explorer
from gcodec.search.cosearch.goal import Goal
from gcodec.search.cosearch.problem import read_problem
from gcodec.search.cosearch.request import Request
from gcodec.search.cosearch.searching import search
from gcodec.search.cosearch.sharing import shared_layers
from gcodec.search.cosearch.supernet import SupernetTrainer, calibration_samples
from gcodec.search.evaluation import evaluate
from gcodec.search.predictor.ranking import open_ranker
from gcodec.search.recipe import make_recipe
from gcodec.search.space import Space
from gcodec.search.training import train
from support import needs
from support.bundles import GCODEC, execute, output_of, uniform

CLOUD = PointsInput(kind="points", nodes=1024, features=3)
GRAPH = GraphInput(kind="graph", nodes=40, edges=200, features=30)
MARKUP = "<img src=x onerror=\"document.title='ran'\">&amp;$x^$"
SPACE = """
slots = 4
points = [32, 16]
heads = [[16], []]
[[choices]]
op = "sample"
slots = [1, 1]
k = [4]
[[choices]]
op = "aggregate"
slots = [2, 2]
message = [["target", "relative"]]
reduce = ["max"]
dim = [16]
[[choices]]
op = "combine"
slots = [1, 3]
dim = [16, 32]
[[choices]]
op = "connect"
slots = [1, 3]
[[choices]]
op = "pool"
slots = [4, 4]
reduce = [["max"], ["mean"]]
"""
GRAPH_SPACE = """
slots = 4
norm = "none"
word_features = 16
heads = [[16]]
choices = [
    {op = "aggregate", slots = [1, 3], message = [["source"]], reduce = ["sum", "mean"]},
    {op = "combine", slots = [1, 3], dim = [16]},
    {op = "pool", slots = [4, 4], reduce = [["sum"], ["mean"]]},
]
"""
SMALL = {"trials": 12, "scale_down": 4, "finalists": 2, "supernet_epochs": 6}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Plates and poles, and a small space."""
    folder, sizes = tmp_path_factory.mktemp("inputs"), np.array([[1, 1, 0.05], [0.05, 0.05, 1]])
    for split, count in (("train", 160), ("test", 20)):
        labels = np.arange(count) % 2
        points = uniform(count * 32, 3, seed=count).reshape(count, 32, 3) * sizes[labels, None]
        np.savez(folder / f"shapes_{split}.npz", points=points, labels=labels, classes=[MARKUP, "pole"])
    (folder / "space.toml").write_text(SPACE)
    return folder


@pytest.fixture(autouse=True)
def supernets(tmp_path, monkeypatch):
    """Each test trains its own, and all share the compiled kernels."""
    monkeypatch.setattr("gcodec.search.cosearch.pretraining.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def run(inputs, output, asked=(), **options):
    request = Request(**{"bandwidths": [1e6, 1e9], "round_trip": 0.0, **SMALL, **dict(asked)})
    options = {"space": Space(inputs / "space.toml"), "hosts": None, "epochs": 8, "say": len} | options
    return search(inputs / "shapes_train.npz", CostsFolder("pi3", "i7"), request, output, **options)


def models_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in [folder / "zoo.json", *folder.glob("models/*/*")]}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("spec", [CLOUD, GRAPH], ids=["points", "graph"])
def test_every_design_and_each_smaller_one_is_an_architecture_that_the_supernet_covers(spec, plain):
    space, random, seen = Space.builtin(spec.kind, plain), np.random.default_rng(0), set()
    for _ in range(40):
        design = space.decode(space.valid_genes(random, spec), spec)
        shapes = weight_shapes(architecture := space.build(design, spec, 5))
        seen |= {op.op for op in architecture.ops}
        for smaller in space.smaller(design, spec)[:2]:
            assert weight_shapes(space.build(smaller, spec, 5)) and smaller != design
        if not plain:
            shared = {f"{x.prefix}.weight": (x.dim, sum(n for _, n in x.blocks)) for x in shared_layers(architecture)}
            assert shared == {name: shape for name, shape in shapes.items() if len(shape) == 2}
    assert seen - {"sample"} == {"aggregate", "combine", "pool", "communicate" if plain else "connect"}


def test_graphs_get_batch_norms_and_text_gets_none():
    for spec, norm in ((GRAPH, "batch"), (GRAPH.model_copy(update={"text": TextInput()}), "none")):
        ops = Space.builtin("graph").sample(np.random.default_rng(0), spec, 2).ops
        assert {op.norm for op in ops[:-1] if op.op == "combine"} == {norm}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('op = "pool"', 'op = "pol"', r'choices\[4\].op: .*did you mean "pool"'),
        ("dim = [16, 32]", "dims = [16]", 'did you mean "dim"'),
        ("k = [4]", "k = 4", r"choices\[0\].k: should be a valid list"),
        ("slots = [4, 4]", "slots = [5, 5]", r"choices\[4\].slots"),
        ("slots = 4", "slots = 5", "nothing can go in slot 5"),
        ("slots = 4", "slots = 4\nwidest = 2", "none of 20,000 random designs is valid"),
        ("slots = 4", "slots 4", "not valid TOML"),
    ],
)
def test_a_faulty_space_is_named(tmp_path, old, new, message):
    (tmp_path / "space.toml").write_text(SPACE.replace(old, new))
    with pytest.raises(GcodecError, match=message):
        Space(tmp_path / "space.toml").sample(np.random.default_rng(0), CLOUD, 2)


def test_a_candidate_gets_its_own_statistics_and_leaves_the_supernet_alone(inputs):
    problem = read_problem(inputs, Space(inputs / "space.toml"), None, {"validation": 0.2}, None, len)
    task, random = problem.task, np.random.default_rng(0)
    trainer = SupernetTrainer(
        problem.space, task.architecture, make_recipe("points", {"epochs": 25}), torch.device("cpu"), None
    )
    for epoch in range(25):
        trainer.fit_epoch(task.train, epoch, lambda _: None)
    candidates = [problem.space.sample(random, problem.input, 2) for _ in range(5)]
    scores = [trainer.judge(x, calibration_samples(task.train), task.validation) for x in candidates * 2]
    assert scores[:5] == scores[5:] and np.median([score.accuracy for score in scores]) > 0.9
    assert trainer.judge(candidates[0], [], task.validation).loss > scores[0].loss


def test_the_supernet_of_graphs_learns_through_sums_and_neighbours(tmp_path, monkeypatch):
    """No layer has a norm, and one word in thirty tells the class."""
    monkeypatch.setattr("gcodec.search.cosearch.supernet._CENSUS", 100)
    random = np.random.default_rng(0)
    sentences = [random.permutation([f"w{n}" for n in (row % 2, *random.integers(2, 20, 29))]) for row in range(200)]
    (tmp_path / "a.tsv").write_text("\n".join(f"{row % 2}\t{' '.join(x)}" for row, x in enumerate(sentences)))
    (tmp_path / "space.toml").write_text(GRAPH_SPACE)
    problem = read_problem(tmp_path / "a.tsv", Space(tmp_path / "space.toml"), None, {"validation": 0.2}, None, len)
    task, recipe = problem.task, make_recipe("text", {"epochs": 30, "dropout": 0, "learning_rate": 0.01})
    trainer = SupernetTrainer(problem.space, task.architecture, recipe, torch.device("cpu"), task.vectors)
    for epoch in range(recipe.epochs):
        trainer.fit_epoch(task.train, epoch, lambda _: None)
    candidates = [problem.space.sample(random, problem.input, 2) for _ in range(10)]
    assert min(trainer.judge(x, [], task.validation).accuracy for x in candidates) > 0.85


def explorer_of(inputs, strategy, judge, **limits):
    """Over the built-in space, with a stand-in for the supernet."""
    problem = read_problem(inputs, None, CLOUD, {}, None, len)
    ranker, goal = open_ranker(CostsFolder("pi3", "i7")), Goal((Conditions(2e6, 0.0),), cost_weight=0.02, **limits)
    return Explorer(problem, ranker, goal, strategy, 0, lambda batch: list(map(judge, batch))), ranker


@pytest.mark.parametrize("strategy", ["random", "plain"])
def test_only_what_meets_the_constraints_is_scored_and_scaling_down_saves_time(inputs, strategy):
    judged, limit = [], 0.012 if strategy == "random" else 0.05
    explorer, ranker = explorer_of(inputs, strategy, lambda x: judged.append(x) or 0.9, max_seconds=limit)
    explorer.search_operations(30)
    quickest, link = min(trial.placements[0].seconds for trial in explorer.trials), explorer.goal.links[0]
    assert 0 < len(judged) < 30
    assert judged == [trial.architecture for trial in explorer.trials if trial.placements[0].seconds <= limit]
    regrets = [
        trial.placements[0].seconds / min(ranker.expect(x, link).seconds for x in single_cuts(trial.architecture))
        for trial in explorer.trials[:8]
    ]
    assert (max(regrets) < 1 + 1e-9) == (strategy == "random")
    explorer.scale_down(12, 2)
    assert len(explorer.trials) == 42 and min(trial.placements[0].seconds for trial in explorer.trials) < 0.7 * quickest


def test_evolution_climbs_where_random_search_does_not(inputs):
    late = {}
    for strategy in ("random", "evolution"):
        explorer, _ = explorer_of(inputs, strategy, lambda x: sum(op.op == "aggregate" for op in x.ops) / 10)
        explorer.search_operations(125)
        late[strategy] = np.mean([trial.accuracy for trial in explorer.trials[100:]])
        assert len({trial.key for trial in explorer.trials}) == 125
    assert late["evolution"] > late["random"] + 0.08


def test_finalists_come_from_each_point_count_and_include_a_large_one(inputs):
    explorer, _ = explorer_of(inputs, "random", lambda x: 256 / x.input.nodes / len(x.ops))
    explorer.search_operations(30)
    finalists = choose_finalists(explorer.goal, explorer.trials, 4, None, len)
    assert [x.architecture.input.nodes for x in finalists] == [1024, 512, 256, 1024]
    rivals = [x.placements[0].seconds for x in explorer.trials if x.architecture.input.nodes == 1024]
    assert finalists[0].placements[0].seconds < np.percentile(rivals, 70) < finalists[3].placements[0].seconds


def test_a_finalist_that_measures_too_slow_is_replaced(inputs):
    explorer, _ = explorer_of(inputs, "random", lambda x: x.input.nodes / 1024, max_seconds=0.05)
    explorer.search_operations(40)

    def finalists(factor):
        def measure(batch):
            return [replace(x, placements=(x.placements[0].slowed(factor),)) for x in batch]

        return choose_finalists(explorer.goal, explorer.trials, 2, measure, said.append)

    said = []
    factor = 1.2 * 0.05 / finalists(1)[0].placements[0].seconds
    assert [x.placements[0].seconds <= 0.05 for x in finalists(factor)] == [True, True] and "Dropped" in said[0]
    with pytest.raises(GcodecError, match="finalists that were measured meets the constraints"):
        finalists(1000)


def test_constraints_that_nothing_meets_give_the_nearest_and_a_limit_that_works(inputs, tmp_path, supernets):
    with pytest.raises(GcodecError, match=r"(?s)nearest at 1 Mbps.*16 points.*raise --max-latency to") as refusal:
        run(inputs, tmp_path / "zoo", {"max_latency": 1e-7, "max_energy": 1.0})
    assert not (tmp_path / "zoo").exists() and not supernets.exists() and "--max-energy" not in str(refusal.value)
    limit = float(str(refusal.value).split("--max-latency to ")[1].split("ms")[0])
    run(inputs, tmp_path / "zoo", {"max_latency": limit / 1e3})
    assert all(x.figures.latency_ms.value <= limit for m in read_zoo(tmp_path / "zoo").members for x in m.mappings)


def test_a_search_killed_in_each_stage_resumes_to_the_same_zoo(inputs, tmp_path, supernets):
    whole = run(inputs, tmp_path / "a/zoo", {"strategy": "evolution", "trials": 30})
    shutil.rmtree(supernets)
    said, folder = [], tmp_path / "b/zoo"
    for stage in ("supernet", "search", "finalists"):

        def show(name, done, stage=stage):
            if name == stage and done > 0.7:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run(inputs, folder, {"strategy": "evolution", "trials": 30}, show=show, say=said.append)
        for scores in supernets.glob("*/*.jsonl"):
            scores.write_bytes(scores.read_bytes()[:-9])
    for asked, options, message in (
        ({"seed": 1}, {}, "seed"),
        ({}, {"epochs": 9}, "epochs"),
        ({}, {"up": "y"}, "input"),
    ):
        with pytest.raises(GcodecError, match=f"whose {message} differs"):
            run(inputs, folder, {"strategy": "evolution", "trials": 30} | asked, **options)
    resumed = run(inputs, folder, {"strategy": "evolution", "trials": 30}, say=said.append)
    assert resumed.trials == whole.trials and models_in(folder) == models_in(tmp_path / "a/zoo")
    assert sum("resuming after epoch" in line for line in said) == 2
    other = run(inputs, folder, {"strategy": "evolution", "trials": 30, "seed": 1}, restart=True, train=False)
    assert other.trials != whole.trials and models_in(folder) == models_in(tmp_path / "a/zoo")


def test_finalists_of_text_can_be_trained_elsewhere(tmp_path):
    random, moods = np.random.default_rng(0), {"bad": ["dull", "awful"], "good": ["witty", "gorgeous"]}
    rows = [f"{mood},a {random.choice(words)} film" for mood, words in moods.items() for _ in range(40)]
    (data := tmp_path / "reviews.csv").write_text("\n".join(["label,text", *rows]))
    request = Request(bandwidths=[1e7], round_trip=0.0, trials=6, scale_down=2, finalists=1, supernet_epochs=2)

    def again():
        return search(data, CostsFolder("pi4", "i7"), request, tmp_path / "zoo", train=False, say=len)

    (path,) = again().untrained
    train(path, data, path.with_suffix(""), epochs=1, seed=1, say=len)
    with pytest.raises(GcodecError, match="another --seed"):
        again()
    train(path, data, path.with_suffix(""), epochs=15, restart=True, say=len)
    assert not again().untrained
    (member,) = read_zoo(tmp_path / "zoo").members
    assert member.source.words and member.accuracy == {"validation": 1, "test": 1}


@pytest.fixture(scope="module")
def found(inputs):
    """As users type it, into a folder whose name is markup."""
    options = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    system = "--device", "host", "--edge", "host", "--bandwidth", "10Mbps,40Mbps", "--max-latency", "500ms"
    data = "--data", inputs / "shapes_train.npz", "--space", inputs / "space.toml", "--epochs", 8
    return inputs / MARKUP, output_of(GCODEC, "search", *data, *system, *options, "-o", inputs / MARKUP, cwd=inputs)


def test_the_zoo_holds_measured_models_that_score_as_it_says(inputs, found):
    folder, printed = found
    zoo = read_zoo(folder)
    assert "16 trials" in printed and "in the zoo" in printed and zoo.settings.bandwidths_mbps == [10, 40]
    assert {x.figures.latency_ms.basis for member in zoo.members for x in member.mappings} == {"measured"}
    for member in zoo.members:
        path = folder / "models" / member.source.name / "arch.json"
        assert evaluate(path, inputs / "shapes_test.npz").overall == member.accuracy["test"] >= 0.8


def test_the_report_draws_in_a_browser_and_names_stay_text(found):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=needs.program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, events = browser.new_page(bypass_csp=True), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", events.append)
        page.goto((found[0] / "report.html").as_uri())
        assert len(events) == 1 and page.title().startswith(MARKUP) and not page.locator("img, script").count()
        assert page.inner_text("h1") == MARKUP and page.locator("#classes li").all_inner_texts() == [MARKUP, "pole"]
        assert [page.locator(f"{part} > svg").count() for part in (".front", "#progress")] == [2, 1]
        drawings = page.locator(".mappings svg").all()
        assert len(drawings) >= 2 and all(
            x.bounding_box()["height"] > 100 and "pool0" in x.text_content() for x in drawings
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strategy evolutionary", 'did you mean "evolution"'),
        ("--max-latency 0ms", "--max-latency: should be greater than 0"),
    ],
)
def test_a_faulty_option_is_named(inputs, options, message):
    result = execute(
        GCODEC, "search", "--data", inputs, "--device", "pi4", "--edge", "i7", *options.split(), cwd=inputs
    )
    assert result.returncode == 1 and message in result.stderr


def test_a_ray_cluster_gives_the_same_zoo(inputs, tmp_path):
    """The cluster has a network of its own, with only loopback, and ends with its process namespace."""
    needs.root()
    run(inputs, tmp_path / "here/zoo")
    # Without this file, a head node asks the cloud providers' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "cache-there").mkdir()
    (tmp_path / "cache-there/kernels").symlink_to(f"{os.environ['GCODEC_CACHE']}/kernels")
    variables = f"HOME={tmp_path}", f"GCODEC_CACHE={tmp_path}/cache-there", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"
    variables += "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex(32)}"
    head = "start --head --node-ip-address 127.0.0.1 --num-cpus 2 --include-dashboard false --disable-usage-stats"
    script = f'ip link set lo up && "$0" -m ray.scripts.scripts {head} --object-store-memory 100000000 && exec "$@"'
    options = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    options += [
        "--device=pi3",
        "--edge=i7",
        "--bandwidth=1Mbps,1Gbps",
        "--rtt=0ms",
        "--epochs=8",
        "--ray=127.0.0.1:6379",
    ]
    data = "--data", inputs / "shapes_train.npz", "--space", inputs / "space.toml", "-o", tmp_path / "there/zoo"
    alone = "unshare", "--net", "--pid", "--kill-child", "--mount-proc", "env", *variables
    printed = output_of(*alone, "sh", "-c", script, sys.executable, GCODEC, "search", *data, *options, cwd=tmp_path)
    assert printed.count("on the cluster") == 2 and models_in(tmp_path / "there/zoo") == models_in(
        tmp_path / "here/zoo"
    )
