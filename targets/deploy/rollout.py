"""The order of a deployment: check every machine, update the edge, then each device. Old devices work throughout."""

import hashlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import file_name, write_whole
from gcodec.runtime.link.credentials import AUTHORITY, CREDENTIALS, REVOKED
from gcodec.runtime.link.transport import format_address, parse_address
from gcodec.runtime.machine import elf_machine, mismatch
from gcodec.runtime.manifest import MANIFEST, Side, open_sides
from gcodec.targets.authority import Authority, choose_authority
from gcodec.targets.deploy.ssh import Access
from gcodec.targets.isa import ISAS
from gcodec.targets.target import missing_flag, newest_isa

_HOSTS_AT_ONCE = 8
_NO_EARLIER = "it has no earlier version to go back to"


class Outcome(NamedTuple):
    host: str
    is_good: bool
    text: str


def _attempt(work: Callable[[str], str], host: str) -> Outcome:
    try:
        return Outcome(host, True, work(host))
    except GcodecError as error:
        return Outcome(host, False, str(error))


def _on_each(work: Callable[[str], str], hosts: Sequence[str]) -> Iterator[Outcome]:
    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as threads:
        yield from threads.map(partial(_attempt, work), hosts)


def _both_sides(bundle: Path) -> tuple[Side, Side]:
    sides = open_sides(bundle)
    if len(sides) < 2:
        raise GcodecError(f"{bundle} is one side's folder; give the folder that holds both")
    return sides[0], sides[1]


def _authority_of(bundle: Path, edge: Side) -> Authority:
    authority = Authority(choose_authority(bundle))
    if authority.certificate != (edge.folder / AUTHORITY).read_bytes():
        raise GcodecError(f"{bundle} was compiled with another authority than {authority.folder}; recompile")
    return authority


