/* The PagedAttention and RotaryAngles operators: they check their inputs and run the work. */
#include <math.h>

#include "attention.h"

enum { POOL, POSITIONS, STARTS, TABLES, QUERY, KEY, VALUE, COS, SIN,
       QUERY_NORM, KEY_NORM, VALUE_NORM, SINKS, LAST_VISIBLE, LATENT_QUERY };
enum { MAX_HEADS = 1024, MAX_POSITION = 1 << 30 };

static OrtStatus *bind_pool(AttentionJob *job, const Tensor *pool) {
    const AttentionConfig *config = &job->config;
    REQUIRE(config->block_size % PAGE == 0, "block_size must be a multiple of %d", PAGE);
    int64_t dims = job->key_dims + job->value_dims;
    job->page_bytes = PAGE * (dims * element_bytes(config->kv_dtype) + 2 * sizeof(float));
    job->block_bytes = last_axis(pool);
    int64_t layer_bytes = config->num_kv_heads * config->block_size / PAGE * job->page_bytes;
    REQUIRE(pool->rank == 2 && config->pool_offset + layer_bytes <= job->block_bytes,
            "the pool must be [blocks, at least %ld bytes]", config->pool_offset + layer_bytes);
    job->pool = (char *)pool->data + config->pool_offset;
    REQUIRE(((uintptr_t)job->pool | job->block_bytes) % sizeof(float) == 0,
            "the pool is misaligned");
    return NULL;
}

static OrtStatus *bind_rows(Rows *rows, const Tensor *input, int64_t num_tokens,
                            int64_t num_heads, int64_t head_size) {
    int64_t width = num_heads * head_size;
    REQUIRE(last_axis(input) == width && input->size == num_tokens * width,
            "queries, keys or values are not [%ld, %ld]", num_tokens, width);
    *rows = (Rows){input->data, width, head_size};
    return NULL;
}

static OrtStatus *bind_qkv(AttentionJob *job, const Tensor *inputs) {
    int64_t tokens = inputs[POSITIONS].size, size = job->config.head_size;
    int64_t heads = job->config.num_heads, kv_heads = job->config.num_kv_heads;
    int64_t latent_size = job->config.latent_size;
    if (latent_size)
        TRY(bind_rows(&job->latent_queries, &inputs[LATENT_QUERY], tokens, heads, latent_size));
    if (inputs[KEY].rank || inputs[VALUE].rank || latent_size) {
        TRY(bind_rows(&job->queries, &inputs[QUERY], inputs[QUERY].size ? tokens : 0, heads, size));
        TRY(bind_rows(&job->keys, &inputs[KEY], tokens, kv_heads, size));
        return bind_rows(&job->values, &inputs[VALUE], tokens, kv_heads, job->value_size);
    }
    if (last_axis(&inputs[QUERY]) == heads * size)
        return bind_rows(&job->queries, &inputs[QUERY], tokens, heads, size);
    TRY(bind_rows(&job->queries, &inputs[QUERY], tokens, heads + 2 * kv_heads, size));
    job->keys = job->values = job->queries;
    job->keys.data += heads * size;
    job->values.data += (heads + kv_heads) * size;
    return NULL;
}

static OrtStatus *bind_options(AttentionJob *job, const Tensor *inputs) {
    int64_t head_size = job->config.head_size;
    job->rotary_size = last_axis(&inputs[COS]);
    REQUIRE(2 * job->rotary_size <= head_size && inputs[SIN].size == inputs[COS].size &&
                inputs[COS].size == inputs[POSITIONS].size * job->rotary_size,
            "cos and sin must both be [tokens, at most %ld]", head_size / 2);
    for (int norm = QUERY_NORM; norm <= VALUE_NORM; norm++) {
        int64_t size = norm == VALUE_NORM ? job->value_size : head_size;
        REQUIRE(!inputs[norm].rank || inputs[norm].size == size, "a norm's weight must be [%ld]",
                size);
    }
    REQUIRE(!inputs[SINKS].rank || inputs[SINKS].size == job->config.num_heads,
            "sinks must be [%ld]", job->config.num_heads);
    TRY(require_size(inputs, LAST_VISIBLE, inputs[POSITIONS].size));
    job->last_visible = inputs[LAST_VISIBLE].rank ? inputs[LAST_VISIBLE].data : job->positions;
    job->cos = inputs[COS].data;
    job->sin = inputs[SIN].data;
    job->query_norm = inputs[QUERY_NORM].data;
    job->key_norm = inputs[KEY_NORM].data;
    job->value_norm = inputs[VALUE_NORM].data;
    job->sinks = inputs[SINKS].data;
    return NULL;
}

