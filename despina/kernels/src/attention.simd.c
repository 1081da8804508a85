/* Attention over the pool. Prefill and decode are one code path: a decode is a tile of one token.
 *
 * A tile walks its sequence chunk by chunk. It unpacks the chunk's keys and values once, and each
 * query row folds the part it may see into a running softmax. What a row may not see adds exact
 * zeros, so the row's result is the same in any tile. */
#include "kv_codec.h"
#include "lane_product.h"

/* Writing new tokens */

static void normalize(float *head, const float *weight, const AttentionJob *job) {
    float mean = sum_of_squares(head, job->dims) / job->config.head_size;
    float factor = 1 / sqrtf(mean + job->config.qk_norm_epsilon);
    for (int64_t d = 0; d < job->config.head_size; d++) head[d] = head[d] * factor * weight[d];
}

INLINE void rotate(float *restrict xs, float *restrict ys, int step, const float *cos,
                   const float *sin, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float x = xs[i * step], y = ys[i * step];
        xs[i * step] = x * cos[i] - y * sin[i];
        ys[i * step] = y * cos[i] + x * sin[i];
    }
}

static void copy_head(float *head, const AttentionJob *job, Rows rows, int64_t token,
                      int64_t index) {
    int64_t size = job->config.head_size;
    memcpy(head, rows.data + token * rows.stride + index * size, size * sizeof(float));
    for (int64_t d = size; d < job->dims; d++) head[d] = 0;
}

static void norm_and_rotate(float *head, const AttentionJob *job, const float *norm,
                            int64_t token) {
    if (norm) normalize(head, norm, job);
    int64_t count = job->rotary_size;
    if (!count) return;
    const float *cos = job->cos + token * count, *sin = job->sin + token * count;
    if (job->config.rotary_interleaved)
        rotate(head, head + 1, 2, cos, sin, count);
    else
        rotate(head, head + count, 1, cos, sin, count);
}

INLINE void write_head(const AttentionJob *job, int64_t token, int64_t kv_head, int dtype) {
    int64_t position = job->positions[token], slot = position % PAGE, dims = job->dims;
    int64_t size = element_bytes(dtype);
    char *page = find_page(job, job->block_table_of_token[token], kv_head, position);
    float head[MAX_HEAD_SIZE], *scales = page_scales(job, page);
    copy_head(head, job, job->keys, token, kv_head);
    norm_and_rotate(head, job, job->key_norm, token);
    scales[slot] = store_head(page + slot * size, PAGE, head, dims, dtype);
    copy_head(head, job, job->values, token, kv_head);
    scales[PAGE + slot] = store_head(page + (PAGE + slot) * dims * size, 1, head, dims, dtype);
}

static void write_token(const void *shared, int64_t token, int64_t worker) {
    const AttentionJob *job = shared;
    for (int64_t kv_head = 0; kv_head < job->config.num_kv_heads; kv_head++)
        WITH_KV_DTYPE(job->config.kv_dtype, write_head(job, token, kv_head, dtype))
}

/* A thread's working memory */

/* The padding keeps a column of keys from falling into a few cache sets. */
enum { KEY_STRIDE = CHUNK + 16 };

typedef struct {
    Floats weight_sums; /* the softmax denominator, still spread over lanes */
    float max_score, query_scale;
    int64_t position;
    char padding[CACHE_LINE - 16];
} RowState;

typedef struct {
    float key_scales[CHUNK], value_scales[CHUNK];
    float scores[PRODUCT_ROWS][CHUNK];
    Lane weights[PRODUCT_ROWS][CHUNK];
    float mixed[PRODUCT_ROWS * MAX_HEAD_SIZE];
} ChunkState;

typedef struct {
    const AttentionJob *job;
    bool integer;
    ChunkState *chunk;
    Lane *keys;    /* [dims][KEY_STRIDE], or half as many rows of pairs */
    Lane *values;  /* [CHUNK][dims], likewise */
    Lane *queries; /* [rows][dims] */
    float *totals; /* [rows][dims] */
    RowState *rows;
} Workspace;

static size_t workspace_bytes(const AttentionJob *job) {
    return sizeof(ChunkState) + job->max_tile_rows * sizeof(RowState) +
           (KEY_STRIDE + CHUNK + 2 * job->max_tile_rows) * job->dims * sizeof(Lane);
}

static Workspace open_workspace(const AttentionJob *job, int64_t worker) {
    Workspace w = {.job = job, .integer = job->config.integer_math};
    w.chunk = (ChunkState *)(job->workspaces + worker * job->workspace_bytes);
    w.keys = (Lane *)(w.chunk + 1);
    w.values = w.keys + KEY_STRIDE * job->dims;
    w.queries = w.values + CHUNK * job->dims;
    w.totals = (float *)(w.queries + job->max_tile_rows * job->dims);
    w.rows = (RowState *)(w.totals + job->max_tile_rows * job->dims);
    return w;
}

/* Unpacking a chunk */

