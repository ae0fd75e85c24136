"""Compiles the ModelNet40 example for this machine, classifies shapes that it makes across TLS, and times it."""

import shlex
import subprocess
import sys
from pathlib import Path

from trimesh import creation, util

GCODEC = str(Path(sys.executable).with_name("gcodec"))
BUNDLE, SHAPES = "build/demo", Path("build/shapes")


def gcodec(*arguments: str) -> list[str]:
    print(f"\n$ gcodec {shlex.join(arguments)}", flush=True)
    return [GCODEC, *arguments]


def run(*arguments: str) -> None:
    subprocess.run(gcodec(*arguments), check=True)


def make_shapes() -> None:
    def furniture(width: float, depth: float, height: float, *more: list[list[float]]) -> object:
        legs = [[[x, y, 0], [x + 4, y + 4, height]] for x in (0, width - 4) for y in (0, depth - 4)]
        boxes = [*legs, [[0, 0, height], [width, depth, height + 4]], *more]
        return util.concatenate([creation.box(bounds=bounds) for bounds in boxes])

    shapes = {
        "table.ply": furniture(80, 150, 70),
        "chair.obj": furniture(45, 45, 42, [[0, 41, 46], [45, 45, 95]]),
        "cone.stl": creation.cone(radius=15, height=40),
        "bottle.off": creation.revolve([[0, 0], [4, 0], [4, 18], [1.4, 23], [1.4, 30], [0, 30]]),
    }
    SHAPES.mkdir(parents=True, exist_ok=True)
    for name, shape in shapes.items():
        shape.export(SHAPES / name)


run("compile", "examples/modelnet40/arch.json", "--device", "host", "--edge", "host", "-o", BUNDLE)
run("verify", BUNDLE)
make_shapes()
serve = gcodec("serve", f"{BUNDLE}/edge", "--listen", "127.0.0.1:0")
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
    try:
        announcement = server.stdout.readline()
        print(announcement, end="")
        edge = announcement.split()[-1]
        run("run", f"{BUNDLE}/device", str(SHAPES), "--edge", edge)
        run("bench", f"{BUNDLE}/device", "--edge", edge)
    finally:
        server.terminate()
