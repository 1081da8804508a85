/* A tile of queries walks its keys chunk by chunk, and merges each chunk's softmax into its own. */
#include "encoder_attention.h"

#include "lane_product.h"

enum { QUERIES, KEYS, VALUES };
enum { TILE_QUERIES = PRODUCT_VECTORS * LANES };

/* Lower than any score, and finite, so that the difference of two of them is zero. */
#define NO_SCORE -1e30f

/* The largest integers with which no sum leaves an int32. The first is a length, not a value. */
enum { LONGEST_HEAD = 32000, WEIGHT_BITS = 12, LARGEST_VALUE = 5000 };
_Static_assert((int64_t)CHUNK_KEYS * LARGEST_VALUE << WEIGHT_BITS < INT32_MAX, "a sum must fit");

typedef struct {
    const EncoderAttentionJob *job;
    const QuerySpan *span;
    const Workspace *work;
    int64_t size, padded;
    bool integer;
} Head;

/* Counts are from the start of the sequence. The arrays hold a value for each query. */
typedef struct {
    int64_t first_query, num_queries;
    float query_unit;
    _Alignas(CACHE_LINE) float peaks[TILE_QUERIES], sums[TILE_QUERIES];
    /* What the totals so far and the latest chunk's are multiplied by. */
    float keeps[TILE_QUERIES], gains[TILE_QUERIES];
    float scores[CHUNK_KEYS][TILE_QUERIES];
} Tile;

/* Copying heads */

INLINE int64_t lanes_of(const Head *head, int64_t count) { return count >> head->integer; }

INLINE const float *find_row(const Head *head, int part, int64_t token) {
    int64_t row = 3 * (head->span->start + token) + part;
    return head->job->qkv + (row * head->job->config.num_heads + head->span->head) * head->size;
}

/* Copies tokens to the staging rows, rotated, and fills those up to `num_rows` with zeros. */
static void stage(const Head *head, int part, int64_t first, int64_t count, int64_t num_rows) {
    const EncoderAttentionJob *job = head->job;
    int64_t half = part == VALUES ? 0 : job->num_frequencies, size = head->size;
    /* The CPU cannot guess what comes next: a later token, or in a short sequence the next head. */
    int64_t ahead = head->span->length > 4 * CHUNK_KEYS ? 8 * 3 * job->config.num_heads : 1;
    float *restrict row = head->work->staging;
    for (int64_t token = first; token < first + count; token++, row += head->padded) {
        const float *x = find_row(head, part, token);
        for (int64_t i = 0; i < head->padded; i += LANES) {
            __builtin_prefetch(x + ahead * size + i, 0, 2);
            AT(Floats, row + i) = i < size ? load_some(x + i, size - i) : splat(0);
        }
        for (int64_t i = 0, angle = (head->span->start + token) * half; i < half; i++, angle++) {
            row[i] = x[i] * job->cos[angle] - x[i + half] * job->sin[angle];
            row[i + half] = x[i + half] * job->cos[angle] + x[i] * job->sin[angle];
        }
    }
    memset(row, 0, (num_rows - count) * head->padded * sizeof(float));
}

/* Rows and columns are rounded up to whole vectors. */
static void transpose(float *target, int64_t target_stride, const float *source, int64_t stride,
                      int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t column = 0; column < columns; column += LANES) {
            Floats x[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                x[i] = AT(Floats, source + (row + i) * stride + column);
            UNROLLED for (int distance = 1; distance < LANES; distance *= 2)
                UNROLLED for (int i = 0; i < LANES; i++) {
                    if (i & distance) continue;
                    Ints stays = (lane_numbers() & distance) == 0;
                    Floats upper = x[i], lower = x[i | distance];
                    x[i] = choose(stays, upper, swap_lanes(lower, distance));
                    x[i | distance] = choose(stays, swap_lanes(upper, distance), lower);
                }
            UNROLLED for (int i = 0; i < LANES; i++)
                AT(Floats, target + (column + i) * target_stride + row) = x[i];
        }
}

INLINE Ints pair_up(Floats even, Floats odd, float factor) {
    return (Ints)((round_low(even, factor) & 0xffff) | round_low(odd, factor) << 16);
}

/* Rounds the staging rows to one unit, which it returns. Each ends up half as long. */
static float round_heads(const Head *head, float *target, int64_t count) {
    const float *rows = head->work->staging;
    Floats most = splat(1e-30f);
    for (const float *x = rows; x < rows + count * head->padded;) {
        Floats squares = {0};
        for (const float *end = x + head->padded; x < end; x += LANES)
            squares = fused(AT(Floats, x), AT(Floats, x), squares);
        most = larger(most, squares);
    }
    float unit = sqrtf(sum_lanes(most)) / LONGEST_HEAD; /* No row is longer. */
    for (int64_t i = 0; i < count * head->padded; i += LANES)
        AT(Shorts, target + i / 2) = CONVERT(round_low(AT(Floats, rows + i), 1 / unit), Shorts);
    return unit;
}

