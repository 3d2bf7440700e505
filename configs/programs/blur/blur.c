#include "blur.h"

#include <stdlib.h>

/* BAND rows at a time, so that the first pass is still in the cache for the second. */
void blur(const float *image, float *out, int height, int width) {
  float *band = malloc(sizeof(float) * (BAND + 2) * width);
  for (int top = 0; top < height; top += BAND) {
    int rows = height - top < BAND ? height - top : BAND;
    for (int row = 0; row < rows + 2; row++) {
      int y = top + row - 1;
      blur_row(image + (y < 0 ? 0 : y == height ? y - 1 : y) * width, band + row * width, width);
    }
    for (int row = 0; row < rows; row++) {
      const float *above = band + row * width;
      blend_rows(above, above + width, above + 2 * width, out + (top + row) * width, width);
    }
  }
  free(band);
}
