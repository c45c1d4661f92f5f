// Linear layers in the Q8_ROTATED format: the vision encoder's, which always have many rows.
#include "bytes.h"

// The rows and panels of a tile, and the bytes of activations that a task keeps in the L2 cache.
#if defined __AMX_INT8__
enum { ROWS = 32, PANELS = 2, TASK_ACTIVATIONS = 3 << 18 };
#elif defined __AVX512BW__
enum { ROWS = 6, PANELS = 4, TASK_ACTIVATIONS = 3 << 17 };
#else
enum { ROWS = NARROW_DOT ? 4 : 6, PANELS = 1, TASK_ACTIVATIONS = 3 << 16 };
#endif

void rotate_activations(const float *x, int width, void *rows, int row) {
  f32x16 rotated[rotated_width(width) / LANES];
  rotate_row(x, width, rotated);
  round_row(rotated, rotated_width(width) / LANES, PAIRED_DOT, byte_row(rows, width, row));
}

void rotate_weights(const float *weights, int outputs, int inputs, uint8_t *q, float *scales) {
  int width = rotated_width(inputs);
  f32x16 rotated[width / LANES];
  _Alignas(ByteRow) char room[row_bytes(inputs)];
  ByteRow *row = (ByteRow *)room;
  for (int output = 0; output < outputs; output++, weights += inputs, q += width) {
    rotate_row(weights, inputs, rotated);
    round_row(rotated, width / LANES, false, row);
    for (int i = 0; i < width; i++) q[i] = row->values[i] + 128;
    scales[output] = row->scale / ROTATION;
  }
}

// The rows beyond the batch's are multiplied too, and the last panel again where panels are missing.
INLINE void tile(const Linear *op, int row, int rows, int panel, const char *ahead) {
  const Matrix *m = &op->matrix;
  int quads = rotated_width(m->inputs) / 4, panels = MIN(PANELS, CEIL_DIV(m->outputs, LANES) - panel);
  const i32x16 *w[PANELS];
  _Alignas(64) i32x16 sums[ROWS * PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) w[p] = (const i32x16 *)m->values + (size_t)(panel + MIN(p, panels - 1)) * quads;
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int p = 0; p < PANELS; p++) {
      sums[r * PANELS + p] = (i32x16){0} + byte_row(op->blocks, m->inputs, row + r)->offset;
      __builtin_prefetch(row_of(op->y, row + r) + (panel + p) * LANES, 1, 2);
    }
  byte_product(ROWS, PANELS, byte_row(op->blocks, m->inputs, row)->values, row_bytes(m->inputs), w, quads,
               UNSIGNED_DOT ? 0 : 0x80808080, ahead, sums);
  f32x16 products[ROWS * PANELS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int p = 0; p < PANELS; p++) products[r * PANELS + p] = CONVERT(sums[r * PANELS + p], f32x16);
  const Linear own = *op;  // which no store can change
  for (int p = 0; p < panels; p++) {
    f32x16 scale = ((const f32x16 *)m->scales)[panel + p];
    for (int r = 0; r < rows; r++) {
      float row_scale = byte_row(own.blocks, own.matrix.inputs, row + r)->scale;
      finish_linear(&own, row + r, panel + p, products[r * PANELS + p] * scale * row_scale);
    }
  }
}

// A task takes some rows through the panels of one tile. Meanwhile it fetches the next task's.
typedef struct {
  const Linear *op;
  int rows, pass_rows, across;
} Tiling;

static void rotated_task(const void *context, int index) {
  const Tiling *t = context;
  int first = index / t->across * t->pass_rows, last = MIN(first + t->pass_rows, t->rows);
  int panel = index % t->across * PANELS;
  size_t panel_bytes = rotated_width(t->op->matrix.inputs) * LANES;
  const char *next = (const char *)t->op->matrix.values + (panel + PANELS) * panel_bytes;
  begin_products();
  for (int row = first, i = 0; row < last; row += ROWS, i++)
    if (i < PANELS) {
      tile(t->op, row, MIN(ROWS, last - row), panel, next + i * panel_bytes);
    } else {
      tile(t->op, row, MIN(ROWS, last - row), panel, NULL);
    }
  end_products();
}

void multiply_rotated(Pool *pool, int rows, const Linear *op) {
  int across = CEIL_DIV(op->matrix.outputs, PANELS * LANES), threads = pool_threads(pool);
  int passes = CEIL_DIV(rows, MAX(TASK_ACTIVATIONS / (int)row_bytes(op->matrix.inputs), 48));
  int pass_rows = CEIL_DIV(rows, MAX(passes, CEIL_DIV(4 * threads, across)) * ROWS) * ROWS;
  parallel(pool, CEIL_DIV(rows, pass_rows) * across, rotated_task, &(Tiling){op, rows, pass_rows, across});
}
