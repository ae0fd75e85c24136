"""The credentials that `compile` makes."""

import shutil

import pytest

from gcodec.runtime import BundleError, GcodecError, load
from support import needs
from support.bundles import CLASSIFIER, GCODEC, NODE_LABELLER, build, execute, output_of, reweighted, save


def keys(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.pem")}


def test_keys_are_private_announced_once_kept_and_ignored_by_git(tmp_path):
    def compiled(source):
        targets = "--device", "host", "--edge", "host"
        return output_of(GCODEC, "compile", save(source, tmp_path / "arch.json"), *targets, "-o", tmp_path / "out")

    printed, first = compiled(NODE_LABELLER), keys(tmp_path / "out")
    assert "new authority" in printed and "raw input crosses" in printed
    printed = compiled(CLASSIFIER)
    assert "authority" not in printed and "raw input" not in printed and keys(tmp_path / "out") == first
    secret = [name for name, content in first.items() if b"PRIVATE KEY" in content]
    assert len(secret) == 5 and {(tmp_path / "out" / name).stat().st_mode & 0o777 for name in secret} == {0o600}
    root_key = first["authority/authority-key.pem"].partition(b"BEGIN PRIVATE")[2]
    assert not any(root_key in path.read_bytes() for path in tmp_path.glob("out/[de]*/*.*"))
    output_of(needs.program("git"), "init", cwd=tmp_path)
    listed = output_of("git", "status", "--short", "--untracked-files=all", cwd=tmp_path)
    assert "device/manifest.json" in listed and not any(name in listed for name in secret)


@pytest.mark.parametrize("time", [0, 2**33])
def test_any_clock_will_do_and_each_key_has_one_role(bundle, time):
    def is_valid(side, role):
        folder, checks = bundle / side, ("-x509_strict", "-attime", time, "-purpose", role)
        command = needs.program("openssl"), "verify", *checks, "-CAfile", folder / "authority.pem"
        return execute(*command, folder / "credentials.pem").returncode == 0

    roles = [is_valid(side, role) for side in ("device", "edge") for role in ("sslclient", "sslserver")]
    assert roles == [True, False, False, True]


def test_a_shared_authority_is_remembered(tmp_path):
    first = build(NODE_LABELLER, tmp_path / "a", authority=tmp_path / "fleet")
    second = build(reweighted(NODE_LABELLER), tmp_path / "b", authority=first)
    assert keys(build(NODE_LABELLER, second)) == keys(first) and not (first / "authority").exists()
    shutil.rmtree(tmp_path / "fleet")
    for authority, message in [
        (None, "is gone"),
        (first / "device/keys", "would be copied"),
        (tmp_path, "other files"),
    ]:
        with pytest.raises(GcodecError, match=message):
            build(NODE_LABELLER, first, authority=authority)


@pytest.mark.parametrize("name", ["authority.pem", "credentials.pem"])
def test_damaged_credentials_are_named(copy, name):
    path = copy / "device" / name
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        load(copy, edge="127.0.0.1:0")
    path.unlink()
    with pytest.raises(BundleError, match=f"{name} cannot be read"):
        load(copy, edge="127.0.0.1:0")
