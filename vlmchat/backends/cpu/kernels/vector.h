// Vector primitives. Only this file knows an instruction set: the kernels are written once, over these.
//
// A vector has 16 lanes on every processor. Where registers are narrower, the compiler uses two or four for it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define VECTOR(type, name) typedef type name __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
#define CONVERT __builtin_convertvector

enum { LANES = 16 };
VECTOR(float, f32x16);
VECTOR(_Float16, f16x16);
VECTOR(int32_t, i32x16);
VECTOR(uint32_t, u32x16);
VECTOR(uint16_t, u16x16);
VECTOR(int8_t, i8x16);
typedef int16_t i16x32 __attribute__((vector_size(64)));

// TILE_ROWS: the activation rows that share one unpacking of the weights. REGISTERS: the float vectors that a tile
// may hold in registers.
#if defined __AVX512BW__
#include <immintrin.h>
typedef __m512i native;
#define X86(name) _mm512_##name
enum { TILE_ROWS = 8, REGISTERS = 28 };
#elif defined __AVX2__
#include <immintrin.h>
typedef __m256i native;
#define X86(name) _mm256_##name
enum { TILE_ROWS = 4, REGISTERS = 7 };
#elif defined __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
typedef int32x4_t native;
enum { TILE_ROWS = 4, REGISTERS = 7 };
#else
enum { TILE_ROWS = 2, REGISTERS = 4 };
#endif

// ---- Byte products ----
//
// dot(sum, w, x) adds to each lane the products of its four bytes of w with the four signed bytes of x. The bytes of w
// are unsigned with UNSIGNED_DOT, and signed without. With NARROW_DOT, a lane is two 16-bit sums of two products each,
// which widen() must add before they overflow.

// With 16 registers, the compiler's own order of the sums spills most of them.
#if defined __AVX2__ && !defined __AVX512BW__
#define KEEP_ORDER(x) __asm__ volatile("" : "+x"(x))
#else
#define KEEP_ORDER(x)
#endif

#define EACH_REGISTER(expression)                                                           \
  union { i32x16 whole; native part[sizeof(i32x16) / sizeof(native)]; } s_ = {sum}, w_ = {w}; \
  UNROLL for (size_t i = 0; i < sizeof(i32x16) / sizeof(native); i++) {                     \
    native S = s_.part[i], W = w_.part[i];                                                  \
    S = (expression);                                                                       \
    KEEP_ORDER(S);                                                                          \
    s_.part[i] = S;                                                                         \
  }                                                                                         \
  return s_.whole

#if defined __AVX512VNNI__ || defined __AVXVNNI__
enum { NARROW_DOT = false, UNSIGNED_DOT = true };
INLINE i32x16 dot(i32x16 sum, i32x16 w, int32_t x) { EACH_REGISTER(X86(dpbusd_epi32)(S, W, X86(set1_epi32)(x))); }
INLINE i32x16 widen(i32x16 sum) { return sum; }

#elif defined X86
enum { NARROW_DOT = true, UNSIGNED_DOT = true };
INLINE i32x16 dot(i32x16 sum, i32x16 w, int32_t x) {
  EACH_REGISTER(X86(add_epi16)(S, X86(maddubs_epi16)(W, X86(set1_epi32)(x))));
}
INLINE i32x16 widen(i32x16 sum) {
  i32x16 w = (i32x16){0} + 0x00010001;
  EACH_REGISTER(X86(madd_epi16)(S, W));
}

#elif defined __ARM_FEATURE_DOTPROD
enum { NARROW_DOT = false, UNSIGNED_DOT = false };
INLINE i32x16 dot(i32x16 sum, i32x16 w, int32_t x) {
  EACH_REGISTER(vdotq_s32(S, vreinterpretq_s8_s32(W), vreinterpretq_s8_s32(vdupq_n_s32(x))));
}
INLINE i32x16 widen(i32x16 sum) { return sum; }

