"""Writes a cloud or a mesh in each format, with each format's own library where it has one."""

import laspy
import numpy as np
import pypcd4
import trimesh

TETRAHEDRON = np.array([[0.0, 0, 0], [4, 0, 0], [0, 2, 0], [0, 0, 1]]) + 1, [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]


def write_ply(path, columns, encoding="binary_little_endian"):
    order = ">" if "big" in encoding else "<"
    rows = np.rec.fromarrays(list(columns.values()), [(name, order + x.dtype.str[1:]) for name, x in columns.items()])
    kinds = {"f8": "double", "f4": "float", "u1": "uchar"}
    properties = "".join(f"property {kinds[x.dtype.str[1:]]} {name}\n" for name, x in columns.items())
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode()
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(rows)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + (text if encoding == "ascii" else rows.tobytes()))


def write_las(path, x, **others):
    header = laspy.LasHeader(point_format=2)
    header.offsets, header.scales = x.min(axis=0), np.ptp(x, axis=0) / 1e9
    las = laspy.LasData(header)
    las.x, las.y, las.z = x.T
    for name, values in others.items():
        las[name] = values
    las.write(path)


def write_clouds(folder, x):
    """In every format that holds float64."""
    folder.mkdir(exist_ok=True)
    for encoding in ("ascii", "binary_little_endian", "binary_big_endian"):
        write_ply(folder / f"{encoding}.ply", dict(zip("xyz", x.T, strict=True)), encoding)
    for encoding in ("ascii", "binary", "binary_compressed"):
        cloud = pypcd4.PointCloud.from_points([*x.T, x[:, 0] * 0], ("x", "y", "z", "intensity"), [np.float64] * 4)
        cloud.save(folder / f"{encoding}.pcd", pypcd4.Encoding(encoding))
    write_las(folder / "a.las", x)
    write_las(folder / "a.laz", x)
    np.save(folder / "a.npy", x)
    np.savez_compressed(folder / "pos.npz", pos=np.asfortranarray(x), y=3)
    np.savez(folder / "columns.npz", x=x[:, 0], y=x[:, 1], z=x[:, 2])
    np.savetxt(folder / "A.XYZ", x)
    np.savetxt(folder / "a.csv", x[:, ::-1], delimiter=",", header="Z,Y,X", comments="")
    np.savetxt(folder / "a.off", x, header=f"OFF\n{len(x)} 0 0", comments="")
    np.savetxt(folder / "a.obj", x, "v %.17g %.17g %.17g")
    return sorted(folder.iterdir())


def write_meshes(folder, vertices, faces):
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    for name in ("a.off", "a.obj", "a.stl", "a.ply"):
        mesh.export(folder / name)
    mesh.export(folder / "text.stl", "stl_ascii")
    mesh.export(folder / "text.ply", encoding="ascii")
    return sorted(folder.iterdir())
