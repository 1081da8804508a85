/* The EncoderAttention operator: it checks its inputs and cuts the sequences into spans. */
#include "encoder_attention.h"

enum { QKV, SEQUENCE_STARTS, COS, SIN, DISTANCE_BIAS };

static OrtStatus *bind_inputs(EncoderAttentionJob *job, const Tensor *inputs, int64_t tokens) {
    const EncoderAttentionConfig *config = &job->config;
    int64_t num_distances = last_axis(&inputs[DISTANCE_BIAS]);
    job->num_frequencies = last_axis(&inputs[COS]);
    TRY(require_rows(inputs, QKV, tokens, 3 * config->num_heads * config->head_size));
    TRY(require_rows(inputs, COS, tokens, last_axis(&inputs[SIN])));
    TRY(require_rows(inputs, SIN, tokens, job->num_frequencies));
    TRY(require_rows(inputs, DISTANCE_BIAS, config->num_heads, num_distances | 1));
    REQUIRE(2 * job->num_frequencies <= config->head_size, "there are too many frequencies");
    job->qkv = inputs[QKV].data;
    job->cos = inputs[COS].data;
    job->sin = inputs[SIN].data;
    job->distance_bias = inputs[DISTANCE_BIAS].data;
    job->max_distance = num_distances / 2;
    job->padded_size = ROUND_UP(config->head_size, WIDEST_VECTOR);
    return NULL;
}

/* Returns the number of spans. With null for `spans`, it only counts them. */
static int64_t cut_spans(const Tensor *starts, int64_t num_heads, QuerySpan *spans) {
    const int32_t *bounds = starts->data;
    int64_t count = 0;
    for (int64_t s = 0; s + 1 < starts->size; s++)
        for (int64_t head = 0, length = bounds[s + 1] - bounds[s]; head < num_heads; head++)
            for (int64_t query = 0; query < length; query += SPAN_QUERIES, count++)
                if (spans) spans[count] = (QuerySpan){bounds[s], length, head, query};
    return count;
}

static void take_scratch(EncoderAttentionJob *job, Arena *arena, int64_t num_spans,
                         int64_t longest) {
    size_t row_bytes = job->padded_size * sizeof(float), num_chunks = CEIL_DIV(longest, CHUNK_KEYS);
    size_t copy_bytes = num_chunks * CHUNK_KEYS * row_bytes >> job->config.integer_math;
    job->spans = take(arena, num_spans * sizeof(QuerySpan));
    job->workspaces = take(arena, job->config.threads * sizeof(Workspace));
    for (int64_t worker = 0; worker < job->config.threads; worker++) {
        Workspace work = {.copied = NULL};
        work.keys = take(arena, copy_bytes);
        work.values = take(arena, copy_bytes);
        work.biases = take(arena, (2 * longest + SPAN_QUERIES) * sizeof(float));
        work.units = take(arena, num_chunks * sizeof(ChunkUnits));
        work.staging = take(arena, CHUNK_KEYS * row_bytes);
        work.queries = take(arena, SPAN_QUERIES * row_bytes);
        work.totals = take(arena, SPAN_QUERIES * row_bytes);
        if (job->workspaces) job->workspaces[worker] = work;
    }
}

static OrtStatus *compute_attention(const void *attributes, const Tensor *inputs,
                                    OrtKernelContext *context) {
    static Task *const builds[] = {EACH_BUILD_ADDRESS(attend_both_ways)};
    const EncoderAttentionConfig *config = attributes;
    TRY(require_isa(config->isa));
    const Tensor *starts = &inputs[SEQUENCE_STARTS];
    const int32_t *bounds = starts->data;
    REQUIRE(starts->size && bounds[0] == 0, "the first sequence must start at 0");
    int64_t longest = 0;
    for (int64_t s = 1; s < starts->size; s++) {
        REQUIRE(bounds[s] >= bounds[s - 1], "the sequences must be in order");
        longest = MAX(longest, bounds[s] - bounds[s - 1]);
    }
    EncoderAttentionJob job = {.config = *config};
    TRY(bind_inputs(&job, inputs, bounds[starts->size - 1]));
    TRY(make_output(context, 0, &inputs[QKV], config->num_heads * config->head_size, &job.output));

    int64_t num_spans = cut_spans(starts, config->num_heads, NULL);
    Arena sizes = {0}, scratch = {0};
    take_scratch(&job, &sizes, num_spans, longest);
    TRY(borrow_scratch(sizes.used, &scratch.memory));
    take_scratch(&job, &scratch, num_spans, longest);
    cut_spans(starts, config->num_heads, job.spans);
    return run_parallel(context, config->threads, builds[config->isa], &job, num_spans);
}

const Operator encoder_attention = {
    .name = "EncoderAttention",
    .input_types = {TYPE_FLOAT, TYPE_INT32, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = SEQUENCE_STARTS + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(EncoderAttentionConfig),
    .attributes =
        (const Attribute[]){
            TARGET_ATTRIBUTES(EncoderAttentionConfig),
            INT_ATTRIBUTE(EncoderAttentionConfig, num_heads, 1, 1 << 12),
            INT_ATTRIBUTE(EncoderAttentionConfig, head_size, 1, 1 << 12),
            INT_ATTRIBUTE(EncoderAttentionConfig, window, 0, INT32_MAX),
            FLOAT_ATTRIBUTE(EncoderAttentionConfig, scale),
            INT_ATTRIBUTE(EncoderAttentionConfig, integer_math, 0, 1),
            {0},
        },
    .compute = compute_attention,
};
