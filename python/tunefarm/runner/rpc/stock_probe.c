/* Compiled by a stock device server, which has no other way to say what its CPU is.
   Writes the architecture and then /proc/cpuinfo to OUTPUT, which the host defines above this text. */
#include <stdio.h>
#include <sys/utsname.h>

__attribute__((constructor)) static void describe(void) {
  struct utsname system;
  FILE* out = fopen(OUTPUT, "w");
  FILE* in = fopen("/proc/cpuinfo", "r");
  if (out && in && uname(&system) == 0) {
    fprintf(out, "machine: %s\n", system.machine);
    for (int c, left = 1 << 14; left-- && (c = fgetc(in)) != EOF;) fputc(c, out);
  }
  if (in) fclose(in);
  if (out) fclose(out);
}
