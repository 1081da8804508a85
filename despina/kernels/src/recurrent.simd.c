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
    if (source) source += num_replayed(&job->states, sequence) * config->channels;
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
                     float *logged, int64_t channel, int64_t count, int64_t num_taps) {
    int64_t channels = job->config.channels;
    Floats sum = job->bias ? load_some(job->bias + channel, count) : splat(0);
    for (int64_t i = 0; i < num_taps; i++) {
        Floats x = taps[i].values ? load_some(taps[i].values + channel, count) : splat(0);
        if (taps[i].gates) x *= load_some(taps[i].gates + channel, count);
        sum = fused(x, load_some(job->weight + i * channels + channel, count), sum);
        if (target && i) store_some(target + (i - 1) * channels + channel, x, count);
        if (logged && i == num_taps - 1) store_some(logged + channel, x, count);
    }
    const float *gates = taps[num_taps - 1].gates;
    sum *= gates ? load_some(gates + channels + channel, count) : sigmoid(sum);
    store_some(job->output + token * channels + channel, sum, count);
}

static void convolve_band(const void *shared, int64_t item, int64_t worker) {
    const ConvJob job = *(const ConvJob *)shared;
    int64_t token = item % job.states.num_tokens;
    int64_t channel = item / job.states.num_tokens * CONV_BAND;
    int64_t end = MIN(channel + CONV_BAND, job.config.channels), num_taps = job.config.taps;
    Tap taps[MAX_TAPS];
    find_taps(&job, token, taps);
    float *target = target_state(&job.states, token);
    int64_t channels = job.config.channels;
    float *logged = log_entry(&job.states, token, (num_taps - 1) * channels, channels);
    const float *next_row = job.rows + (token + 1) * job.row_width;
    for (; channel + LANES <= end; channel += LANES) {
        prefetch_floats(next_row + channel, LANES);
        prefetch_floats(job.output + (token + 1) * channels + channel, LANES);
        if (num_taps == 4 && !target && !logged) /* most of any prompt, so it has its own loop */
            convolve(&job, taps, token, NULL, NULL, channel, LANES, 4);
        else
            convolve(&job, taps, token, target, logged, channel, LANES, num_taps);
    }
    if (channel < end) convolve(&job, taps, token, target, logged, channel, end - channel, num_taps);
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
    float *entry = log_entry(&job->states, token, job->log_offset, job->entry_size);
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
        if (entry)
            memcpy(entry + job->logged_keys + head * size, prepared + size, size * sizeof(float));
    }
    for (int64_t head = 0; head < job->config.num_heads; head++) {
        Step step = job->prepared_steps[head * num_tokens + token] = prepare_step(job, token, head);
        if (entry) entry[job->logged_decays + head] = step.decay;
    }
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

/* One token's work on one panel: after = decay * before + outer(key, update). */
typedef struct {
    const float *before, *query, *key;
    float *after, *target, decay;
    int64_t key_size;
    PanelRow update;
} Pass;

/* Returns query @ after. The delta rule also wants `recall` of the next key, from the same loads.
 * A span's last pass keeps no `after` for a next one, and fetches the `upcoming` panel instead. */
