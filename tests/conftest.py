import itertools
import os
import shutil
from contextlib import ExitStack

import pytest

# Tests run side by side, so the libraries' own threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")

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
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture
def compiled(tmp_path):
    folders = (tmp_path / str(index) for index in itertools.count())
    with ExitStack() as opened:
        yield lambda source, backend, edge=None: Compiled(source, next(folders), backend, opened, edge)
