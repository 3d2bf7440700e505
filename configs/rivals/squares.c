/* The workload's own kernel. `volatile` keeps it from being vectorised. */
void run(const float *x, volatile float *y, int n) {
  for (int i = 0; i < n; i++) y[i] = x[i] * x[i];
}
