/* How each pool dtype holds a head. Every dtype but float32 is scaled by token, so that a decoded
 * value never exceeds KV_LIMIT and can go straight into an int16 product. */
#pragma once

#include "attention.h"
#include "simd.h"

#define KV_LIMIT 16384.0f

typedef struct {
    float largest; /* the stored value that a token's largest magnitude becomes */
    float gain;    /* brings what `decode` gives to the range of KV_LIMIT */
    float decoded; /* what `largest` has become after both */
} KvFormat;

static const KvFormat KV_FORMATS[] = {
    [KV_FLOAT32] = {1, 1, 1},
    [KV_FLOAT16] = {KV_LIMIT, 1, KV_LIMIT},
    [KV_INT8] = {127, 128, 127 * 128},
    [KV_FP8_E4M3] = {448, 256 * 32, 448 * 32},
    [KV_FP8_E5M2] = {14336, 1, 14336},
};

/* Rounds to the nearest value of a narrower float, ties to even. x must be within its range. */
INLINE Words narrow_float(Floats x, int exponent_bits, int mantissa_bits) {
    uint32_t dropped = 23 - mantissa_bits, rebias = 127 - ((1u << (exponent_bits - 1)) - 1);
    Words bits = (Words)absolute(x);
    Words nudge = (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    Words normal = (bits - (rebias << 23) + nudge) >> dropped;
    /* Next to this number, the spacing of floats is that of the narrow type's subnormals. */
    Words anchor = (Words)splat_int((rebias + 1 + dropped) << 23);
    Words subnormal = (Words)((Floats)bits + (Floats)anchor) - anchor;
    Words magnitude = (Words)choose(bits < (rebias + 1) << 23, (Floats)subnormal, (Floats)normal);
    return magnitude | (Words)x >> 31 << (exponent_bits + mantissa_bits);
}

/* The stored bits of x, in the low end of each lane. */
INLINE Words encode(Floats x, int dtype) {
    switch (dtype) {
    case KV_FLOAT32: return (Words)x;
    case KV_FLOAT16: return narrow_float(x, 5, 10);
    case KV_INT8: return round_low(x, 1);
    case KV_FP8_E4M3: return narrow_float(x, 4, 3);
    default: return narrow_float(x, 5, 2);
    }
}

/* Both 8-bit floats are read by moving their bits into a float16's places. */
INLINE Floats decode(const char *stored, int dtype) {
    switch (dtype) {
    case KV_FLOAT32: return AT(Floats, stored);
    case KV_FLOAT16: return from_halves(AT(Shorts, stored));
    case KV_INT8: return from_shorts(widen_bytes(stored));
    case KV_FP8_E4M3: return from_halves(widen_bytes(stored) * 128 & ~0x4000);
    default: return from_halves(widen_bytes(stored) * 256);
    }
}

/* One row of lanes for a product: a stored row as floats, or it and the next as int16 pairs. */
INLINE Ints decode_lanes(const char *stored, int64_t row_bytes, bool integer, int dtype) {
    float gain = KV_FORMATS[dtype].gain;
    if (!integer) return (Ints)(decode(stored, dtype) * gain);
    Words even = round_low(decode(stored, dtype), gain);
    Words odd = round_low(decode(stored + row_bytes, dtype), gain);
    return (Ints)((even & 0xffff) | odd << 16);
}

/* Stores a head's `dims` values `stride` elements apart, and returns its scale. */
INLINE float store_head(char *stored, int64_t stride, const float *head, int64_t dims, int dtype) {
    int64_t size = element_bytes(dtype);
    float largest = dtype == KV_FLOAT32 ? 1 : MAX(largest_magnitude(head, dims), 1e-20f);
    float factor = KV_FORMATS[dtype].largest / largest;
    for (int64_t d = 0; d < dims; d += LANES) {
        uint32_t bits[LANES];
        AT(Words, bits) = encode(AT(Floats, head + d) * factor, dtype);
        for (int i = 0; i < LANES; i++) memcpy(stored + (d + i) * stride * size, &bits[i], size);
    }
    return largest / KV_FORMATS[dtype].decoded;
}

/* Runs the statement with `dtype` as a constant, so that each dtype gets its own inner loops. */
#define WITH_KV_DTYPE(value, statement)                                   \
    switch (value) {                                                      \
    case KV_FLOAT32: { enum { dtype = KV_FLOAT32 }; statement; } break;   \
    case KV_FLOAT16: { enum { dtype = KV_FLOAT16 }; statement; } break;   \
    case KV_INT8: { enum { dtype = KV_INT8 }; statement; } break;         \
    case KV_FP8_E4M3: { enum { dtype = KV_FP8_E4M3 }; statement; } break; \
    default: { enum { dtype = KV_FP8_E5M2 }; statement; } break;          \
    }
