/* The CUDA driver API, found at run time, so that neither machine needs a toolkit. It keeps to CUDA 10.2's calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

enum { OUT_OF_MEMORY = 2, LAUNCH_TIMEOUT = 702 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, ERROR_LOG = 5, ERROR_LOG_BYTES = 6 };
enum { STREAM_NON_BLOCKING = 1, CAPTURE_THIS_THREAD = 1, MAPPED = 2 };
enum { CONTROL_BYTES = 256, SIZE_CLASSES = 32, MOST_OPERANDS = 160, RESULT_BYTES = 64 << 10 };

typedef unsigned long long address;

/* Its name here, the symbol's version, and its parameters. */
#define NEEDED(X) \
  X(Init, "", unsigned) X(DriverGetVersion, "", int *) X(GetErrorString, "", int, const char **) \
  X(DeviceGet, "", int *, int) X(DeviceGetName, "", char *, int, int) X(DeviceGetAttribute, "", int *, int, int) \
  X(DevicePrimaryCtxRetain, "", void **, int) X(DevicePrimaryCtxRelease, "", int) \
  X(CtxPushCurrent, "_v2", void *) X(CtxPopCurrent, "_v2", void **) \
  X(ModuleLoadDataEx, "", void **, const void *, unsigned, int *, void **) X(ModuleUnload, "", void *) \
  X(ModuleGetFunction, "", void **, void *, const char *) \
  X(MemAlloc, "_v2", address *, size_t) X(MemFree, "_v2", address) X(MemGetInfo, "_v2", size_t *, size_t *) \
  X(MemHostAlloc, "", void **, size_t, unsigned) X(MemFreeHost, "", void *) \
  X(MemHostGetDevicePointer, "_v2", address *, void *, unsigned) \
  X(MemcpyHtoDAsync, "_v2", address, const void *, size_t, void *) \
  X(MemcpyDtoHAsync, "_v2", void *, address, size_t, void *) \
  X(StreamCreate, "", void **, unsigned) X(StreamDestroy, "_v2", void *) X(StreamSynchronize, "", void *) \
  X(LaunchKernel, "", void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **)
#define FOR_GRAPHS(X) \
  X(StreamBeginCapture, "_v2", void *, int) X(StreamEndCapture, "", void *, void **) \
  X(GraphInstantiate, "", void **, void *, void **, char *, size_t) X(GraphDestroy, "", void *) \
  X(GraphLaunch, "", void *, void *) X(GraphExecDestroy, "", void *)

/* The CPU's memory, which kernels write to directly. For a few bytes that is much quicker than a copy. */
typedef struct { _Alignas(CONTROL_BYTES) volatile int32_t status; _Alignas(CONTROL_BYTES) char result[RESULT_BYTES]; } mailbox;

struct gpu {
#define DECLARE(name, version, ...) int (*name)(__VA_ARGS__);
  NEEDED(DECLARE) FOR_GRAPHS(DECLARE)
  int device, has_graphs;
  pid_t process;
  void *context, *module, *stream, **kernels, **graphs;
  address memory; /* the node count, the weights, and the arena */
  mailbox *mail;
  address mail_on_gpu;
  int32_t nodes; /* as on the GPU, or 0 after a failure */
};

static _Thread_local char last_error[2048];

void cuda_forget(gpu *self) { self->nodes = 0; }

const char *cuda_last_error(void) { return *last_error ? last_error : "the GPU failed"; }

__attribute__((format(printf, 2, 3))) static gcodec_status fail(gcodec_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

static const char *explain(const gpu *self, int result) {
  const char *text = NULL;
  return self->GetErrorString(result, &text) || !text ? "an unknown error" : text;
}

static gcodec_status judge(const gpu *self, int result, const char *call, const char *what) {
  if (!result) return GCODEC_OK;
  const char *advice = result == LAUNCH_TIMEOUT ? ", and lower input.nodes, since the GPU's watchdog stopped a long kernel" : "";
  return fail(GCODEC_GPU_FAILED, "the GPU failed at %s: cu%s gave CUDA error %d, %s; restart the process%s", what, call, result,
              explain(self, result), advice);
}

#define TRY(status) do { gcodec_status failure = status; if (failure) return failure; } while (0)
#define CALL(what, name, ...) judge(self, self->name(__VA_ARGS__), #name, what)
#define CPU_ADVICE "or recompile for a CPU target"

/* The driver stays loaded for good, since it has threads of its own. */
static gcodec_status find_driver(gpu *self) {
  const char *chosen = secure_getenv("GCODEC_CUDA_DRIVER");
  void *driver = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!driver) return fail(GCODEC_NO_GPU, "there is no NVIDIA driver here (%s); install one, " CPU_ADVICE, dlerror());
  const char *missing = NULL;
#define FIND(name, version, ...) if (!(*(void **)&self->name = dlsym(driver, "cu" #name version))) missing = "cu" #name;
  NEEDED(FIND)
  if (missing) return fail(GCODEC_NO_GPU, "the NVIDIA driver is too old, since it lacks %s; update it", missing);
  FOR_GRAPHS(FIND)
  self->has_graphs = !missing;
  return GCODEC_OK;
}

