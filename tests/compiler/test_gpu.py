"""What is particular to GPUs: their kernels' shapes, their PTX, and the driver. `test_backends` covers meaning."""

import itertools
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from gcodec.compiler.bundle.write import compile_bundle
from gcodec.compiler.native.gpu.base import SHARED_BYTES, THREADS, GpuKernel
from gcodec.compiler.native.gpu.dense import Dense
from gcodec.compiler.native.gpu.ptx import ptx_module
from gcodec.compiler.native.sides import lower_side
from gcodec.compiler.plans import make_plans
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.verify import verify_bundle
from gcodec.runtime import BundleError, GcodecError, InputError, load
from gcodec.targets.target import builtin_names, find_target
from support import gpu
from support.bundles import CLASSIFIER, GCODEC, ROOT, build, execute, output_of, refusal, uniform
from support.link import PATIENCE, edge, eventually
from support.models import (
    aggregate,
    combine,
    connect,
    graph,
    knn,
    make_source,
    points,
    pool,
    random_source,
    with_codecs,
)

GPU_TARGETS = [name for name in builtin_names() if find_target(name).gpu]
X = uniform(150, 3)
EVERY_KERNEL = make_source(
    graph(1100, 3000, 70),
    aggregate("target relative distance", "mean", *[{"dim": 16, "act": "leaky_relu"}] * 8),
    aggregate("source target distance", "sum", {"dim": 300, "act": "relu"}, {"dim": 65}, id="a"),
    *(op for k in (20, 200, 1024) for op in (knn(k, loop=k != 20), aggregate("relative", "max", {"dim": 65}))),
    {"op": "sample", "method": "random", "k": 3},
    aggregate("relative distance", "mean", id="b"),
    connect("concat", "a", "input"),
    combine(66, act="leaky_relu"),
    *({"op": "propagate"}, {"op": "scale", "act": "gelu"}, {"op": "normalize", "method": "layer"}),
    aggregate("target relative", "max", {"dim": 66, "act": "silu"}, {"dim": 66, "act": "tanh"}),
    {"op": "normalize", "method": "log_softmax"},
    pool("max", "min", "mean"),
    combine(66),
    connect("add", "b"),
    pool("sum"),
)


@pytest.fixture(scope="module")
def gpu_bundle(tmp_path_factory):
    return build(CLASSIFIER, tmp_path_factory.mktemp("gpu"), "cuda", "gtx1060")


@pytest.fixture
def driver():
    """It must see no broken rule, and everything must be released."""
    double = gpu.driver()
    before = {name: getattr(double, name) for name in ("capability", "newest_ptx", "memory_mib", "live")}
    yield double
    assert (double.broken_rules, double.live) == (0, before["live"])
    for name, value in {**before, "failing_call": 0, "drops_replays": 0}.items():
        setattr(double, name, value)


@pytest.mark.parametrize("seed", range(300, 316))
def test_random_models_agree_with_the_reference(driver, compiled, seed):
    source = with_codecs(random_source(seed), *[["exact"], ["int8", "fp16"]][seed % 2])
    model = compiled(source, *[("cuda", "host"), ("host", "cuda"), ("cuda", "cuda"), ("cuda", "host")][seed % 4])
    for sample in trial_samples(source.graph, 300, seed):
        model.check(*sample)


@pytest.mark.parametrize(("target", "seed"), [("cuda", None), ("gtx1060", 304), ("gtx1060", 306), ("cuda", 7)])
def test_the_ptx_itself_agrees_with_the_reference(driver, compiled, monkeypatch, target, seed):
    monkeypatch.setattr("gcodec.compiler.native.build.ptx_module", gpu.with_translation)
    source = random_source(seed) if seed else EVERY_KERNEL
    model = compiled(source, target)
    for sample in trial_samples(source.graph, 530, 0):
        model.check(*sample)


@pytest.mark.parametrize("k", [1, 21, 22, 85, 257, 1024])
def test_each_shape_of_knn(driver, compiled, k):
    model = compiled(make_source(points(1300, 5), knn(k, loop=False), aggregate("source", "sum")), "cuda")
    for nodes in sorted({k, k + 1, 1025, 1300}):
        model.check(uniform(nodes, 5).round(1))


def test_knn_on_more_ties_and_features_than_it_holds_at_once(driver, compiled):
    model = compiled(make_source(points(1100, 141), knn(9), aggregate("source", "mean")), "cuda")
    model.check(uniform(1100, 141)[np.arange(1100) % 7 * (np.arange(1100) % 3 > 0)])
    model.check(uniform(200, 141))


def test_the_large_tiles_of_a_small_gpu(driver, compiled):
    model = compiled(
        make_source(points(700, 70), combine(33, act="relu"), combine(250), pool("max", "mean")), "gtx1060"
    )
    for nodes in (1, 700):
        model.check(uniform(nodes, 70))


