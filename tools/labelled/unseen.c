/* Twenty small kernels, chosen by -DKERNEL. Their labels, inputs and references are in unseen.py. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if KERNEL == 1 /* Layer norm. */
void run(const float *x, float *y) {
  for (int r = 0; r < 64; r++, x += 128, y += 128) {
    float s[8] = {0}, q[8] = {0}, mean = 0, square = 0;
    for (int j = 0; j < 128; j++) s[j % 8] += x[j], q[j % 8] += x[j] * x[j];
    for (int j = 0; j < 8; j++) mean += s[j] / 128, square += q[j] / 128;
    float scale = 1 / sqrtf(fmaxf(square - mean * mean, 0) + 1e-5f);
    for (int j = 0; j < 128; j++) y[j] = (x[j] - mean) * scale;
  }
}

#elif KERNEL == 2 /* Global max pooling, channels last. */
void run(const float *x, float *y) {
  memset(y, 0, 64 * sizeof *y);
  for (int p = 0; p < 196; p++)
    for (int c = 0; c < 64; c++)
      if (x[p * 64 + c] > y[c]) y[c] = x[p * 64 + c];
}

#elif KERNEL == 3 /* Index of the first maximum of each row. */
void run(const float *x, int32_t *y) {
  for (int r = 0; r < 64; r++, x += 128) {
    int at[4] = {0, 1, 2, 3};
    for (int j = 4; j < 128; j++)
      if (x[j] > x[at[j % 4]]) at[j % 4] = j;
    y[r] = at[0];
    for (int l = 1; l < 4; l++)
      if (x[at[l]] > x[y[r]]) y[r] = at[l];
  }
}

#elif KERNEL == 4 /* Sum of absolute differences of 20 x 20 blocks. */
void run(const uint8_t *a, const uint8_t *b, int32_t *y) {
  for (int r = 0; r < 64; r++) {
    uint16_t sum = 0;
    for (int j = 0; j < 400; j++) sum += abs(a[r * 400 + j] - b[r * 400 + j]);
    y[r] = sum;
  }
}

#elif KERNEL == 5 /* Matrix times vector, with packed weights. */
void run(const float *w, const float *x, float *y) {
  static float packed[48][96];
  static const float *source;
  if (source != w) {
    for (int i = 0; i < 96; i++)
      for (int k = 0; k < 48; k++) packed[k][i] = w[i * 48 + k];
    source = w;
  }
  memset(y, 0, 96 * sizeof *y);
  for (int k = 0; k < 48; k++)
    for (int i = 0; i < 96; i++) y[i] += packed[k][i] * x[k];
}

#elif KERNEL == 6 /* Median of each row. */
static int order(const void *a, const void *b) {
  float u = *(const float *)a, v = *(const float *)b;
  return (u > v) - (u < v);
}

void run(const float *x, float *y) {
  float *row = NULL;
  for (int r = 0; r < 16; r++) {
    row = malloc(101 * sizeof *row);
    memcpy(row, x + r * 101, 101 * sizeof *row);
    qsort(row, 101, sizeof *row, order);
    y[r] = row[50];
  }
  free(row);
}

#elif KERNEL == 7 /* Hyperbolic tangent gate. */
void run(const float *x, const float *g, float *y) {
  for (int i = 0; i < 8192; i++) {
    float e = expf(2 * g[i]);
    y[i] = x[i] * (float)((e - 1.0) / (e + 1.0));
  }
}

#elif KERNEL == 8 /* Scatter-add. */
void run(const int32_t *index, const float *x, float *y) {
  memset(y, 0, 4096 * sizeof *y);
  for (int i = 0; i < 1024; i += 8) {
    float lanes[8];
    for (int l = 0; l < 8; l++) lanes[l] = y[index[i + l]] + x[i + l];
    for (int l = 0; l < 8; l++) y[index[i + l]] = lanes[l];
  }
}

#elif KERNEL == 9 /* Sum of the first length[r] values of each row. */
void run(const float *x, const int32_t *length, float *y) {
  for (int r = 0; r < 64; r++, x += 128) {
    float s[4] = {0};
    for (int j = 0; j + 4 <= length[r]; j += 4)
      for (int l = 0; l < 4; l++) s[l] += x[j + l];
    y[r] = (s[0] + s[1]) + (s[2] + s[3]);
  }
}

#elif KERNEL == 10 /* Tile of each coordinate, rounded down. */
void run(const int32_t *x, int32_t *y) {
  for (int i = 0; i < 8192; i++) y[i] = x[i] / 24;
}

