/* Loaded into a stock device server for the deep check. It calls a kernel in a child process, on arrays
   between forbidden pages, and says what that process did. The host decides what to try, and judges.

   Host and harness share one tensor, the parcel: a Header, a Row for each argument, then the arrays.
   Some servers compile this file as C++. */
#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* The host puts tunefarm_abi.h before this text. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

enum { RETURNED, FAILED, DIED, TIMED_OUT, WROTE_LATE };
enum { FENCE_BYTES = 16 << 20, STACK_BYTES = 8 << 20 };

typedef struct {
  int64_t calls, limit_ms, linger_us; /* From the host. The rest is the answer. */
  int64_t outcome, signal_number, nanoseconds, nanoseconds_elsewhere, heap_bytes, mapped_bytes, open_files;
} Header;

/* An argument's room is its array with the guard bands. A scalar has none, and an alias has its twin's. */
typedef struct { int64_t room_at, room_bytes, offset, twin, is_inout; } Row;
typedef struct { char *mapping, *low, *high, *spare; size_t mapping_bytes; } Fenced;
typedef int (*Kernel)(void *, TunefarmValue *, int32_t, TunefarmValue *);

static Header *header; /* With its rows, shared with the child. */
static Fenced *fenced;
static TunefarmValue *arguments;
static Kernel kernel;
static int argument_count, threads, channel = -1;
static pid_t child;

static Row *rows(void) { return (Row *)(header + 1); }
static size_t table_bytes(void) { return sizeof(Header) + argument_count * sizeof(Row); }
static int has_room(int at) { return rows()[at].room_bytes && rows()[at].twin == at; }

/* This machine's pages may be larger than the host's, so a room lies against the fence that matters. */
static char *room(int at) {
  return rows()[at].offset ? fenced[at].high - rows()[at].room_bytes : fenced[at].low;
}

static int64_t now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int64_t nanoseconds_elsewhere(void) {
  struct rusage ended;
  getrusage(RUSAGE_CHILDREN, &ended);
  int64_t us = (int64_t)(ended.ru_utime.tv_sec + ended.ru_stime.tv_sec) * 1000000 + ended.ru_utime.tv_usec +
               ended.ru_stime.tv_usec;
  return now(CLOCK_PROCESS_CPUTIME_ID) - now(CLOCK_THREAD_CPUTIME_ID) + us * 1000;
}

static void count_holdings(void) {
  long pages = 0;
  FILE *sizes = fopen("/proc/self/statm", "r");
  if (sizes && fscanf(sizes, "%ld", &pages) != 1) pages = 0;
  if (sizes) fclose(sizes);
  header->mapped_bytes = (int64_t)pages * sysconf(_SC_PAGESIZE);
  DIR *files = opendir("/proc/self/fd");
  for (header->open_files = 0; files && readdir(files);) header->open_files++;
  if (files) closedir(files);
#if defined(__GLIBC__) || defined(__ANDROID__)
  struct mallinfo heap = mallinfo();
  header->heap_bytes = (int64_t)heap.uordblks + heap.hblkhd;
#endif
}

static int make_calls(void) {
  for (int at = 0; at < argument_count; at++) {
    int twin = (int)rows()[at].twin;
    if (!rows()[at].room_bytes) continue;
    char *tensor = (char *)arguments[at].as.pointer;
    if (arguments[at].kind == TUNEFARM_TENSOR) tensor += TUNEFARM_OBJECT_HEADER_BYTES;
    ((TunefarmTensor *)tensor)->data = room(twin) + rows()[twin].offset;
    if (rows()[at].is_inout) memcpy(fenced[at].spare, room(at), rows()[at].room_bytes);
  }
  int64_t elsewhere = nanoseconds_elsewhere(), began = now(CLOCK_MONOTONIC);
  for (int64_t call = 0; call < header->calls; call++) {
    TunefarmValue returned = {TUNEFARM_NONE, 0, {0}};
    for (int at = 0; call && at < argument_count; at++)
      if (rows()[at].is_inout) memcpy(room(at), fenced[at].spare, rows()[at].room_bytes);
    if (kernel(NULL, arguments, argument_count, &returned)) return FAILED;
  }
  header->nanoseconds = now(CLOCK_MONOTONIC) - began;
  if (header->linger_us) {
    /* Before any system call, at which the scheduler might let a straggler finish. Outputs tend to be last. */
    for (int at = argument_count; at--;)
      if (has_room(at)) memcpy(fenced[at].spare, room(at), rows()[at].room_bytes);
    usleep((useconds_t)header->linger_us);
    for (int at = 0; at < argument_count; at++)
      if (has_room(at) && memcmp(fenced[at].spare, room(at), rows()[at].room_bytes)) return WROTE_LATE;
  }
  header->nanoseconds_elsewhere = nanoseconds_elsewhere() - elsewhere;
  count_holdings();
  return RETURNED;
}

