void run(const float *restrict x, float *restrict y, int n) {
  for (int i = 0; i < n; i++) y[i] = x[i] * x[i];
}