INLINE PanelRow advance(const Pass *pass, PanelRow *recalled, bool has_target, bool is_last,
                        const float *upcoming) {
    const float *next_key = pass->key + 2 * pass->key_size;
    PanelRow read = {0}, next = {0};
    for (int64_t i = 0; i < pass->key_size; i++) {
        if (is_last) prefetch_floats(upcoming + i * STATE_PANEL, STATE_PANEL);
        Floats key = splat(pass->key[i]), query = splat(pass->query[i]);
        Floats following = splat(recalled ? next_key[i] : 0);
        UNROLLED for (int v = 0; v < WIDTH; v++) {
            int64_t place = i * STATE_PANEL + v * LANES;
            Floats state =
                fused(key, pass->update.part[v], AT(Floats, pass->before + place) * pass->decay);
            if (has_target) store_past_cache(pass->target + place, state);
            if (!is_last) AT(Floats, pass->after + place) = state;
            read.part[v] = fused(state, query, read.part[v]);
            if (recalled) next.part[v] = fused(state, following, next.part[v]);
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

/* One work item. `source` is null for zeros, and for an empty span. */
typedef struct {
    int64_t head, panel, first, end, place, num_replayed;
    const float *source;
} Item;

/* Heads are the outer loop, so that each thread's share has a part of every long span. */
static Item find_item(const ScanJob *job, int64_t index) {
    const States *states = &job->states;
    int64_t span = index / job->num_panels, sequence = span % states->num_sequences;
    Item item = {.head = span / states->num_sequences, .panel = index % job->num_panels};
    item.first = states->starts[sequence];
    item.end = states->starts[sequence + 1];
    item.place = (item.head * job->num_panels + item.panel) * job->config.key_size * STATE_PANEL;
    const float *source = item.first < item.end ? source_state(states, sequence) : NULL;
    item.source = source ? source + item.place : NULL;
    item.num_replayed = source ? num_replayed(states, sequence) : 0;
    return item;
}

/* Returns the panel that the span starts from. */
static const float *replay_log(const ScanJob *job, const Item *item, int64_t key_head,
                               float *state) {
    int64_t size = job->config.key_size;
    if (!item->source) return memset(state, 0, size * sizeof(PanelRow));
    const float *before = item->source, *entry = before - item->place + job->log_offset;
    for (int64_t i = 0; i < item->num_replayed; i++, entry += job->entry_size, before = state) {
        const float *key = entry + job->logged_keys + key_head * size;
        Pass pass = {before, key, key, state, NULL, entry[job->logged_decays + item->head],
                     .key_size = size};
        memcpy(&pass.update, entry + item->place / size, sizeof(PanelRow));
        advance(&pass, NULL, false, false, NULL);
    }
    return before;
}

INLINE void scan_span(const ScanJob *job, const Item *item, float *state, const float *upcoming,
                      bool is_delta) {
    const ScanConfig *config = &job->config;
    int64_t size = config->key_size;
    int64_t column = item->head * config->value_size + item->panel * STATE_PANEL;
    int64_t count = MIN(STATE_PANEL, config->value_size - item->panel * STATE_PANEL);
    int64_t width = config->num_heads * config->value_size, num_tokens = job->states.num_tokens;
    int64_t key_head = item->head / (config->num_heads / config->num_key_heads);
    const float *queries = job->queries_and_keys + key_head * num_tokens * 2 * size;
    const float *before = replay_log(job, item, key_head, state);
    PanelRow recalled = {0};
    if (is_delta) recalled = recall(before, queries + (2 * item->first + 1) * size, size);

    for (int64_t token = item->first; token < item->end; token++, before = state) {
        Step step = job->prepared_steps[item->head * num_tokens + token];
        const float *query = queries + 2 * token * size;
        Pass pass = {before, query, query + size, state, NULL, step.decay, .key_size = size};
        PanelRow value = {0}, read;
        copy_row(&value, row_of(job->values, token) + column, count);
        prefetch_floats(row_of(job->values, token + 2) + column, STATE_PANEL);
        prefetch_floats(job->output + (token + 2) * width + column, STATE_PANEL);
        UNROLLED for (int v = 0; v < WIDTH; v++)
            pass.update.part[v] = (value.part[v] - recalled.part[v] * step.decay) * step.strength;
        float *entry = log_entry(&job->states, token, job->log_offset, job->entry_size);
        if (entry) memcpy(entry + item->place / size, &pass.update, sizeof(PanelRow));
        float *target = target_state(&job->states, token);
        if (target) pass.target = target + item->place;
        PanelRow *next = is_delta ? &recalled : NULL;
        if (token + 1 == item->end)
            read = target ? advance(&pass, NULL, true, true, upcoming)
                          : advance(&pass, NULL, false, true, upcoming);
        else
            read = target ? advance(&pass, next, true, false, NULL)
                          : advance(&pass, next, false, false, NULL);
        if (!is_delta)
            UNROLLED for (int v = 0; v < WIDTH; v++)
                read.part[v] += value.part[v] * job->skip[item->head];
        copy_row(job->output + token * width + column, &read, count);
    }
    finish_stores();
}

static void scan_panel(const void *shared, int64_t index, int64_t worker) {
    const ScanJob *job = shared;
    Item item = find_item(job, index), next = find_item(job, index + 1);
    if (item.first == item.end) return;
    float *state = job->panels + worker * job->config.key_size * STATE_PANEL;
    const float *upcoming = next.source ? next.source : state;
    if (job->is_delta)
        scan_span(job, &item, state, upcoming, true);
    else
        scan_span(job, &item, state, upcoming, false);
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
