"""Input files, in every format and as people really save them."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pypcd4
import pytest

from gcodec.runtime import InputError, load
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.manifest import ModelInfo
from support import needs
from support.bundles import GCODEC, execute, output_of, refusal, uniform
from support.formats import TETRAHEDRON, write_clouds, write_las, write_meshes, write_ply

POINTS = ModelInfo("m", True, "points", 2000, 0, 3, "unit_sphere", None)
CLEAN = np.array([[1.5, -2.25, 3], [4, 5.125, -6], [7.75, 8, 9.5], [2, 0, 1e3], [9, 9, 8]])


def read(path, **changes):
    return Preparer(POINTS._replace(**changes))(path)[0].x


def table(separator=",", header=None, cell=str, rows=CLEAN):
    return "".join(f"{separator.join(row)}\n" for row in [*[header] * bool(header), *(map(cell, row) for row in rows)])


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, 0), (1, [665187.5, 5648349.25, 240])])
def test_one_cloud_scores_the_same_in_every_format_unit_and_place(bundle, tmp_path, scale, shift):
    x = uniform(900, 3).astype(np.float64)
    paths = write_clouds(tmp_path, x * scale + shift)
    if shift == 0:
        np.float32(np.c_[x * scale, x[:, 0]]).tofile(tmp_path / "kitti.bin")
        paths.append(tmp_path / "kitti.bin")
    with load(bundle) as model:
        for path in paths:
            np.testing.assert_allclose(
                model(model.prepare(path)), model(model.prepare(x)), atol=2e-5, err_msg=path.name
            )


def test_a_mesh_is_sampled_by_area_and_alike_in_every_format(tmp_path):
    first, *others = map(read, write_meshes(tmp_path, *TETRAHEDRON))
    for x in others:
        np.testing.assert_allclose(x, first, atol=1e-6)
    areas = np.array([1, 2, 4, 21**0.5])
    on_faces = np.c_[np.isclose(first, 1), np.isclose((first - 1) @ [1 / 4, 1 / 2, 1], 1)]
    np.testing.assert_allclose(on_faces.mean(axis=0), areas / areas.sum(), atol=0.002)
    np.testing.assert_allclose(first[on_faces[:, 2]].mean(axis=0), [7 / 3, 5 / 3, 1], atol=0.1)
    normals = read(tmp_path / "a.stl", features=6, fields=["x", "y", "z", "normal_x", "ny", "nz"])[:, 3:]
    np.testing.assert_allclose(normals[on_faces[:, 2]], [[0, 0, -1]] * on_faces[:, 2].sum(), atol=1e-9)


def test_polygons_comments_and_a_fused_header(tmp_path):
    corners = "0 0 0", "2 0 0", "2 1 0", "1 2 0", "0 1 0", "0 0 3"
    vertices = "\n".join(corners)
    (tmp_path / "plain.off").write_text(f"OFF\n6 4 0\n{vertices}\n3 0 1 2\n3 0 2 3\n3 0 3 4\n3 0 1 5\n")
    (tmp_path / "a.off").write_text(
        f"# made by\nOFF6 2 0 # counts\n\n{vertices}\n5  0 1 2 3 4 255 0 0\n3 0 1 5", newline="\r\n"
    )
    obj = "".join(f"v  {corner}\nvt 0 0\n" for corner in corners)
    (tmp_path / "a.obj").write_text(
        f"mtllib none\n{obj}usemtl b\nf 1/1 2/2 3/3 4/4 5/5\nusemtl a\nf 1 2 6\n", newline="\r\n"
    )
    np.testing.assert_array_equal(read(tmp_path / "a.off"), read(tmp_path / "plain.off"))
    assert np.mean(read(tmp_path / "a.obj")[:, 2] == 0) == pytest.approx(0.5, abs=0.002)


def test_an_obj_face_may_count_back_from_where_it_stands(tmp_path):
    (tmp_path / "a.obj").write_text("".join(f"v 0 0 {z}\nv 1 0 {z}\nv 0 1 {z}\nf -3 -2 -1\n" for z in (1, 2)))
    assert read(tmp_path / "a.obj")[:, 2].mean() == pytest.approx(1.5)


@pytest.mark.parametrize(("encoding", "tail"), [("ascii", b"0 1\n"), ("binary_little_endian", bytes(8) + b"\n")])
def test_a_ply_may_have_other_elements(tmp_path, encoding, tail):
    write_ply(path := tmp_path / "a.ply", dict(zip("xyz", CLEAN.T, strict=True)), encoding)
    others = b"element face 0\nelement edge 1\nproperty int vertex1\nproperty uint32 vertex2\nend_header"
    path.write_bytes(path.read_bytes().replace(b"end_header", others) + tail)
    np.testing.assert_array_equal(read(path), CLEAN)


def test_a_file_cut_short_is_an_error_and_a_garbled_one_never_another_exception(tmp_path):
    paths = write_clouds(tmp_path / "clouds", CLEAN.repeat(20, axis=0))
    (tmp_path / "meshes").mkdir()
    for path in paths + write_meshes(tmp_path / "meshes", *TETRAHEDRON):
        content, random = path.read_bytes(), np.random.default_rng(0)
        has_count = path.suffix not in (".XYZ", ".csv", ".obj")
        for end in (0, 3, len(content) // 2, len(content) * 9 // 10) if has_count else (0,):
            path.write_bytes(content[:end])
            with pytest.raises(InputError):
                pytest.fail(f"{path} gave {len(read(path))} points from {end} bytes")
        for index in random.integers(len(content), size=12):
            path.write_bytes(content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :])
            with suppress(InputError):
                assert np.isfinite(read(path)).all()


def test_a_mislabelled_file_is_an_error(tmp_path):
    paths = {path.suffix.lower(): path for path in write_clouds(tmp_path / "clouds", uniform(64, 3).astype(float))}
    alike = [{".las", ".laz"}, {".npy", ".npz"}, {".xyz", ".csv", ".obj"}]
    for suffix, path in paths.items():
        for other in {*paths, ".bin", ".stl"} - next((each for each in alike if suffix in each), {suffix}):
            with pytest.raises(InputError):
                pytest.fail(f"{suffix} as {other}: {read(shutil.copy(path, tmp_path / f'a{other}'))}")


@pytest.mark.parametrize(
    "text",
    [
        table(" "),
        table("\t", ["X (m)", "Y (m)", "Z (m)"]),
        "\ufeff" + table(";", "xyz", lambda value: str(value).replace(".", ",")).replace("\n", "\r\n"),
        table(" ", cell=lambda value: str(value).replace(".", ",")),
        table(",", ['"x"', '"y"', '"z"'], lambda value: f'"{value}"'.replace(".", ",")),
        "Scan 12, kitchen\n\n,,\n" + table(", ", ["//X", "Y", "Z"]).replace("\n", ",\n,,,\n"),
        "5\n# exported\n" + table(" ", rows=np.c_[CLEAN, CLEAN]).replace("\n", "\r"),
        table(
            ",",
            ["", "Z", "note", "Easting", "Northing"],
            rows=[(i, z, "n/b", x, y) for i, (x, y, z) in enumerate(CLEAN)],
        ),
        table(",", "012"),
        table("\t", "012"),
        table(",", ["", *"012"], rows=np.c_[range(0, 15, 3), CLEAN]),
        table("\t", ["time", "kind", "z_mm", "y_mm", "x_mm"], rows=[(7, "low veg", *row[::-1]) for row in CLEAN])
        + "7\ta\t\t1\t1",
        table() + "1,,3\nnan,nan,nan\n0,0,0\n0,0,0\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read(tmp_path / "a.csv"), CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table() + "1,2", "line 6 has 2 values"),
        ("1,oops,3\n" + table(), "line 1: 'oops'"),
        (table(";") + "1;2;1,234.5", "not a plain number"),
        (table(rows=np.c_[range(5), CLEAN]), "row numbers"),
        (table(",", ["x", "y", "depth"]), "field z"),
        (table(",", ["id", "lon", "lat", "alt"], rows=np.c_[CLEAN[:, 0], CLEAN]), "field x"),
        ("x,y,z\n", "no rows"),
        (table().encode("utf-16"), "UTF-8"),
        ("0 0 0\n0 0 0\nnan 1 2\n", "none of its 3 points"),
    ],
)
def test_ambiguous_text_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.txt")


def test_fields_are_found_by_name_and_colours_share_one_scale(tmp_path):
    colours = np.uint8(np.arange(15).reshape(5, 3) * 18)
    channels = dict(zip(("red", "green", "blue"), colours.T, strict=True))
    write_ply(tmp_path / "a.ply", channels | dict(zip("xyz", CLEAN.T, strict=True)))
    write_las(tmp_path / "a.las", CLEAN, **{name: values.astype(np.uint16) * 257 for name, values in channels.items()})
    pypcd4.PointCloud.from_xyzrgb_points(np.c_[CLEAN, pypcd4.PointCloud.encode_rgb(colours)]).save(tmp_path / "a.pcd")
    (tmp_path / "a.xyz").write_text(table(" ", "xyzrgb", rows=np.c_[CLEAN, colours]))
    for path in tmp_path.iterdir():
        x = read(path, features=6, fields=["x", "y", "z", "blue", "G", "red"])
        np.testing.assert_allclose(x, np.c_[CLEAN, colours[:, ::-1] / 255], atol=1e-5, err_msg=path.name)
        with pytest.raises(InputError, match="field nx, which it lacks"):
            read(path, features=4, fields=["x", "y", "z", "nx"])
        with pytest.raises(InputError, match=r"input\.fields"):
            read(path, features=4)


def test_numpy_files_that_are_ambiguous_or_hold_code_are_refused(tmp_path):
    for name, array, message in [
        ("a.npy", uniform(3, 7), "transpose"),
        ("a.npy", uniform(4, 50, 3), "many clouds"),
        ("a.npy", np.array([{}]), "NumPy file"),
        ("a.npy", uniform(0, 3), "no points"),
    ]:
        np.save(tmp_path / name, array)
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)
    np.savez(tmp_path / "g.npz", x=uniform(9, 3), edge_index=np.int32([[0], [1]]), y=1)
    assert len(read(tmp_path / "g.npz", kind="graph", edges=1)) == 9
    with pytest.raises(InputError, match="bound of 8"):
        read(tmp_path / "g.npz", kind="graph", nodes=8)


def test_run_takes_folders_and_goes_on_past_bad_files(bundle, tmp_path):
    paths = write_clouds(tmp_path / "in", CLEAN)
    for name in ("0.ply", "._a.ply", "notes.md"):
        (tmp_path / "in" / name).touch()
    (tmp_path / "none").mkdir()
    result = execute(GCODEC, "run", bundle, tmp_path / "in", "--json", tmp_path / "none")
    assert [json.loads(line)["input"] for line in result.stdout.splitlines()] == list(map(str, paths))
    assert result.returncode == 1 and result.stderr.count("\n") == 2 and "0.ply: it is empty" in result.stderr


def test_a_bare_device_reads_what_numpy_can_and_names_the_rest(bundle, tmp_path):
    write_clouds(tmp_path, CLEAN)
    run = needs.oldest_python(), bundle / "device/gcodec.pyz", "run"
    assert output_of(*run, *(tmp_path / name for name in ("a.off", "a.csv", "pos.npz"))).count("\n") == 3
    for name, package in [("ascii.ply", "trimesh"), ("ascii.pcd", "pypcd4"), ("a.laz", "'laspy[lazrs]'")]:
        assert f"-m pip install {package}" in refusal(*run, tmp_path / name)


def test_every_real_file_runs(bundle):
    folders = needs.data() / "formats", needs.data() / "modelnet/meshes"
    lines = output_of(GCODEC, "run", bundle, *folders, "--json").splitlines()
    assert len(lines) == sum(path.is_file() for folder in folders for path in folder.rglob("*")) > 20
