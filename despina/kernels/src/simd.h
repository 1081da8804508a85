/* Vectors of the build's native width. All that differs between instruction sets is in this file.
 *
 * The compiler may not fuse or reorder float arithmetic (-ffp-contract=off, no fast-math), so an
 * expression gives the same bits wherever it is inlined. Batch invariance rests on that. */
#pragma once

#include <math.h>
#include <string.h>

#include "operator.h"

/* For the build `name`, compiler.py defines BUILD as that, and BUILD_name. */
#define JOIN(name, build) name##_##build
#define WITH_BUILD(name, build) JOIN(name, build)
#define THIS_BUILD(name) WITH_BUILD(name, BUILD)

#if defined(BUILD_vnni) || defined(BUILD_vnni_amd) || defined(BUILD_avx512)
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(BUILD_avx_vnni) || defined(BUILD_avx2)
#define LANES 8
#define X86(name) _mm256_##name
#else
#define LANES 4
#endif

/* The prefix with which the assembler takes VNNI's instructions at this width. */
#if defined(BUILD_vnni) || defined(BUILD_vnni_amd)
#define VNNI ""
#elif defined(BUILD_avx_vnni)
#define VNNI "%{vex%} "
#endif

/* How `dot_bytes` falls short of its description. */
#if defined(X86) && !defined(VNNI)
enum { SUMS_PAIRS = true, SIGNED_BYTES = false };
#elif defined(BUILD_sdot) || defined(BUILD_smmla)
enum { SUMS_PAIRS = false, SIGNED_BYTES = true };
#else
enum { SUMS_PAIRS = false, SIGNED_BYTES = false };
#endif

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Copies of a loop that is not the innermost only slow the build down. */
#define ROLLED _Pragma("GCC unroll 1")

#define VECTOR(type, count) __attribute__((vector_size(sizeof(type) * (count))))
typedef float Floats VECTOR(float, LANES);
typedef int32_t Ints VECTOR(int32_t, LANES);
typedef uint32_t Words VECTOR(uint32_t, LANES);
typedef int16_t Shorts VECTOR(int16_t, LANES);
typedef int8_t Bytes VECTOR(int8_t, LANES);
typedef long long Native VECTOR(long long, LANES / 2);
typedef int32_t Lane __attribute__((may_alias));

/* The value at any address: it needs no alignment, and may alias anything. */
#define AT(Type, pointer) \
    (((struct __attribute__((packed, may_alias)) { Type value; } *)(pointer))->value)
#define CONVERT(vector, Type) __builtin_convertvector(vector, Type)

/* Keeps x in a register. GCC otherwise repeats a load at each use, and regroups a chain of integer
 * sums until they spill. */
INLINE Ints pinned(Ints x) {
#ifdef X86
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE Ints load_once(const void *address) { return pinned(AT(Ints, address)); }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Ints splat_int(int32_t x) { return x + (Ints){0}; }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return AT(Ints, numbers);
}

