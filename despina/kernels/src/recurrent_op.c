/* The ShortConv, GatedDeltaScan and Mamba2Scan operators: they check inputs and plan the work. */
#include "recurrent.h"

enum { POOL, POSITIONS, STARTS, SOURCES, TARGETS, ROWS };
enum { CONV_WEIGHT = ROWS + 1, CONV_BIAS };
enum { CONVOLVED = ROWS + 1, DECAY_RATE, STEP_BIAS, NORM, SKIP };
enum { MAX_HEADS = 1 << 12 };

static const RecurrentKernels *const BUILDS[] = {EACH_BUILD_ADDRESS(recurrent_kernels)};

#define STATE_INPUT_TYPES TYPE_UINT8, TYPE_INT64, TYPE_INT32, TYPE_INT32, TYPE_INT32
#define STATE_ATTRIBUTES(Config) \
    TARGET_ATTRIBUTES(Config), INT_ATTRIBUTE(Config, pool_offset, 0, INT64_MAX / 2)

/* Slots */

static OrtStatus *check_span(const States *states, int64_t sequence, int64_t num_slots) {
    int64_t first = states->starts[sequence], end = states->starts[sequence + 1];
    if (first == end) return NULL;
    int64_t start = states->positions[first], source = source_slot(states, sequence);
    REQUIRE(start >= 0, "position %ld is out of range", start);
    REQUIRE(!start || (source >= 0 && source < num_slots),
            "state source %ld is outside the pool of %ld", source, num_slots);
    int64_t replayed = num_replayed(states, sequence);
    REQUIRE(replayed >= 0 && replayed <= MAX_LOGGED, "a log has no %ld tokens to replay", replayed);
    REQUIRE(states->targets[end - 1] != -1, "the last token of sequence %ld has no state target",
            sequence);
    for (int64_t token = first, room = 0; token < end; token++) {
        int64_t slot = states->targets[token];
        room = slot == LOGGED ? room - 1 : slot < 0 ? 0 : MAX_LOGGED;
        REQUIRE(room >= 0, "a token of sequence %ld has no log to go in", sequence);
    }
    return NULL;
}

/* Threads would race for a slot that is written twice, or both read and written. */
static OrtStatus *check_targets(const States *states, int64_t num_slots) {
    char *is_taken; /* only the entries of targets are ever read */
    TRY(borrow_scratch(num_slots, &is_taken));
    for (int64_t token = 0; token < states->num_tokens; token++) {
        int64_t slot = states->targets[token];
        REQUIRE(slot >= LOGGED && slot < num_slots, "state target %ld is outside the pool of %ld",
                slot, num_slots);
        if (slot >= 0) is_taken[slot] = false;
    }
    for (int64_t s = 0; s < states->num_sequences; s++)
        if (states->starts[s] < states->starts[s + 1] && source_state(states, s))
            is_taken[source_slot(states, s)] = true;
    for (int64_t token = 0; token < states->num_tokens; token++) {
        int64_t slot = states->targets[token];
        REQUIRE(slot < 0 || !is_taken[slot]++, "state target %ld is also another source or target",
                slot);
    }
    return NULL;
}

static OrtStatus *bind_states(States *states, const Tensor *inputs, int64_t offset,
                              int64_t num_floats) {
    const Tensor *pool = &inputs[POOL];
    int64_t end = offset + num_floats * sizeof(float);
    REQUIRE(pool->rank == 2 && end <= last_axis(pool),
            "the pool must be [slots, at least %ld bytes]", end);
    bool has_replays = inputs[SOURCES].rank == 2 && last_axis(&inputs[SOURCES]) == 2;
    *states = (States){
        .pool = (char *)pool->data + offset,
        .slot_bytes = last_axis(pool),
        .num_sequences = inputs[SOURCES].size >> has_replays,
        .num_tokens = inputs[POSITIONS].size,
        .positions = inputs[POSITIONS].data,
        .starts = inputs[STARTS].data,
        .sources = inputs[SOURCES].data,
        .targets = inputs[TARGETS].data,
        .has_replays = has_replays,
    };
    REQUIRE(((uintptr_t)states->pool | states->slot_bytes) % sizeof(float) == 0,
            "the pool is misaligned");
    REQUIRE(inputs[STARTS].size == states->num_sequences + 1 &&
                inputs[TARGETS].size == states->num_tokens,
            "each sequence needs one state source, and each token one state target");
    REQUIRE(states->starts[0] == 0 && states->starts[states->num_sequences] == states->num_tokens,
            "sequence_starts must run from 0 to the number of tokens");
    for (int64_t s = 0; s < states->num_sequences; s++)
        REQUIRE(states->starts[s] <= states->starts[s + 1], "sequence_starts must not decrease");
    for (int64_t s = 0; s < states->num_sequences; s++) TRY(check_span(states, s, pool->shape[0]));
    return check_targets(states, pool->shape[0]);
}

