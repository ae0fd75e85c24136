"""`deploy`, through a real sshd, to Python 3.8."""

import shutil
import socket
from contextlib import closing
from dataclasses import replace
from itertools import repeat

import numpy as np
import pytest

from gcodec.runtime import Refusal, load
from gcodec.runtime.link.transport import parse_address
from gcodec.runtime.manifest import Side
from gcodec.runtime.vectors import check_link
from support import needs
from support.bundles import GCODEC, NODE_LABELLER, build, execute, output_of, reweighted, uniform
from support.link import eventually, free_address
from support.sshd import machines
from support.zoos import ZOO, build_zoo

GRAPH = uniform(7, 5), np.array([[0, 1, 6], [2, 2, 3]])
FOLDER = 'my $HOME; 100% "gcodec" é'
ALL = "--edge", "server", "--device", "pi-a", "--device", "pi-b"


class Fleet:
    def __init__(self, root, config):
        self.root, self.address = root, free_address()
        self._access = "--ssh-config", config, "--python", needs.oldest_python(), "--dir", FOLDER

    def run(self, command, *arguments):
        """Each host's line, after checking that the exit status agrees with them."""
        result = execute(
            GCODEC, command, *arguments, *self._access, *["--listen", self.address] * (command == "deploy")
        )
        assert not result.stderr and result.returncode == ("FAILED" in result.stdout), result
        return {line.split()[1].rstrip(":"): line for line in result.stdout.splitlines()}

    def succeeds(self, *arguments):
        lines = self.run(*arguments)
        assert all(line.startswith("ok") for line in lines.values()), lines
        return lines

    def device(self, host):
        return self.root / host / FOLDER / "device/nodes"

    def answer(self, host):
        with load(self.device(host), edge=self.address, fallback=False) as model:
            return model(*GRAPH).tolist()

    def versions(self, host):
        return len(list((self.root / host / FOLDER / "versions").iterdir()))


@pytest.fixture
def fleet(tmp_path):
    with machines(tmp_path) as config:
        yield Fleet(tmp_path, config)


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return build(reweighted(NODE_LABELLER), tmp_path_factory.mktemp("newer"))


def test_a_zoo_is_deployed_and_rolled_back_though_only_a_later_model_changed(fleet, tmp_path):
    changed = replace(ZOO, members=[ZOO.members[0], replace(ZOO.members[1], source=reweighted(ZOO.members[1].source))])
    old, new = build_zoo(ZOO, tmp_path / "old"), shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert "reached the edge" in fleet.succeeds("deploy", old, *ALL)["pi-a"]
    fleet.succeeds("deploy", build_zoo(changed, new), *ALL[:4])
    lines = fleet.succeeds("deploy", new, *ALL, "--rollback")
    assert "is back on" in lines["pi-a"] and "never got" in lines["pi-b"]
    assert "passed" in check_link(Side(fleet.device("pi-a").with_name("shapes")), fleet.address)


def test_deploy_update_and_roll_back_under_load(fleet, graph_bundle, newer):
    assert "reached the edge" in fleet.succeeds("deploy", graph_bundle, *ALL)["pi-a"]
    old, paths = fleet.answer("pi-a"), [fleet.device(host) / "credentials.pem" for host in ("pi-a", "pi-b")]
    assert len({path.read_bytes() for path in [*paths, graph_bundle / "device/credentials.pem"]}) == 3
    assert paths[0].stat().st_mode & 0o777 == 0o600 and not list(fleet.root.rglob("authority-key.pem"))
    assert "no earlier version" in fleet.run("deploy", graph_bundle, *ALL, "--rollback")["server"]
    with (
        load(fleet.device("pi-a"), edge=fleet.address, fallback=False) as model,
        closing(model.stream(repeat(GRAPH))) as running,
    ):
        next(running)
        lines = fleet.run("deploy", newer, *ALL[:4], "--device", "offline")
        assert (
            lines["pi-a"].startswith("ok") and "refused" in lines["offline"] and lines["offline"].startswith("FAILED")
        )
        assert fleet.answer("pi-a") != old == fleet.answer("pi-b")
        assert "was already" in fleet.succeeds("deploy", newer, *ALL[:4])["server"]
        assert all(next(running).tolist() == old for _ in range(200))
    assert "left as it was" in fleet.succeeds("deploy", newer, *ALL, "--rollback")["pi-b"]
    assert "already" in fleet.succeeds("deploy", newer, *ALL, "--rollback")["pi-a"]
    assert fleet.answer("pi-a") == old == fleet.answer("pi-b")


