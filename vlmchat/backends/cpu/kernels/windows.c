// The vision encoder's attention, in which all rows of a window see each other. It is exact, or in 8 bits.
//
// Each lane is a query, so a softmax needs nothing across lanes. A task takes some queries of one head through the
// window's keys, block by block. In 8 bits, each channel's mean over the window is taken out of q, k and v before they
// are rounded, and its part is added in floats. The weights of a block are rounded relative to its own largest.
#include "bytes.h"

#if defined __AMX_INT8__
enum { ROWS = 32, PANELS = 2 };
#elif defined __AVX512BW__
enum { ROWS = 8, PANELS = 2 };
#else
enum { ROWS = 4, PANELS = 1 };
#endif

enum {
  QUERIES = PANELS * LANES,
  MAX_VECTORS = MAX_HEAD_DIM / LANES,
  FULL_WEIGHT = UNSIGNED_DOT && !NARROW_DOT ? 255 : 127,  // what a product can take without overflow
  LANE_SIGNS = 0x1b87,
};

#define HIDDEN -1e30f  // the score of a key that is padding

// One head of one window, in 8 bits. Each of its blocks has KEY_BLOCK keys as ByteRows, then a row of KEY_BLOCK bytes
// for each channel of their values.
typedef struct {
  f32x16 q_mean[MAX_VECTORS], v_mean[MAX_VECTORS], v_scale[MAX_VECTORS];
  char blocks[];
} Rounded;

typedef struct {
  const int32_t *rows;
  int size, dim, column;
  Rounded *rounded;
} Head;

INLINE size_t block_bytes(int dim) { return KEY_BLOCK * (row_bytes(dim) + rotated_width(dim)); }
INLINE char *block_of(Head h, int key) { return h.rounded->blocks + key / KEY_BLOCK * block_bytes(h.dim); }
INLINE int8_t *values_of(Head h, int key) { return (int8_t *)block_of(h, key) + KEY_BLOCK * row_bytes(h.dim); }
INLINE bool present(Head h, int i) { return i < h.size && h.rows[i] >= 0; }
INLINE const float *channels(Head h, View x, int i) { return row_of(x, h.rows[i]) + h.column; }
INLINE f32x16 vector_of(Head h, View x, int i, int v) { return load(channels(h, x, i) + v * LANES, h.dim - v * LANES); }

// `index` counts the heads of all windows.
static Head head_of(const Windows *op, int index) {
  size_t bytes = sizeof(Rounded) + CEIL_DIV(op->size, KEY_BLOCK) * block_bytes(op->head_dim);
  return (Head){op->rows + index / op->heads * op->size, op->size, op->head_dim, index % op->heads * op->head_dim,
                op->rounded ? (Rounded *)(op->rounded + index * bytes) : NULL};
}

// ---- Rounding keys and values ----

