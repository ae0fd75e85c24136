/* The functions of gcodec.h: they check what the caller gave, then walk the generated tables. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu.h"
#include "gpu.h"
#include "pool.h"

#define HUGE_PAGE ((size_t)2 << 20)

struct gcodec_context {
  char *mapping, *weights, *arena;
  size_t mapping_bytes;
  pool *workers;
  gpu *gpu;
  gcodec_observer observer;
  void *user;
};

/* The start of a carry. The generated steps keep their values after it. */
typedef struct { uint32_t nodes, edges, next_partition; char plan[32]; } carry_header;

uint32_t gcodec_abi_version(void) { return GCODEC_ABI_VERSION; }
const gcodec_bundle *gcodec_describe(void) { return &the_program.bundle; }

const char *gcodec_status_text(gcodec_status status) {
  switch (status) {
    case GCODEC_OK: return "no error";
    case GCODEC_BAD_ARGUMENT:
      return "an argument is null, misaligned or out of range, or that partition runs on the other side";
    case GCODEC_WRONG_CPU: return cpu_advice() ? cpu_advice() : "the CPU lacks instructions that the target needs";
    case GCODEC_WEIGHTS_UNREADABLE: return "the weights cannot be read; give the path of the bundle's weights.bin";
    case GCODEC_WEIGHTS_DAMAGED:
      return "the weights are damaged or from another compile; copy the whole folder again, or recompile";
    case GCODEC_NO_MEMORY: return "out of memory or threads; use fewer threads, or recompile with lower input bounds";
    case GCODEC_BAD_SIZE: return "the node, edge or feature count is outside the model's bounds";
    case GCODEC_NOT_FINITE: return "a value is NaN, infinite or too large for float32; remove such points first";
    case GCODEC_BAD_INDEX: return "an index is not between 0 and the node count minus one";
    case GCODEC_BAD_PAYLOAD: return "the payload's length or header does not fit this partition and request";
    case GCODEC_BAD_CARRY: return "the carry is not the one that this request's previous partition left";
    case GCODEC_SMALL_BUFFER: return "a buffer is too small; take its size from the plan";
    case GCODEC_OVERFLOW: return "a value overflowed inside the model; scale the input as it was in training";
    case GCODEC_HALF_OVERFLOW: return "a value overflowed the fp16 codec; scale the input, or use another codec";
    case GCODEC_NO_GPU:
    case GCODEC_GPU_FAILED: return the_program.gpu ? the_program.gpu->last_error() : "the GPU failed";
  }
  return "unknown status";
}

/* Each word has its own odd multiplier, so any change to one word, or a swap of two, changes the sum. */
static uint64_t checksum(const uint32_t *words, size_t count) {
  uint64_t sum = 0, position = 0;
  for (size_t i = 0; i < count; i++) {
    position += 0x9e3779b97f4a7c15u;
    sum += words[i] * ((position ^ position >> 29) | 1);
  }
  return sum;
}

static gcodec_status read_weights(const char *path, char *weights) {
  FILE *file = fopen(path, "rbe");
  if (!file) return GCODEC_WEIGHTS_UNREADABLE;
  int whole = fread(weights, 1, the_program.weight_bytes, file) == the_program.weight_bytes && fgetc(file) == EOF;
  int failed = ferror(file);
  fclose(file);
  if (failed) return GCODEC_WEIGHTS_UNREADABLE;
  whole = whole && checksum((const uint32_t *)weights, the_program.weight_bytes / 4) == the_program.weight_checksum;
  return whole ? GCODEC_OK : GCODEC_WEIGHTS_DAMAGED;
}

static uint32_t usable_cpus(void) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
  return CPU_COUNT(&allowed) < MAX_THREADS ? CPU_COUNT(&allowed) : MAX_THREADS;
}

