"""A bundle from C: the header, the example, and the checks behind the interface."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gcodec.compiler.glue import GLUE
from gcodec.runtime import InputError, load
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.onnx_engine import OnnxEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from gcodec.runtime.status import Status
from support import needs
from support.bundles import LABELS, ROOT, output_of, refusal, uniform
from support.link import edge

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
LABEL_PRINTER = """
#include <stdio.h>
#include "gcodec.h"
int main(void) {
  const gcodec_model *model = gcodec_describe()->plans[0].model;
  for (uint32_t i = 0; i < model->output_width; i++) printf("%s|", model->labels[i]);
  return gcodec_abi_version() != GCODEC_ABI_VERSION;
}
"""


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++11", "-xc++"]])
def test_the_header_compiles_and_labels_stay_text(bundle, tmp_path, compiler):
    needs.program(compiler[0])
    (tmp_path / "main.c").write_text(LABEL_PRINTER)
    side = bundle / "device"
    output_of(*compiler, *STRICT, f"-I{side}", "main.c", f"-L{side}", "-lgcodec", f"-Wl,-rpath,{side}", cwd=tmp_path)
    assert output_of(tmp_path / "a.out") == "".join(f"{label}|" for label in LABELS)


def test_the_example_runs_two_libraries_in_one_process(copy, tmp_path):
    program = tmp_path / "classify"
    source = ROOT / "examples/classify.c"
    output_of(needs.program("gcc"), "-std=c99", *STRICT, f"-I{copy}/device", source, "-o", program, "-ldl")
    with load(copy) as model:
        for seed in range(4):
            x = uniform(5 + 60 * seed, 3, seed=seed).astype(np.float64) ** (1 + 2 * seed)
            text = "\n".join(" ".join(map(str, row)) for row in x)
            assert output_of(program, copy, input=text) == f"{model.label(model(x))}\n"
    assert "NaN" in refusal(program, copy, input="0 0 nan")
    assert "bounds" in refusal(program, copy, input="")
    weights = bytearray((copy / "edge/weights.bin").read_bytes())
    weights[100] ^= 1
    (copy / "edge/weights.bin").write_bytes(weights)
    assert "damaged" in refusal(program, copy, input="0 0 0")


def test_the_c_client_runs_a_split_bundle_against_serve(bundle, graph_bundle, tmp_path):
    needs.need(Path("/usr/include/openssl/ssl.h").exists(), "libssl-dev is not installed")
    side, program, x = bundle / "device", tmp_path / "client", uniform(150, 3)
    libraries = f"-L{side}", "-lgcodec", f"-Wl,-rpath,{side}", "-lssl", "-lcrypto"
    output_of(
        needs.program("gcc"), "-std=c99", *STRICT, f"-I{side}", ROOT / "examples/client.c", "-o", program, *libraries
    )
    with edge(bundle, graph_bundle) as (address, _), load(bundle) as model:
        for cloud in (x[:1], x[:9] ** 3, x):
            text = "\n".join(" ".join(map(str, row)) for row in cloud)
            assert output_of(program, side, address, input=text) == f"{model.label(model(cloud))}\n"
        shutil.copytree(side, tmp_path / "other")
        for path in graph_bundle.glob("device/*.pem"):
            shutil.copy(path, tmp_path / "other")
        assert "not served" in refusal(program, tmp_path / "other", address, input=text)


def test_python_and_c_number_the_statuses_alike():
    declared = re.findall(r"GCODEC_(\w+) = (\d+),?\n", (GLUE / "gcodec.h").read_text())
    assert {name: int(value) for name, value in declared} == {status.name: status.value for status in Status}


def test_a_carry_serves_only_its_own_request(bundle):
    device, server = (NativeEngine(Side(bundle / name), 1) for name in ("device", "edge"))
    plan = Side(bundle / "device").plans[0]
    first, second, unused = Request(plan), Request(plan), Request(plan)
    unused.carry.fill(bytes(plan.carry_bytes))
    for request, nodes in ((first, 30), (second, 40)):
        device.start(request, Sample(uniform(nodes, 3)))
        server.resume(request)
    own = first.carry
    for first.carry, message in ((second.carry, "does not fit"), (unused.carry, "carry is not")):
        with pytest.raises(InputError, match=message):
            device.resume(first)
    first.carry = own
    device.resume(first)
    with load(bundle) as model:
        np.testing.assert_array_equal(first.result(), model(uniform(30, 3)))


@pytest.fixture(scope="module")
def edges(graph_bundle):
    device, side = Side(graph_bundle / "device"), Side(graph_bundle / "edge")
    request = Request(device.plans[0])
    NativeEngine(device, 1).start(request, Sample(uniform(7, 5), np.array([[0, 1, 6], [2, 2, 3]])))
    return side.plans[0], bytes(request.payload.content), [NativeEngine(side, 1), OnnxEngine(side, 1)]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 155), st.integers(0, 255), max_size=4), st.sampled_from([0, 0, 0, 1, 4, 152]))
def test_both_decoders_judge_a_garbled_payload_alike(edges, changes, dropped):
    plan, payload, engines = edges
    garbled = bytes(changes.get(index, byte) for index, byte in enumerate(payload))[: len(payload) - dropped]
    accepted = []
    for engine in engines:
        request = Request(plan)
        request.partition = 1
        request.payload.fill(garbled)
        try:
            engine.resume(request)
            accepted.append(True)
        except InputError:
            accepted.append(False)
    assert accepted[0] == accepted[1] and (accepted[0] or garbled != payload)
