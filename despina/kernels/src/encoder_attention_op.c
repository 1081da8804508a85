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
    job->padded_head_size = ROUND_UP(config->head_size, WIDEST_VECTOR);
    return NULL;
}

/* Returns the number of spans. With null for `spans`, it only counts them. */
static int64_t cut_spans(const Tensor *starts, int64_t window, QuerySpan *spans) {
    const int32_t *bounds = starts->data;
    int64_t count = 0;
    for (int64_t s = 0; s + 1 < starts->size; s++)
        for (int64_t row = bounds[s], end = bounds[s + 1]; row < end; row += SPAN_TOKENS, count++) {
            int64_t rows = MIN(SPAN_TOKENS, end - row), reach = window ? window : end;
            int64_t first_key = MAX(bounds[s], row - reach), end_key = MIN(end, row + rows + reach);
            if (spans) spans[count] = (QuerySpan){row, rows, first_key, end_key - first_key};
        }
    return count;
}

static void take_scratch(EncoderAttentionJob *job, Arena *arena, int64_t num_spans,
                         int64_t longest) {
    size_t stride = key_stride(longest) * sizeof(float), padded = job->padded_head_size;
    job->spans = take(arena, num_spans * sizeof(QuerySpan));
    job->workspaces = take(arena, job->config.threads * sizeof(Workspace));
    for (int64_t worker = 0; worker < job->config.threads; worker++) {
        Workspace work;
        work.keys = take(arena, padded * stride);
        work.values = take(arena, padded * stride);
        work.biases = take(arena, SPAN_TOKENS * sizeof(float) + stride);
        work.queries = take(arena, QUERY_TILE * padded * sizeof(float));
        work.scores = take(arena, QUERY_TILE * stride);
        work.results = take(arena, QUERY_TILE * padded * sizeof(float));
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

    int64_t num_spans = cut_spans(starts, config->window, NULL);
    Arena sizes = {0}, scratch = {0};
    take_scratch(&job, &sizes, num_spans, longest);
    TRY(borrow_scratch(sizes.used, &scratch.memory));
    take_scratch(&job, &scratch, num_spans, longest);
    cut_spans(starts, config->window, job.spans);
    return run_parallel(context, config->threads, builds[config->isa], &job,
                        num_spans * config->num_heads);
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
            {0},
        },
    .compute = compute_attention,
};
