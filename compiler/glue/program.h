/* What the compiler generates for one side, as tables for the glue to walk. */
#pragma once
#include "gcodec.h"

/* Every payload starts with its node count and its edge count. */
#define HEADER_BYTES 8

/* A neighbour table's sources for each node: k if it repeats, else at most the nodes that are not excluded. */
typedef struct { uint32_t k, excluded, repeats; } degree;

typedef struct { uint32_t fixed, per_node, per_edge, per_source; degree degree; } field;
typedef struct { uint32_t count; const field *fields; } layout;

typedef struct gpu gpu;

typedef struct {
  gpu *gpu;
  char *arena, *carry, *sent;
  const char *weights, *received;
  const layout *received_layout, *sent_layout;
  const void *x;
  const int64_t *edge_index;
  int32_t x_type, nodes, edges;
} frame;

/* Where an observer finds what a kNN or a decoder has made. */
typedef struct {
  uint32_t one_row, width, stride;
  degree degree;
  void (*locate)(const frame *, gcodec_event *);
} step_trace;

typedef struct { uint32_t is_weight; size_t offset; } gpu_operand;

/* A launch or, if `host` is set, a copy of `extent` between there and its one operand. */
typedef struct {
  uint32_t operand_count;
  const gpu_operand *operands;
  uint32_t kernel, most_blocks, series;
  void *(*host)(const frame *);
  uint32_t is_upload;
  field extent;
} gpu_work;

/* A step is ceil(nodes / task_rows) * task_columns independent tasks, or task_columns if task_rows is 0. */
typedef struct {
  const char *name;
  int32_t (*run)(const frame *, int32_t task, char *scratch);
  uint32_t task_rows, task_columns;
  float cycles, cycles_per_node, cycles_per_edge;
  const step_trace *trace;
  const gpu_work *gpu; /* in place of `run` */
} step;

typedef struct { uint32_t runs_here, step_count; const step *steps; layout received, sent; } partition_code;

/* A CPUID bit on x86 (leaf, then register 0 to 3), or a bit of AT_HWCAP on ARM. */
typedef struct { uint32_t leaf, reg, bit; } cpu_feature;
typedef struct { uint32_t count; const cpu_feature *features; uint32_t saved_state; const char *advice; } cpu_level;

typedef struct {
  gcodec_bundle bundle;
  const partition_code *const *plans;
  size_t weight_bytes, arena_bytes, scratch_bytes;
  uint64_t weight_checksum;
  const cpu_level *levels; /* the target's own, then ever older ones; the last needs nothing */
  const struct gpu_program *gpu; /* or NULL */
} program;

extern const program the_program;

size_t field_offset(const layout *fields, uint32_t index, const frame *at);
uint32_t task_count(const step *work, uint32_t nodes);

/* What an observer is told of a step, apart from where the values are. */
gcodec_event event_of(const step *finished, const frame *at);
