/* The types of the tables in which generated code describes its interface to entry.h. */
#define _GNU_SOURCE
#include <stddef.h>

#include "tunefarm_abi.h"

/* `levels` has a bit for each level of code that needs the feature. The last row has none. */
struct Feature { unsigned word[3], bit, state, levels; int code; };
/* `extent` is the place, among all extents, of one that tells the size. */
struct Size { int64_t least, most, step; int extent, code; };
/* A scalar has the rank -1, and one extent: its value, if that is whole. `span` counts a strided array's elements. */
struct Parameter {
  int rank, first_extent, type_code, item_bytes, alignment, is_written, same_as, code;
  size_t span;
  const int64_t *strides;
};
typedef union { int64_t integer; float single; double real; } Scalar;
typedef int PackedFunction(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result);

enum { WRONG_COUNT = 1, NO_MEMORY, FORKED, KERNEL_FAILED };
enum { WRONG_TYPE, WRONG_ADDRESS, OVERLAPS, WRONG_VALUE }; /* Added to a parameter's code. */

static __thread int device_id;

/* For extents. A divisor counts as at least 1. */
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t floordiv(int64_t a, int64_t b) { return a / larger(b, 1) - (a % larger(b, 1) < 0); }
static inline int64_t floormod(int64_t a, int64_t b) { return a - floordiv(a, b) * larger(b, 1); }
