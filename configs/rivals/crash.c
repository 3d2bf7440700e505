void run(const float *x, float *y, int n) {
  volatile float *volatile nowhere = 0;
  *nowhere = x[0];
}
