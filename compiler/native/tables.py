"""Writes a program as the C tables of `glue/program.h`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import numpy as np

from gcodec.compiler.native.gpu.base import THREADS, GpuKernel
from gcodec.compiler.native.gpu.knn import Knn as GpuKnn
from gcodec.compiler.native.kernels.base import Function, Kernel
from gcodec.compiler.native.kernels.codecs import Decode
from gcodec.compiler.native.kernels.knn import Knn
from gcodec.compiler.native.kernels.quantized import Quantize
from gcodec.compiler.native.memory import Block
from gcodec.compiler.native.program import Given, Operand, PlanCode, Program, Step, Transfer
from gcodec.compiler.ops import Kind, Type
from gcodec.compiler.source import Source
from gcodec.runtime.wire import Field
from gcodec.targets.isa import Isa

_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-.,;/@%$[](){}:+<>")


def c_string(text: str) -> str:
    """Octal escapes end by themselves, so no text can close the literal or form a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def program_source(program: Program, functions: Mapping[Kernel, Function], ptx: str | None) -> str:
    return _Writer(program, functions).write(ptx)


def _braces(*items: object) -> str:
    return "{" + ", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) + "}"


def _degree(table: Type | Field) -> str:
    return _braces(table.width, table.excluded, table.repeats)


def _field(field: Field) -> str:
    size = np.dtype(field.dtype).itemsize
    terms = {"pooled": field.width, "node": field.width, "edge_list": 2, "table": 1}
    fixed, *growing = (size * term * (kind == field.kind) for kind, term in terms.items())
    return _braces(fixed + 8 * field.ranges, *growing, _degree(field))


def _address(operand: Operand) -> str:
    if isinstance(operand, Block):
        return f"at->{operand.region} + {operand.offset}u"
    if isinstance(operand, Given):
        return operand.value
    return f"at->{operand.direction} + field_offset(at->{operand.direction}_layout, {operand.index}, at)"


