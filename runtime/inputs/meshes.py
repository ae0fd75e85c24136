"""Readers of the formats that may have faces: OFF, PLY, OBJ and STL."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import COLOUR, NORMAL, POSITION, Cloud, check_count, library, named

if TYPE_CHECKING:
    from numpy.typing import NDArray

# ModelNet has files whose counts follow the keyword with no space.
_OFF_HEADER = re.compile(r"\s*(?:ST)?(C?)(N?)OFF\s*(\d+)\s+(\d+)[^\n]*")
_PLY_HEADER_BYTES = 1 << 20
_PLY_SIZES = {"char": 1, "short": 2, "int": 4, "float": 4, "double": 8}
_PLY_SIZES.update({f"{kind}{8 * size}": size for kind in ("int", "float") for size in (1, 2, 4, 8)})
_STL_HEADER_BYTES, _STL_FACE_BYTES = 84, 50


def read_off(path: Path) -> Cloud:
    """Not by trimesh, which misses a file that is cut short and fails on mixed polygons."""
    text = re.sub(r"#.*", "", path.read_text("utf-8-sig", "replace"))
    header = _OFF_HEADER.match(text)
    if not header:
        raise InputError("it does not start with OFF and the counts of its vertices and faces")
    vertices, faces = int(header[3]), int(header[4])
    lines = [line for line in text[header.end() :].splitlines() if line and not line.isspace()]
    check_count(min(len(lines), vertices + faces), vertices + faces, "vertices and faces")
    if not vertices:
        raise InputError("it has no points")
    names = POSITION + NORMAL * bool(header[2]) + COLOUR * bool(header[1])
    columns = dict(zip(names, np.loadtxt(lines[:vertices], usecols=range(len(names)), ndmin=2).T))
    lines = lines[vertices : vertices + faces]
    if all(line.startswith("3 ") for line in lines):
        return Cloud(columns, np.loadtxt(lines, np.int64, usecols=(1, 2, 3), ndmin=2) if lines else None)
    rows = [line.split() for line in lines]
    polygons = [row[1 : 1 + int(row[0])] for row in rows]
    check_count(sum(map(len, polygons)), sum(int(row[0]) for row in rows), "corners")
    return Cloud(columns, _fans(polygons))


def _fans(polygons: Sequence[Any]) -> NDArray[Any] | None:
    if isinstance(polygons, np.ndarray) and polygons.ndim == 2:
        triangles: Any = polygons[:, [[0, i, i + 1] for i in range(1, polygons.shape[1] - 1)]]
    else:
        triangles = [(each[0], each[i], each[i + 1]) for each in polygons for i in range(1, len(each) - 1)]
    return np.array(triangles, np.int64).reshape(-1, 3) if len(triangles) else None


def read_ply(path: Path) -> Cloud:
    ply = library("trimesh.exchange.ply", "trimesh")
    content = path.read_bytes()
    content, ends_line = _only_geometry(content), content.endswith(b"\n")  # as some writers end even a binary file
    for attempt in (content[: len(content) - spare] for spare in range(1 + ends_line)):
        try:
            mesh = ply.load_ply(io.BytesIO(attempt), fix_texture=False, skip_materials=True)
            break
        except ValueError as error:
            if "unexpected length" not in str(error):
                raise
    else:
        raise InputError("it is cut short, or it is binary and its faces are not all of one size")
    elements = mesh["metadata"]["_ply_raw"]
    if "vertices" not in mesh:
        raise InputError("it has no points")
    for name, element in elements.items():
        for key in element["properties"] if element["length"] else ():
            values = element["data"][key]
            found = (
                sum(np.size(value) > 0 for value in values) if values.dtype == object else len(np.atleast_1d(values))
            )
            check_count(
                element["length"] if values.ndim == 1 and element["length"] == 1 else found,
                element["length"],
                f"{name} rows",
            )
    vertex = elements["vertex"]
    columns = {key: vertex["data"][key] for key, kind in vertex["properties"].items() if "(" not in kind}
    faces = mesh.get("faces")
    return Cloud(named(columns), None if faces is None else _fans(faces))


def _only_geometry(content: bytes) -> bytes:
    """Without empty elements, or those after the vertices and faces, such as PCL's camera. trimesh fails on them."""
    end = re.search(rb"^end_header[ \t]*\r?\n", content[:_PLY_HEADER_BYTES], re.M)
    if not end:
        raise InputError("it is cut short, or is not PLY: its header does not end")
    start, *elements = re.split(rb"^(?=element\s)", content[: end.start()], flags=re.M)
    elements, spare = [element for element in elements if int(element.split()[2])], 0
    while elements and elements[-1].split()[1] not in (b"vertex", b"face"):
        kinds = re.findall(rb"^property\s+u?(\w+)", elements[-1], re.M)
        if b"format ascii" not in start:
            if b"list" in kinds:
                break
            spare += int(elements[-1].split()[2]) * sum(_PLY_SIZES[kind.decode()] for kind in kinds)
        elements.pop()
    return b"".join([start, *elements, memoryview(content)[end.start() : len(content) - spare]])


def read_obj(path: Path) -> Cloud:
    obj, text = library("trimesh.exchange.obj", "trimesh"), path.read_text("utf-8-sig", "replace")
    # Only the geometry: a texture would need an image library, and materials would reorder the faces.
    lines, vertices = [], 0
    for line in re.findall(r"^[ \t]*[vf][ \t][^#\n]*", text.replace("\\\n", " "), re.M):
        kind, *cells = re.sub(r"/\S*", "", line).split()
        if len(cells) < 3:
            raise InputError("it is cut short or damaged: a vertex or face has fewer than three numbers")
        vertices += kind == "v"
        if kind == "f":  # a negative index counts back from here, where trimesh would count from the file's end
            corners = [index + (vertices + 1) * (index < 0) for index in map(int, cells)]
            if min(corners) < 1:
                raise InputError("a face names a vertex before its first")
            cells = list(map(str, corners))
        lines.append(" ".join([kind, *cells]))
    return _joined(obj.load_obj(io.StringIO("\n".join(lines)), skip_materials=True, maintain_order=True))


def read_stl(path: Path) -> Cloud:
    stl, content = library("trimesh.exchange.stl", "trimesh"), path.read_bytes()
    faces = int.from_bytes(content[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    if b"\0" in content[:1024]:  # binary ones may start with "solid" too
        check_count(min((len(content) - _STL_HEADER_BYTES) // _STL_FACE_BYTES, faces), faces, "faces")
        return _joined(stl.load_stl_binary(io.BytesIO(content[: _STL_HEADER_BYTES + faces * _STL_FACE_BYTES])))
    if b"endsolid" not in content.rstrip().rpartition(b"\n")[2].lower():
        raise InputError("it is cut short, or is not STL: it does not end with endsolid")
    return _joined(stl.load_stl_ascii(io.StringIO(content.decode("ascii", "replace"))))


def _joined(loaded: dict[str, Any]) -> Cloud:
    parts = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    if not parts:
        raise InputError("it has no points")
    columns = dict(zip(POSITION, np.concatenate([part["vertices"] for part in parts]).T))
    if len(parts) == 1 and parts[0].get("vertex_colors") is not None:
        columns.update(zip(COLOUR, parts[0]["vertex_colors"].T))
    starts = np.cumsum([0, *(len(part["vertices"]) for part in parts)])
    faces = [(_fans(part["faces"]), start) for part, start in zip(parts, starts) if "faces" in part]
    triangles = [each + start for each, start in faces if each is not None]
    return Cloud(columns, np.concatenate(triangles) if triangles else None)
