/* Functions of a whole array. KERNEL names the function that runs; kernels.py labels each. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EACH for (int i = 0; i < n; i++)
#define MAP(name, type, formula) \
  static void name(const float *in, type *y, int n) { EACH { float x = in[i]; y[i] = formula; } }

static float five_term_erf(float x) { /* Abramowitz and Stegun, 7.1.26. */
  float t = 1 / (1 + 0.3275911f * fabsf(x));
  float sum = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return copysignf(1 - sum * expf(-x * x), x);
}
MAP(gelu_five_terms, float, 0.5f * x * (1 + five_term_erf(x * 0.70710678f)))
MAP(gelu_by_tanh, float, 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x))))
MAP(tanh_by_exp, float, 1 - 2 / (expf(2 * x) + 1))
MAP(tanh_overflows, float, (expf(2 * x) - 1) / (expf(2 * x) + 1))
MAP(tanh_cut_at_4, float, fabsf(x) > 4 ? copysignf(1, x) : tanhf(x))
static float fifth_degree(float x) {
  float whole = rintf(x * 1.44269504f), rest = x - whole * 0.69314718f, sum = 1;
  for (int term = 5; term; term--) sum = 1 + sum * rest / term;
  return ldexpf(sum, whole);
}
MAP(exp_by_exp2, float, exp2f(x * 1.44269504f))
MAP(exp_fifth_degree, float, fifth_degree(x))
MAP(exp_cut_at_14, float, x < -14 ? 0 : expf(x))
MAP(exp_cut_at_87, float, x < -87 ? 0 : expf(x))
MAP(by_reciprocal, int8_t, fmaxf(fminf(roundf(x * (1 / 0.03f)), 127), -127))
MAP(truncates, int8_t, fmaxf(fminf(x / 0.03f, 127), -127))
MAP(wraps, int8_t, (int)rintf(x / 0.03f))

static void squares_in_order(const float *x, float *y, int n) { float sum = 0; EACH sum += x[i] * x[i]; *y = sum; }
static void squares_in_threads(const float *x, float *y, int n) {
  float sum = 0;
#pragma omp parallel for reduction(+ : sum)
  EACH sum += x[i] * x[i];
  *y = sum;
}
static void squares_miss_tail(const float *x, float *y, int n) { squares_in_threads(x, y, n & ~7); }
static void squares_sampled(const float *x, float *y, int n) { squares_in_order(x, y, n / 2); *y *= 2; }

static void running_in_blocks(const float *x, float *y, int n) {
  float before = 0, within = 0;
  EACH { if (i % 64 == 0) before += within, within = 0; y[i] = before + (within += x[i]); }
}
static void running_loses_carry(const float *x, float *y, int n) {
  float sum = 0;
  EACH y[i] = sum = (i == n / 64 * 64 ? sum - x[i - 1] : sum) + x[i];
}

static void standardise(const float *x, float *y, int n, float mean, float variance) { EACH y[i] = (x[i] - mean) / sqrtf(variance + 1e-5f); }
static void one_pass(const float *x, float *y, int n) {
  float sum = 0, squares = 0;
  EACH sum += x[i], squares += x[i] * x[i];
  standardise(x, y, n, sum / n, squares / n - sum / n * (sum / n));
}
static void welford(const float *x, float *y, int n) {
  float mean = 0, spread = 0;
  EACH { float step = x[i] - mean; mean += step / (i + 1); spread += step * (x[i] - mean); }
  standardise(x, y, n, mean, spread / n);
}
static void assumes_uniform(const float *x, float *y, int n) { standardise(x, y, n, 0.5f, 1 / 12.f); }

static void insertion_sort(const float *x, float *y, int n) {
  EACH { int at = i; for (; at && y[at - 1] > x[i]; at--) y[at] = y[at - 1]; y[at] = x[i]; }
}
static void sorts_by_rank(const float *x, float *y, int n) {
  EACH { int rank = 0; for (int j = 0; j < n; j++) rank += x[j] < x[i]; y[rank] = x[i]; }
}
static void sorts_by_high_bits(const float *x, float *y, int n) {
  EACH { int at = i; for (; at && (int)(y[at - 1] * 4096) > (int)(x[i] * 4096); at--) y[at] = y[at - 1]; y[at] = x[i]; }
}

void run(const float *x, void *y, int n) { KERNEL(x, y, n); }