#else
enum { NARROW_DOT = true, UNSIGNED_DOT = false };
INLINE i32x16 dot(i32x16 sum, i32x16 w, int32_t x) {
  i16x32 a = (i16x32)w, b = (i16x32)((i32x16){0} + x);
  return (i32x16)((i16x32)sum + (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
}
INLINE i32x16 widen(i32x16 sum) { return (sum << 16 >> 16) + (sum >> 16); }
#endif

// Whether two products of unsigned bytes meet in 16 bits.
enum { PAIRED_DOT = NARROW_DOT && UNSIGNED_DOT };

INLINE i32x16 wide_dot(i32x16 sum, i32x16 w, int32_t x) {
  if (NARROW_DOT) return sum + widen(dot((i32x16){0}, w, x));
  return dot(sum, w, x);
}

// ---- Floats ----
//
// The compiler fuses and reorders nothing (-ffp-contract=off), so a value has the same bits on every path to it.

INLINE f32x16 splat(float x) { return x - (f32x16){0}; }

INLINE f32x16 multiply_add(f32x16 a, f32x16 b, f32x16 c) {
#if __has_builtin(__builtin_elementwise_fma) && (defined __FMA__ || defined __aarch64__)
  return __builtin_elementwise_fma(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE f32x16 where(i32x16 mask, f32x16 a, f32x16 b) { return (f32x16)((mask & (i32x16)a) | (~mask & (i32x16)b)); }
INLINE f32x16 maximum(f32x16 a, f32x16 b) { return where(a > b, a, b); }
INLINE f32x16 minimum(f32x16 a, f32x16 b) { return where(a < b, a, b); }
INLINE f32x16 absolute(f32x16 x) { return (f32x16)((i32x16)x & INT32_MAX); }
INLINE f32x16 nearest(f32x16 x) { return x + 0x1.8p23f - 0x1.8p23f; }  // for |x| < 2^22
INLINE u32x16 rounded_bits(f32x16 x) { return (u32x16)(x + 0x1.8p23f); }  // the low 22 are those of nearest(x)
INLINE f32x16 plus(f32x16 a, f32x16 b) { return a + b; }

static const i32x16 LANE_INDEX = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#define SWAP_LANES(x, n) \
  __builtin_shufflevector(x, x, 0 ^ n, 1 ^ n, 2 ^ n, 3 ^ n, 4 ^ n, 5 ^ n, 6 ^ n, 7 ^ n, 8 ^ n, 9 ^ n, 10 ^ n, 11 ^ n, \
                          12 ^ n, 13 ^ n, 14 ^ n, 15 ^ n)
#define REDUCE(f, x) \
  (x = f(x, SWAP_LANES(x, 8)), x = f(x, SWAP_LANES(x, 4)), x = f(x, SWAP_LANES(x, 2)), f(x, SWAP_LANES(x, 1))[0])
INLINE float lane_sum(f32x16 x) { return REDUCE(plus, x); }
INLINE float lane_max(f32x16 x) { return REDUCE(maximum, x); }

// What a scale must bring within 127. `in_pairs` includes the sum of two neighbours, as 255 * 128 just fits in the 16
// bits of a PAIRED_DOT. It coarsens the values a little, and saves a quarter of a product's work.
INLINE f32x16 magnitudes(f32x16 x, bool in_pairs) {
  return in_pairs ? maximum(absolute(x), absolute(x + SWAP_LANES(x, 1))) : absolute(x);
}

// The first `count` floats, and zeros for the lanes beyond them.
INLINE f32x16 load(const float *from, int count) {
  if (__builtin_expect(count >= LANES, true)) return *(const f32x16 *)from;
  f32x16 x = {0};
  if (count > 0) memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE void store(float *to, f32x16 x, int count) {
  if (__builtin_expect(count >= LANES, true)) {
    *(f32x16 *)to = x;
  } else {
    f32x16 copy = x;
    memcpy(to, &copy, count * sizeof(float));
  }
}

// e^x to two units in the last place. It is exactly 0 below -60, so that no product with it is a slow denormal.
INLINE f32x16 exponential(f32x16 x) {
  f32x16 held = minimum(splat(80), maximum(splat(-60), x)), n = nearest(held * 1.44269504f);
  f32x16 r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), held));  // held - n ln 2
  const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  f32x16 y = splat(1 / 5040.f);
  UNROLL for (int i = 0; i < 7; i++) y = multiply_add(y, r, splat(taylor[i]));
  return where(x < -60, splat(0), y * (f32x16)((CONVERT(n, i32x16) + 127) << 23));
}

INLINE f32x16 sigmoid(f32x16 x) { return 1 / (1 + exponential(-x)); }