static gcodec_status find_device(gpu *self) {
  int result = self->Init(0), major, minor, needed = the_program.gpu->capability;
  if (result) return fail(GCODEC_NO_GPU, "the NVIDIA driver finds no GPU to use: %s; see that this user may use it, " CPU_ADVICE, explain(self, result));
  char name[128];
  TRY(CALL("the start", DeviceGet, &self->device, 0));
  TRY(CALL("the start", DeviceGetName, name, sizeof name, self->device));
  TRY(CALL("the start", DeviceGetAttribute, &major, CAPABILITY_MAJOR, self->device));
  TRY(CALL("the start", DeviceGetAttribute, &minor, CAPABILITY_MINOR, self->device));
  if (10 * major + minor >= needed) return GCODEC_OK;
  return fail(GCODEC_NO_GPU, "the GPU here, %s, is sm_%d%d, and the target %s needs sm_%d; recompile for a target with an older gpu",
              name, major, minor, the_program.bundle.target, needed);
}

static gcodec_status load_kernels(gpu *self) {
  char log[1024] = "";
  int version = 0, options[] = {ERROR_LOG, ERROR_LOG_BYTES};
  void *values[] = {log, (void *)(sizeof log - 1)}, *module;
  int result = self->ModuleLoadDataEx(&module, the_program.gpu->ptx, 2, options, values);
  if (result) {
    self->DriverGetVersion(&version);
    return fail(GCODEC_GPU_FAILED, "the driver, of CUDA %d.%d, cannot load the kernels: %s; if it is too old, update it. Its log: %s",
                version / 1000, version % 1000 / 10, explain(self, result), log);
  }
  self->module = module;
  for (uint32_t i = 0; i < the_program.gpu->kernel_count; i++)
    TRY(CALL(the_program.gpu->kernels[i], ModuleGetFunction, &self->kernels[i], module, the_program.gpu->kernels[i]));
  return GCODEC_OK;
}

static gcodec_status fill_memory(gpu *self, const char *weights) {
  size_t bytes = CONTROL_BYTES + the_program.weight_bytes + the_program.gpu->arena_bytes, spare = 0, total = 0;
  address memory;
  void *stream, *mail;
  int result = self->MemAlloc(&memory, bytes);
  if (result == OUT_OF_MEMORY) {
    self->MemGetInfo(&spare, &total);
    return fail(GCODEC_GPU_FAILED, "the GPU has %zu of %zu MiB free, and this model needs %zu; free some, or recompile with lower input bounds",
                spare >> 20, total >> 20, (bytes >> 20) + 1);
  }
  TRY(judge(self, result, "MemAlloc", "the start"));
  self->memory = memory;
  TRY(CALL("the start", MemHostAlloc, &mail, sizeof(mailbox), MAPPED));
  self->mail = mail;
  TRY(CALL("the start", MemHostGetDevicePointer, &self->mail_on_gpu, mail, 0));
  TRY(CALL("the start", StreamCreate, &stream, STREAM_NON_BLOCKING));
  self->stream = stream;
  if (the_program.weight_bytes) TRY(CALL("the weights", MemcpyHtoDAsync, memory + CONTROL_BYTES, weights, the_program.weight_bytes, stream));
  return CALL("the weights", StreamSynchronize, stream);
}

/* Each call makes the context current and then puts back the caller's, so any thread may make it. */
static gcodec_status leave(gpu *self, gcodec_status status) {
  void *context;
  int result = self->CtxPopCurrent(&context);
  return status ? status : judge(self, result, "CtxPopCurrent", "the end");
}