/* Unpacks stored[rows][columns] into lanes, while fetching the same part of a later page. */
INLINE void unpack(Lane *lanes, int64_t stride, const char *stored, const char *later, int64_t rows,
                   int64_t columns, bool integer, int dtype) {
    int64_t size = element_bytes(dtype), row_bytes = columns * size;
    float gain = KV_FORMATS[dtype].gain;
    for (int64_t row = 0; row < rows; row += 2, stored += 2 * row_bytes) {
        for (int64_t column = 0; column < columns; column += LANES, later += 2 * LANES * size) {
            __builtin_prefetch(later, 0, 2);
            Floats even = decode(stored + column * size, dtype);
            Floats odd = decode(stored + row_bytes + column * size, dtype);
            if (integer) {
                AT(Words, lanes + column) =
                    (round_low(even, gain) & 0xffff) | round_low(odd, gain) << 16;
            } else {
                AT(Floats, lanes + column) = even * gain;
                AT(Floats, lanes + stride + column) = odd * gain;
            }
        }
        lanes += integer ? stride : 2 * stride;
    }
}

INLINE void unpack_page(const Workspace *w, const char *page, const char *later, int64_t slot,
                        bool integer, int dtype) {
    int64_t dims = w->job->dims, half = PAGE * dims * element_bytes(dtype);
    Lane *values = w->values + (integer ? slot / 2 : slot) * dims;
    unpack(w->keys + slot, KEY_STRIDE, page, later, dims, PAGE, integer, dtype);
    unpack(values, dims, page + half, later + half, PAGE, dims, integer, dtype);
    const float *scales = page_scales(w->job, page);
    __builtin_prefetch(page_scales(w->job, later), 0, 2);
    __builtin_prefetch(page_scales(w->job, later) + PAGE, 0, 2);
    memcpy(w->chunk->key_scales + slot, scales, PAGE * sizeof(float));
    memcpy(w->chunk->value_scales + slot, scales + PAGE, PAGE * sizeof(float));
}

enum { PREFETCH_TOKENS = 2 * PAGE };

static void unpack_chunk(const Workspace *w, const Tile *tile, int64_t start, int64_t end) {
    const AttentionJob *job = w->job;
    for (int64_t slot = 0; slot < MIN(CHUNK, end - start); slot += PAGE) {
        int64_t ahead = MIN(start + slot + PREFETCH_TOKENS, end - 1);
        const char *page = find_page(job, tile->block_table, tile->kv_head, start + slot);
        const char *later = find_page(job, tile->block_table, tile->kv_head, ahead);
        if (w->integer)
            WITH_KV_DTYPE(job->config.kv_dtype, unpack_page(w, page, later, slot, true, dtype))
        else
            WITH_KV_DTYPE(job->config.kv_dtype, unpack_page(w, page, later, slot, false, dtype))
    }
}

/* The running softmax */

INLINE void store_shorts(Lane *lanes, const float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        AT(Shorts, lanes + i / 2) = CONVERT(round_low(AT(const Floats, values + i), factor), Shorts);
}

/* Scales a query as far as its values fit int16 and its product with any key fits int32. */
static float quantize_query(Lane *lanes, const float *query, int64_t dims) {
    Floats magnitudes = {0};
    for (int64_t d = 0; d < dims; d += LANES) magnitudes += absolute(AT(const Floats, query + d));
    float scale = MAX(largest_magnitude(query, dims) / INT16_MAX,
                      sum_lanes(magnitudes) / (INT32_MAX / (int32_t)KV_LIMIT - MAX_HEAD_SIZE));
    store_shorts(lanes, query, dims, 1 / MAX(scale, 1e-30f));
    return scale;
}

static void start_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    const AttentionJob *job = w->job;
    float query[MAX_HEAD_SIZE], scale = job->config.scale * LOG2_E;
    Lane *lanes = w->queries + row * job->dims;
    copy_head(query, job, job->queries, token, head);
    norm_and_rotate(query, job, job->query_norm, token);
    if (w->integer)
        scale *= quantize_query(lanes, query, job->dims);
    else
        memcpy(lanes, query, job->dims * sizeof(float));
    memset(w->totals + row * job->dims, 0, job->dims * sizeof(float));
    w->rows[row] =
        (RowState){.max_score = -1e30f, .query_scale = scale, .position = job->positions[token]};
}

static int64_t first_visible(const AttentionJob *job, int64_t position) {
    return job->config.window ? MAX(0, position + 1 - job->config.window) : 0;
}

/* A chunk changes a row's totals to `totals * keep + mixed * add`. */
typedef struct {
    float keep, add;
} Blend;

/* Turns a row's raw scores into weights for the values. Scores are in powers of two. With
 * `masked`, only slots [first, end) count: the rest may hold anything, even NaN. */
