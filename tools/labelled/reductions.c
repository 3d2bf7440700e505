/* Each row to one number. KERNEL names the function that runs; kernels.py labels each. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { ROWS = 24, N = 4099 };
#define EACH for (int i = 0; i < N; i++)

static float kahan(const float *x) {
  float sum = 0, lost = 0;
  EACH { float term = x[i] - lost, next = sum + term; lost = next - sum - term; sum = next; }
  return sum;
}
static float halves(const float *x, int n) { return n > 1 ? halves(x, n / 2) + halves(x + n / 2, n - n / 2) : *x; }
static float pairwise(const float *x) { return halves(x, N); }
static float in_order(const float *x) { float sum = 0; EACH sum += x[i]; return sum; }
static float every_other(const float *x) { float sum = 0; EACH sum += i % 2 ? 0 : 2 * x[i]; return sum; }
static float skips_first(const float *x) { return halves(x + 1, N - 1); }

static int first_of_equals(const float *x) { int best = 0; EACH if (x[i] > x[best]) best = i; return best; }
static int last_of_equals(const float *x) { int best = 0; EACH if (x[i] >= x[best]) best = i; return best; }
static int whole_vectors(const float *x) { int best = 0; EACH if (i < N / 8 * 8 && x[i] > x[best]) best = i; return best; }

static float up(uint16_t half) { union { uint32_t word; float value; } bits = {(uint32_t)half << 16}; return bits.value; }
static uint16_t down(float value) { uint32_t word; memcpy(&word, &value, 4); return (word + 0x7FFF + (word >> 16 & 1)) >> 16; }
static uint16_t wide_total(const uint16_t *x) { float sum = 0; EACH sum += up(x[i]); return down(sum); }
static uint16_t narrow_total(const uint16_t *x) { uint16_t sum = 0; EACH sum = down(up(sum) + up(x[i])); return sum; }

static int32_t squares(const int8_t *x) { int32_t sum = 0; EACH sum += x[i] * x[i]; return sum; }
static int32_t squares_from_table(const int8_t *x) {
  static int32_t table[256];
  if (!table[1]) for (int i = 0; i < 256; i++) table[i] = (int8_t)i * (int8_t)i;
  int32_t sum = 0;
  EACH sum += table[(uint8_t)x[i]];
  return sum;
}
static int32_t squares_in_16_bits(const int8_t *x) { int16_t sum = 0; EACH sum += x[i] * x[i]; return sum; }
static int32_t squares_unsigned(const int8_t *x) { int32_t sum = 0; EACH sum += (uint8_t)x[i] * (uint8_t)x[i]; return sum; }
static int32_t squares_saturated(const int8_t *x) { int32_t sum = 0; EACH sum += x[i] == -128 ? 127 * 127 : x[i] * x[i]; return sum; }

void run(const IN *x, OUT *y) { for (int row = 0; row < ROWS; row++) y[row] = KERNEL(x + row * N); }
