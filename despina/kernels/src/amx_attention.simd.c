/* Attention's int16 products, on AMX, which multiplies only bytes. Each factor is cut into unsigned
 * low bytes and signed high ones, and four products of those add up to the exact sum. */
#include "builds.h"

#if HAS_AMX
#include "amx.h"
#include "amx_attention.h"
#include "amx_check.h"
#include "attention.h"

/* Two lanes of int16 pairs, half the depth apart, become a lane of low bytes and one of high. */
INLINE void split_bytes(const Lane *first, const Lane *second, void *low, void *high) {
    Words a = AT(Words, first), b = AT(Words, second);
    AT(Words, low) = (a & 0x00ff00ff) | (b << 8 & 0xff00ff00);
    AT(Words, high) = (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00);
}

void THIS_BUILD(split_for_amx)(Lane *b, int64_t stride, int64_t columns, int64_t depth) {
    int64_t half = depth / 2 * stride;
    ROLLED for (Lane *row = b; row < b + half; row += stride)
        ROLLED for (Lane *low = row; low < row + columns; low += LANES)
            split_bytes(low, low + half, low, low + half);
}

typedef struct {
    AmxSums low, middle, high;
} Parts;

INLINE void multiply_parts(Parts *parts, AmxProduct p, const void *left_high,
                           const void *right_high) {
    const void *left_low = p.left;
    amx_multiply(&parts->low, &p, NONE_SIGNED);
    amx_zero();
    p.left = left_high;
    amx_add(&p, LEFT_SIGNED);
    p.left = left_low, p.right = right_high;
    amx_add(&p, RIGHT_SIGNED);
    amx_store(&parts->middle, p.rows);
    p.left = left_high;
    amx_multiply(&parts->high, &p, BOTH_SIGNED);
}

static void join_parts(const Parts *parts, const Product *p, int64_t column) {
    int64_t count = MIN(AMX_BLOCK, p->columns - column), stride = p->out_stride;
    Lane *out = p->out + column;
    ROLLED for (int64_t r = 0, rows = p->rows; r < rows; r++, out += stride)
        UNROLLED for (int c = 0; c < AMX_BLOCK; c += LANES)
            if (c < count)
                AT(Words, out + c) = AT(Words, parts->low.rows[r] + c) +
                                     (AT(Words, parts->middle.rows[r] + c) << 8) +
                                     (AT(Words, parts->high.rows[r] + c) << 16);
}

void THIS_BUILD(multiply_on_amx)(const Product *p) {
    int64_t half = p->depth / 2, stride = ROUND_UP(4 * half, AMX_BYTES);
    _Alignas(CACHE_LINE) uint8_t low[AMX_BLOCK * MAX_HEAD_SIZE], high[AMX_BLOCK * MAX_HEAD_SIZE];
    ROLLED for (int64_t r = 0; r < p->rows; r++)
        ROLLED for (int64_t d = 0; d < half; d += LANES) {
            const Lane *a = p->a + r * p->a_stride + d;
            split_bytes(a, a + half, low + r * stride + 4 * d, high + r * stride + 4 * d);
        }
    AmxProduct bytes = {low, NULL, stride, 4 * p->b_stride, p->rows, 4 * half,
                        amx_configure(4 * half)};
    Parts parts[2]; /* one is joined while the next is multiplied */
    int64_t num_blocks = CEIL_DIV(p->columns, AMX_BLOCK);
    ROLLED for (int64_t i = 0; i <= num_blocks; i++) {
        const Lane *b = bytes.right = p->b + i * AMX_BLOCK;
        if (i < num_blocks) multiply_parts(&parts[i % 2], bytes, high, b + half * p->b_stride);
        if (i) join_parts(&parts[(i - 1) % 2], p, (i - 1) * AMX_BLOCK);
    }
    amx_release();
}

bool THIS_BUILD(check_amx_attention)(void) {
    enum { ROWS = AMX_ROWS + 3, COLUMNS = 3 * PAGE, SIZE = CHUNK / 2 };
    static Lane a[ROWS + 1][SIZE], b[SIZE][SIZE], expected[ROWS][SIZE], found[ROWS][SIZE];
    for (int64_t depth = PAGE / 2; depth <= SIZE; depth *= 2) {
        fill_with_noise(a, sizeof a, 1);
        fill_with_noise(b, sizeof b, 2);
        for (int r = 0; r < ROWS; r++)
            multiply(&(Product){a[r], *b, expected[r], SIZE, SIZE, SIZE, 1, COLUMNS, depth}, true);
        THIS_BUILD(split_for_amx)(*b, SIZE, COLUMNS, depth);
        Product product = {*a, *b, *found, SIZE, SIZE, SIZE, ROWS, COLUMNS, depth};
        THIS_BUILD(multiply_on_amx)(&product);
        if (memcmp(found, expected, sizeof found)) return false;
    }
    return true;
}
#endif
