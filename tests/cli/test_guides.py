"""Runs the commands and programs in the README and in the guide to importing, as they are written there.

Only the machines differ: each is a home folder behind an sshd on loopback, with this machine's CPU. The
Pi keeps its speed on paper, so that cuts are placed as they would be for it.
"""

import json
import re
import runpy
import shlex
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import trimesh

from gcodec.search import from_pyg  # noqa: F401 (the guide's module needs the kNN that this supplies)
from gcodec.targets.target import host_isa
from support import needs
from support.bundles import GCODEC, ROOT, output_of, save, serving, uniform
from support.in_process import succeeds
from support.link import free_address
from support.models import aggregate, combine, knn, make_source, points, pool
from support.modules import seeded
from support.sshd import machines

MACHINES = {"pi@raspberrypi": "pi-a", "me@server": "server", "pi4": "slow.toml", "i7": "host"}
# Added to each command of that name, to keep it short.
SHORTER = {"train": ["--epochs", "1"], "bench": ["--requests", "5"]}


def commands_in(text):
    """The lines of indented blocks, less `make`, which is what runs this."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL).replace("\\\n", " ")
    commands = [shlex.split(line, comments=True) for line in prose.splitlines() if line.startswith("    ")]
    return [words for words in commands if words and words[0] not in ("make", "pip")]


def programs_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Gives a function that runs one command, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    pi = (ROOT / "targets/builtin/pi4.toml").read_text()
    (tmp_path / "slow.toml").write_text(f'isa = "{host_isa().name}"\ncache_kib = 256\n{pi[pi.index("[power]") :]}')
    with ExitStack() as running:
        ssh_config, servers = running.enter_context(machines(tmp_path)), {"server:7447": free_address()}

        def run(command):
            program, *words = (servers.get(word) or MACHINES.get(word, word) for word in command)
            if program == "ssh":
                return output_of("ssh", "-F", ssh_config, words[0], needs.oldest_python(), *words[2:])
            assert program == "gcodec", command
            if words[-1] == "&":
                *serve, option, address, _ = words
                assert option == "--listen", command
                servers[address], _ = running.enter_context(serving(GCODEC, *serve))
                return ""
            if words[0] == "deploy":
                words += ["--ssh-config", ssh_config, "--python", needs.oldest_python()]
                words += ["--listen", servers["server:7447"]]
            return succeeds(*words, *SHORTER.get(words[0], []))

        yield run


def test_the_guide_to_importing(follow, tmp_path, monkeypatch):
    guide = (ROOT / "docs/importing.md").read_text().partition("## Options")[0]
    module, program = programs_in(guide)
    (tmp_path / "net.py").write_text(module)
    torch.manual_seed(0)
    model = seeded(runpy.run_path("net.py")["Net"](classes=3)).eval()
    torch.save(model.state_dict(), "net.pt")
    cloud = uniform(300, 3) * [5, 1, 2] + 9
    np.savetxt(tmp_path / "pi-a/cloud.xyz", cloud)

    *_, last = commands = commands_in(guide)
    assert [words[1] for words in commands[:-1]] == ["import", "compile", "verify", "deploy"]
    for command in commands[:-1]:
        follow(command)
    answer = json.loads(follow([*last, "--json"]).splitlines()[-1])
    cloud -= cloud.mean(axis=0)
    expected = model(torch.tensor(cloud / abs(cloud).max()).float(), None)[0].detach().numpy()
    np.testing.assert_allclose(answer["output"], expected, rtol=1e-3)
    assert answer["label"] == ["chair", "lamp", "table"][expected.argmax()] and answer["ran_on"] != "device"

    monkeypatch.syspath_prepend(tmp_path)
    exec(program, {})
    del sys.modules["net"]
    assert (tmp_path / "net/arch.safetensors").read_bytes() == (tmp_path / "imported/Net/arch.safetensors").read_bytes()


def test_the_readme(follow, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    trimesh.PointCloud(uniform(400, 3)).export("cloud.ply")
    save(make_source(points(32), knn(4), aggregate("relative", "max"), pool("max"), combine(2)), tmp_path / "arch.json")
    for index in range(24):
        (folder := tmp_path / "my_clouds" / ["flat", "round"][index % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{index}.npy", uniform(40, 3, seed=index) * [1, 1, 0.1 + index % 2])

    printed = {command[1]: follow(command) for command in commands_in(readme)}
    assert printed["run"].startswith("cloud.ply: ") and "Verified" in printed["verify"]
    for program in programs_in(readme):
        exec(program, {"frame": uniform(2000, 3)})
