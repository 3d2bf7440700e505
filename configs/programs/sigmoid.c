/* y = 1 / (1 + exp(-x)), with exp as a power of two times a Taylor polynomial of DEGREE. */
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float exponential(float x) {
  if (DEGREE == 0) return expf(x);
  x = x < -87 ? -87 : x > 87 ? 87 : x;
  float whole = rintf(x * 1.44269504f), rest = x - whole * 0.69314718f, sum = 1;
#pragma GCC unroll 8
  for (int k = DEGREE; k > 0; k--) sum = 1 + sum * (rest * (1.0f / k));
  int32_t bits = ((int32_t)whole + 127) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return sum * power;
}

void run(const float *restrict x, float *restrict y, int n) {
  for (int i = 0; i < n; i++) y[i] = 1 / (1 + exponential(-x[i]));
}
