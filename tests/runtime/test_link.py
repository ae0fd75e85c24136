"""A device and an edge server on loopback."""

import itertools
import os
import queue
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from gcodec.runtime import BundleError, GcodecError, InputError, Refusal, Unreachable, load
from gcodec.runtime.link import client
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.link.transport import TlsTransport
from gcodec.runtime.pipeline import MOST_IN_FLIGHT
from support.bundles import CLASSIFIER, GCODEC, build, execute, refusal, uniform
from support.link import PATIENCE, edge, eventually, free_address
from support.models import COMMUNICATE, aggregate, combine, connect, knn, make_source, points, pool, with_codecs

CLOUDS = [uniform(1 + 7 * seed, 3, seed=seed) for seed in range(28)]


@pytest.fixture(scope="module")
def address(bundle, graph_bundle):
    with edge(bundle, graph_bundle) as (address, _):
        yield address


@pytest.fixture(scope="module")
def expected(bundle):
    with load(bundle) as model:
        return list(model.stream(CLOUDS))


@pytest.fixture(params=["remote", "local"])
def model(request, bundle, address):
    with load(bundle, edge=address if request.param == "remote" else None, fallback=False) as model:
        yield model


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_one_node_and_no_edges_cross_the_wire(graph_bundle, backend):
    with edge(graph_bundle / "edge", "--backend", backend) as (address, _):
        with load(graph_bundle / "device", edge=address, fallback=False) as remote, load(graph_bundle) as local:
            for sample in [(uniform(1, 5), []), (uniform(50, 5), np.arange(600).reshape(2, 300) % 50)]:
                np.testing.assert_allclose(remote(*sample), local(*sample), atol=1e-5)
            with pytest.raises(InputError, match="overflow"):
                remote(np.full((2, 5), 3e38), [[0, 0], [1, 1]])
            assert next(remote.stream([(uniform(1, 5), [])])).shape == (1, 3)


def test_a_stream_keeps_order_and_puts_each_error_in_its_place(model, expected):
    inputs = [*CLOUDS[:9], CLOUDS[9] * np.nan, "text", *CLOUDS[11:]] * 5
    outputs = list(model.stream(inputs))
    assert [output.index for output in outputs] == list(range(len(inputs)))
    for output, right in zip(outputs, itertools.cycle(expected)):
        if output.index % len(CLOUDS) in (9, 10):
            with pytest.raises(InputError):
                model.label(output)
        else:
            np.testing.assert_array_equal(output, right)
    assert type(outputs[0].max()) is np.float32 and type(outputs[0] + 1) is np.ndarray


@pytest.mark.parametrize("latest", [False, True])
def test_a_result_never_waits_for_the_next_input(model, expected, latest):
    inputs = queue.Queue()
    outputs = model.stream(iter(lambda: inputs.get(timeout=PATIENCE), None), latest=latest)
    for x, right in zip(CLOUDS[:5], expected, strict=False):
        inputs.put(x.tolist())
        np.testing.assert_array_equal(next(outputs), right)
    inputs.put(None)
    assert not list(outputs)


def test_a_source_that_fails_loses_no_earlier_result(model):
    def source():
        yield from CLOUDS
        raise KeyError("sensor")

    outputs = model.stream(source())
    assert len(list(itertools.islice(outputs, len(CLOUDS)))) == len(CLOUDS)
    with pytest.raises(KeyError, match="sensor"):
        next(outputs)


def test_an_endless_source_is_held_back_and_let_go(model):
    read = itertools.count()
    with closing(model.stream(CLOUDS[3] for _ in read)) as outputs:
        assert len(list(itertools.islice(outputs, 500))) == 500
    eventually(lambda: all(thread.name != "gcodec feeder" for thread in threading.enumerate()))
    assert next(read) <= 500 + MOST_IN_FLIGHT and model(CLOUDS[3]).shape == (4,)


def test_latest_skips_to_the_newest_frame_and_says_so(model, expected):
    frame, is_over = np.empty_like(CLOUDS[5]), threading.Event()

    def sensor():
        for index in range(300):
            frame[:] = CLOUDS[5] if index == 299 else index
            yield frame
        frame[:] = np.nan
        is_over.set()

    outputs = model.stream(sensor(), latest=True)
    seen = [next(outputs)]
    assert is_over.wait(PATIENCE)
    seen += outputs
    assert len(seen) < 9 and seen[-1].index == 299 and sum(1 + output.skipped for output in seen) == 300
    np.testing.assert_array_equal(seen[-1], expected[5])


def test_threads_share_one_connection(model, expected):
    with ThreadPoolExecutor(6) as threads:
        streams = [threads.submit(list, model.stream(CLOUDS)) for _ in range(2)]
        np.testing.assert_equal(list(threads.map(model, CLOUDS * 8)), expected * 8)
        np.testing.assert_equal([stream.result() for stream in streams], [expected] * 2)


def test_closing_ends_a_stream(model):
    outputs = model.stream(itertools.repeat(CLOUDS[3]))
    next(outputs)
    model.close()
    with pytest.raises(GcodecError, match="closed"):
        list(outputs)


def test_many_cuts_overlap_on_a_slow_link_with_compression_both_ways(tmp_path):
    wide = [COMMUNICATE, combine(32, act="relu"), COMMUNICATE, aggregate("source", "max")]
    source = make_source(
        points(200), knn(4), combine(32, act="relu", id="a"), *wide * 3, connect("add", "a"), pool("max")
    )
    build(with_codecs(source, "exact", "exact", "int8", "fp16"), tmp_path)
    with edge(tmp_path) as (address, _), load(tmp_path) as local:
        transport = TlsTransport(address, tmp_path / "device", Link(20e6, 0.02).route)
        with load(tmp_path, edge=transport, fallback=False) as remote:
            outputs = list(remote.stream(CLOUDS))
            for kernel, sent in ((0, 1), (3, 4)):  # each side, and the link that follows it
                eventually(lambda a=kernel, b=sent: (x := remote(CLOUDS[-1]).stages)[b].size < 0.8 * x[a].size)
        np.testing.assert_equal(outputs, list(local.stream(CLOUDS)))
    assert any(later.stages[0].start < earlier.stages[-1].end for earlier, later in itertools.pairwise(outputs))
    assert len(outputs[-1].stages) == 16


