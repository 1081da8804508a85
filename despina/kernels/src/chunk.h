/* A chunk's keys and values as the right-hand side of a product. Many query rows share one
 * unpacked copy; a few read the pool directly. Both add the same terms in the same order. */
#pragma once

#include "kv_codec.h"
#include "lane_product.h"

enum { CHUNK_PAGES = CHUNK / PAGE, PREFETCH_HALVES = 4 };

/* The padding keeps a column of unpacked keys from falling into a few cache sets. */
enum { KEY_STRIDE = CHUNK + 16 };

typedef struct {
    int64_t start, count, num_pages, key_dims, value_dims, dtype;
    /* In reading order: each page's keys, each page's values, and the next chunk's pages. */
    const char *halves[3 * CHUNK_PAGES];
    const float *scales[CHUNK_PAGES];
} Chunk;

/* Where a chunk is: [start, end) of the context of a token, which is the first to read it. */
typedef struct {
    int64_t token, kv_head, start, end;
} Place;

/* A chunk may begin before the window, where the blocks have been freed. Zeros stand in there. */
static const char *page_to_read(const AttentionJob *job, Place place, int64_t page) {
    static _Alignas(CACHE_LINE) float zeros[2 * PAGE * (MAX_HEAD_SIZE + 1)];
    int64_t position = MIN(place.start + page * PAGE, place.end - 1);
    if (position / PAGE < first_visible(job, job->positions[place.token]) / PAGE)
        return (const char *)zeros;
    return find_page(job, job->block_table_of_token[place.token], place.kv_head, position);
}

static void find_chunk(Chunk *chunk, const AttentionJob *job, Place place, Place next) {
    int64_t count = place.end - place.start, pages = CEIL_DIV(count, PAGE);
    *chunk = (Chunk){place.start, count, pages, job->key_dims, job->value_dims,
                     job->config.kv_dtype, {0}, {0}};
    for (int64_t i = 0; i < pages; i++) {
        const char *page = page_to_read(job, place, i);
        chunk->halves[i] = page;
        chunk->halves[pages + i] = page + PAGE * job->key_dims * element_bytes(chunk->dtype);
        chunk->scales[i] = page_scales(job, page);
        __builtin_prefetch(chunk->scales[i]);
        __builtin_prefetch(chunk->scales[i] + PAGE);
    }
    for (int64_t i = 0; i < CHUNK_PAGES; i++)
        chunk->halves[2 * pages + i] = page_to_read(job, next, i);
}

/* Asks memory for some of the next chunk: the share of `count` rows, from `first`, in `total`. */
INLINE void prefetch_next(const AttentionJob *job, const Chunk *chunk, int32_t first, int32_t count,
                          int32_t total) {
    int32_t end = MIN(first + count, total) * CHUNK_PAGES / total;
    for (int32_t i = first * CHUNK_PAGES / total; i < end; i++)
        for (int64_t at = 0; at < job->page_bytes; at += CACHE_LINE)
            __builtin_prefetch(chunk->halves[2 * chunk->num_pages + i] + at, 0, 2);
}

INLINE Floats key_scales(const Chunk *chunk, uint32_t slot) {
    return AT(Floats, chunk->scales[slot / PAGE] + slot % PAGE);
}

INLINE Floats value_scales(const Chunk *chunk, uint32_t slot) {
    return AT(Floats, chunk->scales[slot / PAGE] + PAGE + slot % PAGE);
}

/* Half a page, stored[depth][columns], and another to ask memory for while it is read. */
typedef struct {
    const char *stored, *later;
    int64_t depth, columns;
} Half;

INLINE Half key_half(const Chunk *chunk, int64_t page) {
    const char *const *half = chunk->halves + page;
    return (Half){*half, half[PREFETCH_HALVES], chunk->key_dims, PAGE};
}

INLINE Half value_half(const Chunk *chunk, int64_t page) {
    const char *const *half = chunk->halves + chunk->num_pages + page;
    int64_t count = MIN(PAGE, chunk->count - page * PAGE);
    return (Half){*half, half[PREFETCH_HALVES], count, chunk->value_dims};
}

/* With `rows` 0, unpacks the half into `out`. Otherwise adds a[rows] . half to out[rows]. */
INLINE void read_half(Half half, const Lane *a, int64_t a_stride, Lane *out, int64_t out_stride,
                      int rows, bool integer, int dtype) {
    int64_t size = element_bytes(dtype), row_bytes = half.columns * size, per_lane = integer + 1;
    ROLLED for (int64_t column = 0; column < half.columns; column += LANES) {
        Ints sums[PRODUCT_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = AT(Ints, out + r * out_stride + column);
        const char *stored = half.stored + column * size;
        _Pragma("GCC unroll 2")
        for (int64_t d = 0; d * per_lane < half.depth; d++, stored += per_lane * row_bytes) {
            prefetch_stream(half.later);
            half.later += per_lane * LANES * size;
            Ints right = decode_lanes(stored, row_bytes, integer, dtype);
            if (!rows) AT(Ints, out + d * out_stride + column) = right;
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r] = add_product(sums[r], splat_int(a[r * a_stride + d]), right, integer);
        }
        UNROLLED for (int r = 0; r < rows; r++) AT(Ints, out + r * out_stride + column) = sums[r];
    }
}

