import itertools
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

# Tests run side by side, so the libraries' own threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GCODEC_CACHE"] = str(Path(__file__).parents[1] / "build" / "test-cache")

from support.backends import Compiled
from support.bundles import CLASSIFIER, NODE_LABELLER, build


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """`CLASSIFIER` for this machine. Not to be changed."""
    return build(CLASSIFIER, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def graph_bundle(tmp_path_factory):
    return build(NODE_LABELLER, tmp_path_factory.mktemp("graph"))


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """For a test that changes a kernel's generator, which the cache could not know."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GCODEC_CACHE", str(folder))
    return folder


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture
def compiled(tmp_path):
    folders = (tmp_path / str(index) for index in itertools.count())
    with ExitStack() as opened:
        yield lambda source, backend, edge=None: Compiled(source, next(folders), backend, opened, edge)
