"""The form of exported partitions. `test_backends` runs them."""

import onnx
import pytest

from gcodec.compiler.onnx.export import export_partition
from gcodec.compiler.partition import partition
from gcodec.compiler.passes import run_passes
from support.models import random_source


def export(ir):
    return [export_partition(ir, part) for part in partition(ir)]


@pytest.mark.parametrize("seed", range(100, 120))
def test_models_are_standard_repeatable_and_declare_only_what_they_read(seed):
    models = export(run_passes(random_source(seed).graph))
    again = export(run_passes(random_source(seed).graph))
    assert [model.SerializeToString() for model in models] == [model.SerializeToString() for model in again]
    for model in models:
        onnx.checker.check_model(model, full_check=True)
        assert (model.ir_version, [(opset.domain, opset.version) for opset in model.opset_import]) == (7, [("", 13)])
        inputs = {value.name for value in model.graph.input}
        assert inputs <= {name for node in model.graph.node for name in node.input}
        assert not inputs & {value.name for value in model.graph.output}