/* The convolution */

static OrtStatus *compute_conv(const void *attributes, const Tensor *inputs,
                               OrtKernelContext *context) {
    const ConvConfig *config = attributes;
    TRY(require_isa(config->isa));
    ConvJob job = {.config = *config, .row_width = last_axis(&inputs[ROWS])};
    States *states = &job.states;
    TRY(bind_states(states, inputs, config->pool_offset,
                    (config->taps - 1 + MAX_LOGGED) * config->channels));
    int64_t needed = config->first_column + (config->gated ? 3 : 1) * config->channels;
    TRY(require_rows(inputs, ROWS, states->num_tokens, MAX(needed, job.row_width)));
    TRY(require_size(inputs, CONV_WEIGHT, config->taps * config->channels));
    TRY(require_size(inputs, CONV_BIAS, config->channels));
    job.rows = (const float *)inputs[ROWS].data + config->first_column;
    job.weight = inputs[CONV_WEIGHT].data;
    job.bias = inputs[CONV_BIAS].data;
    TRY(borrow_scratch(states->num_tokens * sizeof(int32_t), (char **)&job.sequence_of_token));
    for (int64_t s = 0; s < states->num_sequences; s++)
        for (int64_t token = states->starts[s]; token < states->starts[s + 1]; token++)
            job.sequence_of_token[token] = s;
    TRY(make_output(context, 0, &inputs[ROWS], config->channels, &job.output));
    return run_parallel(context, config->threads, BUILDS[config->isa]->convolve_band, &job,
                        CEIL_DIV(config->channels, CONV_BAND) * states->num_tokens);
}

