"""Rewrites PTX as OpenCL C, one statement for each instruction, so that the very code that ships can run on a CPU.

Registers hold bits, and each instruction says what they mean. A misaligned access, on which a GPU would fault,
sets the status to `BAD_ARGUMENT`.
"""

import re

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# PoCL runs threads in order. Numbering them backwards shows up a missing barrier that the forward order hides.
_SPECIAL = {"%tid.x": "get_local_size(0) - 1 - get_local_id(0)", "%ctaid.x": "get_group_id(0)"}


def translate(ptx):
    shared = {name: int(size) for name, size in re.findall(r"^\.shared \.align \d+ \.b8 (\w+)\[(\d+)\];", ptx, re.M)}
    entries = re.findall(r"\.entry (\w+)\(([^)]*)\)[^{]*\{\n(.*?)^\}", ptx, re.M | re.S)
    return "#pragma OPENCL FP_CONTRACT OFF\n" + "".join(_kernel(*entry, shared) for entry in entries)


def _kernel(name, parameters, body, shared):
    declared = ", ".join(f"__global char *{each}" for each in re.findall(r"\w+_param_\d+", parameters))
    lines = [
        f"__local char {x}[{size}] __attribute__((aligned(64)));"
        for x, size in shared.items()
        if re.search(rf"\b{x}\b", body)
    ]
    lines.append(f"ulong misaligned = 0; __global int *status = (__global int *){name}_param_1;")
    for kind, prefix, count in re.findall(r"\.reg \.(\w+)\s+%(\w+)<(\d+)>", body):
        names = ", ".join(f"{prefix}{index}" for index in range(int(count)))
        lines.append(f"{'bool' if kind == 'pred' else _c_type(kind)} {names};")
    for line in map(str.strip, body.splitlines()):
        if line.endswith(":"):
            lines.append(f"{line[1:]};")
        elif line and not line.startswith("."):
            guard, opcode, operands = re.fullmatch(r"(?:@(!?%\w+)\s+)?([\w.]+)\s*(.*);", line).groups()
            statement = _statement(opcode.split("."), re.findall(r"\{[^}]*\}|[^,\s]+", operands))
            lines.append(f"if ({guard.replace('%', '')}) {{ {statement} }}" if guard else statement)
    return f"__kernel void {name}({declared}) {{\n" + "\n".join(lines) + "\n}\n"


def _c_type(kind):
    if kind in ("pred", "f32"):
        return {"pred": "bool", "f32": "float"}[kind]
    return "u" * (kind[0] != "s") + _INTEGERS[int(kind[1:])]


def _read(operand, kind):
    text = _SPECIAL.get(operand) or re.sub(r"^0f", "0x", operand.lstrip("%"))
    return f"as_float((uint){text})" if kind == "f32" else f"({_c_type(kind)})({text})"


def _write(register, kind, value):
    return f"{register.lstrip('%')} = {f'as_uint({value})' if kind == 'f32' else f'({_c_type(kind)})({value})'};"


def _access(parts, operands):
    is_load, kind = parts[0] == "ld", parts[-1]
    registers, address = operands if is_load else operands[::-1]
    registers, (base, _, offset) = re.findall(r"[^{},\s]+", registers), address.strip("[]").partition("+")
    if parts[1] == "param":
        return _write(registers[0], kind, base)
    start, space = f"((ulong){base.lstrip('%')} + {offset or 0})", {"global": "__global", "shared": "__local"}[parts[1]]
    cells = [f"(({space} {_c_type(kind)} *){start})[{index}]" for index in range(len(registers))]
    moves = (
        _write(x, kind, cell) if is_load else f"{cell} = {_read(x, kind)};"
        for x, cell in zip(registers, cells, strict=True)
    )
    return f"misaligned |= {start} % {len(registers) * int(kind[1:]) // 8}; {' '.join(moves)}"


def _statement(parts, operands):
    name, kind = parts[0], parts[-1]
    if name in ("ld", "st"):
        return _access(parts, operands)
    if name in ("bra", "bar", "ret"):
        ending = "if (misaligned) *status = 1; return;"
        return (
            f"goto {operands[0][1:]};"
            if name == "bra"
            else "barrier(CLK_LOCAL_MEM_FENCE);"
            if name == "bar"
            else ending
        )
    result, *values = operands[0], *(_read(operand, kind) for operand in operands[1:])
    if name == "cvt":
        return _write(result, parts[-2], f"({_c_type(parts[-2])}){values[0]}")
    if name == "popc":
        return _write(result, "u32", f"popcount({values[0]})")
    if name == "setp":
        return _write(result, "pred", f"{values[0]} {_COMPARISONS[parts[1]]} {values[1]}")
    if "wide" in parts:
        kind = f"{kind[0]}{2 * int(kind[1:])}"
        values = [*(f"({_c_type(kind)}){value}" for value in values[:2]), *(_read(x, kind) for x in operands[3:])]
    if name in ("add", "sub", "mul", "mad", "neg") and kind != "f32" and "hi" not in parts:
        values = [f"(ulong){value}" for value in values]  # which wraps, where C's signed types need not
    return _write(result, kind, _expression(parts, operands, values))


def _expression(parts, operands, values):
    match parts:
        case ["mul", "hi", _]:
            return f"mul_hi({', '.join(values)})"
        case [name, *_] if name in _BINARY:
            return f" {_BINARY[name]} ".join(values)
        case ["mad", "lo" | "wide", _]:
            return "{} * {} + {}".format(*values)
        case ["max" | "min" | "abs" as name, "f32"]:
            return f"f{name}({', '.join(values)})"
        case ["max" | "min" | "abs" | "fma" | "sqrt" as name, *_]:
            return f"{name}({', '.join(values)})"
        case ["shl" | "shr" as name, _]:
            return f"{values[0]} {'<<' if name == 'shl' else '>>'} {_read(operands[2], 'u32')}"
        case ["bfe", "u32" | "u64"]:
            return "({} >> {}) & ((1ul << {}) - 1)".format(*values)
        case ["rcp", "rn", "f32"]:
            return f"1.0f / {values[0]}"
        case ["selp", _]:
            return f"{_read(operands[3], 'pred')} ? {values[0]} : {values[1]}"
        case ["mov" | "neg" | "not" as name, kind]:
            return {"mov": "", "neg": "-", "not": "!" if kind == "pred" else "~"}[name] + values[0]
    raise NotImplementedError(".".join(parts))