/* Checks one sequence's tokens [first, end) and every block they reach. */
static OrtStatus *check_sequence(const AttentionJob *job, const Tensor *inputs, int64_t sequence,
                                 int64_t first, int64_t end) {
    int64_t table_width = last_axis(&inputs[TABLES]), start = job->positions[first];
    const int32_t *table = (const int32_t *)inputs[TABLES].data + sequence * table_width;
    REQUIRE(start >= 0 && start < MAX_POSITION, "position %ld is out of range", start);
    for (int64_t token = first; token < end; token++)
        REQUIRE(job->positions[token] == start + token - first,
                "the positions of sequence %ld are not consecutive", sequence);
    for (int64_t token = end - 1, most = job->positions[token]; token >= first; token--) {
        REQUIRE(job->last_visible[token] >= job->positions[token] &&
                    job->last_visible[token] <= most,
                "a token of sequence %ld sees further than the next, or not itself", sequence);
        most = job->last_visible[token];
    }
    int64_t num_blocks = CEIL_DIV(start + end - first, job->config.block_size);
    REQUIRE(num_blocks <= table_width, "sequence %ld needs %ld blocks, but its table has %ld",
            sequence, num_blocks, table_width);
    for (int64_t i = first_visible(job, start) / job->config.block_size; i < num_blocks; i++)
        REQUIRE(table[i] >= 0 && table[i] < inputs[POOL].shape[0],
                "block %d is outside the pool of %ld", table[i], inputs[POOL].shape[0]);
    return NULL;
}

static OrtStatus *check_sequences(const AttentionJob *job, const Tensor *inputs) {
    const int32_t *starts = inputs[STARTS].data;
    int64_t num_sequences = inputs[STARTS].size - 1, num_tokens = inputs[POSITIONS].size;
    REQUIRE(inputs[TABLES].rank == 2 && inputs[TABLES].shape[0] == num_sequences,
            "block_tables must have one row for each sequence");
    REQUIRE(starts[0] == 0 && starts[num_sequences] == num_tokens,
            "sequence_starts must run from 0 to the number of tokens");
    for (int64_t s = 0; s < num_sequences; s++)
        REQUIRE(starts[s] <= starts[s + 1], "sequence_starts must not decrease");
    for (int64_t s = 0; s < num_sequences; s++)
        if (starts[s] < starts[s + 1])
            TRY(check_sequence(job, inputs, s, starts[s], starts[s + 1]));
    return NULL;
}

static OrtStatus *compute_attention(const void *attributes, const Tensor *inputs,
                                    OrtKernelContext *context) {
    static const AttentionKernels *const builds[] = {EACH_BUILD_ADDRESS(attention_kernels)};
    const AttentionConfig *config = attributes;
    TRY(require_isa(config->isa));
    REQUIRE(config->num_heads % config->num_kv_heads == 0,
            "num_heads must be a multiple of num_kv_heads");
    REQUIRE(!config->integer_math || config->kv_dtype != KV_FLOAT32,
            "a float32 pool cannot use integer math");
    const AttentionKernels *kernels = builds[config->isa];
    int64_t num_tokens = inputs[POSITIONS].size;
    int64_t value_size = config->latent_size ? config->latent_size : config->head_size;
    AttentionJob job = {
        .config = *config,
        .key_dims = ROUND_UP(config->head_size, PAGE),
        .value_dims = ROUND_UP(value_size, PAGE),
        .query_dims = ROUND_UP(config->head_size, PAGE) + ROUND_UP(config->latent_size, PAGE),
        .value_size = value_size,
        .group_size = config->num_heads / config->num_kv_heads,
        .positions = inputs[POSITIONS].data,
    };
    TRY(bind_pool(&job, &inputs[POOL]));
    TRY(bind_qkv(&job, inputs));
    TRY(bind_options(&job, inputs));
    TRY(check_sequences(&job, inputs));
    TRY(plan_attention(&job, kernels, &inputs[STARTS], &inputs[TABLES]));
    TRY(make_output(context, 0, &inputs[QUERY], config->num_heads * value_size, &job.output));
    int64_t threads = config->threads;
    if (job.keys.data) TRY(run_for_rows(context, threads, kernels->write_token, &job, num_tokens));
    if (!inputs[QUERY].size) return NULL;
    TRY(run_parallel(context, threads, kernels->attend_tile, &job, job.num_tiles));
    return run_parallel(context, threads, kernels->merge_row, &job, job.num_split_rows);
}

