"""Writes a program as the C tables of `glue/program.h`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import numpy as np

from gcodec.compiler.cpu.kernels.base import Function, Kernel
from gcodec.compiler.cpu.kernels.codecs import Decode
from gcodec.compiler.cpu.kernels.knn import Knn
from gcodec.compiler.cpu.memory import Block
from gcodec.compiler.cpu.program import Given, Operand, PlanCode, Program, Step
from gcodec.compiler.ops import Kind, Type
from gcodec.compiler.source import Source
from gcodec.runtime.wire import Field
from gcodec.targets.isa import Isa

_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-.,;/@")


def c_string(text: str) -> str:
    """Octal escapes end by themselves, so no text can close the literal or form a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def program_source(program: Program, functions: Mapping[Kernel, Function]) -> str:
    return _Writer(program, functions).write()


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
        self.lines = ['#include "program.h"']
        self.names = (f"generated{number}" for number in count())

    def define(self, declaration: str) -> str:
        """Adds a static definition, in which the first `@` stands for its name, and returns that name."""
        name = next(self.names)
        self.lines.append("static " + declaration.replace("@", name, 1))
        return name

    def array(self, element: str, items: Iterable[str]) -> str:
        items = list(items)
        return self.define(f"{element} const @[] = {_braces(*items)};") if items else "NULL"

    def write(self) -> str:
        program = self.program
        for function in self.functions.values():
            parameters = ["int32_t"] * 3 + ["int32_t *"] + ["const void *"] * len(function.scratch_offsets)
            self.lines.append(f"int32_t {function.symbol}({', '.join(parameters)});")
        model = self.model(program.plans[0].plan.source)
        plans = self.array("gcodec_plan", (self.plan(code, model) for code in program.plans))
        fields = [
            _braces(c_string(program.side), c_string(program.target.name), len(program.plans), plans),
            self.array("const partition_code *", map(self.partitions, program.plans)),
            f"{len(program.weights.content)}u",
            f"{program.arena_bytes}u",
            max((function.scratch_bytes for function in self.functions.values()), default=0),
            f"{program.weights.checksum()}u",
            self.levels(),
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
            table = self.array("step", map(self.step, steps))
            entries.append(_braces(index in code.steps, len(steps), table, *layouts[index : index + 2]))
        return self.array("partition_code", entries)

    def layout(self, fields: Sequence[Field]) -> str:
        return _braces(len(fields), self.array("field", map(_field, fields)))

    def step(self, step: Step) -> str:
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
        elif isinstance(kernel, Decode):
            one_row, degree, features, table = kernel.one_row, _braces(0), _address(last), "NULL"
        else:
            return "NULL"
        locate = self.define(
            "void @(const frame *at, gcodec_event *event) { "
            f"event->features = (float *)({features}); event->table = (int32_t *)({table}); }}"
        )
        return self.array("step_trace", [_braces(one_row, kernel.width, kernel.stride(kernel.width), degree, locate)])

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
