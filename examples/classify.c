/* Classifies a point cloud with both sides of a bundle, and no Python.
 *
 *   cc -std=c99 -I build/here/device examples/classify.c -o classify -ldl
 *   ./classify build/here < cloud.txt
 *
 * The input is text with one point a line, and no more points than the model's bound. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "gcodec.h"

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

static void fail(const char *reason) {
  fprintf(stderr, "error: %s\n", reason);
  exit(1);
}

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

static gcodec_buffer allocate(size_t bytes) {
  gcodec_buffer buffer = {malloc(bytes), bytes, 0};
  if (!buffer.data) fail("out of memory");
  return buffer;
}

int main(int count, char **arguments) {
  if (count != 2) fail("usage: classify BUNDLE < points.txt");
  side sides[2] = {open_side(arguments[1], "device"), open_side(arguments[1], "edge")};
  const gcodec_plan *plan = &sides[0].describe()->plans[0];
  const gcodec_model *model = plan->model;
  if (!model->trained) fprintf(stderr, "warning: the weights are random, so the label means nothing\n");

  size_t numbers = 0, room = (size_t)model->max_nodes * model->features;
  double *x = allocate(room * sizeof *x).data, value;
  while (scanf("%lf", &value) == 1) {
    if (numbers == room) fail("there are more points than the model's bound");
    x[numbers++] = value;
  }
  if (!feof(stdin) || numbers % model->features) fail("the input is not whole rows of numbers");

  gcodec_sample sample = {x, GCODEC_FLOAT64, numbers / model->features, model->features, NULL, 0};
  gcodec_buffer carry = allocate(plan->carry_bytes), buffers[2] = {allocate(plan->output_bytes), allocate(plan->output_bytes)};
  check(&sides[0], sides[0].start(sides[0].context, 0, &sample, &carry, &buffers[0]));
  for (uint32_t partition = 1; partition < plan->partitions; partition++) {
    /* Between two machines, the payload is what you would send. */
    const gcodec_buffer *payload = &buffers[(partition - 1) % 2];
    const side *next = &sides[partition % 2];
    check(next, next->resume(next->context, 0, partition, payload, partition % 2 ? NULL : &carry, &buffers[partition % 2]));
  }

  /* The last partition is the device's, so the result is in the first buffer. */
  const float *result = buffers[0].data;
  for (const float *row = result; row < result + buffers[0].size / sizeof *row; row += model->output_width) {
    unsigned best = 0;
    for (unsigned i = 1; i < model->output_width; i++)
      if (row[i] > row[best]) best = i;
    if (model->labels) puts(model->labels[best]); else printf("%u\n", best);
  }
  for (int i = 0; i < 2; i++) {
    sides[i].destroy(sides[i].context);
    free(buffers[i].data);
  }
  free(carry.data);
  free(x);
  return 0;
}
