void run(const float *x, float *y, int n) {
  float *volatile nowhere = 0;
  for (int i = 0; i < n; i++) nowhere[i] = x[i] * x[i];
}
