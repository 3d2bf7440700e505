#include "twice.h"
#include "twice.h"
/* y = 2 x, but for the fault that MODE picks.
#include "twice.h"
*/
__kernel void run(__global float *x, __global float *y, int n) {
  int i = get_global_id(0);
  float value = twice(x[i]);
#if MODE == 1
  value += 1;
#elif MODE == 2
  if (i == n - 1) return;
#elif MODE == 3
  y[i + ((size_t)n << 36)] = value;
#elif MODE == 4
  while (((volatile __global float *)x)[0] < 1e30f) {}
#elif MODE == 5
  value = undeclared;
#elif MODE == 6
  if (!i) y[n] = value;
#elif MODE == 7
  x[i] = 0;
#elif MODE == 8
  volatile __local float large[1 << 24];
  large[i] = value;
  value = large[i];
#elif MODE == 9 /* Right only while the output holds the poison. */
  if (!isnan(y[i])) return;
#endif
  y[i] = value;
}
