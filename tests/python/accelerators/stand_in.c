/* Stands in for CUDA's runtime, its driver and NVML, so that TVM's real CUDA module and our backend run with
   no GPU. It shows the order of calls, and never a speed: no kernel's code runs, and its clock is made up.
   It is compiled against CUDA's own headers, so the signatures and numbers are the real ones.

   Every launch does b[i] += a[i] for STAND_IN_N elements in 5 us. Some block sizes misbehave instead.
   STAND_IN_LOG names a file for the calls, and STAND_IN_FAULT a state of the machine. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FAULTS = 33, HANGS, OVERRUNS, LEAVES_WORK, WANTS_REGISTERS };
#define MEMORY_BYTES ((size_t)8 << 30)

static char *addresses, *contents; /* The host can touch only the second. */
static size_t used;
static pid_t started_in;
static int has_context;
static cudaError_t sticky, last;
static double now_ms, other_stream_ms;

static int is(const char *fault) { return getenv("STAND_IN_FAULT") && !strcmp(getenv("STAND_IN_FAULT"), fault); }
static void *real(const void *address) { return contents + ((const char *)address - addresses); }

static void note(const char *what, size_t number) {
  FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
  fprintf(log, "%d %s %zu\n", getpid(), what, number);
  fclose(log);
}

static cudaError_t start(void) {
  if (is("old driver")) return cudaErrorInsufficientDriver;
  if (!started_in) started_in = getpid();
  return started_in == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

/* As in exclusive-process mode, a second context is refused. */
static cudaError_t enter(void) {
  if (start()) return start();
  if (!has_context) {
    if (flock(open(getenv("STAND_IN_LOG"), O_RDONLY | O_CREAT, 0600), LOCK_EX | LOCK_NB))
      return cudaErrorDevicesUnavailable;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    addresses = mmap(NULL, MEMORY_BYTES, PROT_NONE, flags, -1, 0);
    contents = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    has_context = 1;
    note("context", 0);
  }
  return sticky;
}

static int hung;
static cudaError_t wait_for_device(void) {
  while (hung) pause();
  return enter();
}

static cudaError_t launch(unsigned threads, void **arguments) {
  if (enter()) return enter();
  if (threads > 1024) return cudaErrorInvalidValue;
  if (threads == WANTS_REGISTERS) return cudaErrorLaunchOutOfResources;
  float *a = real(*(void **)arguments[0]), *b = real(*(void **)arguments[1]);
  long count = atol(getenv("STAND_IN_N"));
  for (long i = 0; i < count + (threads == OVERRUNS); i++) b[i] += i < count ? a[i] : 1e30f;
  if (threads == FAULTS) sticky = cudaErrorIllegalAddress;
  if (threads == LEAVES_WORK) other_stream_ms += 1;
  hung |= threads == HANGS;
  now_ms += 0.005;
  note("launch", threads);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, start(); }
cudaError_t cudaGetDevice(int *device) { return *device = 0, start(); }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : enter(); }
cudaError_t cudaDriverGetVersion(int *version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) { return snprintf(id, size, "0000:FE:00.0"), start(); }
cudaError_t cudaMemGetInfo(size_t *spare, size_t *all) { return *spare = *all = MEMORY_BYTES, enter(); }
cudaError_t cudaFree(void *address) { return enter(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = malloc(sizeof now_ms), enter(); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *(double *)event = now_ms, enter(); }
cudaError_t cudaPeekAtLastError(void) { return last; }
const char *cudaGetErrorName(cudaError_t error) { return "an error of the stand-in"; }
const char *cudaGetErrorString(cudaError_t error) { return "an error of the stand-in"; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last;
  return last = cudaSuccess, error;
}

cudaError_t cudaDeviceSynchronize(void) {
  now_ms += other_stream_ms, other_stream_ms = 0;
  return wait_for_device();
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t from, cudaEvent_t to) {
  return *ms = *(double *)to - *(double *)from, enter();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = 65536; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 232448; break;
    case cudaDevAttrL2CacheSize: *value = 1 << 18; break;
    default: return cudaErrorInvalidValue;
  }
  return start();
}

cudaError_t cudaMalloc(void **address, size_t size) {
  if (enter()) return enter();
  if (used + size > MEMORY_BYTES) return cudaErrorMemoryAllocation;
  *address = addresses + used;
  used += (size + 255) / 256 * 256;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (enter()) return enter();
  int up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  memcpy(down ? to : real(to), up ? from : real(from), size);
  now_ms += 1; /* Any copy that is timed shows at once. */
  note(up ? "upload" : down ? "download" : "copy", size);
  return cudaSuccess;
}

/* The driver's functions, as TVM calls them. */
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Stand-in"), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **name) { return *name = "an error of the stand-in", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return *function = (void *)name, CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  now_ms += 100; /* Nor may loading be timed. */
  return *module = (void *)image, (CUresult)enter();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  return (CUresult)launch(config->blockDimX * config->blockDimY * config->blockDimZ, arguments);
}

/* What nvcc's host code calls for <<< >>>, when it is linked with -cudart shared. */
static dim3 pushed_grid, pushed_block;
void **__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFatBinaryEnd(void **binary) {}
void __cudaUnregisterFatBinary(void **binary) {}
void __cudaRegisterFunction(void) {}
char __cudaInitModule(void **binary) { return 1; }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block) { return pushed_grid = grid, pushed_block = block, 0; }
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block) { return *grid = pushed_grid, *block = pushed_block, 0; }
cudaError_t __cudaGetKernel(void **kernel, void *function) { return *kernel = function, cudaSuccess; }
cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments) {
  return last = launch(block.x * block.y * block.z, arguments);
}

/* NVML. Asked with no room, it gives the number of processes and NVML_ERROR_INSUFFICIENT_SIZE. */
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **device) { return *device = &used, strcasecmp(id, "0000:fe:00.0") ? 6 : 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { return snprintf(version, size, "580.0"), 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *why) { return *why = is("hot") ? 0x40 : 0x1, 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *processes) {
  return *count = 1 + is("shared"), processes ? 0 : 7;
}

/* TVM's library names these, and must find them to load. */
#define UNSUPPORTED(name) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", unsupported");
int unsupported(void) { return cudaErrorNotSupported; }
UNSUPPORTED(cuTensorMapEncodeTiled) UNSUPPORTED(cudaEventDestroy) UNSUPPORTED(cudaFreeHost)
UNSUPPORTED(cudaGetDeviceProperties) UNSUPPORTED(cudaGraphDestroy) UNSUPPORTED(cudaGraphExecDestroy)
UNSUPPORTED(cudaGraphInstantiate) UNSUPPORTED(cudaGraphLaunch) UNSUPPORTED(cudaMallocHost)
UNSUPPORTED(cudaMemcpyPeerAsync) UNSUPPORTED(cudaStreamBeginCapture) UNSUPPORTED(cudaStreamCreate)
UNSUPPORTED(cudaStreamCreateWithFlags) UNSUPPORTED(cudaStreamDestroy) UNSUPPORTED(cudaStreamEndCapture)
UNSUPPORTED(cudaStreamWaitEvent)