/* Likewise, but each two rows become one. */
static float round_values(const Head *head, int64_t count) {
    float *rows = head->work->staging;
    int64_t padded = head->padded;
    float unit = (largest_magnitude(rows, count * padded) + 1e-30f) / LARGEST_VALUE;
    for (int64_t r = 0; r < count; r += 2)
        for (int64_t i = r * padded, end = i + padded; i < end; i += LANES)
            AT(Ints, rows + i - r / 2 * padded) =
                pair_up(AT(Floats, rows + i), AT(Floats, rows + i + padded), 1 / unit);
    return unit;
}

static void copy_chunk(const Head *head, int64_t first, int64_t count) {
    const Workspace *work = head->work;
    int64_t padded = head->padded, offset = lanes_of(head, first * padded);
    int64_t num_rows = ROUND_UP(count, 2);
    ChunkUnits *units = &work->units[first / CHUNK_KEYS];
    stage(head, KEYS, first, count, count);
    units->keys = head->integer ? round_heads(head, work->keys + offset, count) : 1;
    if (!head->integer) memcpy(work->keys + offset, work->staging, count * padded * sizeof(float));
    stage(head, VALUES, first, count, num_rows);
    units->values = head->integer ? round_values(head, num_rows) : 1;
    transpose(work->values + offset, lanes_of(head, CHUNK_KEYS), work->staging, padded,
              lanes_of(head, num_rows), head->size);
}

INLINE bool has_biases(const Head *head) {
    return head->job->distance_bias || head->job->config.window;
}

static void tabulate_biases(const Head *head) {
    const EncoderAttentionJob *job = head->job;
    int64_t most = job->max_distance, window = job->config.window, length = head->span->length;
    for (int64_t i = 0; i < 2 * length + SPAN_QUERIES; i++) {
        int64_t distance = length - i;
        int64_t place = head->span->head * (2 * most + 1) + most + MAX(-most, MIN(most, distance));
        float bias = job->distance_bias ? job->distance_bias[place] * LOG2_E : 0;
        head->work->biases[i] = window && MAX(distance, -distance) > window ? -INFINITY : bias;
    }
}

/* Attending */

static void start_tile(const Head *head, Tile *tile) {
    const Workspace *work = head->work;
    int64_t num_rows = ROUND_UP(tile->num_queries, LANES);
    stage(head, QUERIES, tile->first_query, tile->num_queries, num_rows);
    float unit = head->integer ? round_heads(head, work->staging, num_rows) : 1;
    tile->query_unit = unit * head->job->config.scale * LOG2_E;
    for (int64_t r = 0; r < TILE_QUERIES; r++) tile->peaks[r] = NO_SCORE, tile->sums[r] = 0;
    transpose(work->queries, TILE_QUERIES, work->staging, lanes_of(head, head->padded), num_rows,
              lanes_of(head, head->size + head->integer));
    for (int64_t query = 0; query < num_rows; query += LANES)
        for (int64_t i = 0; i < head->size; i++)
            AT(Floats, work->totals + i * TILE_QUERIES + query) = splat(0);
}

/* Turns the sums of one vector of queries into weights, in place. `biases` are the first key's. */
INLINE void weigh(Tile *tile, int64_t query, int64_t count, ChunkUnits units, const float *biases,
                  bool integer) {
    float scale = tile->query_unit * units.keys;
    Floats peaks[2] = {splat(NO_SCORE), splat(NO_SCORE)}, sums = {0};
    for (int64_t key = 0; key < count; key += 2)
        UNROLLED for (int i = 0; i < 2; i++) {
            float *score = tile->scores[key + i] + query;
            Floats x = read_sums(score, integer) * scale;
            if (biases) x += AT(Floats, biases + query - key - i);
            if (key + i == count) x = splat(-INFINITY);
            peaks[i] = larger(peaks[i], AT(Floats, score) = x);
        }
    Floats peak = larger(peaks[0], peaks[1]);
    Ints integer_sums = {0};
    for (int64_t key = 0; key < count; key += 2) {
        Floats even = power_of_two(AT(Floats, tile->scores[key] + query) - peak);
        Floats odd = power_of_two(AT(Floats, tile->scores[key + 1] + query) - peak);
        if (integer) {
            Ints pairs = pair_up(even, odd, 1 << WEIGHT_BITS);
            AT(Ints, tile->scores[key / 2] + query) = pairs;
            integer_sums += join_halves(pairs);
        } else {
            AT(Floats, tile->scores[key] + query) = even;
            AT(Floats, tile->scores[key + 1] + query) = odd;
            sums += even + odd;
        }
    }
    if (integer) sums = CONVERT(integer_sums, Floats);
    Floats before = AT(Floats, tile->peaks + query), highest = larger(before, peak);
    Floats keep = power_of_two(before - highest), gain = power_of_two(peak - highest);
    AT(Floats, tile->peaks + query) = highest;
    AT(Floats, tile->sums + query) = fused(sums, gain, AT(Floats, tile->sums + query) * keep);
    AT(Floats, tile->keeps + query) = keep;
    AT(Floats, tile->gains + query) = gain * units.values;
}

