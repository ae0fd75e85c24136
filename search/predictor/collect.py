"""Measures random architectures on a real pair, in batches, keeping each result as it comes."""

from collections.abc import Callable, Iterator
from itertools import groupby, islice

from gcodec.compiler.costs.bench import Hosts, Pair, open_pair
from gcodec.compiler.costs.system import MEASUREMENTS, CostsFolder, System
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import locked
from gcodec.runtime.manifest import SIDES
from gcodec.search.predictor.records import MOST_ARCHITECTURES, Record, Records
from gcodec.search.predictor.trials import Draws, lifelike

_BATCH = 32
_FAILURES_IN_A_ROW = 4
_REPEATED = 10  # one in this many is measured again at the end


def collect(
    folder: CostsFolder,
    draws: Draws,
    count: int,
    hosts: Hosts = Hosts(),
    restart: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> Records:
    """Goes on until `count` have been tried. One that fails is recorded, and not tried again."""
    if not 1 <= count <= MOST_ARCHITECTURES:
        raise GcodecError(f"--count must be from 1 to {MOST_ARCHITECTURES:,}")
    system = folder.system(measured=True)
    with locked(folder.path), open_pair(folder.device, folder.edge, hosts) as pair:
        _check_pair(pair, system, folder)
        if restart and (old := folder.path / MEASUREMENTS).exists():
            say(f"The earlier measurements are now {old.replace(old.with_suffix('.old'))}.")
        records = Records(folder)
        tried = {record.index for record in records.items}
        missing = [index for index in range(count) if index not in tried]
        if len(missing) < count:
            say(
                f"{count - len(missing):,} of the {count:,} were tried earlier, and stay as they were drawn. To add "
                "another input or space, raise --count; to replace them, pass --restart."
            )

        def measure(total: int, trials: Iterator[Record], title: str) -> None:
            for done in range(0, total, _BATCH):
                _measure(pair, records, list(islice(trials, _BATCH)), say)
                say(f"{min(done + _BATCH, total):,} of {total:,} {title}")

        measure(len(missing), (draws.record(index, system) for index in missing), "new architectures")
        slowed = [x for x in records.measured if x.slowness]
        measure(len(slowed), iter(slowed), "that met a slowed machine")
        repeated = {x.index for x in records.items if x.is_repeat and not x.slowness}
        again = [x for x in records.measured if x.index % _REPEATED == 0 and x.index not in repeated]
        measure(len(again), (x.model_copy(update={"is_repeat": True}) for x in again), "repeats, which show the noise")
    return records


def _check_pair(pair: Pair, system: System, folder: CostsFolder) -> None:
    pair.require_whole()
    for side, place, machine in zip(SIDES, pair.places, system.machines, strict=True):
        if not machine.table or machine.table.threads != place.facts["threads"]:
            raise GcodecError(
                f"the {side} has {place.facts['threads']} threads here, and its table was not measured so; "
                f"give the same hosts and threads to {folder.command('profile')}"
            )
    pair.link = system.link


def _measure(pair: Pair, records: Records, batch: list[Record], say: Callable[[str], None]) -> None:
    trials = [(lifelike(record.architecture, record.index), record.conditions) for record in batch]
    outcomes = zip(batch, pair.measure(trials), strict=True)
    fault = None
    for has_failed, group in groupby(outcomes, lambda outcome: isinstance(outcome[1], GcodecError)):
        run = list(group)
        # So many in a row are the fault of the pair, and marking them as tried would lose them for good.
        if has_failed and len(run) >= _FAILURES_IN_A_ROW:
            fault = GcodecError(f"{len(run)} architectures in a row failed; the last: {run[-1][1]}")
            continue
        for record, found in run:
            if isinstance(found, GcodecError):
                say(f"Architecture {record.index} failed, and is skipped: {found}")
                records.add(record.model_copy(update={"seconds": None, "error": str(found)}))
            else:
                records.add(record.model_copy(update=found._asdict()))
    if fault:
        raise fault
