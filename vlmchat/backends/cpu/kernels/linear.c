// Linear layers, over one layout of the weights for decode, prefill and batches.
#include "kernels.h"

enum {
  QUADS = GROUP / 4,
  PREFETCH_VECTORS = 64,        // ahead, into the L1 cache: a sixth faster than into the L2 on a Skylake Xeon
  TASK_WEIGHTS = 1 << 17,       // about how many a task reads
  TASK_ACTIVATIONS = 1 << 18,   // the bytes of activations that a task keeps in the L2 cache
  FLOAT_PANELS = 4,
};

// ---- Reading a group of a panel ----

// Quad i is columns 4i to 4i + 3, as the four bytes of each lane.
INLINE i32x16 unpack(Format format, const u32x16 *planes, int i) {
  int bits = bits_of(format);
  if (bits == 8) return (i32x16)(planes[i] ^ (UNSIGNED_DOT ? 0 : 0x80808080));
  u32x16 q = planes[i / 2] >> (i % 2 * 4) & 0x0f0f0f0f;
  if (bits == 4) return (i32x16)q;
  int at = i * (bits - 4) % 8;
  u32x16 high = planes[4 + i * (bits - 4) / 8];
  return (i32x16)(q | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & (bits == 5 ? 0x10101010 : 0x30303030)));
}

// A weight is (q - zero) * scale + second, but in Q6_K `second` is the scale of the group's second half.
typedef struct {
  f32x16 scale, second;
} Scales;

INLINE size_t scale_bytes(Format format) { return (format == Q4_1 || format == Q5_1 ? 2 : 1) * sizeof(f16x16); }

// `group` counts through all panels.
INLINE const f16x16 *factors_of(Format format, const Matrix *matrix, size_t group) {
  return (const f16x16 *)matrix->factors + group / SUPER_GROUP * (1 + has_min(format));
}

INLINE Scales scales_of(Format format, const Matrix *matrix, size_t group) {
  const f16x16 *halves = (const f16x16 *)((const char *)matrix->scales + group * scale_bytes(format));
  if (format < Q4_K) return (Scales){CONVERT(halves[0], f32x16), CONVERT(halves[has_min(format)], f32x16)};
  if (__builtin_expect(!matrix->factors, false)) return ((const Scales *)matrix->scales)[group];
  const i8x16 *bytes = (const i8x16 *)halves;
  const f16x16 *factors = factors_of(format, matrix, group);
  return (Scales){CONVERT(factors[0], f32x16) * CONVERT(CONVERT(bytes[0], i32x16), f32x16),
                  CONVERT(factors[has_min(format)], f32x16) * CONVERT(CONVERT(bytes[1], i32x16), f32x16)};
}

// ---- Products ----

// The exact dot products of quads [first, last) of a group with each row's block.
INLINE void dots(Format format, int rows, const u32x16 *planes, const Block *x, int first, int last, f32x16 *result) {
  const int run = NARROW_DOT ? MAX(QUADS >> (bits_of(format) - 4), 1) : QUADS;  // the quads that a 16-bit sum holds
  i32x16 sum[TILE_ROWS], partial[TILE_ROWS];
  UNROLL for (int r = 0; r < rows; r++) {
    i32x16 offset = (i32x16){0} + (zero_of(format) ? x[r].offset[first > 0] : 0);
    sum[r] = NARROW_DOT ? offset : (i32x16){0};
    partial[r] = NARROW_DOT ? (i32x16){0} : offset;
  }
  UNROLL for (int i = first; i < last; i++) {
    i32x16 w = unpack(format, planes, i);
    UNROLL for (int r = 0; r < rows; r++) {
      partial[r] = dot(partial[r], w, x[r].quads[i]);
      if ((i + 1) % run == 0 || i + 1 == last) sum[r] += widen(partial[r]), partial[r] = (i32x16){0};
    }
  }
  UNROLL for (int r = 0; r < rows; r++) result[r] = CONVERT(sum[r], f32x16);
}

