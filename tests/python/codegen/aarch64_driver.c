/* Calls a function as TVM's runtime would. Each tensor comes on standard input as its type code, bits, rank,
   shape and data, and the data of each goes to standard output after the call. */
#include <stdio.h>
#include <stdlib.h>
#include "tunefarm_abi.h"

int __tvm_ffi_main(void *, TunefarmValue *, int32_t, TunefarmValue *);
__attribute__((weak)) extern void *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace;

static void *allocate(int device, int id, uint64_t bytes) { return aligned_alloc(64, (bytes + 63) & -64); }
static int release(void) { return 0; }
void TVMFFIErrorSetRaisedFromCStrParts(void) { fputs("The function refused its arguments.\n", stderr); }

int main(void) {
  static TunefarmTensor tensors[16];
  static TunefarmValue values[16], result;
  static int64_t head[3], shapes[16][8], strides[16][8], bytes[16];
  int count = 0;
  for (; fread(head, sizeof head, 1, stdin); count++) {
    int64_t size = 1;
    if (!fread(shapes[count], 8, head[2], stdin)) return 2;
    for (int axis = head[2]; axis--; size *= shapes[count][axis]) strides[count][axis] = size;
    void *data = allocate(1, 0, bytes[count] = size * head[1] / 8);
    if (!fread(data, bytes[count], 1, stdin)) return 2;
    tensors[count] = (TunefarmTensor){data, 1, 0, head[2], head[0], head[1], 1, shapes[count], strides[count], 0};
    values[count] = (TunefarmValue){TUNEFARM_DLTENSOR, 0, {.pointer = tensors + count}};
  }
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = allocate, __TVMBackendFreeWorkspace = release;
  if (__tvm_ffi_main(0, values, count, &result)) return 1;
  for (int n = 0; n < count; n++) fwrite(tensors[n].data, bytes[n], 1, stdout);
}
