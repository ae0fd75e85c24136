"""Bundles of several models, and a compiled zoo with a real edge on loopback."""

import json
import math
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gcodec.compiler import reference
from gcodec.compiler.bundle.write import compile_models
from gcodec.compiler.verify import verify_bundle
from gcodec.compiler.zoo import Member, Zoo, write_zoo
from gcodec.runtime import BundleError, GcodecError, InputError, Refusal, load
from gcodec.runtime.inputs.points import kept_rows
from gcodec.runtime.inputs.words import pack_words
from gcodec.runtime.link import frames
from gcodec.runtime.link.frames import Kind, Reason
from gcodec.runtime.manifest import Side
from gcodec.runtime.vectors import check_link
from gcodec.runtime.wire import HEADER
from support.bundles import GCODEC, NODE_LABELLER, output_of, refusal, rewrite_manifest, runnable, uniform
from support.link import edge, eventually, raw_client
from support.models import aggregate, combine, graph, make_source, pool, with_codecs
from support.zoos import ZOO, build_zoo, classifier

X = uniform(200, 3)
SOURCES = {member.source.name: member.source for member in ZOO.members}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return build_zoo(ZOO, tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="module")
def address(zoo):
    with edge(zoo) as (address, _):
        yield address


def assert_right(output, x=X):
    """It is what the model that it names gives, on as many of the points as that takes."""
    source = SOURCES[output.model]
    values = reference.trace(source.graph, x[kept_rows(len(x), source.architecture.input.nodes)], None)
    np.testing.assert_allclose(output, values[source.graph.output.name], atol=1e-4)


def keep_to_the_edge(model):
    """Makes the all-device plans look slow, which models this small never are."""
    timings = model._runner.chooser.forecast.device
    timings.seconds = lambda position: 0.0 if model.side.plans[position].is_split else 0.05
    model.use()


def test_every_plan_verifies_and_runs_across_the_link(zoo, address):
    device = Side(zoo / "device")
    assert [plan.title for plan in device.plans] == [
        *("large (edge)", "large (split:pool0)", "large (device)", "small (split:pool0)", "small (device)")
    ]
    assert [finding.verdict for finding in verify_bundle(zoo)] == ["passed"] * 12
    assert "passed" in check_link(device, address)
    for backend in ("native", "onnx"):
        with load(zoo / "device", edge=address, backend=backend) as model:
            for plan in device.plans:
                model.use(plan.model.name, plan.name)
                x = X[: plan.model.nodes]
                output = model(x)
                assert (output.model, output.mapping) == (plan.model.name, plan.name)
                assert output.ran_on == ("edge" if plan.is_split else "device")
                assert_right(output, x)


def test_mappings_share_their_weights(zoo, tmp_path):
    compile_models([[source] for source in SOURCES.values()], runnable("host"), runnable("host"), tmp_path)
    assert (zoo / "device/weights.bin").stat().st_size == (tmp_path / "device/weights.bin").stat().st_size
    assert len(list((zoo / "reference").glob("*.safetensors"))) == 2


def test_unrelated_models_can_be_built_only_to_be_timed(tmp_path):
    lossy = with_codecs(classifier("a", 40, 8, 2), "int8")
    models = [[classifier("a", 40, 8), lossy], [NODE_LABELLER]]
    compile_models(models, runnable("host"), runnable("host"), tmp_path, fallback=False, checks=False)
    with edge(tmp_path) as (address, _), load(tmp_path, edge=address) as model:
        assert model(X[:40]).mapping == "split:aggregate0/int8"
        model.use("nodes")
        assert model(uniform(4, 5), [[0], [1]]).shape == (4, 3)
    assert not (tmp_path / "device/onnx").exists()
    with pytest.raises(BundleError, match="only to be timed"):
        list(verify_bundle(tmp_path))


