/* The Router, FloatExperts and PackedExperts operators: they check inputs and plan the work. */
#include <string.h>

#include "read_ahead.h"

static const ExpertsKernels *const BUILDS[] = {EACH_BUILD_ADDRESS(experts_kernels)};
static const MatMulKernels *const MATMUL_BUILDS[] = {EACH_BUILD_ADDRESS(matmul_kernels)};

/* The router */

enum { INPUT, WEIGHT, BIAS, CHOICE_BIAS, GAINS };

static OrtStatus *count_tokens(const Tensor *input, int64_t *num_tokens) {
    REQUIRE(last_axis(input) > 0, "the input's rows are empty");
    *num_tokens = input->size / last_axis(input);
    return NULL;
}

static OrtStatus *compute_router(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    const RouterConfig *config = attributes;
    TRY(require_isa(config->isa));
    int64_t num_experts = config->num_experts, group_size = num_experts / config->num_groups;
    REQUIRE(num_experts % config->num_groups == 0 && config->top_groups <= config->num_groups &&
                config->top_k <= config->top_groups * group_size &&
                (group_size > 1 || config->top_groups == config->num_groups),
            "the experts, groups and choices do not fit together");
    RouterJob job = {
        .config = *config,
        .depth = last_axis(&inputs[INPUT]),
        .input = inputs[INPUT].data,
        .weight = inputs[WEIGHT].data,
        .bias = inputs[BIAS].data,
        .choice_bias = inputs[CHOICE_BIAS].data,
        .gains = inputs[GAINS].data,
    };
    TRY(count_tokens(&inputs[INPUT], &job.num_tokens));
    TRY(require_rows(inputs, WEIGHT, num_experts, job.depth));
    for (int i = BIAS; i <= GAINS; i++) TRY(require_size(inputs, i, num_experts));
    TRY(borrow_scratch(job.num_tokens * num_experts * sizeof(float), (char **)&job.scores));
    TRY(make_output(context, 0, &inputs[INPUT], config->top_k, &job.shares));
    TRY(make_output(context, 1, &inputs[INPUT], config->top_k, (float **)&job.ids));
    const ExpertsKernels *kernels = BUILDS[config->isa];
    int64_t parts = CEIL_DIV(job.num_tokens, ROUTER_TOKENS) * CEIL_DIV(num_experts, ROUTER_EXPERTS);
    TRY(run_parallel(context, config->threads, kernels->score_experts, &job, parts));
    return run_for_rows(context, config->threads, kernels->choose_experts, &job, job.num_tokens);
}