static void round_task(const void *context, int index) {
  const Windows *op = context;
  const Head h = head_of(op, index);
  int vectors = CEIL_DIV(h.dim, LANES), count = 0;
  f32x16 q_mean[MAX_VECTORS], k_mean[MAX_VECTORS], v_mean[MAX_VECTORS], most[MAX_VECTORS], least[MAX_VECTORS];
  for (int v = 0; v < vectors; v++)
    q_mean[v] = k_mean[v] = v_mean[v] = splat(0), most[v] = splat(-1e30f), least[v] = splat(1e30f);
  for (int i = 0; i < h.size; i++) {
    for (int d = 0; present(h, i + 8) && d < h.dim; d += LANES) {
      __builtin_prefetch(channels(h, op->q, i + 8) + d);
      __builtin_prefetch(channels(h, op->k, i + 8) + d);
      __builtin_prefetch(channels(h, op->v, i + 8) + d);
    }
    if (!present(h, i)) continue;
    count++;
    for (int v = 0; v < vectors; v++) {
      f32x16 value = vector_of(h, op->v, i, v);
      q_mean[v] += vector_of(h, op->q, i, v), k_mean[v] += vector_of(h, op->k, i, v), v_mean[v] += value;
      most[v] = maximum(value, most[v]), least[v] = minimum(value, least[v]);
    }
  }
  f32x16 v_inverse[MAX_VECTORS];
  for (int v = 0; v < vectors; v++) {
    q_mean[v] /= (float)count, k_mean[v] /= (float)count, v_mean[v] /= (float)count;
    f32x16 reach = maximum(maximum(most[v] - v_mean[v], v_mean[v] - least[v]), splat(1e-30f));
    h.rounded->q_mean[v] = q_mean[v], h.rounded->v_mean[v] = v_mean[v], h.rounded->v_scale[v] = reach / 127;
    v_inverse[v] = 127 / reach;
  }
  for (int i = 0; i < CEIL_DIV(h.size, KEY_BLOCK) * KEY_BLOCK; i++) {
    ByteRow *key = byte_row(block_of(h, i), h.dim, i % KEY_BLOCK);
    key->scale = 0, key->bias = HIDDEN;
    if (!present(h, i)) continue;
    f32x16 rotated[MAX_VECTORS], bias = {0};
    for (int v = 0; v < vectors; v++) {
      f32x16 k = vector_of(h, op->k, i, v) - k_mean[v];
      bias = multiply_add(k, q_mean[v], bias), rotated[v] = rotate_lanes(k, LANE_SIGNS);
    }
    round_row(rotated, vectors, PAIRED_DOT, key);
    key->bias = lane_sum(bias) * op->scale, key->scale *= op->scale / LANES;
  }
  for (int i = 0; i < h.size; i += 4)
    for (int v = 0; v < vectors; v++) {
      u32x16 quads = {0};
      UNROLL for (int j = 0; j < 4; j++)
        if (present(h, i + j))
          quads |= (rounded_bits((vector_of(h, op->v, i + j, v) - v_mean[v]) * v_inverse[v]) & 255) << 8 * j;
      uint32_t *to = (uint32_t *)(values_of(h, i) + v * LANES * KEY_BLOCK + i % KEY_BLOCK);
      UNROLL for (int lane = 0; lane < LANES; lane++) to[lane * KEY_BLOCK / 4] = quads[lane];
    }
}

// ---- The softmax over the blocks so far ----

typedef struct {
  f32x16 peak[PANELS], mass[PANELS], values[MAX_HEAD_DIM][PANELS];
} Softmax;

// What the softmax so far and a block's are multiplied by, as they are added.
typedef struct {
  f32x16 old[PANELS], new[PANELS];
} Factors;

INLINE Factors merge_peaks(Softmax *total, const f32x16 *peak, const f32x16 *mass) {
  Factors f;
  UNROLL for (int p = 0; p < PANELS; p++) {
    f32x16 higher = maximum(peak[p], total->peak[p]);
    f.old[p] = exponential(total->peak[p] - higher), f.new[p] = exponential(peak[p] - higher);
    total->peak[p] = higher, total->mass[p] = total->mass[p] * f.old[p] + mass[p] * f.new[p];
  }
  return f;
}

INLINE void merge_channel(Softmax *total, const Factors *f, int d, int p, f32x16 sum) {
  total->values[d][p] = multiply_add(sum, f->new[p], total->values[d][p] * f->old[p]);
}

// ---- In floats ----

