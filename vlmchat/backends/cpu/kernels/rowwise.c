// Ops that take each row by itself: norms, activations, the quantization of activations, and RoPE.
#include "kernels.h"

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf.
INLINE f32x16 normal_cdf(f32x16 x) {
  f32x16 z = absolute(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  f32x16 series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  f32x16 tail = 0.5f * t * series * exponential(-z * z);
  return where(x < 0, tail, 1 - tail);
}

INLINE f32x16 activate(f32x16 x, Activation activation) {
  switch (activation) {
    case SILU: return x * sigmoid(x);
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case QUICK_GELU: return x * sigmoid(1.702f * x);
    default: return sigmoid(x);
  }
}

static void quantize_row(const float *x, int width, Format format, Block *block) {
  bool in_pairs = PAIRED_DOT && format == Q8_0;
  for (int i = 0; i < width; i += GROUP, block += TILE_ROWS) {
    f32x16 low = load(x + i, width - i), high = load(x + i + LANES, width - i - LANES);
    float peak = lane_max(maximum(magnitudes(low, in_pairs), magnitudes(high, in_pairs)));
    float inverse = peak > 1e-30f ? 127 / peak : 0;
    low = nearest(low * inverse), high = nearest(high * inverse);
    ((i8x16 *)block->quads)[0] = CONVERT(CONVERT(low, i32x16), i8x16);
    ((i8x16 *)block->quads)[1] = CONVERT(CONVERT(high, i32x16), i8x16);
    block->scale = peak / 127;
    if (has_min(format)) {
      block->sum = block->scale * lane_sum(low + high);
    } else if (format == Q6_K) {
      block->offset[0] = -zero_of(format) * (int)lane_sum(low);
      block->offset[1] = -zero_of(format) * (int)lane_sum(high);
    } else {
      block->offset[0] = -zero_of(format) * (int)lane_sum(low + high);
    }
  }
}

typedef struct {
  float mean, inverse_deviation;
} Moments;

static Moments moments(const float *x, int count, NormKind kind, float eps) {
  f32x16 sum = {0}, squares = {0};
  if (kind == LAYER_NORM)
    for (int i = 0; i < count; i += LANES) sum += load(x + i, count - i);
  float mean = lane_sum(sum) / count;
  for (int i = 0; i < count; i += LANES) {
    f32x16 centred = where(LANE_INDEX < count - i, load(x + i, count - i) - mean, splat(0));
    squares = multiply_add(centred, centred, squares);
  }
  return (Moments){mean, 1 / __builtin_sqrtf(lane_sum(squares) / count + eps)};
}

static void rowwise_task(const void *context, int row) {
  const Job *job = context;
  const Rowwise op = *(const Rowwise *)job->op;
  int source = job->batch->sources ? job->batch->sources[row] : row;
  if (source < 0) return;
  const float *x = op.x.data ? row_of(op.x, op.gather ? source : row) : NULL;
  const float *gate = op.gate.data ? row_of(op.gate, row) : NULL;
  _Alignas(64) float passing[op.blocks ? op.width : 1];
  float *to = op.blocks ? passing : row_of(op.y, row);
  for (int first = 0; first < op.width; first += op.span) {
    Moments m = op.norm ? moments(x + first, op.span, op.norm, op.eps) : (Moments){0, 1};
    for (int i = 0; i < op.span; i += LANES) {
      int column = first + i, left = op.span - i;
      f32x16 y = splat(1);
      if (x) y = (load(x + column, left) - m.mean) * m.inverse_deviation;
      if (op.weight) y *= load(op.weight + i, left);
      if (op.bias) y += load(op.bias + i, left);
      if (gate) y *= activate(op.scalar_gate ? splat(*gate) : load(gate + column, left), op.activation);
      if (op.clip) y = minimum(splat(op.most), maximum(splat(op.least), y));
      if (op.plus.data) y += load(row_of(op.plus, row) + column, left);
      store(to + column, y * op.scale, left);
    }
  }
  if (op.blocks && op.format == Q8_ROTATED) {
    rotate_activations(to, op.width, op.blocks, row);
  } else if (op.blocks) {
    quantize_row(to, op.width, op.format, op.blocks + first_block(row, CEIL_DIV(op.width, GROUP)));
  }
}

void op_rowwise(Pool *pool, const Batch *batch, const Rowwise *op) {
  parallel(pool, batch->rows, rowwise_task, &(Job){batch, op});
}

static void rope_task(const void *context, int row) {
  const Rope *op = context;
  const float *cosines = row_of(op->table, row), *sines = cosines + op->frequencies;
  for (int head = 0; head < op->heads; head++) {
    float *first = row_of(op->x, row) + head * op->head_dim, *second = first + op->frequencies;
    for (int i = 0; i < op->frequencies; i += LANES) {
      int left = op->frequencies - i;
      f32x16 a = load(first + i, left), b = load(second + i, left);
      f32x16 cosine = load(cosines + i, left), sine = load(sines + i, left);
      store(first + i, a * cosine - b * sine, left);
      store(second + i, b * cosine + a * sine, left);
    }
  }
}

void op_rope(Pool *pool, const Batch *batch, const Rope *op) { parallel(pool, batch->rows, rope_task, op); }

void op_select(Pool *pool, const Batch *batch, const Select *op) {
  for (int row = 0; row < batch->rows; row++)
    memmove(row_of(op->x, row), row_of(op->x, batch->sources[row]), op->width * sizeof(float));
}
