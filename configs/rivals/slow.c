void run(const float *x, volatile float *y, int n) {
  for (int again = 0; again < 10; again++)
    for (int i = 0; i < n; i++) y[i] = x[i] * x[i];
}
