/* Runs a bundle's library for another process, one request at a time, so that it can be checked under an emulator.
 * Usage: runner LIBRARY WEIGHTS THREADS. `emulator.py` is the other end of its standard input and output. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gcodec.h"

#define FIND(name) __typeof__(&gcodec_##name) call_##name = dlsym(library, "gcodec_" #name)

enum { DONE, KNN, DECODED };

static void take(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) exit(0);
}

static void give(const void *data, size_t bytes) {
  uint32_t size = bytes;
  fwrite(&size, 4, 1, stdout);
  fwrite(data, 1, bytes, stdout);
}

static void *allocate(size_t bytes) {
  void *data = malloc(bytes + 1);
  if (!data) exit(1);
  return data;
}

static void observe(void *user, const gcodec_event *event) {
  if (!event->features) return;
  size_t feature_bytes = (size_t)4 * event->rows * event->stride, table_bytes = (size_t)4 * event->rows * event->degree;
  give((uint32_t[]){event->table ? KNN : DECODED, event->rows, event->width}, 12);
  give(event->step, strlen(event->step));
  give(event->features, feature_bytes);
  if (event->table) give(event->table, table_bytes);
  fflush(stdout);
  if (event->table) take(event->table, table_bytes); else take(event->features, feature_bytes);
}

static void finish(gcodec_status status, const char *text, const gcodec_buffer *output) {
  give((uint32_t[]){DONE, status, 0}, 12);
  give(text, strlen(text));
  give(output->data, output->size);
  fflush(stdout);
}

int main(int count, char **arguments) {
  void *library = count == 4 ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!library) return fprintf(stderr, "%s\n", count == 4 ? dlerror() : "wrong arguments"), 1;
  FIND(describe); FIND(create); FIND(observe);
  FIND(start); FIND(resume); FIND(status_text);
  gcodec_context *context;
  gcodec_buffer carry = {0}, output = {0};
  gcodec_status status = call_create(arguments[2], atoi(arguments[3]), &context);
  call_observe(context, observe, NULL);
  for (uint32_t i = 0; i < call_describe()->plan_count; i++) {
    const gcodec_plan *plan = &call_describe()->plans[i];
    if (plan->carry_bytes > carry.capacity) carry.capacity = plan->carry_bytes;
    if (plan->output_bytes > output.capacity) output.capacity = plan->output_bytes;
  }
  carry.data = allocate(carry.capacity);
  output.data = allocate(output.capacity);
  for (;;) {
    finish(status, call_status_text(status), &output);
    struct { uint32_t plan, partition, type, nodes, features, edges, bytes; } call;
    take(&call, sizeof call);
    int64_t *edge_index = allocate((size_t)16 * call.edges);
    gcodec_buffer input = {allocate(call.bytes), call.bytes, call.bytes};
    take(edge_index, (size_t)16 * call.edges);
    take(input.data, call.bytes);
    gcodec_sample sample = {input.data, call.type, call.nodes, call.features, edge_index, call.edges};
    status = call.partition ? call_resume(context, call.plan, call.partition, &input, &carry, &output)
                            : call_start(context, call.plan, &sample, &carry, &output);
    free(edge_index);
    free(input.data);
  }
}
