// The library's interface, which abi.py mirrors. program.py checks every shape, so the kernels check none.
//
// A step is a list of ops over a batch of rows, one row for each token. No row's result depends on the other rows, on
// how the work is tiled, or on the number of threads.
#pragma once

#include "vector.h"

#define EXPORT __attribute__((visibility("default")))

enum {
  GROUP = 32,          // the columns that share a scale
  SUPER_GROUP = 8,     // the groups whose scales share a factor, in the K formats
  PAGE_TOKENS = 128,   // the cache positions in one page of the KV cache
  ROTATION = 64,       // the columns that are rotated together, in Q8_ROTATED
  KEY_BLOCK = 64,      // the keys that the vision encoder's attention takes at once
  MAX_HEAD_DIM = 512,
  MAX_EXPERTS = 1024,
  SPLIT_ROWS = 16,     // attention over at most this many rows gives each page to a task of its own
};

// ---- Threads ----

typedef struct Pool Pool;
typedef void Task(const void *context, int index);

EXPORT Pool *pool_open(int threads);
EXPORT void pool_close(Pool *pool);
int pool_threads(const Pool *pool);
// Calls task(context, i) for each i below count, and returns when all have. A single task costs no synchronisation.
void parallel(Pool *pool, int count, Task *task, const void *context);

// ---- Batches ----

typedef struct {
  float *data;
  int64_t stride;
} View;  // float rows; absent if data is NULL

INLINE float *row_of(View view, int row) { return view.data + row * view.stride; }

typedef struct {
  int32_t row, count;  // its rows in the batch
  int32_t start;       // the cache position of the first; in a routed batch, the expert that takes them
  char **pages;        // its sequence's KV cache
  float *recurrent;    // and the state of its recurrent layers
} Chunk;

typedef struct {
  int32_t rows, chunk_count;
  Chunk *chunks;
  const int32_t *attend_until;  // the last cache position that each row sees
  int32_t *sources;             // of a batch that is drawn from another: each row's row there, or -1 for padding
} Batch;

// What an op's tasks get, where they need no more.
typedef struct {
  const Batch *batch;
  const void *op;
} Job;

typedef struct {
  void (*run)(Pool *pool, const Batch *batch, const void *arguments);
  const void *arguments;
  int32_t batch;  // which of the step's batches it runs over
} Op;

EXPORT void run_step(Pool *pool, const Op *ops, int count, const Batch *batches);

// ---- Weights ----

// GGUF's types, with their values unchanged. Only the layout is ours, and so is Q8_ROTATED.
typedef enum { F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, Q8_ROTATED = 14 } Format;

INLINE int bits_of(Format f) { return f == Q8_0 ? 8 : f == Q6_K ? 6 : f == Q5_0 || f == Q5_1 || f == Q5_K ? 5 : 4; }
INLINE bool has_min(Format f) { return f == Q4_1 || f == Q5_1 || f == Q4_K || f == Q5_K; }
INLINE int zero_of(Format f) { return has_min(f) || (f == Q8_0 && !UNSIGNED_DOT) ? 0 : 1 << (bits_of(f) - 1); }

// A matrix in panels of 16 outputs, one in each lane. matrix.py describes the layout.
typedef struct {
  const void *values, *scales;
  const void *factors;  // NULL in a K format whose scales are multiplied out, as pairs of floats
  int32_t format, outputs, inputs;
} Matrix;

// 32 activations of one row, quantized for the weights of one format.
typedef struct {
  int32_t quads[GROUP / 4];
  float scale;
  union {
    float sum;          // of the activations, for a format with a min
    int32_t offset[2];  // what the format's zero adds to the dot product, or to each half of it in Q6_K
  };
} Block;

// Rows are interleaved by tiles, so a tile reads its blocks in order. A row's next block is TILE_ROWS further on.
INLINE size_t first_block(int row, int groups) { return (size_t)(row - row % TILE_ROWS) * groups + row % TILE_ROWS; }

// y[r][p] = the sum over k in [from, to) of x[r][k] * panels[p][k], for float panels that are `depth` vectors long.
enum { FLOAT_ROWS = 6 };
void float_product(const float *const *x, int rows, const void *panels, Format format, int panel_count, int depth,
                   int from, int to, f32x16 *y, int y_stride);

// Rounds `groups` groups of weights to `bits` bits: q has 2^(bits - 1) for zero, and each group gets a scale.
EXPORT void quantize_weights(const float *weights, int64_t groups, int bits, uint8_t *q, _Float16 *scales);

// To Q8_ROTATED. A row of q is filled up to a multiple of ROTATION, and has 128 for zero.
EXPORT void rotate_weights(const float *weights, int outputs, int inputs, uint8_t *q, float *scales);
void rotate_activations(const float *x, int width, void *rows, int row);

