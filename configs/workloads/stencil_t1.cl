/* A three-point stencil. Each work-item makes TILE neighbouring results. */
__kernel void stencil(__global const float *x, __global float *y, float weight) {
  int first = get_global_id(0) * TILE;
  for (int i = first; i < first + TILE; i++) y[i] = weight * (x[i] + 2 * x[i + 1] + x[i + 2]);
}
