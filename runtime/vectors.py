"""Checks one side's machine code against the reference's answers that its folder stores.

Near ties may swap, so each kNN, lossy codec and rounding to int8 is checked alone and then given the reference's
result. The other side's payloads are the reference's too, so a side needs nothing but itself.
"""

from __future__ import annotations

import io
from contextlib import closing
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gcodec.runtime import wire
from gcodec.runtime.agreement import CODES, TOLERANCE, codec_error, relative_error, stored_codes, table_fault
from gcodec.runtime.errors import BundleError, InputError
from gcodec.runtime.manifest import Decoding, PlanInfo, Side
from gcodec.runtime.model import load
from gcodec.runtime.request import Engine, Observer, Request
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Finding(NamedTuple):
    """The outcome of one check. With no `error`, it could not be run, and `note` says why."""

    subject: str
    error: float | None
    note: str = ""
    basis: str = ""

    @property
    def verdict(self) -> str:
        return "unchecked" if self.error is None else "passed" if self.error <= TOLERANCE else "FAILED"

    def __str__(self) -> str:
        error = f"largest error {self.error:.1e}" if self.error is not None and np.isfinite(self.error) else ""
        subject = ", ".join(filter(None, [self.subject, self.basis]))
        return f"{self.verdict:<9}  {subject}: {error}{self.note}"


def report(findings: Iterable[Finding]) -> int:
    """Prints each finding as it comes, and gives the exit status: 0 only if every one passed."""
    verdicts, largest = [], 0.0
    for finding in findings:
        print(finding, flush=True)
        verdicts.append(finding.verdict)
        largest = max(largest, finding.error or 0.0)
    if set(verdicts) != {"passed"}:
        failed, unchecked = verdicts.count("FAILED"), verdicts.count("unchecked")
        print(f"Not verified: of {len(verdicts)} checks, {failed} failed and {unchecked} could not be run.")
        return 1
    print(f"Verified: the largest error is {largest:.1e} of the largest value, within {TOLERANCE:.0e}.")
    return 0


def pack_vectors(cases: Sequence[Mapping[str, NDArray[Any]]]) -> bytes:
    """A case has `x`, any `edge_index`, `output`, and `v/<name>` for tables, codecs and values that cross."""
    file = io.BytesIO()
    arrays: dict[str, Any] = {
        f"{index}/{name}": value for index, case in enumerate(cases) for name, value in case.items()
    }
    np.savez(file, **arrays)
    return file.getvalue()


def unpack_vectors(content: bytes) -> list[dict[str, NDArray[Any]]]:
    cases: dict[str, dict[str, NDArray[Any]]] = {}
    with np.load(io.BytesIO(content)) as arrays:
        for key in arrays.files:
            index, _, name = key.partition("/")
            cases.setdefault(index, {})[name] = arrays[key]
    return list(cases.values())


def check_side(
    side: Side, open_engine: Callable[[Observer | None], Engine], basis: str = "on stored vectors"
) -> Finding:
    if side.is_idle:
        raise BundleError(f"{side.folder}: the model has no cut, so the edge has no code; verify the device's folder")
    faults: list[str] = []
    errors = [0.0]

    def observe(step: str, features: NDArray[Any] | None, table: NDArray[Any] | None) -> None:
        if features is not None and table is not None:
            search = next(search for part in plan.partitions for search in part.searches if search.name == step)
            fault = table_fault(features, table, search.k, search.loop)
            faults.extend([f"{step}: {fault}"] if fault else [])
            table[...] = case[f"v/{step}"]
        elif features is not None:
            decoding = next(x for part in plan.partitions for x in part.decodings if x.name == step)
            expected, offset = case[f"v/{step}"], 0
            if decoding.codec == CODES:
                features, offset = stored_codes(features, side.target["codes"], expected.shape[-1])
            errors.append(_codec_error(decoding, features - np.float32(offset), case))
            features[...] = expected + offset

    with closing(open_engine(observe)) as engine:
        for plan, case in _cases(side):
            try:
                errors.append(_run_case(side, engine, plan, case))
            except InputError as error:
                faults.append(str(error))
    if (
        side.target["gpu"]
        and not faults
        and _payloads(side, open_engine(None)) != _payloads(side, open_engine(lambda *_: None))
    ):
        faults.append("its recorded graphs give other results than its single launches")
    return Finding(side.title, float("inf") if faults else max(errors), "".join(faults[:1]), basis)


def _cases(side: Side) -> Iterator[tuple[PlanInfo, dict[str, NDArray[Any]]]]:
    """Of each plan that this side has a part in."""
    side.require_checks()
    for plan in side.plans if side.name == "device" else side.split_plans:
        yield from ((plan, case) for case in unpack_vectors(side.read(str(plan.vectors))))


def _payloads(side: Side, engine: Engine) -> list[bytes]:
    """An observer makes a GPU launch its kernels one by one, so without this the way that requests run is unchecked."""
    given: list[bytes] = []
    with closing(engine):
        for plan, case in _cases(side):
            try:
                _run_case(side, engine, plan, case, given.append)
            except InputError as error:
                given.append(str(error).encode())
    return given


def check_link(side: Side, edge: str) -> str:
    """Raises unless the edge accepts this device and answers each stored input. Its own `verify` checks its code."""
    if not side.split_plans:
        raise BundleError(f"{side.folder}: the model has no cut, so it has no link to check; leave out --edge")
    cases, first = [(plan, case) for plan, case in _cases(side) if plan.is_split], side.split_plans[0]
    with load(
        side.folder, edge=edge, allow_untrained=True, fallback=False, model=first.model.name, mapping=first.name
    ) as model:
        for plan, case in cases:
            model.use(plan.model.name, plan.name)
            model(case["x"], case.get("edge_index"))
    return f"{'passed':<9}  the link to {edge}: {len(cases)} requests were answered"


def _codec_error(decoding: Decoding, decoded: NDArray[Any], case: Mapping[str, NDArray[Any]]) -> float:
    return codec_error(decoded, case[f"v/{decoding.original}"], decoding.codec)


def _run_case(
    side: Side, engine: Engine, plan: PlanInfo, case: Mapping[str, NDArray[Any]], keep: Callable[[bytes], object] = len
) -> float:
    sample, request, errors = Sample(case["x"], case.get("edge_index")), Request(plan), [0.0]
    sizes = len(sample.x), 0 if sample.edge_index is None else sample.edge_index.shape[1]
    for index, part in enumerate(plan.partitions):
        is_last = index + 1 == len(plan.partitions)
        if side.runs(index):
            request.partition = index
            engine.resume(request) if index else engine.start(request, sample)
            keep(bytes(request.payload.content))
        if is_last:
            errors += [relative_error(request.result(), case["output"])] if side.runs(index) else []
            break
        expected = {field.name: case[f"v/{field.name}"] for field in part.sent}
        if side.runs(index):
            sent = wire.decode(part.sent, request.payload.content)
            decodings = [x for x in plan.partitions[index + 1].decodings if x.name in sent]
            errors += [_codec_error(decoding, sent[decoding.name], case) for decoding in decodings]
            for field in (field for field in part.sent if not field.is_lossy):
                error = relative_error(sent[field.name], expected[field.name])
                errors.append(float("inf") if field.is_graph and error else error)
        request.payload.fill(wire.encode(part.sent, *sizes, expected))
    return max(errors)
