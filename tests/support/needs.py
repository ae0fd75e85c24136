"""What some tests need from the machine. They skip without it, except in CI, which installs it all."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("GCODEC_NO_SKIPS") else pytest.skip)(reason)
    return present


def program(name):
    return need(shutil.which(name), f"{name} is not installed")


def root():
    """Privileges cannot be installed, so even CI may lack them."""
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("namespaces, mounts and sshd need root, with its full capabilities")


def data():
    """The data sets are not part of the project, so even CI may lack them."""
    if not os.environ.get("GCODEC_DATA"):
        pytest.skip("GCODEC_DATA does not name the data sets' folder")
    return Path(os.environ["GCODEC_DATA"])


def oldest_python():
    return need(os.environ.get("GCODEC_OLDEST_PYTHON"), "GCODEC_OLDEST_PYTHON does not name a Python 3.8 with NumPy")


def newest_python():
    return need(os.environ.get("GCODEC_NEWEST_PYTHON"), "GCODEC_NEWEST_PYTHON does not name a Python 3.15 with NumPy")