/* Folds in some keys of one chunk. The first has an even number. */
INLINE void fold(const Head *head, Tile *tile, int64_t first, int64_t count, bool integer) {
    const Workspace *work = head->work;
    int64_t size = head->size, width = tile->num_queries, chunk = first / CHUNK_KEYS;
    int64_t key_lanes = head->padded >> integer, chunk_lanes = CHUNK_KEYS >> integer;
    for (int64_t key = 0; key < count; key += PRODUCT_ROWS)
        multiply(&(Product){(Lane *)work->keys + (first + key) * key_lanes, (Lane *)work->queries,
                            (Lane *)tile->scores[key], key_lanes, TILE_QUERIES, TILE_QUERIES,
                            MIN(PRODUCT_ROWS, count - key), width, (size + integer) >> integer},
                 integer);

    const float *biases = work->biases + head->span->length + tile->first_query - first;
    ChunkUnits units = work->units[chunk];
    for (int64_t query = 0; query < width; query += LANES)
        if (count == CHUNK_KEYS && !has_biases(head))
            weigh(tile, query, CHUNK_KEYS, units, NULL, integer);
        else
            weigh(tile, query, count, units, has_biases(head) ? biases : NULL, integer);

    const Lane *values = (Lane *)work->values + chunk * head->padded * chunk_lanes +
                         (first % CHUNK_KEYS >> integer);
    for (int64_t i = 0; i < size; i += PRODUCT_ROWS) {
        _Alignas(CACHE_LINE) Lane mixed[PRODUCT_ROWS][TILE_QUERIES];
        int64_t rows = MIN(PRODUCT_ROWS, size - i);
        multiply(&(Product){values + i * chunk_lanes, (Lane *)tile->scores, *mixed, chunk_lanes,
                            TILE_QUERIES, TILE_QUERIES, rows, width, (count + integer) >> integer},
                 integer);
        for (int64_t query = 0; query < width; query += LANES) {
            Floats keep = AT(Floats, tile->keeps + query), gain = AT(Floats, tile->gains + query);
            float *total = work->totals + i * TILE_QUERIES + query;
            for (int64_t r = 0; r < rows; r++, total += TILE_QUERIES)
                AT(Floats, total) =
                    fused(read_sums(mixed[r] + query, integer), gain, AT(Floats, total) * keep);
        }
    }
}

static void finish_tile(const Head *head, const Tile *tile) {
    const EncoderAttentionJob *job = head->job;
    int64_t size = head->size, num_heads = job->config.num_heads;
    const float *row = head->work->staging;
    transpose(head->work->staging, head->padded, head->work->totals, TILE_QUERIES, size,
              tile->num_queries);
    for (int64_t r = 0; r < tile->num_queries; r++, row += head->padded) {
        int64_t token = head->span->start + tile->first_query + r;
        float *output = job->output + (token * num_heads + head->span->head) * size;
        for (int64_t i = 0; i < size; i += LANES)
            store_some(output + i, AT(Floats, row + i) * (1 / tile->sums[r]), size - i);
    }
}

static void attend_tile(const Head *head, int64_t first_query) {
    int64_t length = head->span->length, window = head->job->config.window;
    int64_t reach = window ? window : length, end = MIN(length, first_query + TILE_QUERIES + reach);
    Tile tile;
    tile.first_query = first_query;
    tile.num_queries = MIN(TILE_QUERIES, length - first_query);
    start_tile(head, &tile);
    for (int64_t key = MAX(0, first_query - reach) / 2 * 2, count; key < end; key += count) {
        count = MIN(end - key, CHUNK_KEYS - key % CHUNK_KEYS);
        head->integer ? fold(head, &tile, key, count, true) : fold(head, &tile, key, count, false);
    }
    finish_tile(head, &tile);
}

void THIS_BUILD(attend_both_ways)(const void *shared, int64_t item, int64_t worker) {
    const EncoderAttentionJob *job = shared;
    const QuerySpan *span = &job->spans[item];
    Workspace *work = &job->workspaces[worker];
    Head head = {job, span, work, job->config.head_size, job->padded_size,
                 job->config.integer_math};
    if (!work->copied || work->copied->start != span->start || work->copied->head != span->head) {
        work->copied = span;
        for (int64_t key = 0; key < span->length; key += CHUNK_KEYS)
            copy_chunk(&head, key, MIN(CHUNK_KEYS, span->length - key));
        if (has_biases(&head)) tabulate_biases(&head);
    }
    int64_t end = MIN(span->length, span->first_query + SPAN_QUERIES);
    for (int64_t query = span->first_query; query < end; query += TILE_QUERIES)
        attend_tile(&head, query);
}
