"""The instruction sets that a target can name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Abi:
    """A family of machines that load the same libraries."""

    machine: str
    llvm_triple: str
    zig_triple: str
    oldest_cpu: str  # as zig spells it; the glue is built for this, so that it can refuse a CPU rather than crash
    qemu: str
    debian_libc: str
    loader: str
    address_limit: int

    @property
    def sysroot(self) -> str:
        """Where Debian's cross libc is."""
        return f"/usr/{self.zig_triple.partition('.')[0]}"


@dataclass(frozen=True)
class Feature:
    """A flag of /proc/cpuinfo, and where the glue finds it: a CPUID bit on x86, or an AT_HWCAP bit on ARM."""

    flag: str
    bit: int
    leaf: int = 0
    register: int = 0


@dataclass(frozen=True)
class Isa:
    """`cpus` are the LLVM models to schedule for, the default first; fp32 code for each needs only `features`."""

    name: str
    abi: Abi
    cpus: tuple[str, ...]
    lanes: int
    registers: int
    target: str  # the built-in target to recommend for such a machine
    features: tuple[Feature, ...] = ()
    saved_state: int = 0  # the XCR0 bits of its registers
    older: Isa | None = None
    emulated_cpu: str = "max"  # where qemu has one, a model with no more than these instructions
    llvm_features: tuple[str, ...] = ()  # beyond those of the CPU's model

    @property
    def is_arm(self) -> bool:
        return self.abi is not X86_64


X86_64 = Abi(
    "x86_64",
    "x86_64-linux-gnu",
    "x86_64-linux-gnu.2.17",
    "x86_64",
    "qemu-x86_64",
    "libc6-amd64-cross",
    "/lib64/ld-linux-x86-64.so.2",
    1 << 35,
)
AARCH64 = Abi(
    "aarch64",
    "aarch64-linux-gnu",
    "aarch64-linux-gnu.2.17",
    "generic",
    "qemu-aarch64",
    "libc6-arm64-cross",
    "/lib/ld-linux-aarch64.so.1",
    1 << 35,
)
ARMHF = Abi(
    "arm",
    "armv7-linux-gnueabihf",
    "arm-linux-gnueabihf.2.17",
    "arm1176jzf_s",
    "qemu-arm",
    "libc6-armhf-cross",
    "/lib/ld-linux-armhf.so.3",
    1 << 31,
)

_EBX, _ECX = 1, 2
_X86_V3 = (
    *(
        Feature(flag, bit, 1, _ECX)
        for flag, bit in {
            "pni": 0, "ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20,
            "movbe": 22, "popcnt": 23, "xsave": 27, "avx": 28, "f16c": 29,
        }.items()
    ),
    *(Feature(flag, bit, 7, _EBX) for flag, bit in {"bmi1": 3, "avx2": 5, "bmi2": 8}.items()),
    Feature("abm", 5, 0x80000001, _ECX),
)  # fmt: skip
_X86_V4 = _X86_V3 + tuple(
    Feature(f"avx512{name}", bit, 7, _EBX) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()
)
# Or LLVM stores some vectors in halves, and the next load of one waits for both to reach the cache.
_WHOLE_VECTORS = ("-prefer-256-bit",)

_SSE2 = Isa("sse2", X86_64, ("x86-64",), lanes=4, registers=16, target="x86-64", emulated_cpu="qemu64")
_AVX2 = Isa("avx2", X86_64, ("x86-64-v3",), 8, 16, "i7", _X86_V3, saved_state=0x06, older=_SSE2)
_AVX512 = Isa("avx512", X86_64, ("x86-64-v4",), 16, 32, "avx512", _X86_V4, 0xE6, _AVX2, llvm_features=_WHOLE_VECTORS)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512-vnni",
    target="avx512-vnni",
    features=(*_X86_V4, Feature("avx512_vnni", 11, 7, _ECX)),
    older=_AVX512,
    llvm_features=(*_WHOLE_VECTORS, "+avx512vnni", "+fast-dpwssd"),
)
_ARMV7 = Isa(
    "armv7",
    ARMHF,
    ("cortex-a7", "cortex-a15"),
    4,
    16,
    "pi-32bit",
    (Feature("neon", 12), Feature("vfpv4", 16)),
    emulated_cpu="cortex-a7",
    llvm_features=("+neon",),
)
_ARMV8 = Isa(
    "armv8", AARCH64, ("cortex-a72", "cortex-a53", "cortex-a57", "cortex-a73"), 4, 32, "pi4", emulated_cpu="cortex-a53"
)
_ARMV8_2 = Isa(
    "armv8.2",
    AARCH64,
    ("cortex-a76", "cortex-a55", "cortex-a78", "neoverse-n1"),
    lanes=4,
    registers=32,
    target="pi5",
    features=(Feature("fphp", 9), Feature("asimdhp", 10), Feature("asimddp", 20)),
    older=_ARMV8,
)

# Within a family, newer ones come later.
ISAS = {isa.name: isa for isa in (_SSE2, _AVX2, _AVX512, _AVX512_VNNI, _ARMV7, _ARMV8, _ARMV8_2)}
