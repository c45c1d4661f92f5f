// Products of whole rows in 8 bits, for the vision encoder. One scale serves a row, so a sum stays an integer to its
// end. A Hadamard rotation spreads the outliers first.
#pragma once

#include "kernels.h"

// A row of signed bytes, which stand for `values * scale`.
typedef struct {
  float scale, bias;
  int32_t offset;  // what takes the zero of unsigned panels out of a product with it
  _Alignas(64) int8_t values[];
} ByteRow;

enum { BYTE_ZERO = UNSIGNED_DOT ? 128 : 0 };

INLINE int rotated_width(int width) { return CEIL_DIV(width, ROTATION) * ROTATION; }
INLINE size_t row_bytes(int width) { return sizeof(ByteRow) + rotated_width(width); }
INLINE ByteRow *byte_row(const void *rows, int width, int row) { return (ByteRow *)((char *)rows + row * row_bytes(width)); }

// Hadamard's matrix of order 16, unscaled, after a fixed change of signs: without it a constant row becomes an outlier.
INLINE f32x16 rotate_lanes(f32x16 x, unsigned signs) {
#define FLIP(x, mask) ((f32x16)((i32x16)(x) ^ (((mask) != 0) & INT32_MIN)))
#define BUTTERFLY(n) x = multiply_add(x, FLIP(splat(1), LANE_INDEX & n), SWAP_LANES(x, n))
  x = FLIP(x, (int)signs >> LANE_INDEX & 1);
  BUTTERFLY(1), BUTTERFLY(2), BUTTERFLY(4), BUTTERFLY(8);
  return x;
}

// Rotates each ROTATION values of a row that zeros fill up. It multiplies a product of two such rows by ROTATION.
INLINE void rotate_row(const float *x, int width, f32x16 *y) {
  for (int i = 0; i < width; i += ROTATION, y += ROTATION / LANES) {
    const unsigned signs[] = {0x1b87, 0x6a3d, 0xc9e2, 0x5d14};
    f32x16 v[4];
    UNROLL for (int j = 0; j < 4; j++) v[j] = rotate_lanes(load(x + i + j * LANES, width - i - j * LANES), signs[j]);
    f32x16 a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
    y[0] = a + c, y[1] = b + d, y[2] = a - c, y[3] = b - d;
  }
}

// Rounds `count` vectors. With `in_pairs`, as magnitudes() says.
INLINE void round_row(const f32x16 *x, int count, bool in_pairs, ByteRow *row) {
  f32x16 peaks = {0}, sum = {0};
  for (int i = 0; i < count; i++) peaks = maximum(magnitudes(x[i], in_pairs), peaks);
  float peak = lane_max(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  for (int i = 0; i < count; i++) {
    f32x16 q = nearest(x[i] * inverse);
    ((i8x16 *)row->values)[i] = CONVERT(CONVERT(q, i32x16), i8x16), sum += q;
  }
  row->scale = peak / 127, row->offset = -BYTE_ZERO * (int)lane_sum(sum);
}

// sums[r * panels + p] += row r of x times panel p, over `quads` quads. `flip` is XORed onto the panels. As it goes, it
// fetches as many lines from `ahead` into the L2 cache.
//
// In AMX's tiles the shape is always 32 rows by 2 panels, and `quads` is a multiple of 16. Calls stand between
// begin_products() and end_products().
#if defined __AMX_INT8__
enum { QUAD_STEP = 16 };

INLINE void begin_products(void) {
  _Alignas(64) static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&shapes);
}

INLINE void end_products(void) { _tile_release(); }

INLINE void byte_product(int rows, int panels, const int8_t *x, size_t stride, const i32x16 *const *w, int quads,
                         uint32_t flip, const char *ahead, i32x16 *sums) {
  __asm__ volatile("" ::: "memory");  // not every compiler knows that a tile's load reads memory
  _tile_loadd(0, sums, 128);
  _tile_loadd(1, sums + 1, 128);
  _tile_loadd(2, sums + 32, 128);
  _tile_loadd(3, sums + 33, 128);
  for (int i = 0; i < quads; i += QUAD_STEP) {
    _tile_loadd(4, x + 4 * i, stride);
    _tile_loadd(6, w[0] + i, 64);
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, w[1] + i, 64);
    _tile_dpbsud(1, 4, 7);
    _tile_loadd(5, x + 16 * stride + 4 * i, stride);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
    if (ahead) UNROLL for (int j = 0; j < QUAD_STEP; j++) __builtin_prefetch(ahead + 64 * (i + j), 0, 2);
  }
  _tile_stored(0, sums, 128);
  _tile_stored(1, sums + 1, 128);
  _tile_stored(2, sums + 32, 128);
  _tile_stored(3, sums + 33, 128);
  __asm__ volatile("" ::: "memory");
}

#else
enum { QUAD_STEP = 4 };

INLINE void begin_products(void) {}
INLINE void end_products(void) {}

INLINE void byte_product(int rows, int panels, const int8_t *x, size_t stride, const i32x16 *const *w, int quads,
                         uint32_t flip, const char *ahead, i32x16 *sums) {
  _Pragma("GCC unroll 1") for (int i = 0; i < quads; i++) {
    if (ahead) __builtin_prefetch(ahead + 64 * i, 0, 2);
    i32x16 column[4];
    UNROLL for (int p = 0; p < panels; p++) column[p] = (i32x16)((u32x16)w[p][i] ^ flip);
    UNROLL for (int r = 0; r < rows; r++) {
      int32_t quad;
      memcpy(&quad, x + r * stride + 4 * i, 4);
      UNROLL for (int p = 0; p < panels; p++) sums[r * panels + p] = wide_dot(sums[r * panels + p], column[p], quad);
    }
  }
}
#endif
