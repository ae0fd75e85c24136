/* Prints the median seconds of a call through gcodec.h alone, for the plan with no cut.
 *
 *   call WEIGHTS THREADS NODES EDGES SECONDS < sample
 *
 * The sample is the edges as int64, and then the features as float32. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "gcodec.h"

#define MOST_CALLS 100000

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int compare(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **arguments) {
  static double seconds[MOST_CALLS];
  if (count != 6) return 2;
  uint32_t last = gcodec_describe()->plan_count - 1;
  const gcodec_plan *plan = &gcodec_describe()->plans[last];
  size_t nodes = atol(arguments[3]), edges = atol(arguments[4]), features = plan->model->features;
  size_t bytes = 16 * edges + 4 * nodes * features, calls = 0;
  int64_t *data = malloc(bytes);
  gcodec_buffer output = {malloc(plan->output_bytes), plan->output_bytes, 0};
  if (!data || fread(data, 1, bytes, stdin) != bytes) return 2;
  gcodec_sample sample = {data + 2 * edges, GCODEC_FLOAT32, nodes, features, data, edges};
  gcodec_context *context;
  gcodec_status status = gcodec_create(arguments[1], atoi(arguments[2]), &context);
  for (double start = now(), end = start + atof(arguments[5]); !status && calls < MOST_CALLS && start < end; calls++) {
    status = gcodec_start(context, last, &sample, NULL, &output);
    start += seconds[calls] = now() - start;
  }
  if (status) return fprintf(stderr, "%s\n", gcodec_status_text(status)), 1;
  qsort(seconds, calls, sizeof *seconds, compare);
  printf("%.9f\n", seconds[calls / 2]);
  return 0;
}