/* Rows are rounded up to the next case; the buffers have room, and the extra sums are ignored. */
INLINE void read_half_as(Half half, const Lane *a, int64_t a_stride, Lane *out, int64_t out_stride,
                         int64_t rows, bool integer, int dtype) {
    switch (rows) {
    case 1: read_half(half, a, a_stride, out, out_stride, 1, integer, dtype); break;
    case 2:
    case 3: read_half(half, a, a_stride, out, out_stride, 3, integer, dtype); break;
    default: read_half(half, a, a_stride, out, out_stride, PRODUCT_ROWS, integer, dtype);
    }
}

INLINE void unpack_as(const Chunk *chunk, Lane *keys, Lane *values, bool integer, int dtype) {
    int64_t dims = chunk->value_dims, page_lanes = PAGE / (integer + 1) * dims;
    ROLLED for (int64_t i = 0; i < chunk->num_pages; i++)
        read_half(key_half(chunk, i), NULL, 0, keys + i * PAGE, KEY_STRIDE, 0, integer, dtype);
    ROLLED for (int64_t i = 0; i < chunk->num_pages; i++)
        read_half(value_half(chunk, i), NULL, 0, values + i * page_lanes, dims, 0, integer, dtype);
}

/* Turns a square of lanes about its diagonal. With integers, the square is of their halves. */
INLINE void transpose_square(const Lane *from, int64_t from_stride, Lane *to, bool integer) {
    int per_lane = integer + 1, count = LANES / per_lane;
    Floats rows[LANES];
    UNROLLED for (int r = 0; r < count; r++) rows[r] = AT(Floats, from + r * from_stride);
    UNROLLED for (int bit = 1; bit < count; bit *= 2)
        UNROLLED for (int r = 0; r < count; r++) {
            if (r & bit) continue;
            Ints crosses = (lane_numbers() & bit * per_lane) != 0;
            Floats upper = rows[r], lower = rows[r + bit];
            rows[r] = choose(crosses, swap_lanes(lower, bit * per_lane), upper);
            rows[r + bit] = choose(crosses, lower, swap_lanes(upper, bit * per_lane));
        }
    UNROLLED for (int r = 0; r < count; r++) {
        Words own = (Words)rows[r], other = (Words)swap_lanes(rows[r], 1);
        Floats odd = (Floats)((own & 0xffff0000) | other >> 16);
        Floats even = (Floats)((own & 0xffff) | other << 16);
        AT(Floats, to + r * KEY_STRIDE) =
            integer ? choose((lane_numbers() & 1) != 0, odd, even) : rows[r];
    }
}

/* Lays unpacked values out as keys are. */
INLINE void values_as_keys(const Chunk *chunk, const Lane *values, Lane *keys, bool integer) {
    int64_t dims = chunk->value_dims, per_lane = integer + 1;
    ROLLED for (int64_t d = 0; d < dims; d += LANES)
        ROLLED for (int64_t slot = 0; slot < chunk->count; slot += LANES)
            transpose_square(values + slot / per_lane * dims + d, dims,
                             keys + d / per_lane * KEY_STRIDE + slot, integer);
}

/* scores[rows][CHUNK] = queries[rows][dims] . keys */
INLINE void score_as(const Chunk *chunk, const Lane *queries, Lane *scores, int64_t rows,
                     bool integer, int dtype) {
    memset(scores, 0, rows * CHUNK * sizeof(Lane));
    ROLLED for (int64_t i = 0; i < chunk->num_pages; i++)
        read_half_as(key_half(chunk, i), queries, chunk->key_dims, scores + i * PAGE, CHUNK, rows,
                     integer, dtype);
}

/* mixed[rows][dims] = weights[rows][CHUNK] . values */
INLINE void mix_as(const Chunk *chunk, const Lane *weights, Lane *mixed, int64_t rows, bool integer,
                   int dtype) {
    memset(mixed, 0, rows * chunk->value_dims * sizeof(Lane));
    ROLLED for (int64_t i = 0; i < chunk->num_pages; i++)
        read_half_as(value_half(chunk, i), weights + i * PAGE / (integer + 1), CHUNK, mixed,
                     chunk->value_dims, rows, integer, dtype);
}

/* A float32 pool is never read as integers, so that case is not compiled. */
#define WITH_KV_FORMAT(function, ...)                                                          \
    if (integer)                                                                               \
        WITH_KV_DTYPE(chunk->dtype,                                                            \
                      if ((int)dtype != KV_FLOAT32) function(chunk, __VA_ARGS__, true, dtype)) \
    else                                                                                       \
        WITH_KV_DTYPE(chunk->dtype, function(chunk, __VA_ARGS__, false, dtype))

OUTLINE void unpack_chunk(const Chunk *chunk, Lane *keys, Lane *values, bool integer) {
    WITH_KV_FORMAT(unpack_as, keys, values)
}

OUTLINE void score_chunk(const Chunk *chunk, const Lane *queries, Lane *scores, int64_t rows,
                         bool integer) {
    WITH_KV_FORMAT(score_as, queries, scores, rows)
}

OUTLINE void mix_chunk(const Chunk *chunk, const Lane *weights, Lane *mixed, int64_t rows,
                       bool integer) {
    WITH_KV_FORMAT(mix_as, weights, mixed, rows)
}
