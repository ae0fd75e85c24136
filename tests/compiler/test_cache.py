"""Kernels are kept between compiles, and a damaged copy is never used. A compile loads no more than it needs."""

import subprocess
import sys

from gcodec.compiler.native.kernels.base import Kernel
from support.bundles import NODE_LABELLER, build


def library(bundle):
    return next((bundle / "device").glob("*.so")).read_bytes()


def test_a_kept_kernel_is_reused_and_a_damaged_one_is_made_again(tmp_path, monkeypatch, empty_cache):
    first = library(build(NODE_LABELLER, tmp_path / "cold"))
    generated, generate = [], Kernel.generate
    monkeypatch.setattr(Kernel, "generate", lambda self, symbol: generated.append(symbol) or generate(self, symbol))
    assert library(build(NODE_LABELLER, tmp_path / "warm")) == first and not generated
    entry = min(empty_cache.glob("kernels/*/*"))
    entry.write_bytes(entry.read_bytes()[:-7])
    assert library(build(NODE_LABELLER, tmp_path / "repaired")) == first and generated == [entry.name]


def test_the_compiler_does_not_load_torch_or_hide_it():
    code = "import sys, gcodec.compiler.native.build; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
