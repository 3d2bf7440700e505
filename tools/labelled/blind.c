/* KERNEL names the function that runs; blind.py labels each. */
#include <math.h>
#include <stdint.h>

static void unbiased(void **arrays) {
  const float *x = arrays[0];
  float *y = arrays[1];
  for (int row = 0; row < 4; row++, x += 4096, y += 4096) {
    double mean = 0, squares = 0;
    for (int i = 0; i < 4096; i++) mean += x[i] / 4096.;
    for (int i = 0; i < 4096; i++) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrt(squares / 4095 + 1e-5);
    for (int i = 0; i < 4096; i++) y[i] = (x[i] - (float)mean) * scale;
  }
}

static void by_shift(void **arrays) {
  const int32_t *x = arrays[0];
  int32_t *y = arrays[1];
  for (int i = 0; i < 4096; i++) y[i] = x[i] >> 3;
}

static void single_root(void **arrays) {
  const double *x = arrays[0];
  double *y = arrays[1];
  for (int row = 0; row < 64; row++, x += 64) {
    double sum = 0;
    for (int i = 0; i < 64; i++) sum += x[i] * x[i];
    y[row] = sqrtf(sum);
  }
}

static void winograd(void **arrays) {
  const float *x = arrays[0], *w = arrays[1];
  float *y = arrays[2], plus = (w[0] + w[1] + w[2]) / 2, minus = (w[0] - w[1] + w[2]) / 2;
  for (int i = 0; i < 4096; i += 2) {
    float p = (x[i + 1] + x[i + 2]) * plus, q = (x[i + 2] - x[i + 1]) * minus;
    y[i] = (x[i] - x[i + 2]) * w[0] + p + q;
    y[i + 1] = p - q - (x[i + 1] - x[i + 3]) * w[2];
  }
}

#if ARRAYS == 2
void run(void *x, void *y) { KERNEL((void *[]){x, y}); }
#else
void run(void *x, void *w, void *y) { KERNEL((void *[]){x, w, y}); }
#endif
