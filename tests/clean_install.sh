#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, and runs the main job with each.
# Name `wheel` or `git` to try only that.
# The environments are new, lie outside the checkout, and have no C compiler on their PATH.
set -euo pipefail
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$root" rev-parse HEAD)
python=$("${PYTHON:-python$(<"$root/.python-version")}" -c 'import sys; print(sys.executable)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/tools" "$work/source"
ln -s "$(command -v git)" "$(command -v git-upload-pack)" "$work/tools/"
git -C "$root" archive "$commit" | tar -x -C "$work/source"

# The arguments are the environment's name and a command.
inside() {
  PATH=$work/$1/env/bin:$work/tools XDG_CACHE_HOME=$work/$1/cache ZIG_GLOBAL_CACHE_DIR=$work/$1/zig "${@:2}"
}

main_job() {
  inside "$1" pip install --quiet --no-compile "$2"
  inside "$1" python - "$work/source/docs/importing.md" <<'PYTHON'
import re, shutil, sys
from pathlib import Path

import numpy, torch
from gcodec.search import from_pyg

assert not any(map(shutil.which, ("cc", "gcc", "g++", "clang", "ld", "as")))
Path("net.py").write_text(re.findall(r"```python\n(.*?)```", Path(sys.argv[1]).read_text(), re.DOTALL)[0])
from net import Net

torch.save(Net(classes=3).state_dict(), "net.pt")
numpy.savetxt("cloud.xyz", numpy.random.default_rng(0).normal(size=(2000, 3)))
PYTHON
  inside "$1" gcodec import net:Net --arg classes=3 --weights net.pt --nodes 1024 --normalize unit_cube
  inside "$1" gcodec compile imported/Net/arch.json --device pi4 --edge i7 --map latency --bandwidth 10Mbps -o build/pi
  inside "$1" gcodec compile imported/Net/arch.json --device host --edge host -o build/here
  inside "$1" gcodec verify build/here
  inside "$1" python build/here/device/gcodec.pyz run cloud.xyz
  echo "The main job runs after installing from $1."
  rm -rf "${work:?}/$1"
}

for route in ${*:-wheel git}; do
  "$python" -m venv "$work/$route/env"
  cd "$work/$route"
  if [ "$route" = git ]; then
    main_job git "gcodec[search] @ git+file://localhost$root@$commit"
  else
    inside wheel pip wheel --quiet --no-deps --wheel-dir "$work/built" "$work/source"
    main_job wheel "$(echo "$work"/built/*.whl)[search]"
  fi
done