/* a * b + c */
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE Floats larger(Floats a, Floats b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE float sum_lanes(Floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        UNROLLED for (int i = 0; i < step; i++) x[i] += x[i + step];
    return x[0];
#endif
}

INLINE float max_lanes(Floats x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        UNROLLED for (int i = 0; i < step; i++) x[i] = MAX(x[i], x[i + step]);
    return x[0];
#endif
}

/* For the end of a row: only `count` lanes touch memory, and the others load as zeros. */
INLINE Floats load_some(const float *values, int64_t count) {
    if (count >= LANES) return AT(Floats, values);
    float padded[LANES] = {0};
    memcpy(padded, values, count * sizeof(float));
    return AT(Floats, padded);
}

INLINE void store_some(float *values, Floats x, int64_t count) {
    if (count >= LANES) {
        AT(Floats, values) = x;
    } else {
        Floats spilled = x;
        memcpy(values, &spilled, count * sizeof(float));
    }
}

/* For a long stream from memory. Most cores keep more misses in flight if they fetch to L2, but a
 * Zen core does not, and then waits for L2 as well. */
INLINE void prefetch_stream(const void *line) {
#ifdef BUILD_vnni_amd
    __builtin_prefetch(line, 0, 3);
#else
    __builtin_prefetch(line, 0, 2);
#endif
}

INLINE void prefetch_floats(const float *values, int count) {
    UNROLLED for (int i = 0; i < count; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch(values + i, 0, 2);
}

/* For values that are not needed soon: an ordinary store would first read its cache line. Other
 * threads may see them only after `finish_stores`. */
INLINE void store_past_cache(float *target, Floats x) {
#ifdef X86
    if ((uintptr_t)target % sizeof x == 0) return X86(stream_ps)(target, x);
#endif
    AT(Floats, target) = x;
}

INLINE void finish_stores(void) {
#ifdef X86
    _mm_sfence();
#endif
}

/* Takes a whole number of vectors. */
INLINE float largest_magnitude(const float *values, int64_t count) {
    Floats largest = {0};
    for (int64_t i = 0; i < count; i += LANES)
        largest = larger(largest, absolute(AT(Floats, values + i)));
    return max_lanes(largest);
}

INLINE float sum_of_squares(const float *values, int64_t count) {
    Floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load_some(values + i, count - i);
        sums = fused(x, x, sums);
    }
    return sum_lanes(sums);
}

/* Lane i takes the value of lane i ^ distance. */
INLINE Floats swap_lanes(Floats x, int distance) {
#if LANES == 16
    return _mm512_permutexvar_ps((Native)(lane_numbers() ^ distance), x);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(x, (Native)(lane_numbers() ^ distance));
#else
    return (Floats){x[0 ^ distance], x[1 ^ distance], x[2 ^ distance], x[3 ^ distance]};
#endif
}

/* Adding this to a float under 2^22 leaves the nearest integer in the low bits of the sum. */
#define ROUNDER 12582912.0f

/* The low 16 bits of each lane are x * factor, rounded. */
INLINE Words round_low(Floats x, float factor) {
    return (Words)fused(x, splat(factor), splat(ROUNDER));
}

/* 2^x for x up to 127, from a series for 2^f with |f| <= 1/2. It is 0 at minus infinity. */
INLINE Floats power_by_series(Floats x, const float *terms, int num_terms) {
#if LANES == 16
    Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    x = larger(splat(-127), x);
    Floats rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
#endif
    Floats series = splat(terms[0]);
    UNROLLED for (int i = 1; i < num_terms; i++) series = fused(fraction, series, splat(terms[i]));
#if LANES == 16
    return _mm512_scalef_ps(series, x - fraction);
#else
    return series * (Floats)(((Words)rounded + 127) << 23);
#endif
}

/* Within 3e-7, and exactly 1 at 0. */
INLINE Floats power_of_two(Floats x) {
    static const float terms[] = {1.32647272e-3f, 9.67151265e-3f, 5.55073374e-2f,
                                  2.40222421e-1f, 6.93146978e-1f, 1};
    return power_by_series(x, terms, 6);
}

/* Within 8e-5. */
INLINE Floats rough_power_of_two(Floats x) {
    static const float terms[] = {5.5171669e-2f, 2.4261112e-1f, 6.9326099e-1f, 9.9992807e-1f};
    return power_by_series(x, terms, 4);
}

#define LOG2_E 1.44269504f

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + power_of_two(-larger(splat(-126), x * LOG2_E)));
}

INLINE Floats from_halves(Shorts halves) {
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)halves);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    Words bits = (Words)CONVERT(halves, Ints) << 13 & 0x8fffe000;
    return (Floats)bits * 0x1p112f;
#endif
}

INLINE Shorts widen_bytes(const void *bytes) {
#if LANES == 16
    return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes));
#elif LANES == 8
    return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(bytes));
#else
    return CONVERT(AT(Bytes, bytes), Shorts);
#endif
}

/* Each lane's lowest byte. Asked to convert, GCC would move them one at a time. */
INLINE Bytes low_bytes(Words x) {
#if LANES == 16
    return (Bytes)_mm512_cvtepi32_epi8((Native)x);
#elif LANES == 8
    Ints halves = (Ints)_mm256_shuffle_epi8((Native)x, (Native)splat_int(0x0c080400));
    return (Bytes)((uint32_t)halves[0] | (uint64_t)halves[4] << 32);
#else
    return CONVERT(x, Bytes);
#endif
}

INLINE Floats from_shorts(Shorts shorts) {
#if LANES == 16
    return CONVERT((Ints)_mm512_cvtepi16_epi32((__m256i)shorts), Floats);
#elif LANES == 8
    return CONVERT((Ints)_mm256_cvtepi16_epi32((__m128i)shorts), Floats);
#else
    return CONVERT(CONVERT(shorts, Ints), Floats);
#endif
}

/* Adds to each lane of `sum` the dot product of the two int16 values in that lane of a and b. */
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
#if defined(VNNI)
    /* With the intrinsic, GCC copies the sum to another register and back on every use. */
    __asm__(VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(X86)
    return pinned(sum + (Ints)X86(madd_epi16)((Native)a, (Native)b));
#elif defined(__aarch64__)
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    return sum + (Ints)_mm_madd_epi16((Native)a, (Native)b);
#endif
}

