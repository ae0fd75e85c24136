"""A device and an edge in two network namespaces, with a shaped link that can be cut."""

import itertools
from contextlib import closing

import numpy as np
import pytest

from benchmarks.network import EDGE_ADDRESS, Network
from benchmarks.soak import FAULTS, FaultyEdge
from gcodec.runtime import load
from support import needs
from support.bundles import uniform
from support.link import eventually

CLOUDS = [uniform(20 + seed, 3, seed=seed) for seed in range(37)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stream_outlives_its_edge_and_goes_back_to_it(bundle, fault):
    needs.root(), needs.program("tc"), needs.program("nft")
    with load(bundle) as model:
        expected = list(model.stream(CLOUDS))
    with closing(Network()) as network, closing(FaultyEdge(bundle, network)) as edge:
        network.shape(10e6)
        with network.on("device"):
            model = load(bundle / "device", edge=EDGE_ADDRESS)
        frame, indices = np.empty((60, 3), np.float32), itertools.count()

        def sensor():
            for x in itertools.cycle(CLOUDS):
                frame[: len(x)] = x  # so a fallback must have its own copy
                yield frame[: len(x)]

        def places():
            batch = list(itertools.islice(outputs, 30))
            for output, index in zip(batch, indices, strict=False):
                assert output.index == index
                np.testing.assert_allclose(output, expected[index % len(CLOUDS)], atol=1e-5)
            return {output.ran_on for output in batch}

        with model, closing(model.stream(sensor())) as outputs:
            eventually(lambda: places() == {"edge"})
            edge.fail(fault)
            eventually(lambda: places() == {"device"})
            edge.mend()
            eventually(lambda: places() == {"edge"})