// One panel times `rows` rows of one tile.
INLINE void tile(Format format, int rows, const Matrix *matrix, int panel, const Block *x, f32x16 *y) {
  const int bits = bits_of(format), groups = CEIL_DIV(matrix->inputs, GROUP);
  f32x16 total[TILE_ROWS] = {0}, sum[TILE_ROWS], second[TILE_ROWS];
  for (size_t group = (size_t)panel * groups, end = group + groups; group < end; group++, x += TILE_ROWS) {
    const u32x16 *planes = (const u32x16 *)matrix->values + group * bits;
    UNROLL for (int i = 0; i < bits; i++) __builtin_prefetch(planes + PREFETCH_VECTORS + i);
    __builtin_prefetch((const char *)matrix->scales + (group + PREFETCH_VECTORS / bits) * scale_bytes(format));
    if (format >= Q4_K) __builtin_prefetch(factors_of(format, matrix, group + PREFETCH_VECTORS / bits));
    dots(format, rows, planes, x, 0, format == Q6_K ? QUADS / 2 : QUADS, sum);
    if (format == Q6_K) dots(format, rows, planes, x, QUADS / 2, QUADS, second);
    Scales s = scales_of(format, matrix, group);
    UNROLL for (int r = 0; r < rows; r++) {
      f32x16 scaled = sum[r] * s.scale;
      if (format == Q6_K) scaled = multiply_add(second[r], s.second, scaled);
      total[r] = multiply_add(scaled, splat(x[r].scale), total[r]);
      if (has_min(format)) total[r] = multiply_add(s.second, splat(x[r].sum), total[r]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) y[r] = total[r];
}

INLINE void tiles(Format format, int rows, const Matrix *matrix, int panel, const Block *x, f32x16 *y) {
  int r = 0;
  UNROLL for (int size = TILE_ROWS; size; size /= 2)
    if (rows & size) tile(format, size, matrix, panel, x + r, y + r), r += size;
}

static void quantized_product(int rows, const Matrix *matrix, int panel, const Block *x, f32x16 *y) {
  switch (matrix->format) {
    case Q4_0: return tiles(Q4_0, rows, matrix, panel, x, y);
    case Q4_1: return tiles(Q4_1, rows, matrix, panel, x, y);
    case Q5_0: return tiles(Q5_0, rows, matrix, panel, x, y);
    case Q5_1: return tiles(Q5_1, rows, matrix, panel, x, y);
    case Q8_0: return tiles(Q8_0, rows, matrix, panel, x, y);
    case Q4_K: return tiles(Q4_K, rows, matrix, panel, x, y);
    case Q5_K: return tiles(Q5_K, rows, matrix, panel, x, y);
    default: return tiles(Q6_K, rows, matrix, panel, x, y);
  }
}

// ---- Linear layers ----

static const char *float_panel(const Matrix *matrix, int panel) {
  return (const char *)matrix->values + (size_t)panel * matrix->inputs * LANES * (matrix->format == F32 ? 4 : 2);
}

typedef struct {
  int first, last;
} Range;

// `base` is the first panel of the matrix within its stack.
static void multiply_quantized(const Linear *op, int base, Range rows, Range panels) {
  int groups = CEIL_DIV(op->matrix.inputs, GROUP);
  for (int panel = panels.first; panel < panels.last; panel++)
    for (int row = rows.first; row < rows.last; row += TILE_ROWS) {
      int count = MIN(TILE_ROWS, rows.last - row);
      f32x16 y[TILE_ROWS];
      quantized_product(count, &op->matrix, base + panel, op->blocks + first_block(row, groups), y);
      for (int r = 0; r < count; r++) finish_linear(op, row + r, panel, y[r]);
    }
}

static void multiply_floats(const Linear *op, int base, Range rows, Range panels) {
  const Matrix *m = &op->matrix;
  for (int panel = panels.first; panel < panels.last; panel += FLOAT_PANELS)
    for (int row = rows.first; row < rows.last; row += FLOAT_ROWS) {
      int count = MIN(FLOAT_ROWS, rows.last - row), width = MIN(FLOAT_PANELS, panels.last - panel);
      const float *x[FLOAT_ROWS];
      f32x16 y[FLOAT_ROWS * FLOAT_PANELS];
      for (int r = 0; r < count; r++) x[r] = row_of(op->x, row + r);
      float_product(x, count, float_panel(m, base + panel), m->format, width, m->inputs, 0, m->inputs, y, FLOAT_PANELS);
      for (int r = 0; r < count; r++)
        for (int i = 0; i < width; i++) finish_linear(op, row + r, panel + i, y[r * FLOAT_PANELS + i]);
    }
}

// A pass takes some rows through all panels: an expert's rows, or as many as stay in the cache meanwhile.
typedef struct {
  const Batch *batch;
  const Linear *op;
  int panels, task_panels, pass_rows;
} Tiling;

static void linear_task(const void *context, int index) {
  const Tiling *t = context;
  int across = CEIL_DIV(t->panels, t->task_panels), pass = index / across, panel = index % across * t->task_panels;
  Chunk chunk = {pass * t->pass_rows, MIN(t->pass_rows, t->batch->rows - pass * t->pass_rows)};
  if (t->op->routed) chunk = t->batch->chunks[pass];
  Range rows = {chunk.row, chunk.row + chunk.count}, panels = {panel, MIN(panel + t->task_panels, t->panels)};
  (t->op->matrix.format > BF16 ? multiply_quantized : multiply_floats)(t->op, chunk.start * t->panels, rows, panels);
}

void op_linear(Pool *pool, const Batch *batch, const Linear *op) {
  if (op->matrix.format == Q8_ROTATED) return multiply_rotated(pool, batch->rows, op);
  int inputs = op->matrix.inputs, panels = CEIL_DIV(op->matrix.outputs, LANES);
  bool quantized = op->matrix.format > BF16;
  int tile_rows = quantized ? TILE_ROWS : FLOAT_ROWS, tile_panels = quantized ? 1 : FLOAT_PANELS;
  int row_bytes = quantized ? CEIL_DIV(inputs, GROUP) * sizeof(Block) : inputs * sizeof(float);
  int fewest_passes = CEIL_DIV(batch->rows, MAX(TASK_ACTIVATIONS / row_bytes, 32));
  int pass_rows = CEIL_DIV(batch->rows, fewest_passes * tile_rows) * tile_rows;
  int passes = op->routed ? batch->chunk_count : CEIL_DIV(batch->rows, pass_rows);
  int task_panels = MIN(TASK_WEIGHTS / LANES / inputs, passes * panels / (8 * pool_threads(pool)));
  Tiling t = {batch, op, panels, MAX(task_panels / tile_panels, 1) * tile_panels, pass_rows};
  parallel(pool, passes * CEIL_DIV(panels, t.task_panels), linear_task, &t);
}
