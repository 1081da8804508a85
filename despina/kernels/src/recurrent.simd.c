#include "recurrent.h"
#include "simd.h"

/* The convolution */

/* One token's input: zeros if `values` is null, and multiplied by `gates` if there are any. */
typedef struct {
    const float *values, *gates;
} Tap;

static void find_taps(const ConvJob *job, int64_t token, Tap *taps) {
    const ConvConfig *config = &job->config;
    int64_t sequence = job->sequence_of_token[token], first = job->states.starts[sequence];
    const float *source = source_state(&job->states, sequence);
    for (int64_t i = 0; i < config->taps; i++) {
        int64_t seen = token - (config->taps - 1) + i;
        if (seen < first) {
            taps[i] = (Tap){source ? source + (token - first + i) * config->channels : NULL, NULL};
            continue;
        }
        const float *row = job->rows + seen * job->row_width;
        taps[i] = config->gated ? (Tap){row + 2 * config->channels, row} : (Tap){row, NULL};
    }
}

INLINE void convolve(const ConvJob *job, const Tap *taps, int64_t token, float *target,
                     int64_t channel, int64_t count) {
    int64_t channels = job->config.channels, num_taps = job->config.taps;
    Floats sum = job->bias ? load_some(job->bias + channel, count) : splat(0);
    for (int64_t i = 0; i < num_taps; i++) {
        Floats x = taps[i].values ? load_some(taps[i].values + channel, count) : splat(0);
        if (taps[i].gates) x *= load_some(taps[i].gates + channel, count);
        sum = fused(x, load_some(job->weight + i * channels + channel, count), sum);
        if (target && i) store_some(target + (i - 1) * channels + channel, x, count);
    }
    const float *gates = taps[num_taps - 1].gates;
    sum *= gates ? load_some(gates + channels + channel, count) : sigmoid(sum);
    store_some(job->output + token * channels + channel, sum, count);
}

static void convolve_band(const void *shared, int64_t item, int64_t worker) {
    const ConvJob job = *(const ConvJob *)shared;
    int64_t token = item % job.states.num_tokens;
    int64_t channel = item / job.states.num_tokens * CONV_BAND;
    int64_t end = MIN(channel + CONV_BAND, job.config.channels);
    Tap taps[MAX_TAPS];
    find_taps(&job, token, taps);
    float *target = target_state(&job.states, token);
    for (; channel + LANES <= end; channel += LANES)
        convolve(&job, taps, token, target, channel, LANES);
    if (channel < end) convolve(&job, taps, token, target, channel, end - channel);
}

/* Before a scan: what a token's panels share */

INLINE const float *row_of(Columns columns, int64_t token) {
    return columns.data + token * columns.stride;
}

static Step prepare_step(const ScanJob *job, int64_t token, int64_t head) {
    float x = row_of(job->steps, token)[head] + job->step_bias[head];
    float step = x > 20 ? x : log1pf(expf(x));
    if (!job->is_delta) step = MIN(MAX(step, job->config.min_step), job->config.max_step);
    float exponent = -job->decay_rate[head] * step;
    /* A smaller decay would only make subnormal numbers, which are slow. */
    float decay = exponent < -40 ? 0 : expf(exponent);
    if (!job->is_delta) return (Step){decay, step};
    return (Step){decay, 1 / (1 + expf(-row_of(job->strengths, token)[head]))};
}

static void prepare_token(const void *shared, int64_t token, int64_t worker) {
    const ScanJob *job = shared;
    int64_t size = job->config.key_size, num_tokens = job->states.num_tokens;
    for (int64_t head = 0; head < job->config.num_key_heads; head++) {
        const float *query = row_of(job->queries, token) + head * size;
        const float *key = row_of(job->keys, token) + head * size;
        float query_scale = 1, key_scale = 1;
        if (job->is_delta) {
            query_scale = 1 / sqrtf((sum_of_squares(query, size) + 1e-6f) * size);
            key_scale = 1 / sqrtf(sum_of_squares(key, size) + 1e-6f);
        }
        float *restrict prepared = job->queries_and_keys + (head * num_tokens + token) * 2 * size;
        for (int64_t i = 0; i < size; i++) prepared[i] = query[i] * query_scale;
        for (int64_t i = 0; i < size; i++) prepared[size + i] = key[i] * key_scale;
    }
    for (int64_t head = 0; head < job->config.num_heads; head++)
        job->prepared_steps[head * num_tokens + token] = prepare_step(job, token, head);
}

/* The scan */

enum { WIDTH = STATE_PANEL / LANES };

/* One value for each column of a panel. */
typedef struct {
    Floats part[WIDTH];
} PanelRow;

/* key @ state */
INLINE PanelRow recall(const float *state, const float *key, int64_t key_size) {
    PanelRow sum = {0};
    for (int64_t i = 0; i < key_size; i++, state += STATE_PANEL)
        UNROLLED for (int v = 0; v < WIDTH; v++)
            sum.part[v] = fused(AT(Floats, state + v * LANES), splat(key[i]), sum.part[v]);
    return sum;
}

/* after = decay * before + outer(key, update), and returns query @ after. The delta rule gets what
 * the next key recalls from the same pass, summed as `recall` does. */
