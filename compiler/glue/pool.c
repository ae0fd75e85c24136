/* A thread pool. Each thread starts on its own run of tasks, which keeps rows in one core's cache from step to
 * step, and then takes from the others'. A step ends when its tasks do, so a late worker delays nothing. */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cpu.h"

#define WORTH_SHARING_CYCLES 12000
#define WORTH_WAKING_CYCLES 60000
#define SPIN_NANOSECONDS 200000
#define SPINS_PER_CHECK 128

typedef struct {
  _Alignas(128) _Atomic uint64_t tasks; /* the next in the low half, the end in the high half */
  pool *owner;
  char *scratch;
  pthread_t thread;
} worker;

struct pool {
  _Alignas(128) _Atomic uint32_t generation;
  _Atomic uint32_t resting, stopping, sleepers;
  const step *work;
  const frame *at;
  uint32_t threads;
  pid_t process;
  _Alignas(128) _Atomic uint32_t unfinished;
  _Atomic int32_t failure;
  worker workers[];
};

/* A thief takes from the far end, away from the rows that the owner is on. */
static int32_t claim(worker *from, int own) {
  uint64_t tasks = atomic_load(&from->tasks);
  while ((uint32_t)tasks < tasks >> 32)
    if (atomic_compare_exchange_weak(&from->tasks, &tasks, own ? tasks + 1 : tasks - (1ull << 32)))
      return own ? (uint32_t)tasks : (tasks >> 32) - 1;
  return -1;
}

static void fail(pool *self, int32_t status) {
  int32_t none = GCODEC_OK;
  atomic_compare_exchange_strong(&self->failure, &none, status);
}

/* `work` and `at` are read only after a claim, and stay as they are until that claim is counted as finished. */
static void drain(pool *self, uint32_t index) {
  uint32_t finished = 0;
  float_state saved = float_enter();
  for (uint32_t turn = 0; turn < self->threads; turn++)
    for (int32_t task; (task = claim(&self->workers[(index + turn) % self->threads], turn == 0)) >= 0; finished++) {
      int32_t status = self->work->run(self->at, task, self->workers[index].scratch);
      if (status) fail(self, status);
    }
  if (float_leave(saved)) fail(self, GCODEC_OVERFLOW);
  if (finished) atomic_fetch_sub(&self->unfinished, finished);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static void await_work(pool *self, uint32_t seen) {
  int64_t deadline = now() + SPIN_NANOSECONDS;
  for (uint32_t spins = 1; atomic_load(&self->generation) == seen; spins++) {
    if (atomic_load(&self->resting) || (spins % SPINS_PER_CHECK == 0 && (sched_yield(), now() > deadline))) {
      atomic_fetch_add(&self->sleepers, 1);
      syscall(SYS_futex, &self->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
      atomic_fetch_sub(&self->sleepers, 1);
    }
    cpu_pause();
  }
}

static void *work_loop(void *argument) {
  worker *me = argument;
  pool *self = me->owner;
  for (uint32_t seen = 0;;) {
    await_work(self, seen);
    seen = atomic_load(&self->generation);
    if (atomic_load(&self->stopping)) return NULL;
    drain(self, me - self->workers);
  }
}

static void announce(pool *self, int wake) {
  atomic_store(&self->resting, 0);
  atomic_fetch_add(&self->generation, 1);
  if (wake && atomic_load(&self->sleepers)) syscall(SYS_futex, &self->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

pool *pool_create(uint32_t threads, char *scratch, size_t scratch_bytes) {
  size_t bytes = sizeof(pool) + threads * sizeof(worker);
  pool *self = aligned_alloc(_Alignof(pool), bytes);
  if (!self) return NULL;
  memset(self, 0, bytes);
  self->process = getpid();
  /* Workers inherit this mask, which leaves signals to the program's own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; self->threads < threads; self->threads++) {
    worker *next = &self->workers[self->threads];
    next->owner = self;
    next->scratch = scratch + self->threads * scratch_bytes;
    if (self->threads && pthread_create(&next->thread, NULL, work_loop, next)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (self->threads == threads) return self;
  pool_destroy(self);
  return NULL;
}

void pool_destroy(pool *self) {
  if (!self) return;
  atomic_store(&self->stopping, 1);
  announce(self, 1);
  /* A forked child has no workers: there the caller takes every task itself. */
  if (self->process == getpid())
    for (uint32_t i = 1; i < self->threads; i++) pthread_join(self->workers[i].thread, NULL);
  free(self);
}

void pool_rest(pool *self) { atomic_store(&self->resting, 1); }

static gcodec_status run_alone(const step *work, const frame *at, uint32_t tasks, char *scratch) {
  int32_t status = GCODEC_OK;
  float_state saved = float_enter();
  for (uint32_t task = 0; task < tasks && !status; task++) status = work->run(at, task, scratch);
  return float_leave(saved) && !status ? GCODEC_OVERFLOW : status;
}

gcodec_status pool_run(pool *self, const step *work, const frame *at) {
  uint32_t tasks = task_count(work, at->nodes);
  float cycles = work->cycles + work->cycles_per_node * at->nodes + work->cycles_per_edge * at->edges;
  if (self->threads == 1 || tasks == 1 || cycles < WORTH_SHARING_CYCLES)
    return run_alone(work, at, tasks, self->workers[0].scratch);
  self->work = work;
  self->at = at;
  atomic_store(&self->failure, GCODEC_OK);
  atomic_store(&self->unfinished, tasks);
  for (uint64_t i = 0; i < self->threads; i++)
    atomic_store(&self->workers[i].tasks, tasks * i / self->threads | tasks * (i + 1) / self->threads << 32);
  announce(self, cycles >= WORTH_WAKING_CYCLES);
  drain(self, 0);
  for (uint32_t spins = 1; atomic_load(&self->unfinished); spins++)
    if (spins % SPINS_PER_CHECK) cpu_pause(); else sched_yield();
  return atomic_load(&self->failure);
}