def test_a_bundle_from_before_plans_had_names_still_runs(copy, bundle):
    def as_before(manifest):
        del manifest["models"][0]["words"]
        for plan in manifest["models"][0]["plans"]:
            del plan["name"], plan["vectors"], plan["reference"]

    for side in ("device", "edge"):
        assert Side(copy / side).manifest["format"] == 1
        rewrite_manifest(copy / side, as_before)
    with load(copy) as old, load(bundle) as new:
        np.testing.assert_array_equal(old(X), new(X))
    assert {finding.verdict for finding in verify_bundle(copy)} == {"passed"}


def test_constraints_choose_the_model_and_can_change(zoo, caplog):
    with load(zoo / "device", max_latency="none") as model:
        output = model(X)
        assert (output.model, output.mapping, output.meets_constraints) == ("large", "device", True)
        model.constrain(max_energy=1e-12)
        output = next(model.stream([X]))
        assert output.meets_constraints is False and "no choice meets 1e-09 mJ now; the nearest is" in caplog.text
        assert_right(output)
        model.use("small")
        assert model.info.nodes == 60 and model(model.prepare(X)).model == "small"
        model.use()
        model.constrain(max_energy=math.inf)
        assert model.choice.accuracy == 0.9 and model.info.nodes == 200
    with load(zoo / "device") as model:
        assert model.constraints.max_latency == 0.5


def test_wrong_choices_are_named(zoo, bundle):
    for path, options, cause in [
        (zoo, {"model": "huge"}, "it has 'large', 'small'"),
        (zoo, {"mapping": "device"}, "name that too"),
        (zoo, {"model": "small", "mapping": "edge"}, "it has 'split:pool0', 'device'"),
        (zoo / "device", {"model": "large", "mapping": "edge"}, "needs its edge"),
        (zoo, {"max_latency": 0}, "above 0 seconds"),
        (zoo, {"max_latency": math.nan}, "above 0 seconds"),
        (zoo, {"max_energy": "50"}, "such as 50mJ"),
        (bundle, {"max_latency": 1}, "not a zoo"),
    ]:
        with pytest.raises(GcodecError, match=cause):
            load(path, **options)


