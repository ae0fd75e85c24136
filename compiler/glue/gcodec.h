/* The C interface of a gcodec bundle. C99 and C++.
 *
 * Link with the libgcodec.so beside this file, or dlopen it with RTLD_LOCAL to hold several bundles in one process.
 * A request runs a plan's partitions in order: gcodec_start runs partition 0, and gcodec_resume each later one.
 * Even partitions run on the device and odd ones on the edge. Each gives the payload for the next, byte for byte
 * as it crosses the link, and the last gives the result as float rows of `output_width`. */
#ifndef GCODEC_H
#define GCODEC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define GCODEC_API __attribute__((visibility("default")))
#else
#define GCODEC_API
#endif

#define GCODEC_ABI_VERSION 1

typedef enum gcodec_status {
  GCODEC_OK = 0,
  GCODEC_BAD_ARGUMENT = 1,
  GCODEC_WRONG_CPU = 2,
  GCODEC_WEIGHTS_UNREADABLE = 3,
  GCODEC_WEIGHTS_DAMAGED = 4,
  GCODEC_NO_MEMORY = 5,
  GCODEC_BAD_SIZE = 6,
  GCODEC_NOT_FINITE = 7,
  GCODEC_BAD_INDEX = 8,
  GCODEC_BAD_PAYLOAD = 9,
  GCODEC_BAD_CARRY = 10,
  GCODEC_SMALL_BUFFER = 11,
  GCODEC_OVERFLOW = 12,
  GCODEC_HALF_OVERFLOW = 13,
  GCODEC_NO_GPU = 14,
  GCODEC_GPU_FAILED = 15
} gcodec_status;

typedef struct gcodec_model {
  const char *name;
  uint32_t trained; /* 0: the weights are random, and the outputs mean nothing */
  uint32_t is_graph;
  uint32_t max_nodes, max_edges, features;
  uint32_t output_width;
  uint32_t output_per_node;  /* 1: a row for each node; 0: one row */
  const char *const *labels; /* output_width UTF-8 strings, or NULL */
} gcodec_model;

typedef struct gcodec_plan {
  const char *id; /* 32 hex digits; two sides fit together when their ids are equal */
  const gcodec_model *model;
  uint32_t partitions;
  size_t carry_bytes;  /* enough for any request on the device; the edge needs no carry */
  size_t output_bytes; /* enough for the output of any partition */
} gcodec_plan;

typedef struct gcodec_bundle {
  const char *side; /* "device" or "edge" */
  const char *target;
  uint32_t plan_count;
  /* Model by model, from the most accurate: its plans with cuts and then, unless there is no fallback, one with
   * none. A plan has the same position on both sides, but the edge's list ends at the last plan with a cut. */
  const gcodec_plan *plans;
} gcodec_bundle;

typedef enum gcodec_type { GCODEC_FLOAT32 = 0, GCODEC_FLOAT64 = 1 } gcodec_type;

typedef struct gcodec_sample {
  const void *x; /* [nodes][features], not normalised */
  gcodec_type type;
  size_t nodes, features;
  const int64_t *edge_index; /* [2][edges]: all sources, then all targets; may be NULL with no edges */
  size_t edges;
} gcodec_sample;

/* The caller's memory, aligned to 4 bytes. A multiple of 64 is faster. Buffers of one call must not overlap. */
typedef struct gcodec_buffer {
  void *data;
  size_t capacity;
  size_t size; /* the bytes in use: set on an output, read on a payload, and unused on a carry */
} gcodec_buffer;

/* Weights, working memory and threads. Use a context from one thread at a time; contexts are independent. */
typedef struct gcodec_context gcodec_context;

/* Compare it with GCODEC_ABI_VERSION before any other call. */
GCODEC_API uint32_t gcodec_abi_version(void);

/* Constant, and owned by the library. Safe on any thread and any CPU. */
GCODEC_API const gcodec_bundle *gcodec_describe(void);

/* Checks the CPU, then reads and checks the bundle's weights.bin, which may change afterwards.
 * `threads` counts the caller's own; 0 means one for each CPU that the process may use. */
GCODEC_API gcodec_status gcodec_create(const char *weights_path, uint32_t threads, gcodec_context **context);

/* Runs partition 0 of plans[plan]. `carry` holds what the device keeps for the request's later partitions, so
 * each request in flight needs its own. It may be NULL for a plan of one partition. Allocates nothing, apart
 * from the graph that a GPU's driver records when it first meets a power of two of nodes. */
GCODEC_API gcodec_status gcodec_start(gcodec_context *context, uint32_t plan, const gcodec_sample *sample,
                                      gcodec_buffer *carry, gcodec_buffer *output);

/* Runs a later partition on the output of the one before. The payload is checked, and may come from anywhere.
 * `carry` is the request's own, unchanged since its last partition, or NULL on the edge. Allocates nothing. */
GCODEC_API gcodec_status gcodec_resume(gcodec_context *context, uint32_t plan, uint32_t partition,
                                       const gcodec_buffer *payload, gcodec_buffer *carry, gcodec_buffer *output);

/* Stops the context's threads and frees it. Takes NULL. */
GCODEC_API void gcodec_destroy(gcodec_context *context);

/* The cause and the fix, as a constant string. Safe on any thread. For a GPU's two statuses it has the driver's own
 * words, and holds on the thread that got the status until that thread's next call. */
GCODEC_API const char *gcodec_status_text(gcodec_status status);

/* A finished step. After a kNN, `features` are what it read, and the observer may put other nodes in `table`.
 * After a lossy codec, `table` is NULL, and the observer may replace the decoded `features`. After an int8
 * layer's input is rounded, `features` are the words that hold its codes. Else both are NULL. */
typedef struct gcodec_event {
  const char *step;
  uint32_t rows, width, stride, degree;
  float *features; /* [rows][stride], of which `width` columns are in use */
  int32_t *table;  /* [rows][degree] */
} gcodec_event;

typedef void (*gcodec_observer)(void *user, const gcodec_event *event);

/* For checking and profiling: `observer` is called on the caller's thread after each step. NULL removes it. */
GCODEC_API void gcodec_observe(gcodec_context *context, gcodec_observer observer, void *user);

#ifdef __cplusplus
}
#endif
#endif
