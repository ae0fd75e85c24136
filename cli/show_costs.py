"""Prints expected costs, cost tables and a predictor's scores, each with its basis."""

from collections.abc import Mapping
from typing import Any

from gcodec.cli.show import line, table
from gcodec.cli.systems import rounded
from gcodec.compiler.costs.cuts import describe_cuts, lossy_codecs
from gcodec.compiler.costs.mapping import Mapped
from gcodec.compiler.costs.system import FROM_TABLE, CostsFolder, System
from gcodec.compiler.costs.work import Work
from gcodec.runtime.manifest import SIDES

_EXAMPLES = {
    "kNN, 3 features, k = 16": Work("knn", (1024, 16, 3)),
    "kNN, 64 features, k = 16": Work("wide_knn", (1024, 16, 64)),
    "gather 32 features, k = 16": Work("gather", (1024, 16, 32)),
    "layer from 256 to 256": Work("dense", (1024, 256, 256)),
}
_SCORES = {
    "mean_error": "mean error",
    "within_10_percent": "within 10%",
    "pairs_ranked": "pairs ranked",
    "close_pairs_ranked": "pairs within 25%",
}


def expected(written: Mapped, best: Mapped, objective: str | None, setting: str, folder: CostsFolder) -> None:
    line(f"Expected for {setting}:")
    title = f"{'compiled, the' if objective else 'with --map latency, the'} best{f' for {objective}' * bool(objective)}"
    rows = [("the file's cuts", written.expected), (f"{title}: {describe_cuts(best.architecture)}", best.expected)]
    if written.architecture == best.architecture:
        name = f"the file's cuts, which are the best for {objective or 'latency'}"
        rows = [(f"{name}: {describe_cuts(best.architecture)}", best.expected)]
    for name, cost in rows:
        energy = (
            f"{_thousandths(cost.joules)} mJ on the device ({cost.energy_basis})" if cost.joules else "energy unknown"
        )
        line(f"  {name}")
        line(f"    {_thousandths(cost.seconds)} ms ({cost.basis} {cost.source}); {energy}")
        # A predictor knows nothing of throughput.
        origin = f" {FROM_TABLE}" * (cost.basis == "predicted")
        line(f"    {rounded(cost.throughput)} a second, pipelined ({cost.basis}{origin})")
    if codecs := lossy_codecs(written.architecture):
        change = "replaces" if objective else "would replace"
        line(
            f"  The file's cuts are lossy ({', '.join(codecs)}). --map {change} their rounding too, so outputs differ."
        )
    if any(cost.basis == "estimated" for _, cost in rows):
        line(f"  Estimates can be off twofold or more. {folder.command('profile')} measures your machines.")


def profiled(system: System) -> None:
    line("On 1,024 nodes, in ms:")
    rows = [
        (name, *(f"{_thousandths(x.seconds(work))} ({x.basis(work)})" for x in system.machines))
        for name, work in _EXAMPLES.items()
    ]
    table(("kernel", *SIDES), rows)
    device, link = system.machines[0].table, system.link
    if device and device.idle_watts and (power := system.power):
        line(f"The device draws {power.idle_watts:.3g} W idle and {power.compute_watts:.3g} W busy, {power.source}.")
    else:
        line("No power was measured on the device, so its energy stays estimated.")
    if link and not link.is_loopback:
        rate, delay = rounded(link.bits_per_second / 1e6, 4), _thousandths(link.round_trip)
        line(f"The link was measured at {rate} Mbps, with a round trip of {delay} ms.")
    else:
        line("No real link was measured, so give --bandwidth to `compile`.")


def scores(report: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> None:
    for quantity, methods in report.items():
        line(f"\n{'Latency' if quantity == 'seconds' else 'Energy'}, against measurements of held-out architectures:")
        subsets = dict.fromkeys(subset for found in methods.values() for subset in found)
        rows = [
            (subset, method, f"{x['count']:,}", *("-" if x[key] is None else f"{x[key]:.1%}" for key in _SCORES))
            for subset in subsets
            for method, found in methods.items()
            if (x := found.get(subset))
        ]
        table(("cases", "method", "count", *_SCORES.values()), rows)
    if "joules" not in report:
        line("No energy was measured, so nothing is claimed of its accuracy.")


def _thousandths(value: float) -> str:
    return rounded(1e3 * value)