class Rollout:
    def __init__(
        self, bundle: Path, devices: Sequence[str], edge: str | None, access: Access, name: str | None
    ) -> None:
        self._bundle, self._access = bundle, access
        self._device_side, self._edge_side = _both_sides(bundle)
        self._devices, self._edge = list(dict.fromkeys(devices)), edge
        self._name = file_name(name or self._device_side.bundle_name)
        if (not devices and not edge) or "" in (*devices, edge):
            raise GcodecError("name the machines, with --device USER@HOST and --edge USER@HOST")
        if not devices and self._edge_side.is_idle:
            raise GcodecError(f"{bundle} has no cut, so the edge has no work; give --device")

    def deploy(self, listen: str, address: str | None, systemd: bool) -> Iterator[Outcome]:
        port, edge, is_split = parse_address(listen)[1], self._edge, not self._edge_side.is_idle
        if not port:
            raise GcodecError("--listen needs a fixed port, so that devices can find the server")
        if systemd and not (edge and is_split):
            raise GcodecError("--systemd runs the edge's server, so it needs --edge and a model with a cut")
        if address:
            parse_address(address)
        authority = _authority_of(self._bundle, self._edge_side) if is_split else None
        if edge and authority:
            address = address or format_address((self._access.host_name(edge), port))
            yield (outcome := _attempt(partial(self._update_edge, authority, listen, systemd), edge))
            if not outcome.is_good:
                yield from (Outcome(host, False, "left as it was, since the edge failed") for host in self._devices)
                return
        elif edge:
            yield Outcome(edge, True, "left as it was, since the model has no cut")
        yield from _on_each(partial(self._update_device, authority, address if is_split else None), self._devices)

    def roll_back(self) -> Iterator[Outcome]:
        """The edge goes last, and serves both versions before and after. So a rollback that fails can be repeated."""
        edge, served = None if self._edge_side.is_idle else self._edge, None
        if edge:
            try:
                served = self._access.call(edge, "history", side="edge", name=self._name)
                if not served["older"]:
                    raise GcodecError(_NO_EARLIER)
            except GcodecError as error:
                yield Outcome(edge, False, f"{error}; no machine has changed")
                return

        def go_back(side: str, host: str) -> str:
            own = self._access.call(host, "history", side=side, name=self._name)
            if own["is_back"]:
                return f"the {side} had been rolled back already"
            if served and own["newer"] != served["newer"]:
                return "left as it was, since it never got the edge's newer version"
            if not own["older"]:
                raise GcodecError(_NO_EARLIER)
            if served and own["older"] not in (served["newer"], served["older"]):
                raise GcodecError("the edge no longer serves its previous version; deploy the bundle that you want")
            self._access.call(host, "roll_back", side=side, name=self._name)
            return f"the {side} is back on its previous version"

        outcomes = list(_on_each(partial(go_back, "device"), self._devices))
        yield from outcomes
        if edge and all(outcome.is_good for outcome in outcomes):
            yield _attempt(partial(go_back, "edge"), edge)
        elif edge:
            yield Outcome(edge, False, "left as it was, since a device failed; it still serves both versions")

    def _update_edge(self, authority: Authority, listen: str, systemd: bool, host: str) -> str:
        keys = {AUTHORITY: authority.certificate, CREDENTIALS: (self._edge_side.folder / CREDENTIALS).read_bytes()}
        text, _ = self._install(host, self._edge_side, keys, None)
        if authority.revoked:
            self._access.call(host, "revoke", lines=authority.revoked.decode(errors="replace"))
        return f"{text}; {self._access.call(host, 'start', name=self._name, listen=listen, systemd=systemd)}"

    def _update_device(self, authority: Authority | None, address: str | None, host: str) -> str:
        keys = {AUTHORITY: authority.certificate, CREDENTIALS: authority.device(host)} if authority else {}
        text, command = self._install(host, self._device_side, keys, address)
        edge = ["--edge", address or "SERVER:7447"] if authority else []
        text += "; its link was not tested, for want of --edge or --address" * bool(authority and not address)
        return f"{text}; run {shlex.join([*command, 'run', 'FILE', *edge])}"

    def _install(self, host: str, side: Side, keys: dict[str, bytes], address: str | None) -> tuple[str, list[str]]:
        self._check_machine(host, side)
        files = {name: side.read(name) for name in side.manifest["files"]}
        files |= {MANIFEST: (side.folder / MANIFEST).read_bytes(), **keys}
        version = hashlib.sha256(b"".join([files[MANIFEST], *keys.values()])).hexdigest()[:12]
        result = self._access.call(
            host, "install", files, side=side.name, name=self._name, version=version, edge=address
        )
        state = "is now" if result["is_new"] else "was already"
        tested = f"passed its self-test{', and reached the edge' * bool(address)}"
        return f"the {side.name} {state} on {version}, and {tested}", [result["python"], f"{result['path']}/gcodec.pyz"]

    def _check_machine(self, host: str, side: Side) -> None:
        found, target = self._access.call(host, "probe"), side.target
        machine, flags = elf_machine(bytes.fromhex(found["elf"])), set(found["flags"])
        if problem := mismatch(target["machine"], target["name"], side.name, machine):
            raise GcodecError(problem)
        if missing := missing_flag(ISAS[target["isa"]], flags):
            fitting = newest_isa(machine, flags).target
            raise GcodecError(f"{target['name']} needs {missing}, which its CPU lacks; use --{side.name} {fitting}")
        if not found["numpy"]:
            raise GcodecError(
                f"its Python has no NumPy; there, run {shlex.quote(self._access.python)} -m pip install numpy"
            )


def revoke_device(bundle: Path, device: str, edge: str | None, access: Access) -> Iterator[Outcome]:
    side = _both_sides(bundle)[1]
    if side.is_idle:
        raise GcodecError(f"{bundle} has no cut, so it has no credentials")
    authority = _authority_of(bundle, side)
    authority.revoke(device)
    write_whole(side.folder / REVOKED, authority.revoked)
    advice = "" if edge else "; copy that file into the server's edge folder, or repeat this with --edge"
    yield Outcome(device, True, f"revoked in {side.folder / REVOKED}{advice}")

    def tell(host: str) -> str:
        access.call(host, "revoke", lines=authority.revoked.decode(errors="replace"))
        return "its server shuts that device out within a second"

    if edge:
        yield _attempt(tell, edge)