gcodec_status cuda_open(const char *weights, gpu **opened) {
  gpu *self = *opened = calloc(1, sizeof *self);
  if (!self) return GCODEC_NO_MEMORY;
  self->process = getpid();
  self->kernels = calloc(the_program.gpu->kernel_count, sizeof(void *));
  self->graphs = calloc(the_program.gpu->series_count * SIZE_CLASSES, sizeof(void *));
  if (!self->kernels || !self->graphs) return GCODEC_NO_MEMORY;
  void *context;
  TRY(find_driver(self));
  TRY(find_device(self));
  TRY(CALL("the start", DevicePrimaryCtxRetain, &context, self->device));
  self->context = context;
  TRY(CALL("the start", CtxPushCurrent, context));
  gcodec_status status = load_kernels(self);
  return leave(self, status ? status : fill_memory(self, weights));
}

void cuda_close(gpu *self) {
  if (!self) return;
  if (self->context && self->process == getpid()) {
    if (!self->CtxPushCurrent(self->context)) {
      void *context;
      if (self->stream) self->StreamSynchronize(self->stream);
      for (uint32_t i = 0; i < the_program.gpu->series_count * SIZE_CLASSES; i++)
        if (self->graphs[i]) self->GraphExecDestroy(self->graphs[i]);
      if (self->stream) self->StreamDestroy(self->stream);
      if (self->memory) self->MemFree(self->memory);
      if (self->mail) self->MemFreeHost(self->mail);
      if (self->module) self->ModuleUnload(self->module);
      self->CtxPopCurrent(&context);
    }
    self->DevicePrimaryCtxRelease(self->device);
  }
  free(self->kernels);
  free(self->graphs);
  free(self);
}

static address locate(const gpu *self, gpu_operand operand) {
  return self->memory + CONTROL_BYTES + (operand.is_weight ? 0 : the_program.weight_bytes) + operand.offset;
}

/* Launches with no other step between them, with blocks for `nodes`. The last may write its output to the mailbox. */
typedef struct { const step *first, *end; uint32_t nodes; int posts; } series;

static gcodec_status launch(gpu *self, const series *all) {
  for (const step *next = all->first; next < all->end; next++) {
    const gpu_work *work = next->gpu;
    address operands[MOST_OPERANDS] = {self->memory, self->mail_on_gpu + offsetof(mailbox, status)};
    void *parameters[MOST_OPERANDS];
    uint32_t count = 2;
    for (uint32_t i = 0; i < work->operand_count; i++) operands[count++] = locate(self, work->operands[i]);
    if (all->posts && next + 1 == all->end) operands[count - 1] = self->mail_on_gpu + offsetof(mailbox, result);
    for (uint32_t i = 0; i < count; i++) parameters[i] = &operands[i];
    uint32_t tasks = task_count(next, all->nodes), blocks = tasks < work->most_blocks ? tasks : work->most_blocks;
    TRY(CALL(next->name, LaunchKernel, self->kernels[work->kernel], blocks, 1, 1, the_program.gpu->threads, 1, 1, 0, self->stream, parameters, NULL));
  }
  return GCODEC_OK;
}

static gcodec_status record(gpu *self, const series *all, void **replayable) {
  const step *first = all->first;
  void *graph = NULL, *made;
  TRY(CALL(first->name, StreamBeginCapture, self->stream, CAPTURE_THIS_THREAD));
  gcodec_status status = launch(self, all);
  int result = self->StreamEndCapture(self->stream, &graph); /* in any case, or the stream would stay in capture */
  if (!status) status = judge(self, result, "StreamEndCapture", first->name);
  if (!status) status = CALL(first->name, GraphInstantiate, &made, graph, NULL, NULL, 0);
  if (!status) *replayable = made;
  if (!result && graph) self->GraphDestroy(graph);
  return status;
}

static size_t copied_bytes(const step *copy, const frame *at) { return field_offset(&(layout){1, &copy->gpu->extent}, 1, at); }

/* Whether the last launch makes a small value, and copying that to the CPU is all that is left for the GPU. */
static int may_post(const series *all, const step *end) {
  const step *copy = all->end;
  if (copy == end || !copy->gpu || copy->gpu->is_upload) return 0;
  for (const step *later = copy + 1; later < end; later++)
    if (later->gpu) return 0;
  const gpu_work *last = copy[-1].gpu;
  return last->operands[last->operand_count - 1].offset == copy->gpu->operands[0].offset &&
         copied_bytes(copy, &(frame){.nodes = all->nodes}) <= RESULT_BYTES;
}

static gcodec_status finish(gpu *self, const char *what) {
  TRY(CALL(what, StreamSynchronize, self->stream));
  return self->mail->status;
}

