"""A device and an edge server on loopback."""

import socket

import numpy as np
import pytest

from gcodec.runtime import InputError, LinkError, frames, load
from support.bundles import GCODEC, refusal, serving, uniform


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_one_node_and_no_edges_cross_the_wire(graph_bundle, backend):
    with serving(GCODEC, "serve", graph_bundle / "edge", "--backend", backend) as (address, _):
        with load(graph_bundle / "device", edge=address) as remote, load(graph_bundle) as local:
            for sample in [(uniform(1, 5), []), (uniform(50, 5), np.arange(600).reshape(2, 300) % 50)]:
                np.testing.assert_allclose(remote(*sample), local(*sample), atol=1e-5)
            with pytest.raises(InputError, match="overflow"):
                remote(np.full((2, 5), 3e38), [[0, 0], [1, 1]])
            assert remote(uniform(1, 5), []).shape == (1, 3)


def test_another_model_and_garbage_are_refused(bundle, graph_bundle):
    with serving(GCODEC, "serve", graph_bundle) as (address, _):
        with socket.create_connection(frames.parse_address(address), 10) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert frames.receive_header(connection).kind == frames.Kind.REFUSED
        with load(bundle, edge=address) as model, pytest.raises(LinkError, match="another model"):
            model(uniform(200, 3))


def test_only_loopback_is_served(bundle):
    assert "only loopback" in refusal(GCODEC, "serve", bundle, "--listen", "0.0.0.0:0")
