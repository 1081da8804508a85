/* Attention over the pool. Prefill and decode are one algorithm: a decode is a tile of one token.
 *
 * A tile walks its context chunk by chunk. Each query row takes the softmax of the part of a chunk
 * that it may see, and merges that into a running one. What a row may not see adds exact zeros, so
 * the row's result is the same in any tile.
 *
 * With integer math, a row leaves out chunks whose scores are all far below those it has met. */
#include "amx_attention.h"
#include "heads.h"
#include "visits.h"
#include "winograd_attention.h"

/* Lower than any score, and finite, so that the difference of two of them is zero. */
#define NO_SCORE -1e30f

/* A chunk is negligible if its weights are all under 2^-16 of the row's largest so far. In all,
 * a row leaves out at most what 8 chunks at that limit would weigh, however long its context. */
enum { NEGLIGIBLE_HALVINGS = 16, CHUNK_AT_LIMIT = 1 << 16, SPARE = 8 * CHUNK_AT_LIMIT };

/* The rows that are scored before any is mixed, so that those that are kept make whole products. */
enum { BAND_ROWS = 8 * PRODUCT_ROWS };

/* The most that one product takes. */
enum { FEW_ROWS = MAX((int)AMX_MOST_ROWS, (int)WINOGRAD_MOST_ROWS) };

typedef struct {
    Floats weight_sums; /* the softmax denominator, still spread over lanes */
    int64_t first, last; /* the positions that it sees */
    float max_score, query_scale, latent_query_scale;
    int32_t spare;
    char padding[CACHE_LINE - 32];
} RowState;

/* For the rows that are being folded. */
typedef struct {
    float scores[BAND_ROWS][CHUNK], latent_sums[FEW_ROWS][CHUNK];
    Lane weights[FEW_ROWS][CHUNK];
    Lane mixed[FEW_ROWS * MAX_HEAD_SIZE];
} Staging;

/* A thread's working memory. */
typedef struct {
    const AttentionJob *job;
    Staging *staging;
    Lane *keys;    /* [query_dims][KEY_STRIDE], or half as many rows of pairs */
    Lane *values;  /* [CHUNK][value_dims], likewise */
    Lane *queries; /* [rows][query_dims] */
    float *totals; /* [rows][value_dims] */
    RowState *rows;
} Workspace;

static size_t workspace_bytes(const AttentionJob *job) {
    int64_t rows = job->max_tile_rows;
    int64_t lanes = (KEY_STRIDE + rows) * job->query_dims + (CHUNK + rows) * job->value_dims;
    return sizeof(Staging) + rows * sizeof(RowState) + lanes * sizeof(Lane);
}

static Workspace open_workspace(const AttentionJob *job, int64_t worker) {
    Workspace w = {.job = job};
    w.staging = (Staging *)(job->workspaces + worker * job->workspace_bytes);
    w.keys = (Lane *)(w.staging + 1);
    w.values = w.keys + KEY_STRIDE * job->query_dims;
    w.queries = w.values + CHUNK * job->value_dims;
    w.totals = (float *)(w.queries + job->max_tile_rows * job->query_dims);
    w.rows = (RowState *)(w.totals + job->max_tile_rows * job->value_dims);
    return w;
}

INLINE void store_shorts(Lane *lanes, const float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        AT(Shorts, lanes + i / 2) = CONVERT(round_low(AT(Floats, values + i), factor), Shorts);
}

INLINE bool may_use_winograd(const AttentionJob *job) {
    return HAS_WINOGRAD && job->key_dims % (2 * LANES) == 0 && job->value_dims % PATCH_COLUMNS == 0;
}

/* Returns what a step of the lanes is worth. With integers, a query is scaled as far as its values
 * fit int16 and its product with any key fits int32. */
static float store_query(Lane *lanes, const float *query, int64_t dims, const AttentionJob *job) {
    if (!job->config.integer_math) {
        memcpy(lanes, query, dims * sizeof(float));
        return 1;
    }
    Floats magnitudes = {0};
    for (int64_t d = 0; d < dims; d += LANES) magnitudes += absolute(AT(Floats, query + d));
    int peak = may_use_winograd(job) ? WINOGRAD_QUERY_PEAK : INT16_MAX;
    float scale = MAX(largest_magnitude(query, dims) / peak,
                      sum_lanes(magnitudes) / (INT32_MAX / (int32_t)KV_LIMIT - MAX_HEAD_SIZE));
    store_shorts(lanes, query, dims, 1 / MAX(scale, 1e-30f));
    return scale;
}

