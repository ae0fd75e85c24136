/* What the C examples share: points in as text, and labels out. */
#include <stdio.h>
#include <stdlib.h>

#include "gcodec.h"

static void fail(const char *reason) {
  fprintf(stderr, "error: %s\n", reason);
  exit(1);
}

static gcodec_buffer allocate(size_t bytes) {
  gcodec_buffer buffer = {malloc(bytes), bytes, 0};
  if (!buffer.data) fail("out of memory");
  return buffer;
}

static gcodec_sample read_points(const gcodec_model *model) {
  size_t numbers = 0, room = (size_t)model->max_nodes * model->features;
  double *x = allocate(room * sizeof *x).data, value;
  while (scanf("%lf", &value) == 1) {
    if (numbers == room) fail("there are more points than the model's bound");
    x[numbers++] = value;
  }
  if (!feof(stdin) || numbers % model->features) fail("the input is not whole rows of numbers");
  return (gcodec_sample){x, GCODEC_FLOAT64, numbers / model->features, model->features, NULL, 0};
}

static void print_labels(const gcodec_model *model, const gcodec_buffer *result) {
  const float *rows = result->data;
  if (!model->trained) fprintf(stderr, "warning: the weights are random, so the label means nothing\n");
  for (const float *row = rows; row < rows + result->size / sizeof *row; row += model->output_width) {
    unsigned best = 0;
    for (unsigned i = 1; i < model->output_width; i++)
      if (row[i] > row[best]) best = i;
    if (model->labels) puts(model->labels[best]); else printf("%u\n", best);
  }
}
