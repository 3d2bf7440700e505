/* A 3 x 3 blur of an n x n image, in tiles. */
void run(const float *restrict x, float *restrict y, int n) {
  for (int i0 = 0; i0 < n; i0 += ROWS)
    for (int j0 = 0; j0 < n; j0 += COLUMNS)
      for (int i = i0; i < i0 + ROWS && i < n; i++) {
        const float *above = x + i * (n + 2), *own = above + n + 2, *below = own + n + 2;
        int end = j0 + COLUMNS < n ? j0 + COLUMNS : n;
        for (int j = j0; j < end; j += STEP)
          for (int k = j; k < j + STEP; k++) {
            float sum = 0;
            for (int d = 0; d < 3; d++) sum += above[k + d] + own[k + d] + below[k + d];
            y[i * n + k] = sum * (1.0f / 9);
          }
      }
}