@pytest.mark.parametrize(("reduction", "width"), [("min", 3), ("mean", 130)])
def test_a_block_shares_out_its_hubs(driver, compiled, reduction, width):
    edges = np.random.default_rng(0).integers(300, size=(2, 4000))
    edges[1, :3000] = np.repeat([7, 8, 299], [2400, 300, 300])
    source = make_source(graph(300, 4000, width), aggregate("relative", reduction))
    compiled(source, "cuda").check(uniform(300, width), edges)


@pytest.mark.parametrize("reduction", ["min", "mean"])
def test_edge_layers_on_a_hub_and_on_more_nodes_than_there_are_blocks(driver, compiled, reduction):
    layers = aggregate("source target", reduction, {"dim": 70, "act": "relu"}, {"dim": 130}, {"dim": 3})
    edges = np.random.default_rng(0).integers(9000, size=(2, 3000))
    edges[1, :700] = 4000
    compiled(make_source(graph(9000, 3000, 2), layers), "cuda").check(uniform(9000, 2), edges)


def test_replayed_graphs_give_what_single_launches_do(driver, gpu_bundle, bundle, monkeypatch):
    clouds = [X[:nodes] for nodes in (150, 1, 129, 128, 65, 150, 2)]
    with load(gpu_bundle) as model, load(bundle) as cpu, ThreadPoolExecutor(3) as threads:
        outputs = list(model.stream(clouds))
        launches, replays = driver.launches, driver.replays
        np.testing.assert_equal(list(threads.map(model, clouds)), outputs)
        assert driver.launches == launches and driver.replays == replays + 3 * len(clouds)
        np.testing.assert_allclose(outputs, list(cpu.stream(clouds)), atol=1e-4)
    older = gpu.Double("WITHOUT_GRAPHS")
    monkeypatch.setenv(gpu.DRIVER, older.path)
    with load(gpu_bundle) as model:
        np.testing.assert_equal(list(model.stream(clouds)), outputs)
    assert older.launches and (older.broken_rules, older.live) == (0, 0)


def test_a_result_is_the_same_whether_it_is_posted_or_copied(driver, tmp_path):
    source = make_source(points(600), combine(40, act="relu"), combine(64))
    with load(build(source, tmp_path, "cuda")) as model:
        x, before = uniform(600, 3), driver.downloads
        posted = model(x[:256])
        assert driver.downloads == before
        np.testing.assert_array_equal(model(x[:257])[:256], posted)
        assert driver.downloads == before + 1


def test_an_overflow_spoils_no_later_request(driver, tmp_path):
    source = make_source(points(150), combine(8, act="relu"), knn(3), aggregate("source", "max"), pool("max"))
    source.weights["combine0.weight"][:] = -9
    with load(build(source, tmp_path, "cuda")) as model:
        before = model(X)
        with pytest.raises(InputError, match="overflow"):
            model(np.full_like(X, 3e38))
        np.testing.assert_array_equal(model(X), before)


def test_any_call_may_fail(driver, gpu_bundle):
    def run():
        with load(gpu_bundle / "device") as model:
            try:
                return model(X)
            except GcodecError:
                np.testing.assert_array_equal(model(X), expected)
                raise

    start, expected = driver.calls, run()
    for position in range(1, driver.calls - start):  # the last is in closing, which goes on regardless
        driver.failing_call = driver.calls + position
        with pytest.raises(GcodecError, match="unspecified failure") as caught:
            run()
        assert not isinstance(caught.value, InputError)
    assert position > 25


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("capability", 0, "finds no GPU.*no CUDA-capable device"),
        ("capability", 52, "Double, is sm_52, and the target cuda needs sm_60"),
        ("newest_ptx", 42, r"CUDA 9\.0, cannot load.*update it.*Unsupported \.version"),
        ("memory_mib", 0, "0 of 0 MiB free, and this model needs 1"),
    ],
)
def test_a_gpu_that_cannot_run_it_is_named(driver, gpu_bundle, setting, value, message):
    setattr(driver, setting, value)
    with pytest.raises(GcodecError, match=message):
        load(gpu_bundle)


def test_no_driver_is_an_error_and_leaves_verify_unchecked(driver, gpu_bundle, monkeypatch):
    assert {finding.verdict for finding in verify_bundle(gpu_bundle)} == {"passed"}
    monkeypatch.setenv(gpu.DRIVER, gpu.Double("ANCIENT").path)
    with pytest.raises(BundleError, match="too old, since it lacks cuModuleLoadDataEx"):
        load(gpu_bundle)
    monkeypatch.setenv(gpu.DRIVER, "/nowhere/libcuda.so.1")
    assert "no NVIDIA driver" in refusal(GCODEC, "bench", gpu_bundle)
    assert [finding.verdict for finding in verify_bundle(gpu_bundle)] == ["unchecked"] * 4 + ["passed"] * 2


