/* The few layouts of the TVM-FFI calling convention that our C code needs, so that it compiles
   for any architecture without TVM's headers. */
#ifndef TUNEFARM_ABI_H
#define TUNEFARM_ABI_H
#include <stdint.h>

enum { TUNEFARM_NONE = 0, TUNEFARM_INT = 1, TUNEFARM_BOOL = 2, TUNEFARM_FLOAT = 3 };
enum { TUNEFARM_DLTENSOR = 7, TUNEFARM_TENSOR = 70, TUNEFARM_OBJECT_HEADER_BYTES = 24 };

typedef struct {
  int32_t kind;
  uint32_t padding;
  union { int64_t integer; double real; void *pointer; } as;
} TunefarmValue;

typedef struct {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} TunefarmTensor;

/* A tensor arrives bare over RPC, and behind an object header otherwise. */
static inline void *tunefarm_data(const TunefarmValue *value) {
  char *start = (char *)value->as.pointer;
  if (value->kind == TUNEFARM_TENSOR) start += TUNEFARM_OBJECT_HEADER_BYTES;
  return (char *)((TunefarmTensor *)start)->data + ((TunefarmTensor *)start)->byte_offset;
}

static inline int tunefarm_is_tensor(const TunefarmValue *value) {
  return value->kind == TUNEFARM_TENSOR || value->kind == TUNEFARM_DLTENSOR;
}

static inline double tunefarm_real(const TunefarmValue *value) {
  return value->kind == TUNEFARM_FLOAT ? value->as.real : (double)value->as.integer;
}

#ifdef __cplusplus
extern "C" {
#endif
/* Weak, so that a library links without TVM and finds it when loaded. */
__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
__attribute__((weak)) int TVMFFIFunctionCall(void *function, TunefarmValue *arguments, int32_t count,
                                             TunefarmValue *result);
#ifdef __cplusplus
}
#endif

static inline int tunefarm_fail(const char *message) {
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}
#endif
