/* C = A B for square matrices. A work-group makes one tile of C from panels that it stages in local
   memory, and each work-item makes ROWS rows of one vector of WIDTH columns. */
#define JOIN(a, b) a##b
#define WITH_WIDTH(name, width) JOIN(name, width)
#define VECTOR WITH_WIDTH(float, WIDTH)
#define TILE_I (ITEMS_I * ROWS)
#define TILE_J (ITEMS_J * WIDTH)

__kernel void run(__global const float *a, __global const float *b, __global float *c, int n) {
  __local float panel_a[TILE_I][DEPTH], panel_b[DEPTH][TILE_J];
  int x = get_local_id(0), y = get_local_id(1);
  int top = get_group_id(1) * TILE_I, left = get_group_id(0) * TILE_J;
  VECTOR sums[ROWS];
  for (int row = 0; row < ROWS; row++) sums[row] = 0.0f;

  for (int start = 0; start < n; start += DEPTH) {
    for (int at = y * ITEMS_J + x; at < TILE_I * DEPTH; at += ITEMS_I * ITEMS_J)
      panel_a[at / DEPTH][at % DEPTH] = a[(top + at / DEPTH) * n + start + at % DEPTH];
    for (int k = y; k < DEPTH; k += ITEMS_I)
      WITH_WIDTH(vstore, WIDTH)(WITH_WIDTH(vload, WIDTH)(x, b + (start + k) * n + left), x, panel_b[k]);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < DEPTH; k++) {
      VECTOR columns = WITH_WIDTH(vload, WIDTH)(x, panel_b[k]);
#pragma unroll
      for (int row = 0; row < ROWS; row++) sums[row] += panel_a[y * ROWS + row][k] * columns;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  for (int row = 0; row < ROWS; row++)
    WITH_WIDTH(vstore, WIDTH)(sums[row], x, c + (top + y * ROWS + row) * n + left);
}