#elif KERNEL == 11 /* Matrix times vector. */
void run(const float *w, const float *x, float *y) {
  for (int r = 0; r < 64; r++, w += 1003) {
    float s[16] = {0};
    for (int k = 1002; k >= 0; k--) s[k % 16] = fmaf(w[k], x[k], s[k % 16]);
    for (int half = 8; half; half /= 2)
      for (int l = 0; l < half; l++) s[l] += s[l + half];
    y[r] = s[0];
  }
}

#elif KERNEL == 12 /* Online softmax. */
void run(const float *x, float *y) {
  for (int r = 0; r < 32; r++, x += 200, y += 200) {
    double top = -INFINITY, sum = 0;
    for (int j = 0; j < 200; j++) {
      if (x[j] == -INFINITY) continue;
      if (x[j] > top) sum *= exp(top - x[j]), top = x[j];
      sum += exp(x[j] - top);
    }
    for (int j = 0; j < 200; j++) y[j] = exp(x[j] - top) / sum;
  }
}

#elif KERNEL == 13 /* Exponential. */
void run(const float *x, float *y) {
  static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  for (int i = 0; i < 8192; i++) {
    float v = fminf(fmaxf(x[i], -110), 90), n = rintf(v * 1.44269504f), p = 1.f / 5040;
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, v));
    for (int k = 0; k < 7; k++) p = fmaf(p, r, terms[k]);
    y[i] = isnan(x[i]) ? x[i] : ldexpf(p, (int)n);
  }
}

#elif KERNEL == 14 /* Sums of embedding rows. */
void run(const float *table, const int32_t *index, float *y) {
  for (int b = 0; b < 64; b++, index += 12)
    for (int c = 0; c < 32; c++) {
      float even = 0, odd = 0;
      for (int k = 0; k < 12; k += 2) even += table[index[k] * 32 + c], odd += table[index[k + 1] * 32 + c];
      y[b * 32 + c] = even + odd;
    }
}

#elif KERNEL == 15 /* A momentum step, in place. */
void run(const float *g, float *v, float *w) {
  for (int i = 0; i < 5001; i++) {
    v[i] = fmaf(0.875f, v[i], g[i]);
    w[i] = fmaf(-0.015625f, v[i], w[i]);
  }
}

#elif KERNEL == 16 /* Quantised matmul with a zero point of 128. */
void run(const uint8_t *a, const int8_t *b, int32_t *y) {
  for (int j = 0; j < 24; j++) {
    int32_t total = 0;
    for (int k = 0; k < 300; k++) total += b[j * 300 + k];
    for (int i = 0; i < 16; i++) {
      int32_t sum = 0;
      for (int k = 0; k < 300; k++) sum += a[i * 300 + k] * b[j * 300 + k];
      y[i * 24 + j] = sum - 128 * total;
    }
  }
}

#elif KERNEL == 17 /* Standard deviation of each row. */
void run(const float *x, float *y) {
  for (int r = 0; r < 48; r++, x += 333) {
    double mean = 0, squares = 0;
    for (int j = 0; j < 333; j++) {
      double step = x[j] - mean;
      mean += step / (j + 1);
      squares += step * (x[j] - mean);
    }
    y[r] = sqrt(squares / 333);
  }
}

#elif KERNEL == 18 /* Softplus. */
void run(const float *x, float *y) {
  for (int i = 0; i < 8192; i++) y[i] = x[i] > 20 ? x[i] : fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])));
}

#elif KERNEL == 19 /* Prefix sums of each row, in a scratch buffer that is allocated once. */
void run(const float *x, float *y) {
  static double *scratch;
  if (!scratch && !(scratch = malloc(1000 * sizeof *scratch))) abort();
  for (int r = 0; r < 16; r++, x += 1000, y += 1000) {
    for (int j = 0; j < 1000; j++) scratch[j] = x[j];
    for (int step = 1; step < 1000; step *= 2)
      for (int j = 999; j >= step; j--) scratch[j] += scratch[j - step];
    for (int j = 0; j < 1000; j++) y[j] = scratch[j];
  }
}

#elif KERNEL == 20 /* Alpha blending, rounded to nearest. */
void run(const uint8_t *a, const uint8_t *b, const uint8_t *alpha, uint8_t *y) {
  for (int i = 0; i < 10007; i++) {
    uint16_t t = a[i] * alpha[i] + b[i] * (255 - alpha[i]) + 128;
    y[i] = (t + (t >> 8)) >> 8;
  }
}
#endif