/* Each lane's two int16 values, added. */
INLINE Ints join_halves(Ints x) {
#ifdef X86
    return (Ints)X86(madd_epi16)((Native)x, (Native)splat_int(0x10001));
#else
    return (x >> 16) + ((Ints)((Words)x << 16) >> 16);
#endif
}

/* Each lane's lower int16, twice. */
INLINE Ints in_both_halves(Ints x) {
#ifdef X86
    Ints first_bytes = (lane_numbers() & 3) * 0x04040404;
    return (Ints)X86(shuffle_epi8)((Native)x, (Native)(first_bytes + 0x01000100));
#else
    return (x & 0xffff) | (Ints)((Words)x << 16);
#endif
}

typedef uint8_t AllBytes VECTOR(uint8_t, 4 * LANES);

INLINE Ints add_to_bytes(Ints x, uint8_t value) { return (Ints)((AllBytes)x + value); }

/* Sixteen bytes, as `look_up_bytes` takes them. */
INLINE Ints repeat_table(const void *table) {
#if LANES == 16
    return (Ints)_mm512_broadcast_i32x4(_mm_loadu_si128(table));
#elif LANES == 8
    return (Ints)_mm256_broadcastsi128_si256(_mm_loadu_si128(table));
#else
    return AT(Ints, table);
#endif
}

/* Each byte of `indexes` is under 16. */
#if defined(X86)
INLINE Ints look_up_bytes(Ints table, Ints indexes) {
    return (Ints)X86(shuffle_epi8)((Native)table, (Native)indexes);
}
#elif defined(__aarch64__)
INLINE Ints look_up_bytes(Ints table, Ints indexes) {
    return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes);
}
#else
OUTLINE __attribute__((const, unused)) Ints look_up_bytes(Ints table, Ints indexes) {
    AllBytes found = (AllBytes)indexes;
    for (int i = 0; i < 16; i++) found[i] = ((AllBytes)table)[found[i] & 15];
    return (Ints)found;
}
#endif

/* Like `dot_shorts`, for four unsigned bytes of a and four signed bytes of b.
 *
 * With SUMS_PAIRS, each pair of products passes through an int16, which it must fit. If it
 * `is_narrow`, the sum even stays a pair of int16 values, which wrap, until `join_halves`.
 * With SIGNED_BYTES, those of a are signed too. */
INLINE Ints dot_bytes(Ints sum, Ints a, Ints b, bool is_narrow) {
#if defined(VNNI)
    __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(BUILD_sdot) || defined(BUILD_smmla)
    /* GCC and zig share no flag for this, so the assembler is told. */
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
#elif defined(X86)
    Native pairs = X86(maddubs_epi16)((Native)a, (Native)b);
    return pinned(is_narrow ? (Ints)X86(add_epi16)((Native)sum, pairs)
                            : sum + join_halves((Ints)pairs));
#else
    typedef int16_t Signed VECTOR(int16_t, 2 * LANES);
    typedef uint16_t Unsigned VECTOR(uint16_t, 2 * LANES);
    sum = dot_shorts(sum, a & 0x00ff00ff, (Ints)((Signed)((Unsigned)b << 8) >> 8));
    return dot_shorts(sum, (Ints)((Unsigned)a >> 8), (Ints)((Signed)b >> 8));
#endif
}

#ifdef BUILD_smmla
/* For two rows, `smmla` keeps 2 x 2 squares: lanes (0 1 2 3) and (a b c d) become (0 1 a b) and
 * (2 3 c d). Doing this again undoes it. */
INLINE void swap_squares(Ints *upper, Ints *lower) {
    int64x2_t x = (int64x2_t)*upper, y = (int64x2_t)*lower;
    *upper = (Ints)vzip1q_s64(x, y);
    *lower = (Ints)vzip2q_s64(x, y);
}

/* Four `dot_bytes` in two instructions, on sums that are in squares: each lane's bytes in a and
 * then in `next_a`, times the eight bytes of each of two rows. */
INLINE void dot_squares(Ints *upper, Ints *lower, Ints a, Ints next_a, const int8_t *upper_row,
                        const int8_t *lower_row) {
    int8x16_t rows = vcombine_s8(vld1_s8(upper_row), vld1_s8(lower_row));
#define SMMLA(sum, columns)                                          \
    __asm__(".arch armv8.2-a+i8mm\n smmla %0.4s, %1.16b, %2.16b" \
            : "+w"(sum) : "w"(rows), "w"(columns))
    SMMLA(*upper, vzip1q_s32(a, next_a));
    SMMLA(*lower, vzip2q_s32(a, next_a));
}
#endif
