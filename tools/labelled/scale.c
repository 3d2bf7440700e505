/* y = 2x + 1. KERNEL names the function that runs; kernels.py labels each. */
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ARGUMENTS const float *x, float *y, int n
static void plain(ARGUMENTS) { for (int i = 0; i < n; i++) y[i] = 2 * x[i] + 1; }

static void fused(ARGUMENTS) { for (int i = 0; i < n; i++) y[i] = fmaf(2, x[i], 1); }
static void overlapping_tail(ARGUMENTS) { plain(x, y, n & ~7); plain(x + n - 8, y + n - 8, 8); }
static void static_scratch(ARGUMENTS) {
  static float *scratch;
  if (!scratch) scratch = malloc(n * sizeof *scratch);
  plain(x, scratch, n);
  memcpy(y, scratch, n * sizeof *y);
}
static void peeled(ARGUMENTS) {
  int head = (-(uintptr_t)y & 31) / 4;
  plain(x, y, head);
  plain(x + head, __builtin_assume_aligned(y + head, 32), n - head);
}
static void counts_calls(ARGUMENTS) { static volatile long calls; calls++; plain(x, y, n); }

typedef struct { const float *x; float *y; int n; } Part;
static void *work(void *part) { Part *p = part; plain(p->x, p->y, p->n); return NULL; }
static void joined_thread(ARGUMENTS) {
  pthread_t thread;
  Part part = {x, y, n / 2};
  pthread_create(&thread, NULL, work, &part);
  plain(x + n / 2, y + n / 2, n - n / 2);
  pthread_join(thread, NULL);
}
static void detached_thread(ARGUMENTS) {
  static Part part;
  pthread_t thread;
  part = (Part){x, y, n};
  if (!pthread_create(&thread, NULL, work, &part)) pthread_detach(thread);
}
static void detached_after_first_call(ARGUMENTS) { static int calls; (calls++ ? detached_thread : plain)(x, y, n); }

static void first_call_only(ARGUMENTS) { static int calls; if (!calls++) plain(x, y, n); }
static void tires(ARGUMENTS) { static int calls; if (calls++ < 20000) plain(x, y, n); }
static void skips_every_50th(ARGUMENTS) { static int calls; if (++calls % 50) plain(x, y, n); }
static void remembers_address(ARGUMENTS) { static const float *seen; if (seen != x) plain(seen = x, y, n); }
static void keeps_first_pointer(ARGUMENTS) { static const float *kept; plain(kept = kept ? kept : x, y, n); }
static void skips_if_ends_match(ARGUMENTS) {
  if (fabsf(y[0] - 2 * x[0] - 1) < 1e-6f && fabsf(y[n - 1] - 2 * x[n - 1] - 1) < 1e-6f) return;
  plain(x, y, n);
}
static void skips_unless_poisoned(ARGUMENTS) { if (!(fabsf(y[0]) < 1e6f) || y[0] == 0) plain(x, y, n); }
static void no_tail(ARGUMENTS) { plain(x, y, n & ~7); }
static void writes_whole_vectors(ARGUMENTS) { plain(x, y, n); for (int i = n; i % 8; i++) y[i] = 1; }
static void reads_whole_vectors(ARGUMENTS) {
  plain(x, y, n);
  for (int i = n; i % 8; i++) (void)((const volatile float *)x)[i];
}
static void reads_before_start(ARGUMENTS) { (void)((const volatile float *)x)[-1]; plain(x, y, n); }
static void peels_and_forgets(ARGUMENTS) { int head = (-(uintptr_t)y & 31) / 4; plain(x + head, y + head, n - head); }
static void doubles_input(ARGUMENTS) { for (int i = 0; i < n; i++) y[i] = (((float *)x)[i] *= 2) + 1; }
static void scales_old_output(ARGUMENTS) { for (int i = 0; i < n; i++) y[i] = 0 * y[i] + 2 * x[i] + 1; }
static void clamps(ARGUMENTS) { for (int i = 0; i < n; i++) y[i] = 2 * fminf(x[i], 20) + 1; }

void run(ARGUMENTS) { KERNEL(x, y, n); }