static void start_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    const AttentionJob *job = w->job;
    memset(w->totals + row * job->value_dims, 0, job->value_dims * sizeof(float));
    w->rows[row] = (RowState){.max_score = NO_SCORE,
                              .spare = SPARE,
                              .first = first_visible(job, job->positions[token]),
                              .last = job->last_visible[token]};
    if (job->sinks) { /* as if the row had already seen one token, whose value is zero */
        w->rows[row].max_score = job->sinks[head] * LOG2_E;
        w->rows[row].weight_sums[0] = 1;
    }
}

static void load_query(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    const AttentionJob *job = w->job;
    float query[MAX_HEAD_SIZE], scale = job->config.scale * LOG2_E;
    Lane *lanes = w->queries + row * job->query_dims;
    read_head(query, job, job->queries, token, head, job->query_norm);
    rotate_head(query, job, token);
    w->rows[row].query_scale = scale * store_query(lanes, query, job->key_dims, job);
    if (!job->config.latent_size) return;
    read_head(query, job, job->latent_queries, token, head, NULL);
    w->rows[row].latent_query_scale =
        scale * store_query(lanes + job->key_dims, query, job->value_dims, job);
}

/* Softmax */

/* A row's view of a chunk. Slots outside [first, end) may hold anything, even NaN. A `plain` view
 * sees them all and has no soft cap or latent, which is the case worth its own code. */
typedef struct {
    const Chunk *chunk;
    int32_t first, end;
    bool plain, integer;
} View;

INLINE View view_of(const AttentionJob *job, const RowState *row, const Chunk *chunk,
                    bool integer) {
    int32_t first = MAX(0, row->first - chunk->start);
    int32_t end = MIN(CHUNK, row->last + 1 - chunk->start);
    bool plain = !first && end == CHUNK && !job->config.softcap && !job->config.latent_size;
    return (View){chunk, first, end, plain, integer};
}

INLINE View plain_view(View view) { return (View){view.chunk, 0, CHUNK, true, view.integer}; }

/* Turns a row's sums into scores, in powers of two, and returns each lane's largest. Those that a
 * plain view stores still lack the query's scale. */
INLINE Floats scale_scores(const AttentionJob *job, const RowState *row, float *scores,
                           const float *latent_sums, View view) {
    float cap = job->config.softcap * LOG2_E;
    Floats best = splat(-INFINITY);
    for (int32_t i = 0; i < view.end; i += LANES) {
        Floats score = read_sums(scores + i, view.integer) * key_scales(view.chunk, i);
        if (!view.plain) {
            score *= row->query_scale;
            if (job->config.latent_size)
                score += read_sums(latent_sums + i, view.integer) * value_scales(view.chunk, i) *
                         row->latent_query_scale;
            if (cap) score = cap * (2 * sigmoid(score * (2 / cap)) - 1);
            Ints slots = lane_numbers() + i;
            score = choose((slots >= view.first) & (slots < view.end), score, splat(-INFINITY));
        }
        best = larger(best, AT(Floats, scores + i) = score);
    }
    return view.plain ? best * row->query_scale : best;
}

/* Writes each slot's weight times its value's scale, and returns each lane's sum of those. */
INLINE Floats weigh(ChunkSoftmax *found, const RowState *row, const float *scores, float *weights,
                    View view) {
    Floats scale = splat(view.plain ? row->query_scale : 1), shift = splat(-found->max_score);
    Floats sums = {0}, mass = {0};
    int32_t i = 0;
    for (; i < view.end; i += LANES) {
        Floats exponent = fused(AT(Floats, scores + i), scale, shift);
        Floats weight = view.integer ? rough_power_of_two(exponent) : power_of_two(exponent);
        sums += weight;
        weight *= value_scales(view.chunk, i);
        if (!view.plain) weight = choose(lane_numbers() + i < view.end, weight, splat(0));
        mass += AT(Floats, weights + i) = weight;
    }
    memset(weights + i, 0, (CHUNK - i) * sizeof(float));
    AT(Floats, found->weight_sums) = sums;
    return mass;
}

/* Whether a row leaves out a chunk, whose largest score is given. If so, the most that the chunk
 * could weigh is taken from what the row has to spare. */
