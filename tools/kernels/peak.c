// What one core can do at best: multiply-adds on registers alone, and moving memory with no arithmetic.
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12  // More than latency times units, and few enough for 16 registers.

#if defined(__x86_64__)
#include <immintrin.h>
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#else
#include <arm_neon.h>
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#endif

typedef float Floats __attribute__((vector_size(BYTES)));
typedef int32_t Ints __attribute__((vector_size(BYTES)));

// The quickest exact way to add products of bytes to int32 lanes, and how many go into each lane.
#if defined(__AVX512VNNI__)
#define DOT(total, a, b) (Ints) _mm512_dpbusd_epi32((__m512i)total, (__m512i)a, (__m512i)b)
#define PRODUCTS 4
#elif defined(__AVX512BW__)
#define DOT(total, a, b) total + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b)
#define PRODUCTS 2
#elif defined(__AVXVNNI__)
#define DOT(total, a, b) (Ints) _mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)a, (__m256i)b)
#define PRODUCTS 4
#elif defined(__AVX2__)
#define DOT(total, a, b) total + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b)
#define PRODUCTS 2
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(total, a, b) (Ints) vdotq_s32((int32x4_t)total, (int8x16_t)a, (int8x16_t)b)
#define PRODUCTS 4
#else
#define DOT(total, a, b) total + a * b
#define PRODUCTS 1
#endif

#define REPEAT(Vector, step)                          \
  Vector totals[CHAINS] = {0}, a = {1}, b = {1};      \
  KEEP(b);                                            \
  for (int64_t turn = 0; turn < turns; turn++) {      \
    _Pragma("GCC unroll 16")                          \
    for (int chain = 0; chain < CHAINS; chain++) {    \
      Vector total = totals[chain];                   \
      KEEP(a);                                        \
      total = step;                                   \
      KEEP(total);                                    \
      totals[chain] = total;                          \
    }                                                 \
  }

// Each returns how many multiply-adds it made.
int64_t float_products(int64_t turns) {
  REPEAT(Floats, total + a * b)
  return turns * CHAINS * BYTES / 4;
}

int64_t byte_products(int64_t turns) {
  REPEAT(Ints, DOT(total, a, b))
  return turns * CHAINS * BYTES / 4 * PRODUCTS;
}

// Reads one aligned array and writes another, side by side for as long as both last.
void stream(const Ints *from, int64_t read_bytes, Ints *to, int64_t written_bytes) {
  int64_t reads = read_bytes / BYTES, writes = written_bytes / BYTES, at = 0;
  Ints seen = {0};
#pragma GCC unroll 4
  for (; at < (reads < writes ? reads : writes); at++) to[at] = from[at] + 1;
#pragma GCC unroll 4
  for (int64_t rest = at; rest < reads; rest++) seen |= from[rest];
  KEEP(seen);
#pragma GCC unroll 4
  for (int64_t rest = at; rest < writes; rest++) to[rest] = seen;
}