const Operator paged_attention = {
    .name = "PagedAttention",
    .input_types = {TYPE_UINT8, TYPE_INT64, TYPE_INT32, TYPE_INT32, TYPE_FLOAT, TYPE_FLOAT,
                    TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT,
                    TYPE_FLOAT, TYPE_INT64, TYPE_FLOAT},
    .num_required_inputs = QUERY + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(AttentionConfig),
    .attributes =
        (const Attribute[]){
            INT_ATTRIBUTE(AttentionConfig, num_heads, 1, MAX_HEADS),
            INT_ATTRIBUTE(AttentionConfig, num_kv_heads, 1, MAX_HEADS),
            INT_ATTRIBUTE(AttentionConfig, head_size, 1, MAX_HEAD_SIZE),
            INT_ATTRIBUTE(AttentionConfig, rotary_interleaved, 0, 1),
            INT_ATTRIBUTE(AttentionConfig, window, 0, INT32_MAX),
            INT_ATTRIBUTE(AttentionConfig, latent_size, 0, MAX_HEAD_SIZE),
            FLOAT_ATTRIBUTE(AttentionConfig, scale),
            FLOAT_ATTRIBUTE(AttentionConfig, softcap),
            FLOAT_ATTRIBUTE(AttentionConfig, qk_norm_epsilon),
            TARGET_ATTRIBUTES(AttentionConfig),
            INT_ATTRIBUTE(AttentionConfig, kv_dtype, KV_FLOAT32, KV_FP8_E5M2),
            INT_ATTRIBUTE(AttentionConfig, block_size, PAGE, 1 << 16),
            INT_ATTRIBUTE(AttentionConfig, pool_offset, 0, INT64_MAX / 2),
            INT_ATTRIBUTE(AttentionConfig, first_seen, 0, 1),
            INT_ATTRIBUTE(AttentionConfig, integer_math, 0, 1),
            {0},
        },
    .compute = compute_attention,
};

typedef struct {
    float factor;
} RotaryConfig;

static OrtStatus *compute_angles(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    float factor = ((const RotaryConfig *)attributes)->factor, *cosines, *sines;
    const int64_t *positions = inputs[0].data;
    const float *frequencies = inputs[1].data;
    int64_t width = inputs[1].size;
    bool has_axes = inputs[0].rank == 2; /* each frequency then has a position of its own */
    REQUIRE(!has_axes || last_axis(&inputs[0]) == width, "positions must be [tokens, %ld]", width);
    int64_t num_tokens = has_axes ? inputs[0].shape[0] : inputs[0].size;
    Tensor rows = {.rank = 2, .shape = {num_tokens}};
    TRY(make_output(context, 0, &rows, width, &cosines));
    TRY(make_output(context, 1, &rows, width, &sines));
    for (int64_t token = 0; token < num_tokens; token++)
        for (int64_t i = 0; i < width; i++) {
            float angle = (float)positions[has_axes ? token * width + i : token] * frequencies[i];
            *cosines++ = factor * cosf(angle);
            *sines++ = factor * sinf(angle);
        }
    return NULL;
}

const Operator rotary_angles = {
    .name = "RotaryAngles",
    .input_types = {TYPE_INT64, TYPE_FLOAT},
    .num_required_inputs = 2,
    .output_types = {TYPE_FLOAT, TYPE_FLOAT},
    .config_size = sizeof(RotaryConfig),
    .attributes = (const Attribute[]){FLOAT_ATTRIBUTE(RotaryConfig, factor), {0}},
    .compute = compute_angles,
};
