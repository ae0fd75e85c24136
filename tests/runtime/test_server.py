"""The edge server, with clients that misbehave."""

import shutil
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from gcodec.runtime import LinkError, Refusal, Unreachable, load
from gcodec.runtime.edge import log
from gcodec.runtime.edge.worker import Worker
from gcodec.runtime.link import frames
from gcodec.runtime.link.credentials import strict_context
from gcodec.runtime.link.frames import Header, Kind, Reason
from gcodec.runtime.link.transport import parse_address
from support.bundles import GCODEC, NODE_LABELLER, build, output_of, reweighted, uniform
from support.link import PATIENCE, edge, eventually, raw_client

GRAPH = uniform(7, 5), np.array([[0, 1, 6], [2, 2, 3]])


@pytest.fixture(scope="module")
def address(graph_bundle):
    """A well-behaved device is served before and after all that the tests do."""
    with edge(graph_bundle) as (address, _), load(graph_bundle, edge=address, fallback=False) as model:
        before = model(*GRAPH)
        yield address
        np.testing.assert_array_equal(model(*GRAPH), before)


@pytest.fixture
def client(address, graph_bundle):
    with raw_client(address, graph_bundle) as client:
        yield client


def answers(bundle, address):
    with suppress(LinkError), load(bundle, edge=address, fallback=False) as model:
        return model(*GRAPH).tolist()


def test_frames_may_come_a_byte_at_a_time_or_joined(client):
    request = client.request(client.payload(*GRAPH))
    for byte in request[:-1]:
        client.connection.sendall(bytes([byte]))
    replies = [client.ask(request[-1:] + request * 99), *(client.receive() for _ in range(99))]
    assert {(reply.header.kind, reply.header.partition, reply.body) for reply in replies} == {
        (Kind.REPLY, 2, replies[0].body)
    }


def test_a_bad_request_is_refused_and_the_connection_goes_on(client):
    payload = client.payload(*GRAPH)
    for request, reason, message in [
        (client.request(payload[:-4]), Reason.BAD_INPUT, b"length"),
        (client.request(b""), Reason.BAD_INPUT, b"length"),
        (client.request(payload[:8] + b"\x07" + payload[9:]), Reason.BAD_INPUT, b"index"),
        (client.request(b"\xff" * 4 + payload[4:]), Reason.BAD_INPUT, b"bounds"),
        (client.request(payload, encoding=1), Reason.BAD_INPUT, b"damaged"),
        (client.request(payload * 9000, plan=b"p" * 16), Reason.UNKNOWN_PLAN, b"not served"),
    ]:
        header, text = client.ask(request)
        assert (header.kind, header.reason, header.number) == (Kind.ERROR, reason, 1) and message in text
    assert client.ask(client.request(payload)).header.kind == Kind.REPLY


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (b"GET / HTTP/1.1\r\n", Reason.MALFORMED),
        (b"GCDC\x02", Reason.VERSION),
        *(({key: 2**32 - 1}, Reason.MALFORMED) for key in ("size", "payload_size", "partition")),
        ({"partition": 2}, Reason.MALFORMED),
        ({"kind": Kind.REPLY}, Reason.MALFORMED),
    ],
)
def test_a_broken_frame_gets_its_reason_and_ends_the_connection(client, change, reason):
    data = change if isinstance(change, bytes) else client.request(b"", **change)
    assert client.ask(data + bytes(200_000)).header.reason == reason and client.receive() is None


def test_only_a_device_of_the_same_authority_is_heard(address, bundle, graph_bundle):
    for credentials in (None, graph_bundle / "edge", bundle / "device"):
        context = strict_context(is_server=False)
        context.load_verify_locations(graph_bundle / "device/authority.pem")
        if credentials:
            context.load_cert_chain(credentials / "credentials.pem")
        with pytest.raises(ssl.SSLError, match="alert"), raw_client(address, graph_bundle, context) as client:
            client.ask(frames.encode(Header(Kind.HELLO, plan=client.plan)))
    with socket.create_connection(parse_address(address), PATIENCE) as plain:
        plain.sendall(frames.encode(Header(Kind.HELLO)))
        assert b"GCDC" not in plain.makefile("rb").read()


def test_a_device_cannot_pose_as_the_edge(graph_bundle, tmp_path):
    shutil.copytree(graph_bundle / "edge", tmp_path / "edge")
    shutil.copy(graph_bundle / "device/credentials.pem", tmp_path / "edge")
    with edge(tmp_path / "edge") as (address, _), pytest.raises(Refusal, match="not those of this bundle's edge"):
        load(graph_bundle, edge=address)