static void attend_exactly(const Windows *op, Head h, int first, Softmax *total) {
  f32x16 queries[PANELS * MAX_HEAD_DIM], scores[KEY_BLOCK][PANELS];
  for (int i = 0; i < QUERIES; i++)
    for (int d = 0; d < h.dim; d++)
      queries[i / LANES * h.dim + d][i % LANES] = present(h, first + i) ? channels(h, op->q, first + i)[d] * op->scale : 0;
  for (int next = 0; next < h.size;) {
    const float *keys[KEY_BLOCK], *values[KEY_BLOCK];
    int count = 0;
    for (; next < h.size && count < KEY_BLOCK; next++)
      if (present(h, next)) keys[count] = channels(h, op->k, next), values[count++] = channels(h, op->v, next);
    for (int i = 0; i < count; i += FLOAT_ROWS)
      float_product(keys + i, MIN(FLOAT_ROWS, count - i), queries, F32, PANELS, h.dim, 0, h.dim, scores[i], PANELS);
    f32x16 peak[PANELS], mass[PANELS] = {0};
    UNROLL for (int p = 0; p < PANELS; p++) {
      peak[p] = splat(HIDDEN);
      for (int i = 0; i < count; i++) peak[p] = maximum(scores[i][p], peak[p]);
      for (int i = 0; i < count; i++) mass[p] += scores[i][p] = exponential(scores[i][p] - peak[p]);
    }
    Factors f = merge_peaks(total, peak, mass);
    for (int d = 0; d < h.dim; d += 4) {
      f32x16 sums[4][PANELS] = {0};
      for (int i = 0; i < count; i++)
        UNROLL for (int r = 0; r < 4; r++)
          UNROLL for (int p = 0; p < PANELS; p++)
            sums[r][p] = multiply_add(splat(values[i][MIN(d + r, h.dim - 1)]), scores[i][p], sums[r][p]);
      UNROLL for (int r = 0; r < 4; r++)
        UNROLL for (int p = 0; p < PANELS; p++) merge_channel(total, &f, d + r, p, sums[r][p]);
    }
  }
}

// ---- In 8 bits ----

// FULL_WEIGHT * e^x for x <= 0, rounded, in the low byte. The next two bytes are 0. Before rounding it is 0.2% off.
INLINE u32x16 weight_of(f32x16 x) {
  const float log2e = 1.44269504f, magic = 0x1.8p23f + 127;
  x = maximum(splat(-10), x);
  f32x16 n = multiply_add(x, splat(log2e), splat(magic)), r = multiply_add(x, splat(log2e), magic - n);
  f32x16 y = multiply_add(r, splat(0.23843f * FULL_WEIGHT), splat(0.70345f * FULL_WEIGHT));
  y = multiply_add(y, r, splat(1.00044f * FULL_WEIGHT));
  return (u32x16)multiply_add(y, (f32x16)((u32x16)n << 23), splat(0x1p23f));
}

// As panels of `quads` quads, with a scale for each query.
static void round_queries(const Windows *op, Head h, int first, int quads, i32x16 *panels, f32x16 *scales) {
  _Alignas(ByteRow) char room[sizeof(ByteRow) + MAX_HEAD_DIM];
  ByteRow *row = (ByteRow *)room;
  for (int i = 0; i < QUERIES; i++) {
    f32x16 rotated[MAX_VECTORS];
    for (int v = 0; v < quads / 4; v++) {
      bool real = present(h, first + i) && v * LANES < h.dim;
      rotated[v] = real ? rotate_lanes(vector_of(h, op->q, first + i, v) - h.rounded->q_mean[v], LANE_SIGNS) : splat(0);
    }
    round_row(rotated, quads / 4, false, row);
    ((float *)scales)[i] = row->scale;
    for (int quad = 0; quad < quads; quad++)
      panels[i / LANES * quads + quad][i % LANES] = ((uint32_t *)row->values)[quad] ^ BYTE_ZERO * 0x01010101u;
  }
}