def test_switching_under_streams_and_threads_loses_nothing(zoo, address):
    with load(zoo / "device", edge=address) as model, ThreadPoolExecutor(3) as threads:
        keep_to_the_edge(model)

        def source():
            for index in range(150):
                model.constrain(max_latency=("none", 1e-9, 0.04)[index // 10 % 3])
                yield X

        calls = [threads.submit(model, X) for _ in range(60)]
        outputs = list(model.stream(source()))
        assert [output.index for output in outputs] == list(range(150))
        outputs += [call.result() for call in calls]
    assert {output.meets_constraints for output in outputs} == {True, False}
    makers = {(output.model, output.mapping): output for output in outputs}
    assert "edge" in {output.ran_on for output in outputs}
    for output in outputs:
        np.testing.assert_array_equal(output, makers[output.model, output.mapping])
    for output in makers.values():
        assert_right(output)


def test_a_late_visit_is_given_up_and_the_edge_is_taken_again(zoo, monkeypatch):
    monkeypatch.setattr("gcodec.runtime.link.client._SILENCE_SECONDS", 1e3)  # so that only lateness can end the wait
    with edge(zoo) as (address, process), load(zoo, edge=address, max_latency=0.04, deadline=1e3) as model:
        keep_to_the_edge(model)
        for run in (model, lambda x: list(model.stream([x] * 5))[-1]):
            eventually(lambda: model(X).ran_on == "edge" and model.plan.is_split)
            os.waitid(os.P_PID, process.send_signal(signal.SIGSTOP) or process.pid, os.WSTOPPED)
            output = run(X)
            assert (output.ran_on, output.meets_constraints) == ("device", False)
            assert_right(output)
            process.send_signal(signal.SIGCONT)


def test_a_zoo_does_not_hide_a_refusal(zoo, graph_bundle):
    with edge(zoo) as (address, _):
        model = load(zoo, edge=address)
    with model, edge(graph_bundle, listen=address):
        eventually(lambda: isinstance(next(model.stream([X])), Refusal))


def test_the_edge_answers_probes_and_bounds_them(zoo, address):
    with raw_client(address, zoo) as client:
        timed = [client.ask(client.request(HEADER.pack(200, 0), kind=Kind.PROBE)).header for _ in range(2)]
        assert all(x.kind == Kind.REPLY and x.compute_us > 0 and not x.size for x in timed)
        assert client.ask(client.request(bytes(frames.PROBE_BYTES), kind=Kind.PROBE, partition=0)).body == b""
        for body in (HEADER.pack(201, 0), HEADER.pack(0, 0), b"1"):
            assert client.ask(client.request(body, kind=Kind.PROBE)).header.reason == Reason.BAD_INPUT
    for changes in ({"partition": 2}, {"partition": 0, "size": frames.PROBE_BYTES + 1}):
        with raw_client(address, zoo) as client:
            assert client.ask(client.request(bytes(8), kind=Kind.PROBE, **changes)).header.reason == Reason.MALFORMED


def test_each_text_model_reads_with_its_own_words_and_within_its_own_bound(tmp_path):
    def reader(name, nodes, seed):
        spec = graph(nodes, 100, 4, text={"vectors": "words.npz"})
        source = make_source(spec, aggregate("source", "mean"), pool("max"), combine(2), name=name, seed=seed)
        return replace(source, words=pack_words(list("abcdef"), uniform(6, 4, seed=seed), 8))

    members = [Member(reader("short", 3, 1), {"test": 0.9}), Member(reader("long", 5, 2), {"test": 0.8})]
    (path := tmp_path / "text.txt").write_text("a b c d")
    with load(build_zoo(Zoo(members), tmp_path / "zoo")) as model:
        outputs = list(model.stream(["a b", model.prepare(path), "a b c d e f", "unknown", (uniform(2, 4), [])]))
        assert [getattr(x, "model", type(x)) for x in outputs] == ["short", "long", *[InputError] * 3]
        for output, sentence in zip(outputs, ["a b", "a b c d"], strict=False):
            model.use(output.model)
            np.testing.assert_array_equal(model(*model.prepare(sentence)), output)
        assert not np.allclose(model("a b"), outputs[0])


def test_run_and_bench_tell_what_was_chosen(zoo, address, tmp_path):
    np.save(tmp_path / "cloud.npy", X)
    device = shutil.copytree(zoo / "device", tmp_path / "device")
    python = os.environ.get("GCODEC_OLDEST_PYTHON", sys.executable)
    run = python, device / "gcodec.pyz", "run", tmp_path / "cloud.npy", "--edge", address
    line = json.loads(output_of(*run, "--json", "--max-latency", "100s"))
    assert (line["model"], line["meets_constraints"]) == ("large", True)
    assert "past the constraints]" in output_of(*run, "--max-energy", "0.001uJ")
    options = "--bandwidth", "10Mbps", "--requests", 10, "--max-latency", "100s", "--model", "small"
    report = json.loads(output_of(GCODEC, "bench", zoo, *options, "--json"))
    assert report["model"] == "small" and report["dispatch"]["constraints"]["max_latency_ms"] == 1e5
    assert sum(choice["requests"] for choice in report["dispatch"]["choices"]) == 20


def test_the_commands_compile_and_inspect_a_zoo(tmp_path):
    write_zoo(tmp_path / "zoo", ZOO)
    command = GCODEC, "compile", "zoo", "--device", "host", "--edge", "host"
    assert "leave out --no-fallback" in refusal(*command, "--no-fallback", cwd=tmp_path)
    assert "Some mappings send the raw input" in output_of(GCODEC, "inspect", "zoo", cwd=tmp_path)
    said = output_of(*command, "--keep-input-local", cwd=tmp_path)
    assert "2 models and 4 mappings" in said and "at 10 Mbps 2.5 ms measured" in said and "raw input" not in said
    assert [plan.name for plan in Side(tmp_path / "build/shapes/device").plans] == ["split:pool0", "device"] * 2
