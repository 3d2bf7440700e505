/* The part of every shipped library's entry point that does not depend on its kernel.
   The generated code before this defines SIZES, ARGUMENTS, EXTENTS, ALIGNMENT, their tables,
   and the error codes. That after it defines extents_at, scalars_match and launch. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

static void extents_at(const int64_t *sizes, int64_t *extents);
static int scalars_match(const int64_t *extents, void *const *arguments);
static int launch(int level, const int64_t *sizes, const int64_t *extents, void *const *arguments);

/* The CPU */

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
static int has(const struct Feature *feature) {
  unsigned words[4], saved = 0;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if ((saved & feature->state) != feature->state) return 0;
  if (!__get_cpuid_count(feature->word[0], feature->word[1], words, words + 1, words + 2, words + 3)) return 0;
  /* Linux gives a process AMX's tiles only on request. */
  if (feature->state >> 18 & 1 && syscall(SYS_arch_prctl, 0x1023, 18)) return 0;
  return words[feature->word[2]] >> feature->bit & 1;
}
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#include <sys/auxv.h>
static int has(const struct Feature *feature) { return getauxval(feature->word[0]) >> feature->bit & 1; }
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static int has(const struct Feature *feature) { return 1; }
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif

/* The first level whose features this CPU has, counted from 1, or minus the code that names one it lacks. */
static int chosen_level(void) {
  static int chosen;
  int level = __atomic_load_n(&chosen, __ATOMIC_RELAXED);
  if (level) return level;
  for (int tried = 0; tried < LEVELS && level <= 0; tried++) {
    level = tried + 1;
    for (const struct Feature *feature = features; feature->levels; feature++)
      if (level > 0 && feature->levels >> tried & 1 && !has(feature)) level = -feature->code;
  }
  __atomic_store_n(&chosen, level, __ATOMIC_RELAXED);
  return level;
}

/* Scratch memory. Blocks are kept for later calls, since fresh pages are slow. Each is a power of two, and
   no more of a size are kept than were in use at once. There is no lock, so forks are safe. */

enum { BLOCK_SIZES = 48, KEPT_BLOCKS = 128, BLOCK_HEADER = 64 };
static int *kept_blocks[BLOCK_SIZES][KEPT_BLOCKS];

