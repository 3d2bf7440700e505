/* Runs an exported OpenCL kernel on arrays in the host's memory. The generated code before this defines
   source, options, buffer_bytes, is_written, launches and operands. OpenCL's loader is opened at the first call,
   so building needs neither its headers nor its library. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { TYPE_GPU = 4, READ_WRITE = 1, BUILD_LOG = 0x1183, MAX_DEVICES = 64 };
#define TYPE_ALL 0xFFFFFFFFu
typedef void *Handle;

static int32_t (*clGetPlatformIDs)(uint32_t, Handle *, uint32_t *);
static int32_t (*clGetDeviceIDs)(Handle, uint64_t, uint32_t, Handle *, uint32_t *);
static Handle (*clCreateContext)(void *, uint32_t, Handle *, void *, void *, int32_t *);
static Handle (*clCreateCommandQueue)(Handle, Handle, uint64_t, int32_t *);
static Handle (*clCreateProgramWithSource)(Handle, uint32_t, const char **, size_t *, int32_t *);
static int32_t (*clBuildProgram)(Handle, uint32_t, Handle *, const char *, void *, void *);
static int32_t (*clGetProgramBuildInfo)(Handle, Handle, uint32_t, size_t, void *, size_t *);
static Handle (*clCreateKernel)(Handle, const char *, int32_t *);
static Handle (*clCreateBuffer)(Handle, uint64_t, size_t, void *, int32_t *);
static int32_t (*clSetKernelArg)(Handle, uint32_t, size_t, const void *);
static int32_t (*clEnqueueWriteBuffer)(Handle, Handle, uint32_t, size_t, size_t, void *, uint32_t, void *, void *);
static int32_t (*clEnqueueReadBuffer)(Handle, Handle, uint32_t, size_t, size_t, void *, uint32_t, void *, void *);
static int32_t (*clEnqueueNDRangeKernel)(Handle, Handle, uint32_t, void *, const size_t *, const size_t *,
                                         uint32_t, void *, void *);

static Handle queue, buffers[COUNT(buffer_bytes)], kernels[COUNT(launches)];
static int is_set_up;
static char message[4096];

#define FAIL(...) return snprintf(message, sizeof message, __VA_ARGS__), -1
#define TRY(call) \
  if ((call), error) FAIL("OpenCL reports error %d in %s", error, #call)
#define FIND(name) \
  if (!(*(void **)&name = dlsym(loader, #name))) FAIL("OpenCL's loader has no " #name ".")

/* Counts the devices of every platform, GPUs first. */
static Handle find_device(unsigned wanted) {
  Handle platforms[MAX_DEVICES], devices[MAX_DEVICES], gpus[MAX_DEVICES];
  uint32_t platform_count = 0;
  clGetPlatformIDs(MAX_DEVICES, platforms, &platform_count);
  for (int want_gpu = 1; want_gpu >= 0; want_gpu--)
    for (uint32_t p = 0; p < platform_count && p < MAX_DEVICES; p++) {
      uint32_t count = 0, gpu_count = 0;
      clGetDeviceIDs(platforms[p], TYPE_ALL, MAX_DEVICES, devices, &count);
      clGetDeviceIDs(platforms[p], TYPE_GPU, MAX_DEVICES, gpus, &gpu_count);
      for (uint32_t d = 0; d < count && d < MAX_DEVICES; d++) {
        int is_gpu = 0;
        for (uint32_t g = 0; g < gpu_count && g < MAX_DEVICES; g++) is_gpu |= gpus[g] == devices[d];
        if (is_gpu == want_gpu && !wanted--) return devices[d];
      }
    }
  return NULL;
}

static int set_up(void) {
  void *loader = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (!loader && !(loader = dlopen("libOpenCL.so", RTLD_NOW)))
    FAIL("Cannot load libOpenCL.so.1. Install an OpenCL loader (ocl-icd), or put it on LD_LIBRARY_PATH.");
  FIND(clGetPlatformIDs); FIND(clGetDeviceIDs); FIND(clCreateContext); FIND(clCreateCommandQueue);
  FIND(clCreateProgramWithSource); FIND(clBuildProgram); FIND(clGetProgramBuildInfo); FIND(clCreateKernel);
  FIND(clCreateBuffer); FIND(clSetKernelArg); FIND(clEnqueueWriteBuffer); FIND(clEnqueueReadBuffer);
  FIND(clEnqueueNDRangeKernel);
  const char *chosen = getenv("TUNEFARM_OPENCL_DEVICE"), *text = (const char *)source;
  Handle device = find_device(chosen ? atoi(chosen) : 0), context, program;
  if (!device) FAIL("No OpenCL device was found. Install its driver, and check TUNEFARM_OPENCL_DEVICE.");
  int32_t error = 0;
  TRY(context = clCreateContext(NULL, 1, &device, NULL, NULL, &error));
  TRY(queue = clCreateCommandQueue(context, device, 0, &error));
  TRY(program = clCreateProgramWithSource(context, 1, &text, NULL, &error));
  if (clBuildProgram(program, 1, &device, (const char *)options, NULL, NULL)) {
    char log[3072] = "";
    clGetProgramBuildInfo(program, device, BUILD_LOG, sizeof log - 1, log, NULL);
    FAIL("This device cannot compile the kernel. %s", log);
  }
  for (size_t i = 0; i < COUNT(launches); i++) {
    TRY(kernels[i] = clCreateKernel(program, launches[i].function, &error));
  }
  for (size_t i = 0; i < COUNT(buffer_bytes); i++) {
    TRY(buffers[i] = clCreateBuffer(context, READ_WRITE, buffer_bytes[i] ? buffer_bytes[i] : 1, NULL, &error));
  }
  is_set_up = getpid();
  return 0;
}

static int run(void *const *values, size_t count) {
  if (!is_set_up && set_up()) return -1;
  if (is_set_up != getpid()) FAIL("A device's context does not survive a fork.");
  int32_t error = 0;
  for (size_t i = 0; i < count; i++)
    if (buffer_bytes[i]) {
      TRY(error = clEnqueueWriteBuffer(queue, buffers[i], 1, 0, buffer_bytes[i], values[i], 0, NULL, NULL));
    }
  const struct Operand *operand = operands;
  for (size_t i = 0; i < COUNT(launches); i++) {
    const struct Launch *launch = launches + i;
    for (uint32_t position = 0; position < launch->operand_count; position++, operand++) {
      const void *value = operand->constant ? operand->constant
                          : operand->bytes  ? values[operand->index]
                                            : (void *)(buffers + operand->index);
      TRY(error = clSetKernelArg(kernels[i], position, operand->bytes ? operand->bytes : sizeof(Handle), value));
    }
    const size_t *group = launch->local_size[0] ? launch->local_size : NULL;
    TRY(error = clEnqueueNDRangeKernel(queue, kernels[i], launch->axes, NULL, launch->global_size, group, 0,
                                       NULL, NULL));
  }
  for (size_t i = 0; i < count; i++)
    if (buffer_bytes[i] && is_written[i]) {
      TRY(error = clEnqueueReadBuffer(queue, buffers[i], 1, 0, buffer_bytes[i], values[i], 0, NULL, NULL));
    }
  return 0;
}

static int run_on_device(void *const *values, size_t count) {
  if (!run(values, count)) return 0;
  messages[KERNEL_FAILED] = message;
  return KERNEL_FAILED;
}
