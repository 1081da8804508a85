#include "encoder_attention.h"

#include "lane_product.h"

_Static_assert((int)QUERY_TILE <= (int)PRODUCT_ROWS, "a tile must fit one product");

enum { QUERIES, KEYS, VALUES };

typedef struct {
    const EncoderAttentionJob *job;
    QuerySpan span;
    Workspace work;
    int64_t head, stride;
} HeadTask;

INLINE const float *head_of(const HeadTask *task, int part, int64_t row) {
    const EncoderAttentionConfig *config = &task->job->config;
    return task->job->qkv + ((3 * row + part) * config->num_heads + task->head) * config->head_size;
}

/* Writes `factor` times a token's rotated head to every `step`th float of `target`. */
INLINE void copy_head(const HeadTask *task, int part, int64_t row, float factor,
                      float *restrict target, int64_t step) {
    const EncoderAttentionJob *job = task->job;
    const float *x = head_of(task, part, row);
    int64_t half = job->num_frequencies, size = job->config.head_size;
    for (int64_t i = 0; i < half; i++) {
        float cos = job->cos[row * half + i], sin = job->sin[row * half + i];
        target[i * step] = factor * (x[i] * cos - x[i + half] * sin);
        target[(i + half) * step] = factor * (x[i + half] * cos + x[i] * sin);
    }
    for (int64_t i = 2 * half; i < size; i++) target[i * step] = factor * x[i];
}

static void copy_keys_and_values(const HeadTask *task) {
    int64_t size = task->job->config.head_size, padded = task->job->padded_head_size;
    int64_t count = task->span.num_keys, stride = task->stride;
    for (int64_t key = 0; key < count; key++) {
        int64_t row = task->span.first_key + key;
        copy_head(task, KEYS, row, 1, task->work.keys + key, stride);
        const float *values = head_of(task, VALUES, row);
        for (int64_t i = 0; i < padded; i += LANES)
            AT(Floats, task->work.values + key * padded + i) =
                load_some(values + i, MAX(0, size - i));
    }
    for (int64_t i = 0; i < size; i++)
        memset(task->work.keys + i * stride + count, 0, (stride - count) * sizeof(float));
}

/* The distance from the span's last query to its first key, which is the first of `biases`. */
INLINE int64_t least_distance(const QuerySpan *span) {
    return span->first_key - (span->first_query + span->num_queries - 1);
}

static void tabulate_biases(const HeadTask *task) {
    const EncoderAttentionJob *job = task->job;
    int64_t most = job->max_distance, window = job->config.window;
    for (int64_t i = 0; i < task->span.num_queries + task->stride; i++) {
        int64_t distance = least_distance(&task->span) + i;
        int64_t place = task->head * (2 * most + 1) + most + MAX(-most, MIN(most, distance));
        float bias = job->distance_bias ? job->distance_bias[place] * LOG2_E : 0;
        task->work.biases[i] = window && MAX(distance, -distance) > window ? -INFINITY : bias;
    }
}

/* Turns base-2 scores into weights, and returns their sum. */
INLINE float exponentiate(float *scores, const float *biases, int64_t count) {
    Floats peaks = splat(-INFINITY), sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = AT(Floats, scores + i) + AT(Floats, biases + i);
        if (count - i < LANES) x = choose(lane_numbers() < (int)(count - i), x, splat(-INFINITY));
        AT(Floats, scores + i) = x;
        peaks = larger(peaks, x);
    }
    float peak = max_lanes(peaks);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weights = power_of_two(AT(Floats, scores + i) - peak);
        AT(Floats, scores + i) = weights;
        sums += weights;
    }
    return sum_lanes(sums);
}

/* A worker's next task is mostly the next head, whose rows are too far apart to be guessed. */
INLINE void prefetch_next_head(const HeadTask *task, int64_t row) {
    int64_t size = task->job->config.head_size;
    for (int part = QUERIES; part <= VALUES; part++)
        for (int64_t i = 0; i < size; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(head_of(task, part, row) + size + i, 0, 2);
}

static void attend_tile(const HeadTask *task, int64_t first_row, int64_t rows) {
    const EncoderAttentionJob *job = task->job;
    const Workspace *work = &task->work;
    int64_t size = job->config.head_size, padded = job->padded_head_size, stride = task->stride;
    int64_t reach = job->config.window ? job->config.window : task->span.num_keys;
    int64_t place = first_row - task->span.first_key, first = MAX(0, place - reach);
    int64_t count = MIN(task->span.num_keys, place + rows + reach) - first;
    for (int64_t r = 0; r < rows; r++)
        copy_head(task, QUERIES, first_row + r, job->config.scale * LOG2_E,
                  work->queries + r * padded, 1);

    multiply(&(Product){(Lane *)work->queries, (Lane *)work->keys + first, (Lane *)work->scores,
                        padded, stride, stride, rows, count, size},
             false);
    const float *biases = work->biases + first - place - least_distance(&task->span);
    float sums[QUERY_TILE];
    for (int64_t r = 0; r < rows; r++) {
        prefetch_next_head(task, first_row + r);
        sums[r] = exponentiate(work->scores + r * stride, biases - r, count);
    }
    multiply(&(Product){(Lane *)work->scores, (Lane *)work->values + first * padded,
                        (Lane *)work->results, stride, padded, padded, rows, size, count},
             false);

    for (int64_t r = 0; r < rows; r++) {
        float *output = job->output + ((first_row + r) * job->config.num_heads + task->head) * size;
        for (int64_t i = 0; i < size; i += LANES)
            store_some(output + i, AT(Floats, work->results + r * padded + i) * (1 / sums[r]),
                       size - i);
    }
}

void THIS_BUILD(attend_both_ways)(const void *shared, int64_t item, int64_t worker) {
    const EncoderAttentionJob *job = shared;
    QuerySpan span = job->spans[item / job->config.num_heads];
    HeadTask task = {job, span, job->workspaces[worker], item % job->config.num_heads,
                     key_stride(span.num_keys)};
    copy_keys_and_values(&task);
    tabulate_biases(&task);
    for (int64_t done = 0; done < span.num_queries; done += QUERY_TILE)
        attend_tile(&task, span.first_query + done, MIN(QUERY_TILE, span.num_queries - done));
}