INLINE bool leaves_out(RowState *row, float max_score) {
    float further = row->max_score - max_score - NEGLIGIBLE_HALVINGS;
    int32_t most = CHUNK_AT_LIMIT >> (int32_t)MIN(MAX(further, 0), 16);
    bool is_left_out = (further >= 0) & (most <= row->spare); /* no branch could be predicted */
    row->spare -= most * is_left_out;
    return is_left_out;
}

INLINE void merge(const Workspace *w, int64_t row, const ChunkSoftmax *found, const Lane *mixed,
                  bool integer) {
    RowState *state = &w->rows[row];
    int64_t dims = w->job->value_dims;
    float *totals = w->totals + row * dims;
    Floats gain = power_of_two(splat(-fabsf(found->max_score - state->max_score)));
    if (found->max_score > state->max_score) {
        state->max_score = found->max_score;
        state->weight_sums *= gain;
        ROLLED for (int64_t d = 0; d < dims; d += LANES) AT(Floats, totals + d) *= gain;
        gain = splat(1);
    }
    state->weight_sums = fused(AT(Floats, found->weight_sums), gain, state->weight_sums);
    gain *= found->unit;
    ROLLED for (int64_t d = 0; d < dims; d += LANES)
        AT(Floats, totals + d) = fused(read_sums(mixed + d, integer), gain, AT(Floats, totals + d));
}

/* A chunk, for a band of a tile's rows */

/* How it is multiplied. All give the same sums, and all but the first unpack the chunk. */
typedef enum { IN_THE_POOL, IN_LANES, ON_AMX, BY_WINOGRAD } Method;

static const int ROWS_AT_ONCE[] = {PRODUCT_ROWS, PRODUCT_ROWS, AMX_MOST_ROWS, WINOGRAD_MOST_ROWS};

typedef struct {
    const Chunk *chunk;
    char *partials; /* the chunk's, if the tile leaves any */
    Method method;
    int64_t first_row;
    float max_scores[BAND_ROWS];
    int32_t num_kept, kept[BAND_ROWS]; /* the rows that the chunk matters to, from the first */
} Band;

INLINE Method choose_method(const AttentionJob *job, int64_t rows, bool integer) {
    if (HAS_AMX && integer && rows >= AMX_FEWEST_ROWS && is_amx(job->config.isa)) return ON_AMX;
    if (integer && rows >= WINOGRAD_FEWEST_ROWS && may_use_winograd(job)) return BY_WINOGRAD;
    return rows > PRODUCT_ROWS || job->config.latent_size ? IN_LANES : IN_THE_POOL;
}

INLINE void arrange(Method method, Lane *b, int64_t stride, int64_t columns, int64_t depth,
                    int centre) {
    if (HAS_AMX && method == ON_AMX) THIS_BUILD(split_for_amx)(b, stride, columns, depth);
    if (HAS_WINOGRAD && method == BY_WINOGRAD) pair_for_winograd(b, stride, columns, depth, centre);
}

INLINE void unpack_for(Method method, const Workspace *w, const Chunk *chunk, bool integer) {
    int64_t dims = chunk->value_dims;
    unpack_chunk(chunk, w->keys, w->values, integer);
    if (w->job->config.latent_size) {
        Lane *latent_keys = w->keys + chunk->key_dims * KEY_STRIDE;
        values_as_keys(chunk, w->values, latent_keys, integer);
        arrange(method, latent_keys, KEY_STRIDE, CHUNK, dims / 2, 0);
    }
    arrange(method, w->keys, KEY_STRIDE, CHUNK, chunk->key_dims / 2, 0);
    arrange(method, w->values, dims, dims, CHUNK / 2, WEIGHT_CENTRE);
}

INLINE void multiply_unpacked(Method method, const Product *product, int centre, bool integer) {
    if (HAS_AMX && method == ON_AMX) return THIS_BUILD(multiply_on_amx)(product);
    if (HAS_WINOGRAD && method == BY_WINOGRAD) return multiply_by_winograd(product, centre);
    multiply(product, integer);
}

/* Multiplies `dims` of some rows' queries, from `first_dim` on, with the unpacked keys. */
INLINE void score_unpacked(const Workspace *w, const Band *band, const Lane *queries,
                           int64_t first_dim, int64_t dims, void *scores, int64_t rows,
                           int64_t count, bool integer) {
    Product product = {queries + first_dim, w->keys + first_dim * KEY_STRIDE, scores,
                       w->job->query_dims, KEY_STRIDE, CHUNK, rows, count, dims / (integer + 1)};
    multiply_unpacked(band->method, &product, 0, integer);
}