/* A graph has blocks for the next power of two of nodes, and those past the sample's end return at once. */
static gcodec_status replay(gpu *self, const frame *at, const step **next, const step *end) {
  uint32_t size_class = 0, bound = the_program.bundle.plans->model->max_nodes;
  while (1 << size_class < at->nodes) size_class++;
  series all = {*next, *next, 1u << size_class < bound ? 1u << size_class : bound, 0};
  while (all.end < end && all.end->gpu && !all.end->gpu->host) all.end++;
  all.posts = may_post(&all, end);
  *next = all.end + all.posts;
  if (self->has_graphs && all.end > all.first + 1) {
    void **graph = &self->graphs[all.first->gpu->series * SIZE_CLASSES + size_class];
    if (!*graph) TRY(record(self, &all, graph));
    TRY(CALL(all.first->name, GraphLaunch, *graph, self->stream));
  } else {
    TRY(launch(self, &all));
  }
  if (!all.posts) return GCODEC_OK;
  TRY(finish(self, all.end->name));
  memcpy(all.end->gpu->host(at), self->mail->result, copied_bytes(all.end, at));
  return GCODEC_OK;
}

/* From pageable memory, the driver has taken its copy by the time that it returns. */
static gcodec_status upload(gpu *self, address to, const void *from, size_t bytes, const char *what) {
  return bytes ? CALL(what, MemcpyHtoDAsync, to, from, bytes, self->stream) : GCODEC_OK;
}

static gcodec_status download(gpu *self, void *to, address from, size_t bytes, const char *what) {
  if (bytes) TRY(CALL(what, MemcpyDtoHAsync, to, from, bytes, self->stream));
  return finish(self, what);
}

/* Shows the observer copies of a kNN's features and table, and takes the table back. */
static gcodec_status observe(gpu *self, const frame *at, const step *finished, gcodec_observer observer, void *user) {
  gcodec_event event = event_of(finished, at);
  size_t feature_bytes = (size_t)4 * event.rows * event.stride, table_bytes = (size_t)4 * event.rows * event.degree;
  char *copy = finished->trace ? malloc(feature_bytes + table_bytes) : NULL;
  if (finished->trace && !copy) return GCODEC_NO_MEMORY;
  address table = copy ? locate(self, finished->gpu->operands[finished->gpu->operand_count - 1]) : 0;
  gcodec_status status = download(self, copy, locate(self, finished->gpu->operands[0]), feature_bytes, finished->name);
  if (copy && status != GCODEC_GPU_FAILED) {
    event.features = (float *)copy;
    event.table = (int32_t *)(copy + feature_bytes);
    status = download(self, event.table, table, table_bytes, finished->name);
  }
  if (status != GCODEC_GPU_FAILED) observer(user, &event);
  if (!status) status = upload(self, table, event.table, table_bytes, finished->name);
  free(copy);
  return status;
}

static gcodec_status run_steps(gpu *self, const frame *at, const step **next, const step *end, gcodec_observer observer, void *user) {
  if (!self->nodes) {
    TRY(CALL("the start", StreamSynchronize, self->stream)); /* a failed request's kernels may still be running */
    self->mail->status = GCODEC_OK;
  }
  if (self->nodes != at->nodes) {
    self->nodes = at->nodes;
    TRY(upload(self, self->memory, &self->nodes, sizeof self->nodes, "the start"));
  }
  while (*next < end && (*next)->gpu) {
    const step *first = *next;
    const gpu_work *work = first->gpu;
    if (work->host) {
      size_t bytes = copied_bytes((*next)++, at);
      address place = locate(self, work->operands[0]);
      TRY(work->is_upload ? upload(self, place, work->host(at), bytes, first->name) : download(self, work->host(at), place, bytes, first->name));
    } else {
      TRY(observer ? launch(self, &(series){first, ++*next, at->nodes, 0}) : replay(self, at, next, end));
    }
    if (observer) TRY(observe(self, at, first, observer, user));
  }
  return GCODEC_OK;
}

gcodec_status cuda_run(const frame *at, const step **next, const step *end, gcodec_observer observer, void *user) {
  gpu *self = at->gpu;
  if (self->process != getpid()) return fail(GCODEC_GPU_FAILED, "a GPU cannot be used across a fork; start the process afresh, and load the bundle there");
  TRY(CALL("the start", CtxPushCurrent, self->context));
  return leave(self, run_steps(self, at, next, end, observer, user));
}