const Operator short_conv = {
    .name = "ShortConv",
    .input_types = {STATE_INPUT_TYPES, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = CONV_WEIGHT + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(ConvConfig),
    .attributes =
        (const Attribute[]){
            STATE_ATTRIBUTES(ConvConfig),
            INT_ATTRIBUTE(ConvConfig, channels, 1, MAX_WIDTH),
            INT_ATTRIBUTE(ConvConfig, taps, 1, MAX_TAPS),
            INT_ATTRIBUTE(ConvConfig, first_column, 0, MAX_WIDTH),
            INT_ATTRIBUTE(ConvConfig, gated, 0, 1),
            {0},
        },
    .compute = compute_conv,
};

/* The scans */

static Columns columns_from(const Tensor *tensor, int64_t first) {
    return (Columns){(const float *)tensor->data + first, last_axis(tensor)};
}

static OrtStatus *bind_columns(ScanJob *job, const Tensor *inputs) {
    int64_t heads = job->config.num_heads, values = heads * job->config.value_size;
    int64_t keys = job->config.num_key_heads * job->config.key_size, mixed = 2 * keys + values;
    int64_t width = mixed + values + (job->is_delta ? 2 : 1) * heads;
    TRY(require_rows(inputs, ROWS, job->states.num_tokens, width));
    TRY(require_rows(inputs, CONVOLVED, job->states.num_tokens, mixed));
    job->queries = columns_from(&inputs[CONVOLVED], job->is_delta ? 0 : values + keys);
    job->keys = columns_from(&inputs[CONVOLVED], job->is_delta ? keys : values);
    job->values = columns_from(&inputs[CONVOLVED], job->is_delta ? 2 * keys : 0);
    job->gates = columns_from(&inputs[ROWS], job->is_delta ? mixed : 0);
    job->strengths = columns_from(&inputs[ROWS], mixed + values);
    job->steps = columns_from(&inputs[ROWS], width - heads);
    for (int i = DECAY_RATE; i <= SKIP; i++)
        TRY(require_size(inputs, i, i == NORM ? values : heads));
    job->decay_rate = inputs[DECAY_RATE].data;
    job->step_bias = inputs[STEP_BIAS].data;
    job->norm = inputs[NORM].data;
    job->skip = inputs[SKIP].data;
    return NULL;
}

static OrtStatus *reserve_scratch(ScanJob *job) {
    const ScanConfig *config = &job->config;
    size_t panels = config->threads * config->key_size * STATE_PANEL;
    size_t keys = job->states.num_tokens * config->num_key_heads * 2 * config->key_size;
    size_t steps = job->states.num_tokens * config->num_heads;
    TRY(borrow_scratch((panels + keys) * sizeof(float) + steps * sizeof(Step),
                       (char **)&job->panels));
    job->queries_and_keys = job->panels + panels;
    job->prepared_steps = (Step *)(job->queries_and_keys + keys);
    return NULL;
}

static OrtStatus *compute_scan(const ScanConfig *config, const Tensor *inputs,
                               OrtKernelContext *context, bool is_delta) {
    TRY(require_isa(config->isa));
    REQUIRE(config->num_heads % config->num_key_heads == 0,
            "num_heads must be a multiple of num_key_heads");
    const RecurrentKernels *kernels = BUILDS[config->isa];
    ScanJob job = {.config = *config, .is_delta = is_delta};
    job.num_panels = CEIL_DIV(config->value_size, STATE_PANEL);
    int64_t all_panels = config->num_heads * job.num_panels;
    job.log_offset = all_panels * config->key_size * STATE_PANEL;
    job.logged_keys = all_panels * STATE_PANEL;
    job.logged_decays = job.logged_keys + config->num_key_heads * config->key_size;
    job.entry_size = job.logged_decays + config->num_heads;
    TRY(bind_states(&job.states, inputs, config->pool_offset,
                    job.log_offset + MAX_LOGGED * job.entry_size));
    TRY(bind_columns(&job, inputs));
    TRY(reserve_scratch(&job));
    TRY(make_output(context, 0, &inputs[ROWS], config->num_heads * config->value_size,
                    &job.output));
    int64_t num_tokens = job.states.num_tokens;
    TRY(run_for_rows(context, config->threads, kernels->prepare_token, &job, num_tokens));
    TRY(run_parallel(context, config->threads, kernels->scan_panel, &job,
                     all_panels * job.states.num_sequences));
    return run_for_rows(context, config->threads, kernels->finish_token, &job, num_tokens);
}

static OrtStatus *compute_delta(const void *config, const Tensor *inputs,
                                OrtKernelContext *context) {
    return compute_scan(config, inputs, context, true);
}

static OrtStatus *compute_mamba2(const void *config, const Tensor *inputs,
                                 OrtKernelContext *context) {
    return compute_scan(config, inputs, context, false);
}

#define SCAN_INPUT_TYPES \
    STATE_INPUT_TYPES, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT
#define SCAN_ATTRIBUTES                                                                \
    STATE_ATTRIBUTES(ScanConfig), INT_ATTRIBUTE(ScanConfig, num_heads, 1, MAX_HEADS), \
        INT_ATTRIBUTE(ScanConfig, num_key_heads, 1, MAX_HEADS),                        \
        INT_ATTRIBUTE(ScanConfig, key_size, 1, MAX_KEY_SIZE),                          \
        INT_ATTRIBUTE(ScanConfig, value_size, 1, MAX_KEY_SIZE), FLOAT_ATTRIBUTE(ScanConfig, epsilon)

const Operator gated_delta_scan = {
    .name = "GatedDeltaScan",
    .input_types = {SCAN_INPUT_TYPES},
    .num_required_inputs = NORM + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(ScanConfig),
    .attributes = (const Attribute[]){SCAN_ATTRIBUTES, {0}},
    .compute = compute_delta,
};

const Operator mamba2_scan = {
    .name = "Mamba2Scan",
    .input_types = {SCAN_INPUT_TYPES, TYPE_FLOAT},
    .num_required_inputs = SKIP + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(ScanConfig),
    .attributes =
        (const Attribute[]){
            SCAN_ATTRIBUTES,
            FLOAT_ATTRIBUTE(ScanConfig, min_step),
            FLOAT_ATTRIBUTE(ScanConfig, max_step),
            {0},
        },
    .compute = compute_mamba2,
};
