"""The measurements that a predictor learns from: a line of JSON for each, after one that names the system."""

import hashlib
import json
import os

from pydantic import Field

from gcodec.compiler.arch import Architecture
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.costs.system import MEASUREMENTS, CostsFolder
from gcodec.compiler.costs.table import Made, Positive, check_fits
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.space import fingerprint
from gcodec.targets.schema import Strict, validate

MOST_ARCHITECTURES = 100_000
_FILE_BYTES = 1 << 30
_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.1


class Record(Strict):
    """It has `seconds`, or else an `error`. A repeat measures an earlier one again, and only shows the noise."""

    index: int = Field(ge=0)
    is_repeat: bool = False
    bits_per_second: Positive
    round_trip: float = Field(ge=0, le=3600)
    edge_load: int = Field(ge=0, le=64)
    seconds: Positive | None = None
    joules: Positive | None = None
    on_device: float | None = None
    on_edge: float | None = None
    wire_bytes: int | None = None
    slowness: list[Positive] | None = Field(default=None, min_length=2, max_length=2)
    error: str | None = None
    architecture: Architecture

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.bits_per_second, self.round_trip, 1 + self.edge_load)

    @property
    def split(self) -> str:
        """By the uncut architecture, so that no mapping of a held-out one is ever trained on."""
        digest = hashlib.sha256(fingerprint(without_cuts(self.architecture)[0]).encode()).digest()
        place = int.from_bytes(digest[:4]) / 2**32
        return "test" if place < _TEST_SHARE else "validation" if place < _TEST_SHARE + _VALIDATION_SHARE else "train"


class Records:
    def __init__(self, folder: CostsFolder) -> None:
        self.path, self._made = folder.path / MEASUREMENTS, folder.made
        self.items: list[Record] = []
        self._whole_bytes = 0
        try:
            if self.path.exists():
                self._read()
        except GcodecError as error:
            renewal = folder.command("predictor collect --restart")
            raise GcodecError(f"{self.path}: {error}; correct it, or measure afresh with {renewal}") from None

    @property
    def measured(self) -> list[Record]:
        """Each architecture once. One that met a slowed machine gives way to a later measurement."""
        kept: dict[int, Record] = {}
        for record in self.items:
            if record.seconds and not record.is_repeat and (record.index not in kept or kept[record.index].slowness):
                kept[record.index] = record
        return list(kept.values())

    def add(self, record: Record) -> None:
        if not self._whole_bytes:
            write_whole(self.path, self._made.model_dump_json().encode())
            self._whole_bytes = self.path.stat().st_size
        with self.path.open("r+b") as file:
            file.seek(self._whole_bytes)
            file.write(b"\n" + record.model_dump_json(by_alias=True, exclude_defaults=True).encode() + b"\n")
            self._whole_bytes = file.truncate() - 1
            os.fsync(file)
        self.items.append(record)

    def _read(self) -> None:
        if self.path.stat().st_size > _FILE_BYTES:
            raise GcodecError(f"it is past the limit of {_FILE_BYTES >> 30} GiB")
        lines, offset = self.path.read_bytes().splitlines(keepends=True), 0
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    self._take(json.loads(line))
                    self._whole_bytes = offset + len(line.rstrip())
            except ValueError, RecursionError:
                # The last may be what a kill left of a record, which the next one overwrites.
                if line.endswith(b"\n") or not self._whole_bytes:
                    raise GcodecError(f"line {number} is not valid JSON in UTF-8") from None
            except GcodecError as error:
                raise GcodecError(f"line {number}: {error}") from None
            offset += len(line)

    def _take(self, document: object) -> None:
        if self._whole_bytes:
            self.items.append(validate(Record, document))
        else:
            check_fits(validate(Made, document), self._made)