def test_a_frame_larger_than_every_buffer_crosses(tmp_path):
    build(make_source(points(100_000, 32), COMMUNICATE, combine(32)), tmp_path)
    x = uniform(100_000, 32)
    with (
        edge(tmp_path) as (address, _),
        load(tmp_path, edge=address, fallback=False) as remote,
        load(tmp_path) as local,
    ):
        assert all(np.array_equal(output, local(x)) for output in [remote(x), *remote.stream([x] * 4)])


def test_an_edge_never_reached_is_warned_about_until_it_comes(bundle, expected, caplog, monkeypatch):
    monkeypatch.setattr(client, "_WARNING_SECONDS", 0.05)
    address = free_address()
    with pytest.raises(Unreachable, match="gcodec serve"):
        load(bundle, edge=address, fallback=False)
    with load(bundle / "device", edge=address) as model:
        output = model(CLOUDS[9])
        assert output.ran_on == "device"
        np.testing.assert_allclose(output, expected[9], atol=1e-5)
        eventually(lambda: caplog.text.count("never been reached") >= 3)
        with edge(bundle, listen=address):
            eventually(lambda: model(CLOUDS[9]).ran_on == "edge")


def test_a_missed_deadline_falls_back_or_fails(bundle):
    with edge(bundle) as (address, process):
        with (
            load(bundle, edge=address, deadline=0.2) as model,
            load(bundle, edge=address, deadline=0.2, fallback=False) as strict,
        ):
            os.waitid(os.P_PID, process.send_signal(signal.SIGSTOP) or process.pid, os.WSTOPPED)
            assert model(CLOUDS[9]).ran_on == "device"
            with pytest.raises(Unreachable, match=r"deadline of 0\.2 s"):
                strict(CLOUDS[9])
            process.send_signal(signal.SIGCONT)
            eventually(lambda: all(getattr(next(m.stream(CLOUDS)), "ran_on", "") == "edge" for m in (model, strict)))


def test_without_a_fallback_requests_wait_out_a_restart(tmp_path, bundle, expected):
    build(CLASSIFIER, tmp_path, fallback=False)
    assert (tmp_path / "device/weights.bin").stat().st_size < (bundle / "device/weights.bin").stat().st_size
    with pytest.raises(BundleError, match="--no-fallback"):
        load(tmp_path / "device")
    with edge(tmp_path) as (address, _):
        model = load(tmp_path / "device", edge=address)
    with model, ThreadPoolExecutor() as threads:
        outputs = threads.submit(list, model.stream(CLOUDS))
        with edge(tmp_path, listen=address):
            np.testing.assert_equal(outputs.result(), expected)


def test_a_refusal_is_never_a_reason_to_fall_back(bundle, graph_bundle, tmp_path):
    shutil.copytree(graph_bundle / "edge", tmp_path / "graph")
    np.save(tmp_path / "cloud.npy", CLOUDS[9])
    with edge(tmp_path) as (address, _):
        assert "credentials" in refusal(GCODEC, "run", bundle, tmp_path / "cloud.npy", "--edge", address)
    with edge(bundle, listen=address):
        model = load(bundle, edge=address)
    with model:
        with edge(tmp_path, listen=address):
            eventually(lambda: isinstance(next(model.stream(CLOUDS)), Refusal))
        with pytest.raises(Refusal):
            model(CLOUDS[9])


def test_only_run_falls_back(bundle, tmp_path):
    np.save(tmp_path / "cloud.npy", CLOUDS[9])
    run = GCODEC, "run", bundle, tmp_path / "cloud.npy", "--json", "--edge", free_address()
    result = execute(*run)
    assert result.returncode == 0 and '"ran_on": "device"' in result.stdout and "never been reached" in result.stderr
    for command in ([*run, "--no-fallback"], *([GCODEC, name, bundle, *run[-2:]] for name in ("bench", "verify"))):
        assert "refused" in refusal(*command)


def test_a_forked_child_is_told_to_load_again(bundle, address):
    with load(bundle, edge=address, fallback=False) as model:
        if not (child := os.fork()):
            try:
                model(CLOUDS[9])
            except GcodecError as error:
                model.close()
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0 and model(CLOUDS[9]).ran_on == "edge"


def test_an_interrupt_at_any_moment_harms_no_later_call(bundle, address, expected):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    with load(bundle, edge=address, threads=1) as model:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 300):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(100):
                    model(CLOUDS[9])
                signal.setitimer(signal.ITIMER_REAL, 0)
            np.testing.assert_allclose(model(CLOUDS[12]), expected[12], atol=1e-5)
        eventually(lambda: model(CLOUDS[9]).ran_on == "edge")
    signal.signal(signal.SIGALRM, previous)


def test_a_damaged_record_is_an_outage_and_not_a_refusal(bundle, address):
    sockets = []
    transport = TlsTransport(address, bundle / "device", lambda connection: sockets.append(connection) or connection)
    with load(bundle, edge=transport, fallback=False) as model:
        sockets[0].send(b"\x17\x03\x03\x00\x20" + bytes(32))
        assert model(CLOUDS[9]).ran_on == "edge" and len(sockets) == 2