INLINE Blend weigh_slots(const Workspace *w, RowState *row, float *scores, Lane *weights,
                         int32_t count, bool masked, int32_t first, int32_t end) {
    const ChunkState *chunk = w->chunk;
    float cap = masked ? w->job->config.softcap * LOG2_E : 0, query_scale = row->query_scale;
    Floats best = splat(row->max_score), sums = {0}, mass = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        Floats score = AT(Floats, scores + i) * AT(Floats, chunk->key_scales + i) * query_scale;
        if (cap) score = cap * (2 * sigmoid(score * (2 / cap)) - 1);
        Ints slots = lane_numbers() + i;
        if (masked) score = choose((slots >= first) & (slots < end), score, splat(-INFINITY));
        best = larger(best, AT(Floats, scores + i) = score);
    }
    float max_score = max_lanes(best), *floats = w->integer ? scores : (float *)weights;
    for (int32_t i = 0; i < count; i += LANES) {
        Floats weight = power_of_two(AT(Floats, scores + i) - max_score);
        sums += weight;
        weight *= AT(Floats, chunk->value_scales + i);
        if (masked) weight = choose(lane_numbers() + i < end, weight, splat(0));
        mass += AT(Floats, floats + i) = weight;
    }
    Blend blend = {power_of_two(splat(row->max_score - max_score))[0], 1};
    row->weight_sums = fused(row->weight_sums, splat(blend.keep), sums);
    row->max_score = max_score;
    if (w->integer) {
        blend.add = sum_lanes(mass) * (1.0f / INT16_MAX);
        store_shorts(weights, scores, count, 1 / MAX(blend.add, 1e-30f));
    }
    return blend;
}

static Blend weigh(const Workspace *w, RowState *row, int64_t r, int64_t start, int64_t count) {
    float *scores = w->chunk->scores[r];
    Lane *weights = w->chunk->weights[r];
    int64_t first = first_visible(w->job, row->position) - start, end = row->position + 1 - start;
    if (first <= 0 && end >= CHUNK && !w->job->config.softcap)
        return weigh_slots(w, row, scores, weights, CHUNK, false, 0, CHUNK);
    return weigh_slots(w, row, scores, weights, count, true, first, end);
}

/* Folds the chunk that begins at position `start` into a few neighbouring rows. */
static void fold_chunk(const Workspace *w, int64_t first_row, int64_t rows, int64_t start) {
    ChunkState *chunk = w->chunk;
    int64_t dims = w->job->dims, per_lane = w->integer ? 2 : 1;
    int64_t count = MIN(CHUNK, w->rows[first_row + rows - 1].position + 1 - start);
    if (count <= 0) return;
    multiply(&(Product){w->queries + first_row * dims, w->keys, (Lane *)chunk->scores, dims,
                        KEY_STRIDE, CHUNK, rows, count, dims / per_lane},
             w->integer);
    Blend blends[PRODUCT_ROWS];
    for (int64_t r = 0; r < rows; r++) blends[r] = weigh(w, &w->rows[first_row + r], r, start, count);
    multiply(&(Product){chunk->weights[0], w->values, (Lane *)chunk->mixed, CHUNK, dims, dims, rows,
                        dims, CEIL_DIV(count, per_lane)},
             w->integer);
    float *totals = w->totals + first_row * dims;
    for (int64_t r = 0; r < rows; r++)
        for (int64_t i = r * dims; i < (r + 1) * dims; i += LANES)
            AT(Floats, totals + i) = fused(AT(Floats, chunk->mixed + i), splat(blends[r].add),
                                           AT(Floats, totals + i) * blends[r].keep);
}

static void finish_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    int64_t size = w->job->config.head_size;
    float *output = w->job->output + (token * w->job->config.num_heads + head) * size;
    const float *totals = w->totals + row * w->job->dims;
    float factor = 1 / sum_lanes(w->rows[row].weight_sums);
    for (int64_t d = 0; d < size; d++) output[d] = totals[d] * factor;
}

static void attend(const Workspace *w, const Tile *tile) {
    int64_t group = w->job->group_size, rows = tile->num_tokens * group;
    int64_t token = tile->first_token, head = tile->kv_head * group;
    int64_t position = w->job->positions[token], end = position + tile->num_tokens;
    for (int64_t row = 0; row < rows; row++) start_row(w, row, token + row / group, head + row % group);
    for (int64_t start = first_visible(w->job, position) / CHUNK * CHUNK; start < end;
         start += CHUNK) {
        unpack_chunk(w, tile, start, end);
        for (int64_t row = 0; row < rows; row += PRODUCT_ROWS)
            fold_chunk(w, row, MIN(PRODUCT_ROWS, rows - row), start);
    }
    for (int64_t row = 0; row < rows; row++) finish_row(w, row, token + row / group, head + row % group);
}

static void attend_tile(const void *shared, int64_t tile, int64_t worker) {
    Workspace w = open_workspace(shared, worker);
    attend(&w, &w.job->tiles[tile]);
}

const AttentionKernels THIS_BUILD(attention_kernels) = {write_token, attend_tile, workspace_bytes};
