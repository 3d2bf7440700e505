/* Callgrind's client requests as functions, which any Python can call through ctypes. */
#include <valgrind/callgrind.h>

int tunefarm_under_valgrind(void) { return RUNNING_ON_VALGRIND; }
void tunefarm_instrument(void) { CALLGRIND_START_INSTRUMENTATION; }
void tunefarm_zero(void) { CALLGRIND_ZERO_STATS; }
void tunefarm_dump(void) { CALLGRIND_DUMP_STATS; }