class _Writer:
    def __init__(self, program: Program, functions: Mapping[Kernel, Function]) -> None:
        self.program, self.functions = program, functions
        self.lines = ['#include "gpu.h"']
        self.launched = [kernel for kernel in functions if isinstance(kernel, GpuKernel)]
        self.series = 0
        self.defined: dict[str, str] = {}
        self.names = (f"generated{number}" for number in count())

    def define(self, declaration: str) -> str:
        """Adds a static definition, in which the first `@` stands for its name, and returns that name."""
        if declaration not in self.defined:  # so plans share their model, and the steps that they have in common
            self.defined[declaration] = name = next(self.names)
            self.lines.append("static " + declaration.replace("@", name, 1))
        return self.defined[declaration]

    def array(self, element: str, items: Iterable[str]) -> str:
        items = list(items)
        return self.define(f"{element} const @[] = {_braces(*items)};") if items else "NULL"

    def write(self, ptx: str | None) -> str:
        program = self.program
        for function in (function for kernel, function in self.functions.items() if kernel not in self.launched):
            parameters = ["int32_t"] * 3 + ["int32_t *"] + ["const void *"] * len(function.scratch_offsets)
            self.lines.append(f"int32_t {function.symbol}({', '.join(parameters)});")
        plans = self.array("gcodec_plan", (self.plan(code, self.model(code.plan.source)) for code in program.plans))
        fields = [
            _braces(c_string(program.side), c_string(program.target.name), len(program.plans), plans),
            self.array("const partition_code *", map(self.partitions, program.plans)),
            f"{len(program.weights.content)}u",
            f"{program.arena_bytes}u",
            max((function.scratch_bytes for function in self.functions.values()), default=0),
            f"{program.weights.checksum()}u",
            self.levels(),
            self.gpu(ptx) if ptx else "NULL",
        ]
        return "\n".join([*self.lines, f"const program the_program = {_braces(*fields)};", ""])

    def model(self, source: Source) -> str:
        spec, result = source.architecture.input, source.graph.output.type
        labels = self.array("const char *", map(c_string, source.architecture.labels or ()))
        sizes = spec.nodes, spec.edges, spec.features, result.width, result.kind is Kind.NODE
        return self.array(
            "gcodec_model", [_braces(c_string(source.name), source.trained, spec.kind == "graph", *sizes, labels)]
        )

    def plan(self, code: PlanCode, model: str) -> str:
        plan = code.plan
        return _braces(c_string(plan.id), model, plan.graph.stages, f"{code.carry_bytes}u", f"{plan.output_bytes}u")

    def partitions(self, code: PlanCode) -> str:
        layouts = [self.layout(fields) for fields in ([], *code.plan.layouts)]
        entries = []
        for index in range(code.plan.graph.stages):
            steps = code.steps.get(index, [])
            table = self.array("step", map(self.step, steps, [None, *steps], strict=False))
            entries.append(_braces(index in code.steps, len(steps), table, *layouts[index : index + 2]))
        return self.array("partition_code", entries)

    def layout(self, fields: Sequence[Field]) -> str:
        return _braces(len(fields), self.array("field", map(_field, fields)))

    def gpu(self, ptx: str) -> str:
        assert self.program.target.gpu
        calls = "cuda_open", "cuda_close", "cuda_run", "cuda_forget", "cuda_last_error"
        names = self.array("const char *", (c_string(self.functions[kernel].symbol) for kernel in self.launched))
        counts = len(self.launched), THREADS, self.program.target.gpu.capability, self.series
        fields = *calls, c_string(ptx), names, *counts, f"{self.program.gpu_bytes}u"
        return self.array("struct gpu_program", [_braces(*fields)])

    def gpu_step(self, step: Step, follows_launch: bool) -> str:
        kernel, shape, trace = step.kernel, (0, 0), "NULL"
        blocks = [operand for operand in step.operands if isinstance(operand, Block)]
        if isinstance(kernel, Transfer):
            size, host = kernel.extent, self.define(f"void *@(const frame *at) {{ return {_address(blocks.pop())}; }}")
            table = (4, _degree(size.table)) if size.table else (0, _braces(0))
            details: tuple[object, ...] = (
                0,
                0,
                0,
                host,
                kernel.is_upload,
                _braces(size.fixed, size.per_node, size.per_edge, *table),
            )
        else:
            assert isinstance(kernel, GpuKernel)
            self.series += not follows_launch
            details = self.launched.index(kernel), kernel.most_blocks, self.series - 1
            shape = kernel.task_rows, kernel.task_columns
            if isinstance(kernel, GpuKnn):
                trace = self.array(
                    "step_trace", [_braces(0, kernel.width, kernel.stride(kernel.width), _degree(kernel.table))]
                )
        operands = self.array("gpu_operand", (_braces(x.region == "weights", f"{x.offset}u") for x in blocks))
        work = self.array("gpu_work", [_braces(len(blocks), operands, *details)])
        return _braces(c_string(step.name), "NULL", *shape, 0, 0, 0, trace, work)

    def step(self, step: Step, before: Step | None) -> str:
        if isinstance(step.kernel, GpuKernel | Transfer):
            return self.gpu_step(step, bool(before and isinstance(before.kernel, GpuKernel)))
        kernel, function, operands = step.kernel, self.functions[step.kernel], map(_address, step.operands)
        memory = [next(operands) if offset is None else f"scratch + {offset}" for offset in function.scratch_offsets]
        run = self.define(
            "int32_t @(const frame *at, int32_t task, char *scratch) { int32_t status = GCODEC_OK; "
            f"{function.symbol}(at->nodes, at->edges, task, &status, {', '.join(memory)}); return status; }}"
        )
        cycles = kernel.cycles
        costs = (f"{cost:e}f" for cost in (cycles.fixed, cycles.per_node, cycles.per_edge))
        return _braces(c_string(step.name), run, kernel.task_rows, kernel.task_columns, *costs, self.trace(step))

    def trace(self, step: Step) -> str:
        kernel, first, last = step.kernel, step.operands[0], step.operands[-1]
        if isinstance(kernel, Knn):
            one_row, degree, features, table = False, _degree(kernel.table), _address(first), _address(last)
        elif isinstance(kernel, Decode | Quantize):
            one_row, degree, features, table = kernel.one_row, _braces(0), _address(last), "NULL"
        else:
            return "NULL"
        locate = self.define(
            "void @(const frame *at, gcodec_event *event) { "
            f"event->features = (float *)({features}); event->table = (int32_t *)({table}); }}"
        )
        row = [kernel.words] * 2 if isinstance(kernel, Quantize) else [kernel.width, kernel.stride(kernel.width)]
        return self.array("step_trace", [_braces(one_row, *row, degree, locate)])

    def levels(self) -> str:
        target, side = self.program.target, self.program.side
        problem = f"this CPU lacks instructions that the target {target.name} needs"
        levels = [self.level(target.isa, "NULL")]
        isa = target.isa.older
        while isa:
            levels.append(self.level(isa, c_string(f"{problem}; recompile with --{side} {isa.target}")))
            isa = isa.older
        levels.append(_braces(0, "NULL", 0, c_string(f"{problem}, and gcodec has no target for it")))
        return self.array("cpu_level", levels)

    def level(self, isa: Isa, advice: str) -> str:
        features = self.array("cpu_feature", (_braces(x.leaf, x.register, x.bit) for x in isa.features))
        return _braces(len(isa.features), features, isa.saved_state, advice)
