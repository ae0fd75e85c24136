"""Target files, and what each target's library asks of its machine."""

import pytest
from elftools.elf.elffile import ELFFile

from gcodec.compiler.bundle.write import compile_bundle
from gcodec.compiler.verify import verify_bundle
from gcodec.runtime import BundleError, GcodecError, load, native
from gcodec.runtime.manifest import Side
from gcodec.targets.emulator import EmulatedEngine
from gcodec.targets.target import builtin_names, find_target
from support import needs
from support.bundles import CLASSIFIER, NODE_LABELLER, build


@pytest.mark.parametrize("name", builtin_names())
def test_a_library_loads_on_an_old_board(tmp_path, name):
    compile_bundle(CLASSIFIER, find_target(name), find_target(name), tmp_path)
    with (tmp_path / "device/libgcodec.so").open("rb") as file:
        elf = ELFFile(file)
        needed = list(elf.get_section_by_name(".gnu.version_r").iter_versions())
        versions = [tuple(map(int, version.name[6:].split("."))) for _, names in needed for version in names]
        assert versions and max(versions) <= (2, 17)
        libraries = {tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
        assert all(library.startswith(("libc.", "libm.", "libpthread.", "libdl.", "ld-linux")) for library in libraries)
        assert {segment["p_align"] for segment in elf.iter_segments("PT_LOAD")} == {65536}
        symbols = [symbol for symbol in elf.get_section_by_name(".dynsym").iter_symbols() if symbol.name]
        assert all(symbol.name.startswith("gcodec_") for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF")


@pytest.mark.parametrize(
    ("target", "cpu", "advice"),
    [("i7", "Nehalem", "x86-64"), ("avx512", "Haswell", "i7"), ("pi5", "cortex-a72", "pi4")],
)
def test_an_older_cpu_is_told_its_target(tmp_path, target, cpu, advice):
    needs.program(find_target(target).isa.abi.qemu)
    compile_bundle(NODE_LABELLER, find_target(target), find_target(target), tmp_path)
    with pytest.raises(BundleError, match=f"recompile with --edge {advice}$"):
        EmulatedEngine(Side(tmp_path / "edge"), cpu=cpu)


def test_a_32_bit_system_under_a_64_bit_kernel_is_told_its_target(tmp_path, monkeypatch):
    compile_bundle(NODE_LABELLER, find_target("pi4"), find_target("i7"), tmp_path)
    monkeypatch.setattr(native, "process_machine", lambda: "arm")
    with pytest.raises(BundleError, match=r"compiled for pi4 .* is 32-bit ARM.* --device pi-32bit"):
        load(tmp_path / "device")


def test_a_target_of_ones_own(tmp_path):
    path = tmp_path / "my board.toml"
    path.write_text('isa = "armv8"\r\ncpu = "cortex-a57"\r\ncache_kib = 16\r\n', "utf-8-sig")
    build(CLASSIFIER, tmp_path / "out", str(path))
    assert Side(tmp_path / "out/device").target["name"] == "my board"
    assert {finding.verdict for finding in verify_bundle(tmp_path / "out")} == {"passed"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('isa = "avx-2"', 'did you mean "avx2"'),
        ('isa = "armv8"\ncpu = "cortex-a76"', "not a known armv8 core"),
        ('isa = "avx2"\ncache_kb = 1', 'did you mean "cache_kib"'),
        ("isa = avx2", "not valid TOML"),
    ],
)
def test_a_faulty_target_file(tmp_path, text, message):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(GcodecError, match=f"t.toml: .*{message}"):
        find_target(str(tmp_path / "t.toml"))