INLINE PanelRow advance(const float *before, float *after, const float *query, int64_t key_size,
                        float decay, PanelRow update, const float *next_key, PanelRow *recalled,
                        bool is_first) {
    const float *key = query + key_size;
    PanelRow read = {0}, next = {0};
    for (int64_t i = 0; i < key_size; i++, before += STATE_PANEL, after += STATE_PANEL) {
        /* A span's first token reads the pool, where the next item's panel follows this one. */
        if (is_first) prefetch_floats(before + key_size * STATE_PANEL, STATE_PANEL);
        Floats k = splat(key[i]), q = splat(query[i]), next_k = splat(recalled ? next_key[i] : 0);
        UNROLLED for (int v = 0; v < WIDTH; v++) {
            Floats state = fused(k, update.part[v], AT(Floats, before + v * LANES) * decay);
            AT(Floats, after + v * LANES) = state;
            read.part[v] = fused(state, q, read.part[v]);
            if (recalled) next.part[v] = fused(state, next_k, next.part[v]);
        }
    }
    if (recalled) *recalled = next;
    return read;
}

INLINE void copy_row(void *target, const void *source, int64_t count) {
    if (count == STATE_PANEL)
        memcpy(target, source, sizeof(PanelRow));
    else
        memcpy(target, source, count * sizeof(float));
}

INLINE void scan_span(const ScanJob *job, int64_t sequence, int64_t head, int64_t panel,
                      float *state, bool is_delta) {
    const ScanConfig *config = &job->config;
    int64_t first = job->states.starts[sequence], end = job->states.starts[sequence + 1];
    int64_t size = config->key_size, panel_size = size * STATE_PANEL;
    int64_t place = (head * job->num_panels + panel) * panel_size;
    int64_t column = head * config->value_size + panel * STATE_PANEL;
    int64_t count = MIN(STATE_PANEL, config->value_size - panel * STATE_PANEL);
    int64_t width = config->num_heads * config->value_size;
    int64_t key_head = head / (config->num_heads / config->num_key_heads);
    const float *query =
        job->queries_and_keys + (key_head * job->states.num_tokens + first) * 2 * size;
    const float *source = source_state(&job->states, sequence);
    const float *before = source ? source + place : memset(state, 0, panel_size * sizeof(float));
    PanelRow recalled = is_delta ? recall(before, query + size, size) : (PanelRow){0};

    for (int64_t token = first; token < end; token++, query += 2 * size) {
        Step step = job->prepared_steps[head * job->states.num_tokens + token];
        PanelRow value = {0}, update, read;
        copy_row(&value, row_of(job->values, token) + column, count);
        prefetch_floats(row_of(job->values, token + 2) + column, STATE_PANEL);
        prefetch_floats(job->output + (token + 2) * width + column, STATE_PANEL);
        UNROLLED for (int v = 0; v < WIDTH; v++)
            update.part[v] = (value.part[v] - recalled.part[v] * step.decay) * step.strength;
        const float *next_key = token + 1 < end ? query + 3 * size : query;
        PanelRow *next = is_delta ? &recalled : NULL;
        if (token == first)
            read = advance(before, state, query, size, step.decay, update, next_key, next, true);
        else
            read = advance(state, state, query, size, step.decay, update, next_key, next, false);
        if (!is_delta)
            UNROLLED for (int v = 0; v < WIDTH; v++)
                read.part[v] += value.part[v] * job->skip[head];
        copy_row(job->output + token * width + column, &read, count);
        float *target = target_state(&job->states, token);
        if (target) copy_past_cache(target + place, state, panel_size);
    }
}

/* Heads are the outer loop, so that each thread's share has a part of every long span. */
static void scan_panel(const void *shared, int64_t item, int64_t worker) {
    const ScanJob *job = shared;
    int64_t panel = item % job->num_panels, span = item / job->num_panels;
    int64_t sequence = span % job->states.num_sequences, head = span / job->states.num_sequences;
    if (job->states.starts[sequence] == job->states.starts[sequence + 1]) return;
    float *state = job->panels + worker * job->config.key_size * STATE_PANEL;
    if (job->is_delta)
        scan_span(job, sequence, head, panel, state, true);
    else
        scan_span(job, sequence, head, panel, state, false);
}

/* After a scan: the gate and the norm */

static void gate_row(float *row, const float *gates, int64_t width) {
    for (int64_t i = 0; i < width; i += LANES) {
        Floats z = load_some(gates + i, width - i);
        store_some(row + i, load_some(row + i, width - i) * z * sigmoid(z), width - i);
    }
}

static void finish_token(const void *shared, int64_t token, int64_t worker) {
    const ScanJob *job = shared;
    int64_t width = job->config.num_heads * job->config.value_size;
    int64_t size = job->is_delta ? job->config.value_size : width / job->config.num_key_heads;
    float *restrict row = job->output + token * width;
    if (!job->is_delta) gate_row(row, row_of(job->gates, token), width);
    for (int64_t first = 0; first < width; first += size) {
        float factor = 1 / sqrtf(sum_of_squares(row + first, size) / size + job->config.epsilon);
        for (int64_t i = first; i < first + size; i++) row[i] = row[i] * factor * job->norm[i];
    }
    if (job->is_delta) gate_row(row, row_of(job->gates, token), width);
}

const RecurrentKernels THIS_BUILD(recurrent_kernels) = {convolve_band, prepare_token, scan_panel,
                                                        finish_token};
