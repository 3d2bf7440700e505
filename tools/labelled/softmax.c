/* Softmax along rows. KERNEL names the function that runs; kernels.py labels each. */
#include <math.h>

enum { ROWS = 32, N = 203 };
#define ARGUMENTS const float *x, float *y

static void row(ARGUMENTS, float (*exponential)(float), float top, int summed) {
  float sum = 0;
  for (int i = 0; i < N; i++) y[i] = exponential(x[i] - top);
  for (int i = 0; i < summed; i++) sum += y[i];
  for (int i = 0; i < N; i++) y[i] *= 1 / sum;
}
static float maximum(const float *x, float top) { for (int i = 0; i < N; i++) top = fmaxf(top, x[i]); return top; }

static float series(float x, int degree) {
  if (x < -87) return 0;
  float whole = rintf(x * 1.44269504f), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f, sum = 1;
  for (int term = degree; term; term--) sum = 1 + sum * rest / term;
  return ldexpf(sum, whole);
}
static float sixth_degree(float x) { return series(x, 6); }
static float third_degree(float x) { return series(x, 3); }
static float exponent_bits(float x) {
  union { int word; float value; } bits = {12102203 * fmaxf(x, -87) + 1064866805};
  return bits.value;
}

static void good_polynomial(ARGUMENTS) { row(x, y, sixth_degree, maximum(x, -INFINITY), N); }
static void online(ARGUMENTS) {
  float top = -INFINITY, sum = 0;
  for (int i = 0; i < N; i++) {
    float next = fmaxf(top, x[i]);
    sum = sum * expf(top - next) + expf(x[i] - next);
    top = next;
  }
  for (int i = 0; i < N; i++) y[i] = expf(x[i] - top) / sum;
}
static void through_logarithm(ARGUMENTS) {
  float top = maximum(x, -INFINITY), sum = 0;
  for (int i = 0; i < N; i++) sum += expf(x[i] - top);
  for (int i = 0; i < N; i++) y[i] = expf(x[i] - top - logf(sum));
}
static void poor_polynomial(ARGUMENTS) { row(x, y, third_degree, maximum(x, -INFINITY), N); }
static void bit_trick(ARGUMENTS) { row(x, y, exponent_bits, maximum(x, -INFINITY), N); }
static void sum_misses_tail(ARGUMENTS) { row(x, y, expf, maximum(x, -INFINITY), N & ~1); }
static void no_maximum(ARGUMENTS) { row(x, y, expf, 0, N); }
static void maximum_from_zero(ARGUMENTS) { row(x, y, expf, maximum(x, 0), N); }

void run(ARGUMENTS) { for (int i = 0; i < ROWS; i++) KERNEL(x + i * N, y + i * N); }
