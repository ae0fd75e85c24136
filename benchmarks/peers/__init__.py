"""The engines that gcodec is timed against, each in its best fp32 configuration.

`PEERS[name](source, threads, hoisted)` gives a warmed-up function from a sample of exactly the input's bounds to the
model's output. Every peer runs the whole model in one piece, with batch norm folded or fused where it can be.
"""

import os
import sys

# Both libraries report their use to their makers from the moment they are imported, unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Older OpenVINOs ignore that variable, but all fall back on a silent stand-in when this module cannot be imported.
sys.modules.update({"openvino_telemetry": None})  # type: ignore[dict-item]

from gcodec.search.trainer import keep_freed_memory  # noqa: E402

from .engines import HOISTED_PEERS, PEERS, SETTLE_SECONDS  # noqa: E402

keep_freed_memory()  # or torch spends up to a third of its time faulting its large tensors in again

__all__ = ["HOISTED_PEERS", "PEERS", "SETTLE_SECONDS"]