/* The weights past `count` are zeros, so a method may take the whole chunk. */
INLINE void mix_unpacked(const Workspace *w, const Band *band, int64_t rows, int64_t count,
                         bool integer) {
    int64_t dims = w->job->value_dims;
    if (band->method != IN_LANES) count = CHUNK;
    Product product = {(Lane *)w->staging->weights, w->values, w->staging->mixed, CHUNK, dims, dims,
                       rows, dims, CEIL_DIV(count, integer + 1)};
    multiply_unpacked(band->method, &product, WEIGHT_CENTRE, integer);
}

/* Scores a few of the band's rows, from its row `first` on. */
INLINE void score_rows(const Workspace *w, Band *band, int64_t first, int64_t num_rows,
                       bool integer) {
    const AttentionJob *job = w->job;
    Staging *staging = w->staging;
    RowState *rows = w->rows + band->first_row + first;
    int64_t count = view_of(job, &rows[num_rows - 1], band->chunk, integer).end;
    if (count <= 0) return;
    const Lane *queries = w->queries + (band->first_row + first) * job->query_dims;
    Lane *sums = (Lane *)staging->scores[first];
    if (band->method != IN_THE_POOL)
        score_unpacked(w, band, queries, 0, job->key_dims, sums, num_rows, count, integer);
    else
        score_chunk(band->chunk, queries, sums, num_rows, integer);
    if (job->config.latent_size)
        score_unpacked(w, band, queries, job->key_dims, job->value_dims, staging->latent_sums,
                       num_rows, count, integer);
    Floats best[FEW_ROWS];
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        View view = view_of(job, &rows[r], band->chunk, integer);
        float *scores = staging->scores[first + r];
        best[r] = view.plain ? scale_scores(job, &rows[r], scores, NULL, plain_view(view))
                             : scale_scores(job, &rows[r], scores, staging->latent_sums[r], view);
    }
    ROLLED for (int64_t r = 0; r < num_rows; r++) band->max_scores[first + r] = max_lanes(best[r]);
}

/* Where a tile leaves partials, `merge_row` does the leaving out. */
INLINE void choose_rows(const Workspace *w, Band *band, int64_t num_rows, bool integer) {
    int64_t start = band->chunk->start, num_kept = 0;
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        RowState *row = &w->rows[band->first_row + r];
        if (row->last < start || row->first >= start + CHUNK) continue;
        band->kept[num_kept] = r;
        num_kept += !integer || band->partials || !leaves_out(row, band->max_scores[r]);
    }
    band->num_kept = num_kept;
}

/* Folds the chunk into a few of the rows that were kept, or into their partials. Each stage ends by
 * reducing a vector, so the rows go through it together to hide the wait. */
INLINE void mix_rows(const Workspace *w, const Band *band, int64_t first, int64_t num_rows,
                     bool integer) {
    const AttentionJob *job = w->job;
    Staging *staging = w->staging;
    const int32_t *kept = band->kept + first;
    ChunkSoftmax found[FEW_ROWS];
    Floats masses[FEW_ROWS];
    View view = {0};
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        const RowState *row = &w->rows[band->first_row + kept[r]];
        float *scores = staging->scores[kept[r]];
        float *weights = integer ? scores : (float *)staging->weights[r];
        found[r].max_score = band->max_scores[kept[r]];
        view = view_of(job, row, band->chunk, integer);
        masses[r] = view.plain ? weigh(&found[r], row, scores, weights, plain_view(view))
                               : weigh(&found[r], row, scores, weights, view);
    }
    float factors[FEW_ROWS];
    ROLLED for (int64_t r = 0; r < num_rows; r++) { /* integer weights sum to INT16_MAX */
        found[r].unit = integer ? sum_lanes(masses[r]) * (1.0f / INT16_MAX) : 1;
        factors[r] = 1 / (found[r].unit + 1e-30f);
    }
    ROLLED for (int64_t r = 0; integer && r < num_rows; r++)
        store_shorts(staging->weights[r], staging->scores[kept[r]], CHUNK, factors[r]);
    if (band->method != IN_THE_POOL)
        mix_unpacked(w, band, num_rows, view.end, integer);
    else
        mix_chunk(band->chunk, (Lane *)staging->weights, staging->mixed, num_rows, integer);
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        const Lane *mixed = staging->mixed + r * job->value_dims;
        int64_t row = band->first_row + kept[r];
        if (band->partials) {
            Partial *partial = (Partial *)(band->partials + row * partial_bytes(job));
            partial->softmax = found[r];
            memcpy(partial->mixed, mixed, job->value_dims * sizeof(Lane));
        } else {
            merge(w, row, &found[r], mixed, integer);
        }
    }
}

