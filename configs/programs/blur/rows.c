#include "blur.h"

void blur_row(const float *restrict in, float *restrict out, int width) {
  out[0] = (2 * in[0] + in[1]) / 3;
  for (int x = 1; x < width - 1; x++) out[x] = (in[x - 1] + in[x] + in[x + 1]) / 3;
  out[width - 1] = (in[width - 2] + 2 * in[width - 1]) / 3;
}

void blend_rows(const float *above, const float *row, const float *below, float *restrict out, int width) {
  for (int x = 0; x < width; x++) out[x] = (above[x] + row[x] + below[x]) / 3;
}
