/* A library's own thread pool: THREADS threads, the caller among them. The others start with the first
   parallel loop. One call has the pool at a time, and a call that finds it taken runs its loops alone. */
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef struct { void *barrier; int32_t size; } Team; /* As TVM's code expects it. */
typedef int Task(int member, Team *team, void *data);

enum { SPINS = 1 << 14, SPIN_NANOSECONDS = 300000 }; /* Long enough to span the gap between two kernels. */

static struct {
  _Alignas(64) int loop; /* Counts the loops begun. Idle threads wait for it to change. */
  Task *task;
  void *data;
  Team team;
  _Alignas(64) int unfinished, failed;
  _Alignas(64) int taken, sleepers, arrived, barriers;
  pthread_t threads[THREADS];
} pool;

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void wait_until(const int *word, int value) {
  for (int spins = 0; __atomic_load_n(word, __ATOMIC_ACQUIRE) != value; spins++)
    if (spins < SPINS) relax();
    else sched_yield();
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void *serve(void *member) {
  for (unsigned seen = 0;; seen++) {
    int64_t idle_since = nanoseconds();
    for (unsigned spins = 1; (unsigned)__atomic_load_n(&pool.loop, __ATOMIC_ACQUIRE) == seen; spins++) {
      relax();
      if (spins % 256 || nanoseconds() - idle_since < SPIN_NANOSECONDS) continue;
      __atomic_add_fetch(&pool.sleepers, 1, __ATOMIC_SEQ_CST);
      syscall(SYS_futex, &pool.loop, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
      __atomic_sub_fetch(&pool.sleepers, 1, __ATOMIC_SEQ_CST);
    }
    if (!pool.task) return NULL;
    if (pool.task((intptr_t)member, &pool.team, pool.data)) __atomic_store_n(&pool.failed, 1, __ATOMIC_RELAXED);
    __atomic_sub_fetch(&pool.unfinished, 1, __ATOMIC_RELEASE);
  }
}

static void begin_loop(Task *task, void *data) {
  pool.task = task, pool.data = data, pool.failed = 0, pool.unfinished = pool.team.size - 1;
  __atomic_add_fetch(&pool.loop, 1, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&pool.sleepers, __ATOMIC_SEQ_CST)) syscall(SYS_futex, &pool.loop, FUTEX_WAKE_PRIVATE, THREADS, NULL, NULL, 0);
}

/* No more than there are cores to run them. They take none of the program's signals. */
static void start_threads(void) {
  cpu_set_t cores;
  sigset_t every, before;
  int wanted = sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) > THREADS ? THREADS : CPU_COUNT(&cores);
  sigfillset(&every);
  pthread_sigmask(SIG_SETMASK, &every, &before);
  for (pool.team.size = 1; pool.team.size < wanted; pool.team.size++)
    if (pthread_create(pool.threads + pool.team.size, NULL, serve, (void *)(intptr_t)pool.team.size)) break;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static __attribute__((unused)) int run_in_parallel(Task *task, void *data, int tasks) {
  if (THREADS == 1 || __atomic_exchange_n(&pool.taken, 1, __ATOMIC_ACQUIRE)) return task(0, &(Team){NULL, 1}, data);
  if (!pool.team.size) start_threads();
  begin_loop(task, data);
  int failed = task(0, &pool.team, data);
  wait_until(&pool.unfinished, 0);
  failed |= pool.failed;
  __atomic_store_n(&pool.taken, 0, __ATOMIC_RELEASE);
  return failed ? -1 : 0;
}

static __attribute__((unused)) int wait_for_team(int member, Team *team) {
  if (team->size == 1) return 0;
  int next = (unsigned)__atomic_load_n(&pool.barriers, __ATOMIC_ACQUIRE) + 1;
  if (__atomic_add_fetch(&pool.arrived, 1, __ATOMIC_ACQ_REL) < team->size) return wait_until(&pool.barriers, next), 0;
  pool.arrived = 0;
  __atomic_store_n(&pool.barriers, next, __ATOMIC_RELEASE);
  return 0;
}

static void forget_threads(void) { memset(&pool, 0, sizeof pool); }

static void end_threads(void) {
  if (pool.team.size < 2 || __atomic_exchange_n(&pool.taken, 1, __ATOMIC_ACQUIRE)) return; /* Or at exit, in use. */
  begin_loop(NULL, NULL);
  for (int member = 1; member < pool.team.size; member++) pthread_join(pool.threads[member], NULL);
}
