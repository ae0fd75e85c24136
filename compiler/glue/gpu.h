/* How the interface and the generated tables reach a GPU. Only a library that uses one is linked with cuda.c. */
#pragma once
#include "program.h"

struct gpu_program {
  /* On a failure, `*opened` may still need closing, and `last_error` gives the cause to the same thread. */
  gcodec_status (*open)(const char *weights, gpu **opened);
  void (*close)(gpu *self);
  /* Runs steps from `*next`, and moves that on, until one is for the CPU. */
  gcodec_status (*run)(const frame *at, const step **next, const step *end, gcodec_observer observer, void *user);
  /* After a request fails anywhere, its kernels may have left a status that the next must not see. */
  void (*forget)(gpu *self);
  const char *(*last_error)(void);
  const char *ptx;
  const char *const *kernels;
  uint32_t kernel_count, threads, capability;
  uint32_t series_count; /* of launches with no other step between them */
  size_t arena_bytes;
};

gcodec_status cuda_open(const char *weights, gpu **opened);
void cuda_close(gpu *self);
gcodec_status cuda_run(const frame *at, const step **next, const step *end, gcodec_observer observer, void *user);
void cuda_forget(gpu *self);
const char *cuda_last_error(void);