def test_a_gpu_edge_serves_a_cpu_device_and_a_forked_child_is_refused(driver, gpu_bundle, tmp_path):
    build(CLASSIFIER, tmp_path, authority=gpu_bundle)
    with (
        edge(gpu_bundle) as (address, _),
        load(tmp_path, edge=address, fallback=False) as remote,
        load(gpu_bundle) as local,
    ):
        np.testing.assert_allclose(remote(X), local(X), atol=1e-4)
        if not (child := os.fork()):
            try:
                local(X)
            except GcodecError as error:
                local.close()
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def assemble(ptx, architecture, folder):
    """Each entry point's registers and shared bytes."""
    (folder / "kernels.ptx").write_text(ptx)
    checks = "--verbose", "--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"
    result = execute(gpu.toolkit_file("nvcc", "bin/ptxas"), *checks, f"-arch={architecture}", "kernels.ptx", cwd=folder)
    assert not result.returncode, [
        line for line in result.stderr.splitlines() if "info" not in line and " 0 b" not in line
    ]
    found = re.findall(
        r"entry function '(\w+)'.*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?", result.stderr, re.S
    )
    return {name: (int(registers), int(shared or 0)) for name, registers, shared in found}


def kernels_of(source, name):
    return [x for x in lower_side(make_plans(source), "device", find_target(name)).kernels if isinstance(x, GpuKernel)]


def test_one_model_has_every_kind_of_kernel():
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in (child, *kinds(child))}

    assert set(map(type, kernels_of(EVERY_KERNEL, "cuda"))) == {
        x for x in kinds(GpuKernel) if not x.__abstractmethods__
    }


@pytest.fixture(scope="module")
def generate():
    symbols = (f"kernel{index}" for index in itertools.count())
    return cache(lambda kernel: kernel.generate(next(symbols)))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(GPU_TARGETS)))
def test_every_kernel_assembles_within_the_target_s_limits(generate, tmp_path, seed, name):
    """Each target takes the small and the large tiles of the hardest model, and a random model of its own."""
    large_tiles = [x for x in kernels_of(EVERY_KERNEL, "jetson-nano") if isinstance(x, Dense)]
    kernels = *kernels_of(EVERY_KERNEL, "cuda"), *large_tiles, *kernels_of(random_source(seed), name)
    target, functions = find_target(name).gpu, {kernel: generate(kernel) for kernel in kernels}
    ptx = ptx_module(functions, target)
    for card in (target.name, *["sm_90", "sm_120"] * (name == "cuda")):
        used = assemble(ptx, card, tmp_path)
        assert used.keys() == {function.symbol for function in functions.values()}
        for registers, shared in used.values():
            assert THREADS * registers <= target.block_registers and shared <= SHARED_BYTES


def test_a_jetson_s_library_holds_ptx_that_jetpack_4_loads(tmp_path):
    compile_bundle(CLASSIFIER, find_target("jetson-tx2"), find_target("jetson-nano"), tmp_path)
    for side, architecture in (("device", "sm_62"), ("edge", "sm_53")):
        ptx = re.search(rb"\.version (\d\.\d)[^\0]*", (tmp_path / side / "libgcodec.so").read_bytes())
        assert float(ptx[1]) <= 6.5 and assemble(ptx[0].decode(), architecture, tmp_path)


def test_a_server_whose_gpu_has_failed_says_so_and_exits(driver, gpu_bundle, tmp_path, caplog):
    build(CLASSIFIER, tmp_path, authority=gpu_bundle)
    with (
        edge(gpu_bundle, env=os.environ | {"FAIL_FROM_CALL": "60"}) as (address, process),
        load(tmp_path, edge=address) as model,
    ):
        eventually(lambda: model(X).ran_on == "device")
        assert process.wait(PATIENCE) == 1 and "the GPU failed" in caplog.text


def test_verify_checks_the_replayed_graphs_too(driver, gpu_bundle):
    replays = driver.replays
    assert [finding.verdict for finding in verify_bundle(gpu_bundle / "edge")] == [
        "passed"
    ] and driver.replays > replays
    driver.drops_replays = 1
    assert [finding.verdict for finding in verify_bundle(gpu_bundle / "edge")] == ["FAILED"]


def test_the_benchmark_script_stands_alone(driver, gpu_bundle, graph_bundle, tmp_path):
    script = shutil.copy(ROOT / "benchmarks/gpu.py", tmp_path)
    options = "--peers", "torch eager", "PyG", "--rounds", 1, "--torch-device", "cpu"
    printed = output_of(sys.executable, script, gpu_bundle, graph_bundle, *options, cwd=tmp_path)
    assert "edge, parity: passed" in printed and printed.count("against the fastest peer") == 2