// ---- Ops ----

typedef enum { NO_NORM, RMS_NORM, LAYER_NORM } NormKind;
typedef enum { SILU, GELU, GELU_TANH, QUICK_GELU, SIGMOID } Activation;

// y = (clip(norm(x) * activation(gate)) + plus) * scale, less what is absent. With `blocks`, it goes there, quantized.
typedef struct {
  View x, gate, plus, y;
  const float *weight, *bias;  // of the norm, `span` long
  Block *blocks;               // ByteRows in Q8_ROTATED
  int32_t width, span, norm, activation, format;
  int32_t scalar_gate;  // the gate is one number for the row
  int32_t gather;       // x is read at the batch's `sources`
  int32_t clip;         // to the range from `least` to `most`
  float eps, scale, least, most;
} Rowwise;

// y = x @ matrix.T + bias, added to what y holds if `accumulate`. A quantized matrix reads `blocks` in place of x.
typedef struct {
  Matrix matrix;
  View x, y;
  const Block *blocks;
  const float *bias;
  int32_t accumulate;
  int32_t routed;  // the matrix is the first of a stack, and each chunk takes its expert's
} Linear;

INLINE void finish_linear(const Linear *op, int row, int panel, f32x16 y) {
  int column = panel * LANES, left = op->matrix.outputs - column;
  float *to = row_of(op->y, row) + column;
  if (op->bias) y += load(op->bias + column, left);
  if (op->accumulate) y += load(to, left);
  store(to, y, left);
}

void multiply_rotated(Pool *pool, int rows, const Linear *op);

// Moves the rows of x that the batch's `sources` name, in ascending order, to its front.
typedef struct {
  View x;
  int32_t width;
} Select;

// Applies RoPE to each head of x. A row of the table is `frequencies` cosines and then as many sines.
typedef struct {
  View x, table;
  int32_t heads, head_dim, frequencies;
} Rope;

// One layer's share of each page. A head has its keys as panels of positions, then its values as panels of channels.
typedef struct {
  int64_t offset;
  int32_t format, heads, head_dim;
} KvLayer;

typedef struct {
  KvLayer layer;
  View k, v;
} Append;

typedef struct {
  KvLayer layer;
  View q, y;
  float *partials;  // room for SPLIT_ROWS * heads * pages * (head_dim in whole vectors + LANES)
  int32_t heads, window;
  int32_t bidirectional;  // a row sees as far as the batch's `attend_until`, and not only itself
  float scale;
} Attend;

// Attention within each of `count` windows, with no cache.
typedef struct {
  View q, k, v, y;
  const int32_t *rows;  // [count][size]: each window's rows, and -1 for padding
  char *rounded;        // room for each head of each window in 8 bits, at first zeros. NULL keeps floats
  int32_t count, size, heads, head_dim;
  float scale;
} Windows;

// x = silu(a causal depthwise convolution of x). Its state is the last `taps - 1` inputs.
typedef struct {
  View x;
  const float *kernel;  // [taps][width]
  int64_t offset;       // of its state in `recurrent`
  int32_t width, taps;
} Convolve;

// The gated delta rule. A head's state is pairs of panels of value channels, each pair `key_dim` long.
typedef struct {
  View q, k, v, b, a, y;
  const float *decay, *dt_bias;
  int64_t offset;
  int32_t key_heads, value_heads, key_dim, value_dim;
} Delta;

// Each row's `top_k` experts. It fills the routed batch, which has a chunk for each expert in use.
typedef struct {
  View scores;
  const float *expert_scale;
  Batch *routed;    // with room for `experts` chunks and rows * top_k + experts * (TILE_ROWS - 1) rows
  int32_t *places;  // [rows][top_k]: where each choice stands in it
  float *shares;    // [rows][top_k]
  int32_t experts, top_k;
} Route;

// y = each row's shares of its experts' outputs.
typedef struct {
  View outputs, y;
  const int32_t *places;
  const float *shares;
  int32_t width, top_k;
} Combine;

EXPORT void op_rowwise(Pool *, const Batch *, const Rowwise *);
EXPORT void op_linear(Pool *, const Batch *, const Linear *);
EXPORT void op_select(Pool *, const Batch *, const Select *);
EXPORT void op_rope(Pool *, const Batch *, const Rope *);
EXPORT void op_append(Pool *, const Batch *, const Append *);
EXPORT void op_attend(Pool *, const Batch *, const Attend *);
EXPORT void op_windows(Pool *, const Batch *, const Windows *);
EXPORT void op_convolve(Pool *, const Batch *, const Convolve *);
EXPORT void op_delta(Pool *, const Batch *, const Delta *);
EXPORT void op_route(Pool *, const Batch *, const Route *);
EXPORT void op_combine(Pool *, const Batch *, const Combine *);