static gcodec_status fill_context(gcodec_context *self, const char *weights_path, uint32_t threads) {
  uint64_t used = (uint64_t)the_program.weight_bytes + the_program.arena_bytes + (uint64_t)threads * the_program.scratch_bytes;
  if (used > SIZE_MAX - 2 * HUGE_PAGE) return GCODEC_NO_MEMORY;
  /* Only touched pages cost memory, so a sample far below the bounds needs little of it. */
  self->mapping_bytes = used + 2 * HUGE_PAGE;
  char *mapping = mmap(NULL, self->mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return GCODEC_NO_MEMORY;
  self->mapping = mapping;
  self->weights = mapping + -(uintptr_t)mapping % HUGE_PAGE;
  /* Gathers touch many pages. This is only advice, so its failure changes nothing else. */
  madvise(self->weights, (used + HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  char *scratch = self->weights + the_program.weight_bytes;
  self->arena = scratch + threads * the_program.scratch_bytes;
  gcodec_status status = read_weights(weights_path, self->weights);
  if (!status && the_program.gpu) {
    status = the_program.gpu->open(self->weights, &self->gpu);
    madvise(self->weights, the_program.weight_bytes / HUGE_PAGE * HUGE_PAGE, MADV_DONTNEED); /* only the GPU reads them */
  }
  if (status) return status;
  self->workers = pool_create(threads, scratch, the_program.scratch_bytes);
  return self->workers ? GCODEC_OK : GCODEC_NO_MEMORY;
}

gcodec_status gcodec_create(const char *weights_path, uint32_t threads, gcodec_context **context) {
  if (!context) return GCODEC_BAD_ARGUMENT;
  *context = NULL;
  if (!weights_path || threads > MAX_THREADS) return GCODEC_BAD_ARGUMENT;
  if (cpu_advice()) return GCODEC_WRONG_CPU;
  gcodec_context *self = calloc(1, sizeof *self);
  if (!self) return GCODEC_NO_MEMORY;
  gcodec_status status = fill_context(self, weights_path, threads ? threads : usable_cpus());
  if (status) gcodec_destroy(self); else *context = self;
  return status;
}

void gcodec_destroy(gcodec_context *self) {
  if (!self) return;
  pool_destroy(self->workers);
  if (self->gpu) the_program.gpu->close(self->gpu);
  if (self->mapping) munmap(self->mapping, self->mapping_bytes);
  free(self);
}

void gcodec_observe(gcodec_context *self, gcodec_observer observer, void *user) {
  if (!self) return;
  self->observer = observer;
  self->user = user;
}

static uint32_t sources_of(degree rule, uint32_t nodes) {
  return rule.repeats || rule.k < nodes - rule.excluded ? rule.k : nodes - rule.excluded;
}

size_t field_offset(const layout *fields, uint32_t index, const frame *at) {
  size_t offset = 0, nodes = at->nodes, edges = at->edges;
  for (const field *f = fields->fields; f < fields->fields + index; f++)
    offset += (f->fixed + f->per_edge * edges + (f->per_node + f->per_source * sources_of(f->degree, nodes)) * nodes + 3) / 4 * 4;
  return offset;
}

static int usable(const gcodec_buffer *buffer) { return buffer && buffer->data && (uintptr_t)buffer->data % 4 == 0; }

static int within_bounds(const gcodec_model *model, size_t nodes, size_t edges) {
  return nodes >= 1 && nodes <= model->max_nodes && edges <= model->max_edges;
}

static const gcodec_plan *find_plan(const gcodec_context *self, uint32_t plan, uint32_t partition) {
  if (!self || plan >= the_program.bundle.plan_count) return NULL;
  const gcodec_plan *found = &the_program.bundle.plans[plan];
  return partition < found->partitions && the_program.plans[plan][partition].runs_here ? found : NULL;
}

uint32_t task_count(const step *work, uint32_t nodes) {
  return (work->task_rows ? (nodes + work->task_rows - 1) / work->task_rows : 1) * work->task_columns;
}

gcodec_event event_of(const step *finished, const frame *at) {
  gcodec_event event = {.step = finished->name, .rows = at->nodes};
  const step_trace *trace = finished->trace;
  if (trace) {
    if (trace->one_row) event.rows = 1;
    event.width = trace->width;
    event.stride = trace->stride;
    event.degree = sources_of(trace->degree, at->nodes);
  }
  return event;
}

static gcodec_status run_on_cpu(const gcodec_context *self, const step *work, const frame *at) {
  gcodec_status status = pool_run(self->workers, work, at);
  if (self->observer) {
    gcodec_event event = event_of(work, at);
    if (work->trace) work->trace->locate(at, &event);
    self->observer(self->user, &event);
  }
  return status;
}

static gcodec_status run(gcodec_context *self, uint32_t plan_index, uint32_t partition, frame *at, gcodec_buffer *output) {
  const gcodec_plan *plan = &the_program.bundle.plans[plan_index];
  const partition_code *code = &the_program.plans[plan_index][partition];
  size_t header = partition + 1 < plan->partitions ? HEADER_BYTES : 0;
  size_t size = header + field_offset(&code->sent, code->sent.count, at);
  if (size > output->capacity) return GCODEC_SMALL_BUFFER;
  at->gpu = self->gpu;
  at->arena = self->arena;
  at->weights = self->weights;
  at->sent = (char *)output->data + header;
  at->sent_layout = &code->sent;
  at->received_layout = &code->received;
  memcpy(output->data, (uint32_t[]){at->nodes, at->edges}, header);
  /* Padding goes on the wire, so it must not hold what the buffer held before. */
  for (uint32_t i = 1; i <= code->sent.count; i++) {
    size_t end = field_offset(&code->sent, i, at);
    if (end) memset(at->sent + end - 4, 0, 4);
  }
  gcodec_status status = GCODEC_OK;
  for (const step *next = code->steps, *end = next + code->step_count; !status && next < end;)
    status = next->gpu ? the_program.gpu->run(at, &next, end, self->observer, self->user) : run_on_cpu(self, next++, at);
  if (status && self->gpu) the_program.gpu->forget(self->gpu);
  /* The other side may be about to run on these same cores. */
  if (plan->partitions > 1) pool_rest(self->workers);
  if (at->carry) {
    carry_header left = {at->nodes, at->edges, status ? 0 : partition + 2, {0}};
    memcpy(left.plan, plan->id, sizeof left.plan);
    memcpy(at->carry, &left, sizeof left);
  }
  output->size = status ? 0 : size;
  return status;
}

static gcodec_status attach_carry(const gcodec_plan *plan, const gcodec_buffer *carry, frame *at) {
  if (!usable(carry)) return GCODEC_BAD_ARGUMENT;
  at->carry = carry->data;
  return carry->capacity < plan->carry_bytes ? GCODEC_SMALL_BUFFER : GCODEC_OK;
}

gcodec_status gcodec_start(gcodec_context *self, uint32_t plan_index, const gcodec_sample *sample,
                           gcodec_buffer *carry, gcodec_buffer *output) {
  const gcodec_plan *plan = find_plan(self, plan_index, 0);
  if (!plan || !sample || !usable(output)) return GCODEC_BAD_ARGUMENT;
  output->size = 0;
  if (!within_bounds(plan->model, sample->nodes, sample->edges) || sample->features != plan->model->features)
    return GCODEC_BAD_SIZE;
  if (sample->type != GCODEC_FLOAT32 && sample->type != GCODEC_FLOAT64) return GCODEC_BAD_ARGUMENT;
  if (!sample->x || (uintptr_t)sample->x % (sample->type == GCODEC_FLOAT64 ? 8 : 4)) return GCODEC_BAD_ARGUMENT;
  if (sample->edges && (!sample->edge_index || (uintptr_t)sample->edge_index % 8)) return GCODEC_BAD_ARGUMENT;
  frame at = {.x = sample->x, .x_type = sample->type, .edge_index = sample->edge_index,
              .nodes = sample->nodes, .edges = sample->edges};
  gcodec_status status = plan->partitions > 1 ? attach_carry(plan, carry, &at) : GCODEC_OK;
  return status ? status : run(self, plan_index, 0, &at, output);
}

gcodec_status gcodec_resume(gcodec_context *self, uint32_t plan_index, uint32_t partition,
                            const gcodec_buffer *payload, gcodec_buffer *carry, gcodec_buffer *output) {
  const gcodec_plan *plan = find_plan(self, plan_index, partition);
  if (!plan || partition == 0 || !usable(payload) || !usable(output)) return GCODEC_BAD_ARGUMENT;
  output->size = 0;
  if (payload->size < HEADER_BYTES) return GCODEC_BAD_PAYLOAD;
  const uint32_t *sizes = payload->data;
  if (!within_bounds(plan->model, sizes[0], sizes[1])) return GCODEC_BAD_SIZE;
  frame at = {.received = (const char *)payload->data + HEADER_BYTES, .nodes = sizes[0], .edges = sizes[1]};
  const layout *expected = &the_program.plans[plan_index][partition].received;
  if (payload->size != HEADER_BYTES + field_offset(expected, expected->count, &at)) return GCODEC_BAD_PAYLOAD;
  if (partition % 2 == 0) {
    gcodec_status status = attach_carry(plan, carry, &at);
    if (status) return status;
    const carry_header *kept = carry->data;
    if (kept->next_partition != partition || memcmp(kept->plan, plan->id, sizeof kept->plan)) return GCODEC_BAD_CARRY;
    if (kept->nodes != sizes[0] || kept->edges != sizes[1]) return GCODEC_BAD_PAYLOAD;
  }
  return run(self, plan_index, partition, &at, output);
}
