"""Compiles `demo.json` for this machine, checks it, runs it across a socket, and times it."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

GCODEC = str(Path(sys.executable).with_name("gcodec"))
BUNDLE = "build/demo"


def gcodec(*arguments: str) -> list[str]:
    print(f"\n$ gcodec {shlex.join(arguments)}", flush=True)
    return [GCODEC, *arguments]


def run(*arguments: str) -> None:
    subprocess.run(gcodec(*arguments), check=True)


run("compile", "examples/demo.json", "--device", "host", "--edge", "host", "-o", BUNDLE)
run("verify", BUNDLE)
directions = np.random.default_rng(0).standard_normal((1024, 3))
np.save("build/sphere.npy", directions / np.linalg.norm(directions, axis=1, keepdims=True))
serve = gcodec("serve", f"{BUNDLE}/edge", "--listen", "127.0.0.1:0")
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
    try:
        announcement = server.stdout.readline()
        print(announcement, end="")
        edge = announcement.split()[-1]
        run("run", f"{BUNDLE}/device", "build/sphere.npy", "--edge", edge, "--allow-untrained")
        run("bench", f"{BUNDLE}/device", "--edge", edge)
    finally:
        server.terminate()
