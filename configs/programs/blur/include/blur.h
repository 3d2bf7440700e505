/* Each pass averages three neighbours. The image's edges are repeated. */
void blur_row(const float *restrict in, float *restrict out, int width);
void blend_rows(const float *above, const float *row, const float *below, float *restrict out, int width);
void blur(const float *image, float *out, int height, int width);