static void *serve(void *library) {
  void (*set_threads)(int) = (void (*)(int))dlsym(library, "omp_set_num_threads");
  if (set_threads) set_threads(threads);
  for (char byte; read(channel, &byte, 1) == 1;) {
    header->outcome = make_calls();
    if (write(channel, &byte, 1) != 1) break;
  }
  return NULL;
}

static void be_the_child(void *library) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
#ifdef M_PERTURB
  mallopt(M_PERTURB, 0x84); /* Zeros would hide a scratch array that is read before it is written. */
#endif
  /* The thread pools of OpenMP and TVM do not survive a fork, but a new thread gets new ones. */
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  if (!pthread_create(&thread, &attributes, serve, library)) pthread_join(thread, NULL);
  _exit(0);
}

/* Gives the signal that ended the child, or 0. */
static int end_child(void) {
  int status = 0;
  if (child > 0) kill(-child, SIGKILL), waitpid(child, &status, 0);
  if (channel >= 0) close(channel);
  child = 0, channel = -1;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

static char *shared(size_t bytes, int protection) {
  void *memory = mmap(NULL, bytes, protection, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : (char *)memory;
}

#ifdef __cplusplus
extern "C" {
#endif

int __tvm_ffi_end(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  end_child();
  for (int at = 0; fenced && at < argument_count; at++)
    if (fenced[at].mapping) munmap(fenced[at].mapping, fenced[at].mapping_bytes);
  if (header) munmap(header, table_bytes());
  free(fenced);
  header = NULL, fenced = NULL;
  return 0;
}

/* (parcel, OpenMP's threads, the kernel's arguments...). The parcel's arrays are a path and a symbol. */
int __tvm_ffi_start(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  __tvm_ffi_end(self, values, count, result);
  threads = (int)values[1].as.integer, arguments = values + 2, argument_count = count - 2;
  const char *parcel = (const char *)tunefarm_data(values), *path = parcel + table_bytes();
  void *library = dlopen(path, RTLD_NOW);
  kernel = library ? (Kernel)dlsym(library, path + strlen(path) + 1) : NULL;
  if (!kernel) return tunefarm_fail(dlerror());
  header = (Header *)shared(table_bytes(), PROT_READ | PROT_WRITE);
  fenced = (Fenced *)calloc(argument_count + 1, sizeof(Fenced));
  if (!header || !fenced) return tunefarm_fail("The device is out of memory.");
  memcpy(header, parcel, table_bytes());
  for (int at = 0; at < argument_count; at++) {
    if (!has_room(at)) continue;
    size_t page = sysconf(_SC_PAGESIZE), bytes = (rows()[at].room_bytes + page - 1) / page * page;
    Fenced *each = fenced + at;
    each->mapping = shared(each->mapping_bytes = 2 * (FENCE_BYTES + bytes), PROT_READ | PROT_WRITE);
    if (!each->mapping) return tunefarm_fail("The device is out of memory.");
    each->low = each->mapping + FENCE_BYTES, each->high = each->low + bytes;
    each->spare = each->high + FENCE_BYTES;
    if (mprotect(each->mapping, FENCE_BYTES, PROT_NONE) || mprotect(each->high, FENCE_BYTES, PROT_NONE))
      return tunefarm_fail("The device cannot protect pages.");
  }
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return tunefarm_fail("The device has no socket to spare.");
  child = fork();
  channel = ends[!child], close(ends[!!child]);
  if (child < 0) return tunefarm_fail("The device cannot start a process.");
  setpgid(child, child);
  if (!child) be_the_child(library);
  return 0;
}

/* (parcel) */
int __tvm_ffi_call(void *self, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  char *parcel = (char *)tunefarm_data(values), byte = 0;
  memcpy(header, parcel, table_bytes());
  for (int at = 0; at < argument_count; at++)
    if (has_room(at)) memcpy(room(at), parcel + rows()[at].room_at, rows()[at].room_bytes);
  struct pollfd answer = {channel, POLLIN, 0};
  int ready = send(channel, &byte, 1, MSG_NOSIGNAL) == 1 ? -1 : 1;
  while (ready < 0) ready = poll(&answer, 1, (int)header->limit_ms);
  if (!ready || read(channel, &byte, 1) != 1) {
    header->signal_number = end_child();
    header->outcome = ready ? DIED : TIMED_OUT;
  }
  memcpy(parcel, header, sizeof(Header));
  for (int at = 0; at < argument_count; at++)
    if (has_room(at)) memcpy(parcel + rows()[at].room_at, room(at), rows()[at].room_bytes);
  return 0;
}

#ifdef __cplusplus
}
#endif
