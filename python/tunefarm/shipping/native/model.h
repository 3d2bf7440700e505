/* A model's run function: it walks a table of steps. The generated code before this defines SLOTS, SHAPES,
   MOST_VALUES and shapes_at, and that after it has the tables.

   A tensor lies in a region: the weights, one of the call's arguments, or a slot of the call's own scratch. */

enum { FIRST_SLOT = 1 + ARGUMENTS, REGIONS = FIRST_SLOT + SLOTS };

/* A size is passed as a tensor of rank -1, whose one extent is its value. */
struct Tensor { int region, rank, first_extent, type_code, item_bytes; size_t offset; };
/* `tensors` has the places of its arguments. `code` is what the run returns if the step fails. */
struct Step { PackedFunction *function; int kernel, code, count; const int *tensors; };

extern const char model_weights[] __attribute__((visibility("hidden")));
static double *profile;

/* From now on, each step adds its seconds to its kernel's element. For one thread only. */
EXPORT void tunefarm_profile(double *seconds) { profile = seconds; }

/* The thread's own clock stands still while another program has its core. */
static double busy_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static size_t tensor_bytes(const int64_t *shape, int rank, size_t bytes) {
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
  return bytes;
}

/* For an output that no kernel writes: an input, a constant, or another output. */
static __attribute__((unused)) int copy_tensor(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  const TunefarmTensor *from = values[0].as.pointer, *to = values[1].as.pointer;
  memcpy(to->data, from->data, tensor_bytes(to->shape, to->ndim, to->bits / 8));
  return 0;
}

static __attribute__((unused)) int is_set(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  const TunefarmTensor *flag = values[0].as.pointer;
  return memcmp(flag->data, &(int64_t){0}, flag->bits / 8);
}

static int run_model(const struct Step *steps, const struct Tensor *tensors, const int64_t *sizes, void *const *arguments) {
  int64_t shapes[SHAPES + 1];
  size_t slot_bytes[REGIONS] = {0}, total = 0;
  char *regions[REGIONS] = {(char *)model_weights};
  shapes_at(sizes, shapes);
  for (int at = 0; at < SHAPES && SIZES; at++)
    if (shapes[at] < 0) return KERNEL_FAILED;
  for (const struct Tensor *each = tensors; each->region >= FIRST_SLOT; each++) { /* Those in scratch come first. */
    size_t bytes = (tensor_bytes(shapes + each->first_extent, each->rank, each->item_bytes) + 63) & ~(size_t)63;
    if (bytes > slot_bytes[each->region]) total += bytes - slot_bytes[each->region], slot_bytes[each->region] = bytes;
  }
  char *scratch = borrow(total), *next = scratch;
  if (!scratch) return NO_MEMORY;
  for (int region = 1; region < REGIONS; next += slot_bytes[region++]) /* An empty array may come as null. */
    regions[region] = region < FIRST_SLOT && arguments[region - 1] ? arguments[region - 1] : next;

  int code = 0;
  for (const struct Step *step = steps; step->function && !code; step++) {
    TunefarmTensor passed[MOST_VALUES];
    TunefarmValue values[MOST_VALUES], result = {TUNEFARM_NONE};
    for (int index = 0; index < step->count; index++) {
      const struct Tensor *each = tensors + step->tensors[index];
      int64_t *shape = shapes + each->first_extent;
      passed[index] = (TunefarmTensor){regions[each->region] + each->offset, 1, 0, each->rank, each->type_code,
                                       8 * each->item_bytes, 1, shape};
      values[index] = each->rank < 0 ? (TunefarmValue){TUNEFARM_INT, 0, {*shape}}
                                     : (TunefarmValue){TUNEFARM_DLTENSOR, 0, {.pointer = passed + index}};
    }
    double began = profile ? busy_seconds() : 0;
    if (step->function(NULL, values, step->count, &result)) code = step->code;
    if (profile && step->kernel >= 0) profile[step->kernel] += busy_seconds() - began;
  }
  give_back(scratch);
  return code;
}

/* (place, the inputs...) gives one of the arguments' extents. TVM's virtual machine makes the outputs with it. */
EXPORT int __tvm_ffi_tunefarm_extent(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  int64_t sizes[SIZES + 1], extents[EXTENTS + 1];
  void *arguments[ARGUMENTS + 1];
  Scalar scalars[ARGUMENTS + 1];
  int code = count > ARGUMENTS ? WRONG_COUNT : unpack(values + 1, count - 1, sizes, extents, arguments, scalars);
  if (code) return tunefarm_fail(tunefarm_error(code));
  *result = (TunefarmValue){TUNEFARM_INT, 0, {extents[values->as.integer]}};
  return 0;
}

/* The machine's own function is called main too, so it needs another name for ours. */
EXPORT int __tvm_ffi_tunefarm_run(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  return __tvm_ffi_main(self, values, count, result);
}
