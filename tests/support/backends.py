"""Runs every plan of a model on one back end, against the reference."""

from contextlib import closing

from gcodec.compiler.verify import Replay
from gcodec.runtime.agreement import TOLERANCE
from gcodec.runtime.manifest import open_sides
from gcodec.runtime.sample import Sample
from support.bundles import build

NATIVE = ["host", "i7", "x86-64", "pi4", "pi-32bit"]
BACKENDS = [*NATIVE, "cuda", "onnx"]


class Compiled:
    def __init__(self, source, folder, backend, opened, edge=None):
        target = "host" if backend == "onnx" else backend
        sides = open_sides(build(source, folder, target, edge or target))
        kind = "onnx" if backend == "onnx" else "native"
        self.replays = [opened.enter_context(closing(Replay(source, sides, plan, kind))) for plan in sides[0].plans]

    def run(self, x, edge_index=None):
        return self.replays[0].run(Sample(x, edge_index))

    def check(self, x, edge_index=None):
        for replay in self.replays:
            error, fault = replay.check(Sample(x, edge_index))
            assert error <= TOLERANCE, fault
        return self.run(x, edge_index)[0]
