/* The things that bound a step, with nothing else around them. Each returns its work done. */
#include "../../despina/kernels/src/simd.h"

enum { SUMS = 12, PREFETCH_BYTES = 4096 };

static volatile Ints kept;

INLINE int64_t multiply(int64_t repeats, int size) {
    Ints sums[SUMS], bytes[2] = {lane_numbers(), ~lane_numbers()};
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = splat_int(i);
    for (int64_t left = repeats; left > 0; left--)
        UNROLLED for (int i = 0; i < SUMS; i++) {
            bytes[0] = pinned(bytes[0]); /* Or the compiler would multiply only once. */
            sums[i] = size == 1 ? dot_bytes(sums[i], bytes[0], bytes[1], false)
                                : dot_shorts(sums[i], bytes[0], bytes[1]);
        }
    UNROLLED for (int i = 0; i < SUMS; i++) kept = sums[i];
    return repeats * SUMS * sizeof(Ints) / size;
}

EXPORT int64_t THIS_BUILD(multiply_bytes)(int64_t repeats) { return multiply(repeats, 1); }
EXPORT int64_t THIS_BUILD(multiply_shorts)(int64_t repeats) { return multiply(repeats, 2); }

EXPORT int64_t THIS_BUILD(read_bytes)(const char *bytes, int64_t count) {
    Ints sum = {0};
    for (int64_t i = 0; i < count; i += CACHE_LINE) {
        __builtin_prefetch(bytes + i + PREFETCH_BYTES);
        sum += AT(Ints, bytes + i);
    }
    kept = sum;
    return count;
}
