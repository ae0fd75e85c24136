/* Classifies a point cloud with both sides of a bundle, and no Python.
 *
 *   cc -std=c99 -I build/here/device examples/classify.c -o classify -ldl
 *   ./classify build/here < cloud.txt
 *
 * The input is text with one point a line, and no more points than the model's bound. */
#include <dlfcn.h>

#include "points.h"

typedef struct {
  uint32_t (*abi_version)(void);
  const gcodec_bundle *(*describe)(void);
  gcodec_status (*create)(const char *, uint32_t, gcodec_context **);
  gcodec_status (*start)(gcodec_context *, uint32_t, const gcodec_sample *, gcodec_buffer *, gcodec_buffer *);
  gcodec_status (*resume)(gcodec_context *, uint32_t, uint32_t, const gcodec_buffer *, gcodec_buffer *, gcodec_buffer *);
  void (*destroy)(gcodec_context *);
  const char *(*status_text)(gcodec_status);
  gcodec_context *context;
} side;

static void check(const side *from, gcodec_status status) {
  if (status != GCODEC_OK) fail(from->status_text(status));
}

#define FIND(name) if (!(*(void **)&opened.name = dlsym(library, "gcodec_" #name))) fail(dlerror())

static side open_side(const char *bundle, const char *name) {
  char path[4096];
  side opened;
  snprintf(path, sizeof path, "%s/%s/libgcodec.so", bundle, name);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(dlerror());
  FIND(abi_version);
  if (opened.abi_version() != GCODEC_ABI_VERSION) fail("the bundle is from another version of gcodec");
  FIND(describe); FIND(create); FIND(start); FIND(resume); FIND(destroy); FIND(status_text);
  snprintf(path, sizeof path, "%s/%s/weights.bin", bundle, name);
  check(&opened, opened.create(path, 0, &opened.context));
  return opened;
}

int main(int count, char **arguments) {
  if (count != 2) fail("usage: classify BUNDLE < points.txt");
  side sides[2] = {open_side(arguments[1], "device"), open_side(arguments[1], "edge")};
  const gcodec_plan *plan = &sides[0].describe()->plans[0];

  gcodec_sample sample = read_points(plan->model);
  gcodec_buffer carry = allocate(plan->carry_bytes), buffers[2] = {allocate(plan->output_bytes), allocate(plan->output_bytes)};
  check(&sides[0], sides[0].start(sides[0].context, 0, &sample, &carry, &buffers[0]));
  for (uint32_t partition = 1; partition < plan->partitions; partition++) {
    /* Between two machines, the payload is what you would send. */
    const gcodec_buffer *payload = &buffers[(partition - 1) % 2];
    const side *next = &sides[partition % 2];
    check(next, next->resume(next->context, 0, partition, payload, partition % 2 ? NULL : &carry, &buffers[partition % 2]));
  }

  /* The last partition is the device's, so the result is in the first buffer. */
  print_labels(plan->model, &buffers[0]);
  for (int i = 0; i < 2; i++) {
    sides[i].destroy(sides[i].context);
    free(buffers[i].data);
  }
  free(carry.data);
  free((void *)sample.x);
  return 0;
}
