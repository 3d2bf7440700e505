/* The timed loop and the cache eviction, as TVM-FFI functions. */
#include <stddef.h>
#include <string.h>
#include <time.h>

#include "tunefarm_abi.h"

/* A buffer to prepare before each call: restored if `initial` is set, evicted if `evict` is.
   Every field is 64 bits wide, so that Python can lay the table out as one integer array. */
typedef struct { uint64_t address, bytes, initial, evict; } Preparation;
enum { EVICT_LINES = 1, EVICT_BY_SWEEP = 2 };

#if defined(__x86_64__)
#include <cpuid.h>

static void evict_lines(char *start, size_t bytes) {
  static int unordered = -1; /* CLFLUSHOPT is many times faster; asking is slow in a virtual machine. */
  if (unordered < 0) {
    unsigned a, b = 0, c, d;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    unordered = (b >> 23) & 1;
  }
  for (char *line = start; line < start + bytes; line += 64) {
    if (unordered) __asm__ volatile("clflushopt %0" : "+m"(*line));
    else __asm__ volatile("clflush %0" : "+m"(*line));
  }
  __asm__ volatile("mfence" ::: "memory");
}
#elif defined(__aarch64__)
static void evict_lines(char *start, size_t bytes) {
  uint64_t cache_type;
  __asm__ volatile("mrs %0, ctr_el0" : "=r"(cache_type));
  size_t line_bytes = (size_t)4 << ((cache_type >> 16) & 15);
  for (char *line = start; line < start + bytes; line += line_bytes)
    __asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
  __asm__ volatile("dsb sy\n\tisb" ::: "memory");
}
#else
static void evict_lines(char *start, size_t bytes) { (void)start, (void)bytes; }
#endif

static void prepare_buffers(const Preparation *buffers, int64_t count) {
  for (const Preparation *buffer = buffers; buffer < buffers + count; buffer++) {
    char *start = (char *)(uintptr_t)buffer->address;
    if (buffer->initial) memcpy(start, (const void *)(uintptr_t)buffer->initial, buffer->bytes);
    if (buffer->evict == EVICT_LINES) evict_lines(start, buffer->bytes);
    if (buffer->evict == EVICT_BY_SWEEP)
      for (volatile char *line = start; line < start + buffer->bytes; line += 32) *line += 1;
  }
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* (buffers, buffer count) */
int __tvm_ffi_prepare_buffers(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  (void)self, (void)count, (void)result;
  prepare_buffers((const Preparation *)(uintptr_t)values[0].as.integer, values[1].as.integer);
  return 0;
}

/* (buffers, buffer count, calls, function, its arguments...) -> seconds spent inside the calls */
int __tvm_ffi_time_calls(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  (void)self;
  const Preparation *buffers = (const Preparation *)(uintptr_t)values[0].as.integer;
  int64_t buffer_count = values[1].as.integer, calls = values[2].as.integer, total = 0;
  int64_t batch = buffer_count ? 1 : calls;
  for (int64_t done = 0; done < calls; done += batch) {
    prepare_buffers(buffers, buffer_count);
    int64_t began = nanoseconds();
    for (int64_t call = 0; call < batch; call++) {
      TunefarmValue returned = {TUNEFARM_NONE, 0, {0}};
      if (TVMFFIFunctionCall(values[3].as.pointer, values + 4, count - 4, &returned)) return -1;
    }
    total += nanoseconds() - began;
  }
  result->kind = TUNEFARM_FLOAT;
  result->as.real = total * 1e-9;
  return 0;
}
