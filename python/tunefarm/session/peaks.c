/* A CPU's peaks: multiply-adds on registers alone, and moving memory with no arithmetic.
   Each rate is the best of many short samples, in which all threads work at once.
   The host puts tunefarm_abi.h before this text. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

#if defined(__x86_64__)
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#define CHAINS 12 /* More than latency times units, and few enough for the registers. */
#else
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#define CHAINS 20
#endif

typedef float Floats __attribute__((vector_size(BYTES)));
typedef double Doubles __attribute__((vector_size(BYTES)));
typedef int32_t Ints __attribute__((vector_size(BYTES)));
#if defined(__AVX__) && !defined(__AVX2__)
typedef int32_t Totals __attribute__((vector_size(16))); /* AVX widened only the floats. */
#else
typedef Ints Totals;
#endif

/* The quickest exact way to add products of bytes to int32 lanes, and how many go into each lane.
   The header of x86's intrinsics would take longer to compile than all of this takes to run. */
#if defined(__AVX512VNNI__)
#define DOT __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b))
#define PRODUCTS 4
#elif defined(__AVXVNNI__)
#define DOT __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(a), "x"(b))
#define PRODUCTS 4
#elif defined(__AVX__)
#define DOT Totals pairs; __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b)); total += pairs
#define PRODUCTS 2
#elif defined(__x86_64__)
#define DOT Totals pairs = a; __asm__("pmaddwd %1, %0" : "+x"(pairs) : "x"(b)); total += pairs
#define PRODUCTS 2
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b))
#define PRODUCTS 4
#else
#define DOT __asm__("smlal %0.8h, %1.8b, %2.8b" : "+w"(total) : "w"(a), "w"(b))
#define PRODUCTS 2
#endif

/* A task makes `passes` passes over `bytes` of its own memory, and gives its operations or bytes. */
typedef double (*Task)(Ints *memory, int64_t bytes, int64_t passes);

#define ARITHMETIC(name, Vector, step, products)                      \
  static double name(Ints *memory, int64_t bytes, int64_t passes) {   \
    Vector totals[CHAINS] = {{0}}, a = {1}, b = {1};                  \
    KEEP(b);                                                          \
    for (int64_t pass = 0; pass < passes; pass++) {                   \
      _Pragma("GCC unroll 20")                                        \
      for (int chain = 0; chain < CHAINS; chain++) {                  \
        Vector total = totals[chain];                                 \
        KEEP(a);                                                      \
        step;                                                         \
        KEEP(total);                                                  \
        totals[chain] = total;                                        \
      }                                                               \
    }                                                                 \
    return 2.0 * passes * CHAINS * (products);                        \
  }
ARITHMETIC(floats, Floats, total += a * b, BYTES / 4)
ARITHMETIC(doubles, Doubles, total += a * b, BYTES / 8)
ARITHMETIC(byte_products, Totals, DOT, sizeof(Totals) / 4 * PRODUCTS)

/* Four streams at once keep more of the memory's requests under way than one does. */
#define MOVING(name, ...)                                                                     \
  static double name(Ints *memory, int64_t bytes, int64_t passes) {                           \
    int64_t length = bytes / BYTES / 4;                                                       \
    volatile Ints *a = memory, *b = a + length, *c = b + length, *d = c + length;             \
    for (int64_t pass = 0; pass < passes; pass++) {                                           \
      _Pragma("GCC unroll 2")                                                                 \
      for (int64_t at = 0; at < length; at++) __VA_ARGS__;                                    \
    }                                                                                         \
    return 4.0 * length * BYTES * passes;                                                     \
  }
MOVING(reading, { Ints w = a[at], x = b[at], y = c[at], z = d[at]; KEEP(w); KEEP(x); KEEP(y); KEEP(z); })
MOVING(copying, { c[at] = a[at]; d[at] = b[at]; })

enum { KINDS = 3 };
static const double SAMPLE_SECONDS = 1e-4, ARITHMETIC_SECONDS = 0.012, MOVING_SECONDS = 0.002;
static int64_t threads, sizes, *size_bytes;
static double *rates, sample_began, sample_ended, sample_work;
static int64_t passes, is_over, is_abandoned;
static pthread_barrier_t barrier;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Every thread calls this, and the leader keeps the score. A sample lasts until the last thread is done. */
static void best_of(int leads, Task task, Ints *memory, int64_t bytes, double seconds, double *rate) {
  double deadline = now() + seconds, shortest = SAMPLE_SECONDS * (threads > 1 ? 10 : 1);
  for (int samples = 0;; pthread_barrier_wait(&barrier)) {
    if (leads) {
      double took = sample_ended - sample_began;
      if (!sample_work) passes = 1;
      else if (took < shortest) passes *= took < shortest / 8 ? 8 : 2;
      else if (samples++, sample_work / took > *rate) *rate = sample_work / took;
      is_over = samples >= 2 && now() > deadline;
      sample_began = 1e300, sample_ended = sample_work = 0;
    }
    pthread_barrier_wait(&barrier);
    if (is_over) break;
    double began = now(), work = task(memory, bytes, passes), ended = now();
    pthread_mutex_lock(&lock);
    sample_work += work;
    if (began < sample_began) sample_began = began;
    if (ended > sample_ended) sample_ended = ended;
    pthread_mutex_unlock(&lock);
  }
  pthread_barrier_wait(&barrier);
}

static char *all_memory;
static int64_t share_bytes;

static void *work(void *number) {
  pthread_mutex_lock(&lock); /* Held until it is known whether every thread could start. */
  pthread_mutex_unlock(&lock);
  if (is_abandoned) return NULL;
  Ints *memory = (Ints *)(all_memory + (intptr_t)number * share_bytes);
  memset(memory, 1, share_bytes);
  Task arithmetic[KINDS] = {floats, doubles, byte_products};
  for (int kind = 0; kind < KINDS; kind++)
    best_of(!number, arithmetic[kind], NULL, 0, ARITHMETIC_SECONDS, rates + kind);
  for (int size = 0; size < sizes; size++) {
    int64_t bytes = size_bytes[size] / threads < 4096 ? 4096 : size_bytes[size] / threads;
    best_of(!number, reading, memory, bytes, MOVING_SECONDS, rates + KINDS + size);
    best_of(!number, copying, memory, bytes, MOVING_SECONDS, rates + KINDS + size);
  }
  return NULL;
}

/* (threads, how many sizes, their bytes in rising order, zeros that become the rates) */
int __tvm_ffi_main(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  threads = values[0].as.integer, sizes = values[1].as.integer;
  size_bytes = tunefarm_data(values + 2), rates = tunefarm_data(values + 3);
  share_bytes = (size_bytes[sizes - 1] / threads / 4096 + 1) * 4096;
  if (!(all_memory = aligned_alloc(4096, share_bytes * threads))) return tunefarm_fail("Out of memory.");
  pthread_t others[threads];
  intptr_t started = 1;
  pthread_barrier_init(&barrier, NULL, threads);
  pthread_mutex_lock(&lock);
  while (started < threads && !pthread_create(others + started, NULL, work, (void *)started)) started++;
  is_abandoned = started < threads;
  pthread_mutex_unlock(&lock);
  work(NULL);
  while (--started) pthread_join(others[started], NULL);
  free(all_memory);
  return is_abandoned ? tunefarm_fail("A thread could not start.") : 0;
}