static void attend_in_bytes(const Windows *op, Head h, int first, Softmax *total) {
  const int quads = CEIL_DIV(h.dim, 4 * QUAD_STEP) * QUAD_STEP;
  _Alignas(64) i32x16 queries[PANELS * MAX_HEAD_DIM / 4], weights[PANELS][KEY_BLOCK / 4];
  _Alignas(64) f32x16 q_scale[PANELS], scores[KEY_BLOCK][PANELS];
  const i32x16 *query_panels[PANELS], *weight_panels[PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) query_panels[p] = queries + p * quads, weight_panels[p] = weights[p];
  round_queries(op, h, first, quads, queries, q_scale);
  begin_products();
  for (int key = 0; key < h.size; key += KEY_BLOCK) {
    f32x16 peak[PANELS], mass[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) peak[p] = splat(HIDDEN);
    for (int i = 0; i < KEY_BLOCK; i += ROWS) {
      const char *keys = (const char *)byte_row(block_of(h, key), h.dim, i);
      _Alignas(64) i32x16 sums[ROWS * PANELS];
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int p = 0; p < PANELS; p++) sums[r * PANELS + p] = (i32x16){0} + byte_row(keys, h.dim, r)->offset;
      byte_product(ROWS, PANELS, byte_row(keys, h.dim, 0)->values, row_bytes(h.dim), query_panels, quads, 0, NULL, sums);
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int p = 0; p < PANELS; p++) {
          const ByteRow *k = byte_row(keys, h.dim, r);
          f32x16 product = CONVERT(sums[r * PANELS + p], f32x16) * q_scale[p];
          scores[i + r][p] = multiply_add(product, splat(k->scale), splat(k->bias));
          peak[p] = maximum(scores[i + r][p], peak[p]);
        }
    }
    UNROLL for (int p = 0; p < PANELS; p++) {
      i32x16 sum = {0};
      for (int quad = 0; quad < KEY_BLOCK / 4; quad++) {
        u32x16 bytes = weight_of(scores[4 * quad][p] - peak[p]) & 255;
        UNROLL for (int j = 1; j < 4; j++) bytes |= weight_of(scores[4 * quad + j][p] - peak[p]) << 8 * j;
        weights[p][quad] = (i32x16)bytes, sum = wide_dot(sum, (i32x16)bytes, 0x01010101);
      }
      mass[p] = CONVERT(sum, f32x16);
    }
    Factors f = merge_peaks(total, peak, mass);
    for (int d = 0; d < h.dim; d += ROWS) {
      _Alignas(64) i32x16 sums[ROWS * PANELS] = {0};
      byte_product(ROWS, PANELS, values_of(h, key) + d * KEY_BLOCK, KEY_BLOCK, weight_panels, KEY_BLOCK / 4, 0, NULL, sums);
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int p = 0; p < PANELS; p++) merge_channel(total, &f, d + r, p, CONVERT(sums[r * PANELS + p], f32x16));
    }
  }
  end_products();
}

static void attend_task(const void *context, int index) {
  const Windows *op = context;
  int across = CEIL_DIV(op->size, QUERIES), first = index % across * QUERIES;
  const Head h = head_of(op, index / across);
  for (int i = first; i < first + QUERIES; i++)
    for (int d = 0; present(h, i) && d < h.dim; d += LANES) {
      __builtin_prefetch(channels(h, op->q, i) + d);
      __builtin_prefetch(channels(h, op->y, i) + d, 1, 2);
    }
  _Alignas(64) Softmax total;
  UNROLL for (int p = 0; p < PANELS; p++) total.peak[p] = splat(HIDDEN), total.mass[p] = splat(0);
  memset(total.values, 0, CEIL_DIV(h.dim, ROWS) * ROWS * sizeof total.values[0]);
  (h.rounded ? attend_in_bytes : attend_exactly)(op, h, first, &total);
  UNROLL for (int p = 0; p < PANELS; p++) {
    f32x16 inverse = 1 / total.mass[p];
    for (int d = 0; d < h.dim; d++) {
      total.values[d][p] *= inverse;
      if (h.rounded)
        total.values[d][p] = total.values[d][p] * ((float *)h.rounded->v_scale)[d] + ((float *)h.rounded->v_mean)[d];
    }
  }
  for (int i = 0; i < QUERIES; i++) {
    if (!present(h, first + i)) continue;
    float *y = row_of(op->y, h.rows[first + i]) + h.column;
    for (int d = 0; d < h.dim; d++) y[d] = ((float *)total.values[d])[i];
  }
}

void op_windows(Pool *pool, const Batch *batch, const Windows *op) {
  if (op->rounded) parallel(pool, op->count * op->heads, round_task, op);
  parallel(pool, op->count * op->heads * CEIL_DIV(op->size, QUERIES), attend_task, op);
}
