#include "program.h"

#define MAX_THREADS 256

typedef struct pool pool;

/* `scratch` holds `scratch_bytes` for each thread, the caller's first. NULL if memory is short. */
pool *pool_create(uint32_t threads, char *scratch, size_t scratch_bytes);
void pool_destroy(pool *self);

/* Runs every task of a step, and gives the first failure. */
gcodec_status pool_run(pool *self, const step *work, const frame *at);

/* Sends the workers to sleep now, rather than after their short wait for more work. */
void pool_rest(pool *self);