static void give_back(void *memory) {
  if (!memory) return;
  int *block = (int *)((char *)memory - BLOCK_HEADER), **kept = kept_blocks[*block];
  for (int slot = 0; slot < KEPT_BLOCKS; slot++) {
    int *empty = NULL;
    if (__atomic_compare_exchange_n(kept + slot, &empty, block, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) return;
  }
  free(block);
}

static void *borrow(size_t bytes) {
  int power = 64 - __builtin_clzll((bytes ? bytes - 1 : 0) | 4095), *block = NULL;
  if (power >= BLOCK_SIZES) return NULL;
  for (int slot = 0, **kept = kept_blocks[power]; slot < KEPT_BLOCKS && !block; slot++)
    if (__atomic_load_n(kept + slot, __ATOMIC_RELAXED)) block = __atomic_exchange_n(kept + slot, NULL, __ATOMIC_ACQUIRE);
  if (!block && posix_memalign((void **)&block, BLOCK_HEADER, ((size_t)1 << power) + BLOCK_HEADER)) return NULL;
  *block = power;
  return (char *)block + BLOCK_HEADER;
}

#include "threads.h"

/* Code that keeps static data serves one call at a time. OpenMP's threads do not survive a fork. */

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int was_called, lost_its_threads;

static void after_fork(void) {
  lost_its_threads |= USES_OPENMP && was_called;
  pthread_mutex_init(&turn, NULL);
  forget_threads();
}

__attribute__((constructor)) static void on_loading(void) { pthread_atfork(NULL, NULL, after_fork); }

__attribute__((destructor)) static void on_unloading(void) {
  end_threads();
  for (int power = 0; power < BLOCK_SIZES; power++)
    for (int slot = 0; slot < KEPT_BLOCKS; slot++) free(__atomic_exchange_n(kept_blocks[power] + slot, NULL, __ATOMIC_ACQUIRE));
}

/* Arguments */

static size_t bytes_of(const struct Parameter *parameter, const int64_t *extents) {
  size_t count = 1;
  for (int axis = 0; axis < parameter->rank; axis++) count *= extents[parameter->first_extent + axis];
  return (parameter->span ? parameter->span : count) * parameter->item_bytes;
}

static int overlap(const char *one, size_t one_bytes, const char *other, size_t other_bytes) {
  return one_bytes && other_bytes && one < other + other_bytes && other < one + one_bytes;
}

static int is_own_array(int index) { return parameters[index].rank >= 0 && parameters[index].same_as < 0; }

/* Sets `copied` for the arrays that the kernel must get a copy of. */
static int check(const int64_t *sizes, int64_t *extents, void *const *arguments, size_t *bytes, char *copied) {
  for (int size = 0; size < SIZES; size++) {
    const struct Size *range = ranges + size;
    if (sizes[size] < range->least || sizes[size] > range->most || (sizes[size] - range->least) % range->step)
      return range->code;
  }
  extents_at(sizes, extents);
  for (int index = 0; index < ARGUMENTS; index++) {
    const struct Parameter *parameter = parameters + index;
    uintptr_t address = (uintptr_t)arguments[index];
    bytes[index] = is_own_array(index) ? bytes_of(parameter, extents) : 0;
    if (parameter->same_as >= 0 && arguments[index] != arguments[parameter->same_as]) return parameter->code + WRONG_VALUE;
    if (bytes[index] && (!address || address % parameter->alignment)) return parameter->code + WRONG_ADDRESS;
    copied[index] = bytes[index] && address % ALIGNMENT;
  }
  for (int written = 0; written < ARGUMENTS; written++)
    for (int other = 0; other < ARGUMENTS && parameters[written].is_written; other++)
      if (other != written && overlap(arguments[written], bytes[written], arguments[other], bytes[other])) {
        if (parameters[other].is_written) return parameters[written].code + OVERLAPS;
        copied[other] = 1;
      }
  for (int index = 0; index < ARGUMENTS && DEVICE_TYPE != 1; index++)
    if (copied[index]) return parameters[index].code + ((uintptr_t)arguments[index] % ALIGNMENT ? WRONG_ADDRESS : OVERLAPS);
  return scalars_match(extents, arguments);
}

/* Every call comes through here. Each of `arguments` points to an array or to a scalar. */
EXPORT int tunefarm_enter(const int64_t *sizes, void *const *arguments) {
  int64_t extents[EXTENTS + 1];
  size_t bytes[ARGUMENTS + 1];
  char copied[ARGUMENTS + 1];
  void *passed[ARGUMENTS + 1];
  int level = chosen_level(), code = level < 0 ? -level : check(sizes, extents, arguments, bytes, copied);
  if (code || lost_its_threads) return code ? code : FORKED;
  for (int index = 0; index < ARGUMENTS; index++) {
    passed[index] = parameters[index].same_as < 0 ? arguments[index] : passed[parameters[index].same_as];
    if (copied[index] && !(passed[index] = borrow(bytes[index]))) code = NO_MEMORY;
    else if (copied[index]) memcpy(passed[index], arguments[index], bytes[index]);
  }
  if (!code) {
    uint64_t mode = float_mode();
    if (USES_OPENMP) was_called = 1;
    if (TAKES_TURNS) pthread_mutex_lock(&turn);
    code = launch(level - 1, sizes, extents, passed);
    if (TAKES_TURNS) pthread_mutex_unlock(&turn);
    set_float_mode(mode);
  }
  for (int index = 0; index < ARGUMENTS; index++)
    if (copied[index]) {
      if (!code && parameters[index].is_written) memcpy(arguments[index], passed[index], bytes[index]);
      give_back(passed[index]);
    }
  return code;
}

EXPORT const char *tunefarm_error(int code) {
  return code >= 0 && code < (int)(sizeof messages / sizeof *messages) ? messages[code] : "Unknown error code.";
}

/* What a call on this CPU would return before it looks at any argument. */
EXPORT int tunefarm_cpu_error(void) { return chosen_level() < 0 ? -chosen_level() : 0; }

/* Finds the sizes from the extents that are `given`, and sets `extents` to all that those sizes imply. */
EXPORT int tunefarm_find_sizes(const int64_t *given, int64_t *sizes, int64_t *extents) {
  for (int size = 0; size < SIZES; size++) sizes[size] = ranges[size].least;
  for (int step = 0; step < SIZES; step++) {
    const struct Size *range = ranges + finding_order[step];
    int64_t *size = sizes + finding_order[step], low = 0, high = (range->most - range->least) / range->step;
    for (;;) { /* That extent rises with the size. */
      int64_t middle = (low + high) / 2;
      *size = range->least + middle * range->step;
      extents_at(sizes, extents);
      if (extents[range->extent] == given[range->extent]) break;
      if (low >= high) return range->code;
      if (extents[range->extent] < given[range->extent]) low = middle + 1;
      else high = middle;
    }
  }
  extents_at(sizes, extents);
  return 0;
}

/* TVM's calling convention */

static const TunefarmTensor *tensor_of(const TunefarmValue *value) {
  return (void *)((char *)value->as.pointer + (value->kind == TUNEFARM_TENSOR) * TUNEFARM_OBJECT_HEADER_BYTES);
}

static int has_layout(const TunefarmTensor *tensor, const struct Parameter *parameter) {
  int64_t dense = 1;
  for (int axis = tensor->ndim - 1; axis >= 0; dense *= tensor->shape[axis--]) {
    int64_t wanted = parameter->strides ? parameter->strides[axis] : dense;
    if (tensor->shape[axis] == 0) return 1;
    if (tensor->shape[axis] > 1 && (tensor->strides ? tensor->strides[axis] : dense) != wanted) return 0;
  }
  return 1;
}

/* Checks the first `count` of a call's values, finds the sizes from them, and points `arguments` at them. */
static int unpack(TunefarmValue *values, int count, int64_t *sizes, int64_t *extents, void **arguments, Scalar *scalars) {
  int64_t given[EXTENTS + 1];
  for (int index = 0; index < count; index++) {
    const struct Parameter *parameter = parameters + index;
    TunefarmValue *value = values + index;
    if (parameter->rank < 0) {
      if (value->kind < TUNEFARM_INT || value->kind > (parameter->type_code == 2 ? TUNEFARM_FLOAT : TUNEFARM_BOOL))
        return parameter->code + WRONG_VALUE;
      given[parameter->first_extent] = scalars[index].integer = value->as.integer; /* Little-endian. */
      if (parameter->type_code == 2 && parameter->item_bytes == 4) scalars[index].single = tunefarm_real(value);
      if (parameter->type_code == 2 && parameter->item_bytes == 8) scalars[index].real = tunefarm_real(value);
      arguments[index] = scalars + index;
      continue;
    }
    const TunefarmTensor *tensor = tunefarm_is_tensor(value) ? tensor_of(value) : NULL;
    if (!tensor || tensor->device_type != DEVICE_TYPE || tensor->ndim != parameter->rank || tensor->lanes != 1 ||
        tensor->code != parameter->type_code || tensor->bits != 8 * parameter->item_bytes || !has_layout(tensor, parameter))
      return parameter->code + WRONG_TYPE;
    if (tensor->ndim) memcpy(given + parameter->first_extent, tensor->shape, tensor->ndim * sizeof *given);
    arguments[index] = tunefarm_data(value);
  }
  int code = tunefarm_find_sizes(given, sizes, extents);
  for (int index = 0; index < count && !code; index++) {
    const struct Parameter *parameter = parameters + index;
    if (parameter->rank > 0 && memcmp(given + parameter->first_extent, extents + parameter->first_extent, parameter->rank * sizeof *given))
      code = parameter->code + WRONG_TYPE;
    if (parameter->rank < 0 && parameter->type_code != 2 && given[parameter->first_extent] != extents[parameter->first_extent])
      code = parameter->code + WRONG_VALUE;
  }
  return code;
}

EXPORT int __tvm_ffi_main(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  int64_t sizes[SIZES + 1], extents[EXTENTS + 1];
  void *arguments[ARGUMENTS + 1];
  Scalar scalars[ARGUMENTS + 1];
  int code = count == ARGUMENTS ? unpack(values, count, sizes, extents, arguments, scalars) : WRONG_COUNT;
  if (!code && DEVICE_TYPE != 1) device_id = count && parameters->rank >= 0 ? tensor_of(values)->device_id : 0;
  if (code || (code = tunefarm_enter(sizes, arguments)))
    return code == KERNEL_FAILED && NEEDS_TVM ? -1 : tunefarm_fail(tunefarm_error(code));
  return 0;
}

/* Calls a function that TVM has compiled. Ranged sizes follow the arguments. */
static __attribute__((unused)) int call_packed(PackedFunction *function, const int64_t *sizes, const int64_t *extents,
                                               void *const *arguments) {
  TunefarmTensor tensors[ARGUMENTS + 1];
  TunefarmValue values[ARGUMENTS + SIZES + 1], result = {TUNEFARM_NONE};
  for (int index = 0; index < ARGUMENTS; index++) {
    const struct Parameter *each = parameters + index;
    tensors[index] = (TunefarmTensor){arguments[index], DEVICE_TYPE, DEVICE_TYPE == 1 ? 0 : device_id, each->rank,
                                      each->type_code, 8 * each->item_bytes, 1, (int64_t *)extents + each->first_extent};
    values[index] = (TunefarmValue){TUNEFARM_DLTENSOR, 0, {.pointer = tensors + index}};
    if (each->rank < 0 && each->type_code != 2) values[index] = (TunefarmValue){TUNEFARM_INT, 0, {extents[each->first_extent]}};
    else if (each->rank < 0)
      values[index] = (TunefarmValue){TUNEFARM_FLOAT, 0, {.real = each->item_bytes == 4 ? *(float *)arguments[index] : *(double *)arguments[index]}};
  }
  for (int size = 0; size < SIZES; size++) values[ARGUMENTS + size] = (TunefarmValue){TUNEFARM_INT, 0, {sizes[size]}};
  return function(NULL, values, ARGUMENTS + SIZES, &result) ? KERNEL_FAILED : 0;
}

#if !NEEDS_TVM
/* What TVM's runtime would give such a function. */
static void *allocate_workspace(int device_type, int device, uint64_t bytes, int code, int bits) { return borrow(bytes); }
static int free_workspace(int device_type, int device, void *memory) { return give_back(memory), 0; }
void *__TVMBackendAllocWorkspace = allocate_workspace, *__TVMBackendFreeWorkspace = free_workspace;
void *__TVMBackendParallelLaunch = run_in_parallel, *__TVMBackendParallelBarrier = wait_for_team;
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {}
#endif
