/* Calling a kernel whose constants are packed once. Its function takes the kernel's own tensors. If it packs any,
   it then takes those packed forms, and 1 to fill them or 0 to compute. */

struct Passed { int argument, rank, type_code, item_bytes; int64_t *shape; };
struct Constant { int argument, is_rearranged; size_t given_bytes, packed_bytes; };

/* The function never reads a tensor that its work does not need, so any address will do for those. */
static int call_with_packed(PackedFunction *function, const struct Passed *passed, int count, void *const *own,
                            void *const *packed, int is_packing) {
  TunefarmTensor tensors[2 * ARGUMENTS];
  TunefarmValue values[2 * ARGUMENTS + 1], result = {TUNEFARM_NONE};
  for (int index = 0; index < count; index++) {
    const struct Passed *each = passed + index;
    void *data = (index < ARGUMENTS ? own : packed)[each->argument];
    tensors[index] = (TunefarmTensor){data, 1, 0, each->rank, each->type_code, 8 * each->item_bytes, 1, each->shape};
    values[index] = (TunefarmValue){TUNEFARM_DLTENSOR, 0, {.pointer = tensors + index}};
  }
  values[count] = (TunefarmValue){TUNEFARM_INT, 0, {is_packing}};
  return function(NULL, values, count + (count > ARGUMENTS), &result) ? KERNEL_FAILED : 0;
}

/* `arrays` has each constant and then its packed form. They go through copies, so they may lie anywhere. */
static int pack(PackedFunction *function, const struct Passed *passed, int count, const struct Constant *constants,
                int constant_count, void *const *arrays) {
  static _Alignas(64) char unused[64];
  void *own[ARGUMENTS], *packed[ARGUMENTS] = {0};
  int code = tunefarm_cpu_error();
  for (int index = 0; index < ARGUMENTS; index++) own[index] = unused;
  for (int index = 0; index < constant_count && !code; index++) {
    const struct Constant *each = constants + index;
    size_t start = (each->packed_bytes + 63) & ~(size_t)63;
    if (!arrays[2 * index] || !arrays[2 * index + 1]) code = parameters[each->argument].code + WRONG_ADDRESS;
    else if (posix_memalign(packed + each->argument, 64, start + each->given_bytes + 1)) code = NO_MEMORY;
    else memcpy(own[each->argument] = (char *)packed[each->argument] + start, arrays[2 * index], each->given_bytes);
  }
  if (!code && count > ARGUMENTS) code = call_with_packed(function, passed, count, own, packed, 1);
  for (int index = 0; index < constant_count; index++) {
    const struct Constant *each = constants + index;
    if (!code) memcpy(arrays[2 * index + 1], (each->is_rearranged ? packed : own)[each->argument], each->packed_bytes);
    free(packed[each->argument]);
  }
  return code;
}