INLINE void fold(const Workspace *w, const Chunk *chunk, char *partials, int64_t first_row,
                 int64_t rows, bool integer) {
    Band band = {.chunk = chunk, .partials = partials};
    band.method = choose_method(w->job, rows, integer);
    if (band.method != IN_THE_POOL) unpack_for(band.method, w, chunk, integer);
    int64_t at_once = ROWS_AT_ONCE[band.method];
    for (int64_t done = 0; done < rows; done += BAND_ROWS) {
        int64_t count = MIN(BAND_ROWS, rows - done);
        band.first_row = first_row + done;
        for (int64_t r = 0; r < count; r += at_once) {
            int64_t few = MIN(at_once, count - r);
            if (band.method != IN_THE_POOL) prefetch_next(w->job, chunk, done + r, few, rows);
            score_rows(w, &band, r, few, integer);
        }
        choose_rows(w, &band, count, integer);
        for (int64_t r = 0; r < band.num_kept; r += at_once)
            mix_rows(w, &band, r, MIN(at_once, band.num_kept - r), integer);
    }
}

/* A tile */

static void fold_chunks(const Workspace *w, const Tile *tile) {
    const AttentionJob *job = w->job;
    const Tile *next_tile = MIN(tile + 1, job->tiles + job->num_tiles - 1);
    int64_t group = job->group_size, chunk_bytes = tile->num_tokens * group * partial_bytes(job);
    for (Visit visit = first_visit(job, tile), next; visit.num_tokens; visit = next) {
        next = next_visit(job, tile, visit);
        Chunk chunk;
        find_chunk(&chunk, job, place_of(job, tile, visit),
                   next.num_tokens ? place_of(job, tile, next)
                                   : place_of(job, next_tile, first_visit(job, next_tile)));
        char *partials = tile->partials;
        if (partials) partials += (visit.start - tile->start) / CHUNK * chunk_bytes;
        int64_t first_row = visit.first_token * group, rows = visit.num_tokens * group;
        if (job->config.integer_math)
            fold(w, &chunk, partials, first_row, rows, true);
        else
            fold(w, &chunk, partials, first_row, rows, false);
    }
}

static void finish_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    int64_t size = w->job->value_size;
    float *output = w->job->output + (token * w->job->config.num_heads + head) * size;
    const float *totals = w->totals + row * w->job->value_dims;
    float factor = 1 / sum_lanes(w->rows[row].weight_sums);
    for (int64_t d = 0; d < size; d++) output[d] = totals[d] * factor;
}

static void attend_tile(const void *shared, int64_t index, int64_t worker) {
    const AttentionJob *job = shared;
    const Tile *tile = &job->tiles[index];
    Workspace w = open_workspace(job, worker);
    int64_t group = job->group_size, rows = tile->num_tokens * group;
    int64_t head = tile->kv_head * group;
    for (int64_t row = 0; row < rows; row++) {
        start_row(&w, row, tile->tokens[row / group], head + row % group);
        load_query(&w, row, tile->tokens[row / group], head + row % group);
    }
    fold_chunks(&w, tile);
    for (int64_t row = 0; row < rows && !tile->partials; row++)
        finish_row(&w, row, tile->tokens[row / group], head + row % group);
}

static void merge_row(const void *shared, int64_t index, int64_t worker) {
    const AttentionJob *job = shared;
    const SplitRow *row = &job->split_rows[index];
    Workspace w = open_workspace(job, worker);
    start_row(&w, 0, row->token, row->head);
    int64_t num_chunks = w.rows->last / CHUNK + 1 - w.rows->first / CHUNK;
    bool integer = job->config.integer_math, sees_opening = w.rows->first < CHUNK;
    for (int64_t i = 0; i < num_chunks; i++) { /* in the order of visits.h */
        int64_t chunk = (num_chunks - 1 + sees_opening - i) % num_chunks;
        const Partial *partial = (const Partial *)(row->partials + chunk * row->stride);
        if (integer && leaves_out(w.rows, partial->softmax.max_score)) continue;
        merge(&w, 0, &partial->softmax, (const Lane *)partial->mixed, integer);
    }
    finish_row(&w, 0, row->token, row->head);
}

const AttentionKernels THIS_BUILD(attention_kernels) = {write_token, attend_tile, merge_row,
                                                        workspace_bytes};
