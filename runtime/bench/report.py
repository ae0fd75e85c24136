"""A measurement for people to read, and as a timeline for Perfetto."""

from __future__ import annotations

import json
from typing import Any, Mapping

from gcodec.runtime.bench.measure import Phase
from gcodec.runtime.errors import printable

_PLACES = {
    "device": "partition {} on the device",
    "to_edge": "to the edge",
    "edge_queue": "at the edge, before and after its kernels",
    "edge": "partition {} on the edge",
    "to_device": "back to the device",
}
_SETTINGS = {"edge": "with its edge", "device": "all on the device", "local": "both sides in this process"}


def describe(report: Mapping[str, Any]) -> str:
    def each_way(sizes: Mapping[str, int]) -> str:
        return f"{sizes['to_edge']:,} bytes to the edge, {sizes['to_device']:,} back"

    energy = report["energy"]
    amounts = f"{energy['mj']:,.2f} mJ a request, {energy['pipelined_mj']:,.2f} mJ pipelined; " if energy["mj"] else ""
    rows = {
        "link": report["link"],
        **_dispatch(report.get("dispatch")),
        "latency": "  ".join(f"{rank} {value:.3f} ms" for rank, value in report["latency_ms"].items()),
        "throughput": f"{report['throughput_per_s']:,.1f} requests a second, pipelined",
        "payloads": report["ran_on"] != "device" and each_way(report["bytes"]),
        "as sent": report["wire_bytes"] and each_way(report["wire_bytes"]),
        "memory": f"{report['peak_memory_mb']:.1f} MB at this process's peak",
        "energy": f"{amounts}{energy['basis']}: {energy['source']}",
    }
    lines = [
        f"{report['model']}: measured over {report['requests']:,} requests of {report['nodes']:,} nodes, "
        + _SETTINGS[report["ran_on"]],
        *(f"  {name:<12}{text}" for name, text in rows.items() if text),
        "  stages, at the median:",
        *(f"  {x['p50_ms']:10.3f} ms  {_PLACES[x['place']].format(x['partition'])}" for x in report["stages"]),
    ]
    return "\n".join(map(printable, lines))


def _dispatch(dispatch: Mapping[str, Any] | None) -> dict[str, str]:
    if not dispatch:
        return {}
    latency, energy = dispatch["constraints"].values()
    within = f"{latency:g} ms, which {dispatch['within_latency']:.1%} of single requests kept" if latency else ""
    unmet = dispatch["unmet_requests"] and f"no choice met them for {dispatch['unmet_requests']:,} requests"
    return {
        "bounds": "; ".join(filter(None, [within, energy and f"{energy:g} mJ", unmet])) or "none",
        "choices": "; ".join(
            f"{x['model']} ({x['mapping']}) {x['requests']:,} {x['phase']}" for x in dispatch["choices"]
        ),
    }


def timeline(phases: Mapping[str, Phase]) -> bytes:
    """In the Trace Event Format. Stages that overlap in one place get tracks of their own, as the format requires."""
    events: list[dict[str, Any]] = []
    origin = min(phase.traced[0][0].start for phase in phases.values())
    for process, (title, phase) in enumerate(phases.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        free_at: dict[int, float] = {}
        stages = [(stage, request) for request, stages in enumerate(phase.traced) for stage in stages]
        for stage, request in sorted(stages, key=lambda pair: pair[0].start):
            track = 1000 * (1 + list(_PLACES).index(stage.place))
            while free_at.get(track, origin) > stage.start:
                track += 1
            where = {"pid": process, "tid": track}
            if track not in free_at:
                events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": stage.place}})
            free_at[track] = stage.end
            times = {"ts": 1e6 * (stage.start - origin), "dur": 1e6 * (stage.end - stage.start)}
            details = {"partition": stage.partition, "bytes": stage.size}
            events.append({"ph": "X", "name": f"request {request}", **where, **times, "args": details})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()