def test_a_rollback_never_strands_a_device(fleet, graph_bundle, newer, tmp_path):
    third = build(reweighted(NODE_LABELLER), tmp_path / "third", "x86-64", "x86-64", authority=newer)
    for bundle, hosts in ((graph_bundle, ALL[:4]), (newer, ALL[:2]), (third, ALL[:4])):
        fleet.succeeds("deploy", bundle, *hosts)
    assert "no longer serves" in fleet.run("deploy", third, *ALL[:4], "--rollback")["pi-a"] and fleet.answer("pi-a")
    with pytest.raises(Refusal):
        load(graph_bundle, edge=fleet.address)


def test_one_device_is_revoked(fleet, tmp_path):
    bundle = build(NODE_LABELLER, tmp_path / "bundle")
    fleet.succeeds("deploy", bundle, *ALL)
    with load(fleet.device("pi-a"), edge=fleet.address) as model:
        fleet.succeeds("revoke", bundle, "pi-a", "--edge", "server")
        eventually(lambda: isinstance(next(model.stream([GRAPH])), Refusal))
    assert fleet.answer("pi-b") and "were revoked" in fleet.run("deploy", bundle, *ALL[:4])["pi-a"]


def test_a_full_disk_a_lost_connection_or_a_failed_test_changes_nothing(fleet, graph_bundle, newer):
    home = fleet.root / "pi-a"
    (home / FOLDER).mkdir()
    output_of("mount", "-t", "tmpfs", "-o", "size=8m", "gcodec-test", home / FOLDER)
    try:
        fleet.succeeds("deploy", graph_bundle, *ALL[:4])
        old = fleet.answer("pi-a")
        (home / FOLDER / "filler").write_bytes(bytes(shutil.disk_usage(home / FOLDER).free - 50_000))
        assert "bytes free" in fleet.run("deploy", newer, *ALL[:4])["pi-a"]
        (home / FOLDER / "filler").unlink()
        for wrapper, message in [
            ('head -c 100000 | "$@"', "ended during the copy"),
            ('ulimit -f 20; exec "$@"', "too large"),
            ('LC_ALL=C sed s/GLIBC_/GLIBX_/ | "$@"', "self-test failed"),
        ]:
            (home / "wrapper").write_text(wrapper)
            assert message in fleet.run("deploy", newer, *ALL[2:4])["pi-a"]
            assert fleet.answer("pi-a") == old and fleet.versions("pi-a") == 1
    finally:
        output_of("umount", "--lazy", home / FOLDER)


def test_the_wrong_machine_gets_no_files(fleet, tmp_path):
    lines = fleet.run("deploy", build(NODE_LABELLER, tmp_path / "bundle", "host", "pi4"), *ALL)
    assert "recompile with --edge x86-64" in lines["server"] and "the edge failed" in lines["pi-b"]
    assert not list(fleet.root.glob(f"*/{FOLDER}"))


def test_another_program_on_the_port_is_not_taken_for_the_server(fleet, graph_bundle):
    with socket.create_server(parse_address(fleet.address)):
        assert "something else listens" in fleet.run("deploy", graph_bundle, *ALL[:2])["server"]


def test_a_systemd_unit_keeps_its_paths_as_text(fleet, graph_bundle):
    home = fleet.root / "server"
    for name in ("systemctl", "loginctl"):
        (home / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls')
        (home / name).chmod(0o755)
    (home / "wrapper").write_text('PATH=$HOME:$PATH exec unshare --map-user=1000 "$@"')
    fleet.succeeds("deploy", graph_bundle, *ALL[:2], "--systemd")
    assert (home / "calls").read_text().splitlines()[-1] == "systemctl --user enable --now gcodec-edge.service"
    analyse = needs.program("systemd-analyze"), "verify", home / ".config/systemd/user/gcodec-edge.service"
    dump = output_of("env", "SYSTEMD_LOG_LEVEL=debug", *analyse)
    # systemd halves the dollars only when it starts the command.
    assert 'my \\$\\$HOME; 100% \\"gcodec\\" é/edge" --listen=' in dump