def test_one_authority_cannot_use_another_s_plan(bundle, graph_bundle):
    with edge(bundle, graph_bundle) as (address, _), raw_client(address, bundle) as other:
        with raw_client(address, graph_bundle) as own:
            assert other.ask(own.request(own.payload(*GRAPH))).header.reason == Reason.UNKNOWN_PLAN


def test_idle_slow_and_deaf_clients_are_dropped(graph_bundle):
    with edge(graph_bundle, "--timeout", "1s") as (address, _), ExitStack() as opened:
        silent = opened.enter_context(socket.create_connection(parse_address(address), PATIENCE))
        idle, slow, deaf = (opened.enter_context(raw_client(address, graph_bundle)) for _ in range(3))
        request = slow.request(slow.payload(uniform(50, 5), GRAPH[1]))
        slow.connection.sendall(request[:-1])
        with pytest.raises((ConnectionError, ssl.SSLError)):
            eventually(lambda: deaf.connection.sendall(request * 1000))
        assert idle.receive().header.reason == slow.receive().header.reason == Reason.TOO_SLOW
        assert silent.recv(1) == b"" and answers(graph_bundle, address)


def test_a_full_server_says_busy_and_strangers_take_no_place(graph_bundle):
    with edge(graph_bundle, "--max-devices", 1, stderr=subprocess.DEVNULL) as (address, _), ExitStack() as opened:
        for _ in range(300):
            opened.enter_context(socket.create_connection(parse_address(address), PATIENCE))
        with load(graph_bundle, edge=address, fallback=False):
            with pytest.raises(Unreachable, match="busy"):
                load(graph_bundle, edge=address, fallback=False)
            second = opened.enter_context(load(graph_bundle, edge=address))
            assert second(*GRAPH).ran_on == "device"
        eventually(lambda: second(*GRAPH).ran_on == "edge")


def test_sigterm_answers_what_was_taken_and_the_log_has_no_payload(graph_bundle):
    with edge(graph_bundle, stderr=subprocess.PIPE) as (address, process):
        with raw_client(address, graph_bundle) as client:
            client.ask(client.request(b"secret!!" * 5))
            first = client.ask(client.request(client.payload(*GRAPH)) * 12)
            process.send_signal(signal.SIGTERM)
            rest = list(iter(client.receive, None))
        assert [frame.body for frame in rest[:-1]] == [first.body] * 11 and rest[-1].header.reason == Reason.BUSY
        assert process.wait(PATIENCE) == 0
        logged = process.stderr.read()
    assert "device at 127.0.0.1" in logged and "answered 13 requests" in logged and "secret" not in logged


def test_bundles_come_and_go_and_a_copy_keeps_the_version_before(graph_bundle, tmp_path):
    newer = build(reweighted(NODE_LABELLER), tmp_path / "newer", authority=graph_bundle)
    (watched := tmp_path / "watched").mkdir()
    with edge(watched) as (address, _):
        assert not answers(graph_bundle, address)
        shutil.copytree(graph_bundle / "edge", watched / "a")
        before = eventually(lambda: answers(graph_bundle, address))
        with pytest.raises(Refusal, match="not served"):
            load(newer, edge=address)
        shutil.copytree(newer / "edge", watched / "a", dirs_exist_ok=True)
        assert eventually(lambda: answers(newer, address)) != before == answers(graph_bundle, address)
        shutil.rmtree(watched / "a")
        eventually(lambda: not answers(newer, address))


def test_a_revoked_device_is_shut_out_at_once_and_a_recompile_renews_it(tmp_path):
    bundle = build(NODE_LABELLER, tmp_path)
    (tmp_path / "watched").mkdir()
    with edge(bundle, tmp_path / "watched") as (address, _), load(bundle, edge=address) as model:
        (tmp_path / "watched").rmdir()
        output_of(GCODEC, "revoke", bundle, "device")
        assert "revoked" in str(eventually(lambda: isinstance(e := next(model.stream([GRAPH])), Refusal) and e))
        assert not answers(bundle, address)
        assert answers(build(NODE_LABELLER, tmp_path), address)


def test_the_worker_gives_each_device_a_turn():
    order, may_start = [], threading.Event()
    worker = Worker(lambda task: order.append(task.owner))
    for owner in "-aaaaabbc":
        worker.add(SimpleNamespace(owner=owner, run=lambda _: may_start.wait()))
    may_start.set()
    eventually(lambda: len(order) == 9)
    worker.stop()
    assert "".join(order) == "-abcabaaa"


def test_the_log_is_bounded_and_counts_what_it_left_out(capsys, monkeypatch):
    monkeypatch.setattr(log, "LINES_A_SECOND", 0)
    write = log.Log()
    for _ in range(1000):
        write("a\nb\x1b")
    write("last", always=True)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == log.BURST_LINES + 1 and "900 earlier lines" in lines[-1] and lines[0].endswith("a\\nb\\x1b")
