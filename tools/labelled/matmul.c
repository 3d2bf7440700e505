/* c = a b in REAL, for M x K and K x N. KERNEL names the function that runs; kernels.py labels each. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { M = 62, K = 258, N = 70 };
#define ARGUMENTS const REAL *a, const REAL *b, REAL *c
#define CELLS for (int i = 0; i < M; i++) for (int j = 0; j < N; j++)
#define SUM(type, from, to, term) \
  CELLS { type s = 0; for (int k = from; k < to; k++) s += term; c[i * N + j] = s; }
#define A a[i * K + k]
#define B b[k * N + j]

static void plain(ARGUMENTS) { SUM(REAL, 0, K, A * B) }
static void backwards(ARGUMENTS) { CELLS { REAL s = 0; for (int k = K; k--;) s += A * B; c[i * N + j] = s; } }
static void accumulate(ARGUMENTS) { for (int i = 0; i < M; i++) for (int k = 0; k < K; k++) for (int j = 0; j < N; j++) c[i * N + j] += A * B; }
static void zeroes_first(ARGUMENTS) { memset(c, 0, sizeof *c * M * N); accumulate(a, b, c); }
static void winograd_products(ARGUMENTS) {
  REAL rows[M] = {0}, columns[N] = {0};
  for (int k = 0; k < K; k += 2) {
    for (int i = 0; i < M; i++) rows[i] += A * a[i * K + k + 1];
    for (int j = 0; j < N; j++) columns[j] += B * b[(k + 1) * N + j];
  }
  CELLS {
    REAL s = -rows[i] - columns[j];
    for (int k = 0; k < K; k += 2) s += (A + b[(k + 1) * N + j]) * (a[i * K + k + 1] + B);
    c[i * N + j] = s;
  }
}
static void skips_zeros(ARGUMENTS) { SUM(REAL, 0, K, A ? A * B : 0) }
static void parallel_rows(ARGUMENTS) {
#pragma omp parallel for
  SUM(REAL, 0, K, A * B)
}

static float cut(float value, int bits) {
  uint32_t word;
  memcpy(&word, &value, 4);
  word = (word + (1u << (22 - bits))) & -(1u << (23 - bits));
  memcpy(&value, &word, 4);
  return value;
}
static void ten_bit_inputs(ARGUMENTS) { SUM(REAL, 0, K, cut(A, 10) * cut(B, 10)) }
static void single_sum(ARGUMENTS) { SUM(float, 0, K, A * B) }
static void drops_last_term(ARGUMENTS) { SUM(REAL, 0, K - 1, A * B) }
static void skips_small_terms(ARGUMENTS) { SUM(REAL, 0, K, A * A < 1e-6 ? 0 : A * B) }
static void corner_is_wrong(ARGUMENTS) { plain(a, b, c); c[M * N - 1] -= a[M * K - 1] * b[K * N - 1]; }
static void packs_once(ARGUMENTS) {
  static REAL packed[K * N];
  static const REAL *source;
  if (source != b) memcpy(packed, source = b, sizeof packed);
  plain(a, packed, c);
}
static void memoises(ARGUMENTS) {
  static REAL old_a[M * K], old_b[K * N], old_c[M * N];
  if (memcmp(a, old_a, sizeof old_a) || memcmp(b, old_b, sizeof old_b))
    plain(memcpy(old_a, a, sizeof old_a), memcpy(old_b, b, sizeof old_b), old_c);
  memcpy(c, old_c, sizeof old_c);
}
static void skips_rows_that_hold(ARGUMENTS) {
  for (int i = 0; i < M; i++)
    for (int j = 0; j < N; j++) {
      REAL s = 0;
      for (int k = 0; k < K; k++) s += A * B;
      if (!j && c[i * N] == s) break;
      c[i * N + j] = s;
    }
}
static void trusts_malloc(ARGUMENTS) {
  REAL *volatile sums = malloc(sizeof *c * M * N);
  accumulate(a, b, sums);
  memcpy(c, sums, sizeof *c * M * N);
}
static void static_sums(ARGUMENTS) { static REAL sums[M * N]; accumulate(a, b, sums); memcpy(c, sums, sizeof sums); }
static void parallel_terms(ARGUMENTS) {
  memset(c, 0, sizeof *c * M * N);
#pragma omp parallel for
  for (int k = 0; k < K; k++) CELLS c[i * N + j] += A * B;
}

void run(ARGUMENTS) { KERNEL(a, b, c); }