const Operator router = {
    .name = "Router",
    .input_types = {TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = WEIGHT + 1,
    .output_types = {TYPE_FLOAT, TYPE_INT32},
    .config_size = sizeof(RouterConfig),
    .attributes =
        (const Attribute[]){
            TARGET_ATTRIBUTES(RouterConfig),
            INT_ATTRIBUTE(RouterConfig, num_experts, 1, MAX_EXPERTS),
            INT_ATTRIBUTE(RouterConfig, top_k, 1, MAX_TOP_K),
            INT_ATTRIBUTE(RouterConfig, scoring, SOFTMAX, SIGMOID),
            INT_ATTRIBUTE(RouterConfig, renormalize, 0, 1),
            INT_ATTRIBUTE(RouterConfig, num_groups, 1, MAX_EXPERTS),
            INT_ATTRIBUTE(RouterConfig, top_groups, 1, MAX_EXPERTS),
            FLOAT_ATTRIBUTE(RouterConfig, epsilon),
            {0},
        },
    .compute = compute_router,
};

/* The experts */

enum { SHARES = INPUT + 1, IDS, UP_BIAS, DOWN_BIAS, UP, DOWN };

/* These wait for memory, which is fastest when each expert is read from end to end. */
enum { FEW_TOKENS = 16 };

typedef struct {
    int64_t isa, threads, num_experts, reads_ahead;
    PackedMatrix up, down;
} ExpertsConfig;

OrtStatus *bind_projection(Projection *projection, const Tensor *inputs, int weights,
                           int64_t num_experts, bool is_packed) {
    MatMulJob *matmul = &projection->matmul;
    const PackedMatrix *matrix = &matmul->matrix;
    if (is_packed) return bind_weights(matmul, &inputs[weights], num_experts);
    REQUIRE(inputs[weights].rank, "input %d is missing", weights);
    matmul->num_panels = CEIL_DIV(matrix->columns, panel_width(&matrix->activation));
    projection->floats = inputs[weights].data;
    return require_rows(inputs, weights, all_columns(matrix, num_experts), matrix->depth);
}

static size_t lay_out_scratch(ExpertsJob *job, const ExpertsConfig *config, int64_t rows,
                              char *memory) {
    Arena arena = {memory, 0};
    size_t sums = config->threads * (job->num_tokens + job->max_band_rows) * PANEL;
    job->bands = take(&arena, rows * sizeof(Band));
    job->row_of_choice = take(&arena, rows * sizeof(int32_t));
    job->token_of_row = take(&arena, rows * sizeof(int32_t));
    job->share_of_row = take(&arena, rows * sizeof(float));
    job->sums = take(&arena, sums * sizeof(float));
    job->up.matmul.output = take(&arena, rows * config->up.columns * sizeof(float));
    job->down.matmul.input = job->up.matmul.output;
    if (current_groups()->has_whole_experts || job->num_tokens <= FEW_TOKENS)
        job->down.matmul.output = /* the last panel is read whole */
            take(&arena, (rows * config->down.columns + PANEL) * sizeof(float));
    take_matmul_scratch(&job->up.matmul, &arena, rows, config->threads);
    take_matmul_scratch(&job->down.matmul, &arena, rows, config->threads);
    return arena.used;
}

/* A counting sort. Each expert's rows start on a tile's edge, and are cut into bands. */
static OrtStatus *sort_rows(ExpertsJob *job, const ExpertsConfig *config, const Tensor *inputs) {
    const int32_t *ids = inputs[IDS].data;
    int64_t tile = MATMUL_BUILDS[config->isa]->tile_rows, num_choices = inputs[IDS].size, rows = 0;
    int64_t counts[config->num_experts], next_row[config->num_experts];
    REQUIRE(num_choices < INT32_MAX / 2, "there are too many tokens");
    memset(counts, 0, sizeof counts);
    for (int64_t i = 0; i < num_choices; i++) {
        REQUIRE(ids[i] >= 0 && ids[i] < config->num_experts, "there is no expert %d", ids[i]);
        counts[ids[i]]++;
    }
    for (int64_t expert = 0; expert < config->num_experts; expert++) {
        next_row[expert] = rows;
        rows += ROUND_UP(counts[expert], tile);
    }
    job->max_band_rows = ROUND_UP(CEIL_DIV(BAND_BYTES, config->up.depth), tile);
    char *scratch;
    TRY(borrow_scratch(lay_out_scratch(job, config, rows, NULL), &scratch));
    lay_out_scratch(job, config, rows, scratch);
    for (int64_t expert = 0; expert < config->num_experts; expert++)
        for (int64_t done = 0; done < counts[expert]; done += job->max_band_rows)
            job->bands[job->num_bands++] = (Band){expert, next_row[expert] + done,
                                                  MIN(job->max_band_rows, counts[expert] - done)};
    for (int64_t i = 0; i < num_choices; i++) {
        int64_t row = job->row_of_choice[i] = next_row[ids[i]]++;
        job->token_of_row[row] = i / job->top_k;
        job->share_of_row[row] = ((const float *)inputs[SHARES].data)[i];
    }
    return NULL;
}

/* A group of threads has either its own experts, or its own panels of each. */
static OrtStatus *run_for_bands(OrtKernelContext *context, const ExpertsConfig *config, Task *task,
                                const ExpertsJob *job, int64_t num_panels) {
    const ThreadGroups *groups = current_groups();
    if (!groups->has_whole_experts)
        return run_for_panels(context, config->threads, task, job, job->num_bands, num_panels);
    int64_t bounds[MAX_GROUPS + 1], band = 0;
    for (int64_t group = 0; group <= groups->count; group++) {
        int64_t first_expert = group * config->num_experts / groups->count;
        while (band < job->num_bands && job->bands[band].expert < first_expert) band++;
        bounds[group] = band * num_panels;
    }
    return run_in_groups(context, config->threads, task, job, 1, bounds);
}

static OrtStatus *compute_experts(const ExpertsConfig *config, const Tensor *inputs,
                                  OrtKernelContext *context, bool is_packed) {
    TRY(require_isa(config->isa));
    REQUIRE(config->down.depth == config->up.columns, "the two matrices do not fit together");
    ExpertsJob job = {.top_k = last_axis(&inputs[IDS])};
    TRY(count_tokens(&inputs[IDS], &job.num_tokens));
    TRY(require_rows(inputs, INPUT, job.num_tokens, config->up.depth));
    TRY(require_rows(inputs, SHARES, job.num_tokens, job.top_k));
    int64_t num_experts = config->num_experts, threads = config->threads;
    TRY(require_size(inputs, UP_BIAS, all_columns(&config->up, num_experts)));
    TRY(require_size(inputs, DOWN_BIAS, all_columns(&config->down, num_experts)));
    job.up.matmul = (MatMulJob){.matrix = config->up, .bias = inputs[UP_BIAS].data};
    job.down.matmul = (MatMulJob){.matrix = config->down, .bias = inputs[DOWN_BIAS].data};
    TRY(bind_projection(&job.up, inputs, UP, num_experts, is_packed));
    TRY(bind_projection(&job.down, inputs, DOWN, num_experts, is_packed));
    choose_amx(&job.up.matmul, config->isa, job.num_tokens);
    choose_amx(&job.down.matmul, config->isa, job.num_tokens);
    TRY(sort_rows(&job, config, inputs));
    job.up.matmul.input = inputs[INPUT].data;
    TRY(make_output(context, 0, &inputs[INPUT], config->down.columns, &job.output));

    const ExpertsKernels *kernels = BUILDS[config->isa];
    bool reads_all = config->reads_ahead && 4 * job.num_bands >= 3 * num_experts;
    if (reads_all)
        use_huge_pages(&job, num_experts, true);
    else if (config->reads_ahead)
        TRY(run_parallel(context, threads, read_ahead, &job, 2 * job.num_bands));
    if (is_packed) TRY(run_for_rows(context, threads, kernels->spread_token, &job, job.num_tokens));
    TRY(run_for_bands(context, config, kernels->multiply_up, &job, job.up.matmul.num_panels));
    if (is_packed)
        TRY(run_parallel(context, threads, kernels->quantize_inner, &job, job.num_bands));
    int64_t num_panels = job.down.matmul.num_panels;
    if (job.down.matmul.output)
        TRY(run_for_bands(context, config, kernels->multiply_down, &job, num_panels));
    if (job.num_tokens == 1) threads = 1; /* its sum is done before another thread could start */
    TRY(run_for_panels(context, threads, kernels->sum_panel, &job, 1, num_panels));
    if (reads_all) use_huge_pages(&job, num_experts, false);
    return NULL;
}

static OrtStatus *compute_floats(const void *config, const Tensor *inputs,
                                 OrtKernelContext *context) {
    return compute_experts(config, inputs, context, false);
}

static OrtStatus *compute_packed(const void *config, const Tensor *inputs,
                                 OrtKernelContext *context) {
    return compute_experts(config, inputs, context, true);
}

#define EXPERTS_INPUT_TYPES TYPE_FLOAT, TYPE_FLOAT, TYPE_INT32, TYPE_FLOAT, TYPE_FLOAT
#define EXPERTS_ATTRIBUTES                                                                      \
    TARGET_ATTRIBUTES(ExpertsConfig), INT_ATTRIBUTE(ExpertsConfig, num_experts, 1, MAX_EXPERTS), \
        INT_ATTRIBUTE(ExpertsConfig, reads_ahead, 0, 1), SHAPE_ATTRIBUTES(ExpertsConfig, up),   \
        ACTIVATION_ATTRIBUTES(ExpertsConfig, up), SHAPE_ATTRIBUTES(ExpertsConfig, down)

const Operator float_experts = {
    .name = "FloatExperts",
    .input_types = {EXPERTS_INPUT_TYPES, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = IDS + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(ExpertsConfig),
    .attributes = (const Attribute[]){EXPERTS_ATTRIBUTES, {0}},
    .compute = compute_floats,
};

const Operator packed_experts = {
    .name = "PackedExperts",
    .input_types = {EXPERTS_INPUT_TYPES, TYPE_UINT8, TYPE_UINT8},
    .num_required_inputs = IDS + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(ExpertsConfig),
    .attributes =
        (const Attribute[]){
            EXPERTS_ATTRIBUTES,
            PACKING_ATTRIBUTES(ExpertsConfig, up),
            PACKING_ATTRIBUTES(ExpertsConfig, down),
            {0},
        },
    .compute = compute_packed,
};
