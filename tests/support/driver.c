/* A double of NVIDIA's driver. It is compiled against their cuda.h, holds callers to the rules of their reference, and
 * runs each kernel's OpenCL twin, which the tests append to the PTX as a comment. Broken rules are counted. */
#define _GNU_SOURCE
#define __CUDA_API_VERSION_INTERNAL /* declares every version of each symbol under its own name */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MODULE = 1, FUNCTION, MEMORY, STREAM, GRAPH, EXECUTABLE };
enum { MOST_OBJECTS = 4096, MOST_OPERANDS = 512, GUARD_BYTES = 4096, POISON = 0xff };

/* The tests read and write these. */
int capability = 90, newest_ptx = 90, memory_mib = 4096;
int calls, failing_call, drops_replays, live, broken_rules, launches, replays, downloads;

typedef struct { cl_kernel kernel; size_t blocks, threads; cl_uint count; void *operands[MOST_OPERANDS]; } launch;
typedef struct object {
  int kind, is_capturing;
  struct object *owner;
  char *bytes;
  size_t size;
  cl_program program;
  cl_kernel kernel;
  launch *recorded;
} object;

static object objects[MOST_OBJECTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cl_device_id processor;
static cl_context machine;
static cl_command_queue queue;
static int retained;
static _Thread_local int pushed;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define RULE(holds) \
  do if (!(holds)) { fprintf(stderr, "%s breaks the rule %s\n", __func__, #holds); broken_rules++; return CUDA_ERROR_INVALID_VALUE; } while (0)
#define ENTER int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)
/* A real launch failure lasts until the process ends. */
#define IS_STUCK (getenv("FAIL_FROM_CALL") && calls >= atoi(getenv("FAIL_FROM_CALL")))
#define MAY_FAIL if (++calls == failing_call || IS_STUCK) return CUDA_ERROR_LAUNCH_FAILED
#define IN_CONTEXT ENTER; RULE(pushed && retained)
#define AS(name, handle, wanted) \
  object *name = (object *)(handle); RULE(name >= objects && name < objects + MOST_OBJECTS && name->kind == wanted)

static void *make(object value) {
  object *place = objects;
  while (place->kind) place++;
  live++;
  *place = value;
  return place;
}

static CUresult discard(object *it) {
  free(it->recorded);
  *it = (object){0};
  live--;
  return CUDA_SUCCESS;
}

static int is_allocated(CUdeviceptr start, size_t bytes) {
  for (object *it = objects; it < objects + MOST_OBJECTS; it++)
    if (it->kind == MEMORY && start >= (CUdeviceptr)it->bytes && start + bytes <= (CUdeviceptr)it->bytes + it->size) return 1;
  return 0;
}

static CUresult run(const launch *work) {
  size_t all = work->blocks * work->threads;
  for (cl_uint i = 0; i < work->count; i++) RULE(!clSetKernelArgSVMPointer(work->kernel, i, work->operands[i]));
  RULE(!clEnqueueNDRangeKernel(queue, work->kernel, 1, NULL, &all, &work->threads, 0, NULL, NULL) && !clFinish(queue));
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  ENTER; RULE(!flags); MAY_FAIL;
  if (!capability) return CUDA_ERROR_NO_DEVICE;
  cl_platform_id platform;
  if (machine) return CUDA_SUCCESS;
  RULE(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &processor, NULL));
  machine = clCreateContext(NULL, 1, &processor, NULL, NULL, NULL);
  queue = clCreateCommandQueueWithProperties(machine, processor, NULL, NULL);
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { *version = newest_ptx < 65 ? 9000 : 12040; return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "unspecified failure";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { ENTER; RULE(machine && !ordinal); MAY_FAIL; *device = 0; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { ENTER; MAY_FAIL; snprintf(name, room, "Double"); return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute asked, CUdevice device) {
  ENTER; MAY_FAIL;
  RULE(asked == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR || asked == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  *value = asked == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER; RULE(machine); MAY_FAIL;
  retained++, live++;
  *context = (CUcontext)&retained;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ENTER; RULE(retained && !pushed); retained--, live--; return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { ENTER; RULE(retained && context == (CUcontext)&retained); pushed++, live++; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { IN_CONTEXT; pushed--, live--; *context = (CUcontext)&retained; return CUDA_SUCCESS; }

#ifndef ANCIENT
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  IN_CONTEXT; MAY_FAIL;
  int major, minor, target;
  RULE(sscanf(image, " .version %d.%d .target sm_%d", &major, &minor, &target) == 3 && target <= capability);
  RULE(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER && options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
  if (10 * major + minor > newest_ptx) {
    snprintf(values[0], (size_t)values[1], "ptxas application ptx input, line 5; fatal: Unsupported .version %d.%d\n", major, minor);
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  const char *twin = strstr(image, "/*OPENCL");
  RULE(twin);
  twin += strlen("/*OPENCL");
  cl_program program = clCreateProgramWithSource(machine, 1, &twin, &(size_t){strlen(twin) - strlen("*/")}, NULL);
  cl_int failed = clBuildProgram(program, 0, NULL, "-w", NULL, NULL);
  static char log[1 << 16];
  if (failed && !clGetProgramBuildInfo(program, processor, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL)) fputs(log, stderr);
  RULE(!failed);
  *module = make((object){MODULE, .bytes = strdup(image), .program = program});
  return CUDA_SUCCESS;
}
#endif

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
  IN_CONTEXT; AS(module, handle, MODULE); MAY_FAIL;
  char entry[128];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  RULE(strstr(module->bytes, entry));
  *function = make((object){FUNCTION, .owner = module, .kernel = clCreateKernel(module->program, name, NULL)});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) {
  IN_CONTEXT; AS(module, handle, MODULE);
  for (object *it = objects; it < objects + MOST_OBJECTS; it++)
    if (it->owner == module) clReleaseKernel(it->kernel), discard(it);
  clReleaseProgram(module->program);
  free(module->bytes);
  return discard(module);
}

CUresult cuMemGetInfo_v2(size_t *spare, size_t *total) { IN_CONTEXT; *spare = *total = (size_t)memory_mib << 20; return CUDA_SUCCESS; }

/* Fresh memory is NaN as floats and -1 as indices, so a kernel that reads what none wrote goes wrong. */
static CUresult allocate(CUdeviceptr *start, size_t size) {
  IN_CONTEXT; RULE(size); MAY_FAIL;
  if (size > (size_t)memory_mib << 20) return CUDA_ERROR_OUT_OF_MEMORY;
  char *bytes = memset(clSVMAlloc(machine, CL_MEM_READ_WRITE, size + GUARD_BYTES, 0), POISON, size + GUARD_BYTES);
  make((object){MEMORY, .bytes = bytes, .size = size});
  *start = (CUdeviceptr)bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *start, size_t size) { return allocate(start, size); }

CUresult cuMemFree_v2(CUdeviceptr start) {
  IN_CONTEXT;
  object *it = objects;
  for (; it->kind != MEMORY || (CUdeviceptr)it->bytes != start; it++) RULE(it + 1 < objects + MOST_OBJECTS);
  for (size_t i = 0; i < GUARD_BYTES; i++) RULE((unsigned char)it->bytes[it->size + i] == POISON);
  clSVMFree(machine, it->bytes);
  return discard(it);
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
  RULE(flags == CU_MEMHOSTALLOC_DEVICEMAP);
  return allocate((CUdeviceptr *)start, size);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *on_gpu, void *start, unsigned flags) {
  IN_CONTEXT; RULE(!flags && is_allocated((CUdeviceptr)start, 1)); MAY_FAIL;
  *on_gpu = (CUdeviceptr)start;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) { return cuMemFree_v2((CUdeviceptr)start); }

#define ON_STREAM IN_CONTEXT; AS(stream, handle, STREAM); RULE(!stream->is_capturing)

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream handle) {
  ON_STREAM; RULE(is_allocated(to, size)); MAY_FAIL;
  memcpy((void *)to, from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream handle) {
  ON_STREAM; RULE(is_allocated(from, size)); MAY_FAIL;
  downloads++;
  memcpy(to, (void *)from, size);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT; RULE(flags == CU_STREAM_NON_BLOCKING); MAY_FAIL;
  *stream = make((object){STREAM});
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) { ON_STREAM; MAY_FAIL; return CUDA_SUCCESS; }
CUresult cuStreamDestroy_v2(CUstream handle) { ON_STREAM; return discard(stream); }

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned across, unsigned down, unsigned deep,
                        unsigned shared_bytes, CUstream handle, void **parameters, void **extra) {
  IN_CONTEXT; AS(stream, handle, STREAM); AS(function, kernel, FUNCTION); MAY_FAIL;
  RULE(x && x <= INT32_MAX && y == 1 && z == 1 && across && across <= 1024 && down == 1 && deep == 1 && !shared_bytes && !extra);
  launch work = {function->kernel, x, across};
  clGetKernelInfo(work.kernel, CL_KERNEL_NUM_ARGS, sizeof work.count, &work.count, NULL);
  for (cl_uint i = 0; i < work.count; i++) {
    CUdeviceptr operand = *(CUdeviceptr *)parameters[i];
    RULE(is_allocated(operand, 0) && operand % 16 == 0);
    work.operands[i] = (void *)operand;
  }
  launches++;
  if (!stream->is_capturing) return run(&work);
  stream->recorded = realloc(stream->recorded, (stream->size + 1) * sizeof work);
  stream->recorded[stream->size++] = work;
  return CUDA_SUCCESS;
}

#ifndef WITHOUT_GRAPHS
CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  ON_STREAM; RULE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL); MAY_FAIL;
  stream->is_capturing = 1;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  IN_CONTEXT; AS(stream, handle, STREAM); RULE(stream->is_capturing);
  object *made = make((object){GRAPH, .recorded = stream->recorded, .size = stream->size});
  *stream = (object){STREAM};
  if (++calls == failing_call) return discard(made), *graph = NULL, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  *graph = (CUgraph)made;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph handle, CUgraphNode *failed, char *log, size_t log_bytes) {
  IN_CONTEXT; AS(graph, handle, GRAPH); MAY_FAIL;
  size_t bytes = graph->size * sizeof(launch);
  *executable = make((object){EXECUTABLE, .recorded = memcpy(malloc(bytes), graph->recorded, bytes), .size = graph->size});
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  ON_STREAM; AS(graph, executable, EXECUTABLE); MAY_FAIL;
  replays++;
  for (size_t i = 0; i < graph->size && !drops_replays; i++) RULE(!run(&graph->recorded[i]));
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) { IN_CONTEXT; AS(graph, handle, GRAPH); return discard(graph); }
CUresult cuGraphExecDestroy(CUgraphExec handle) { IN_CONTEXT; AS(graph, handle, EXECUTABLE); return discard(graph); }
#endif
