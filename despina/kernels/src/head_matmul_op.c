/* The two forms that a stored HeadMatMul takes at load. Each head of a token has its own matrix,
 * so a head is like an expert that every token chooses:
 *
 *   input  [token][head][depth]   ->   rows  [head][token, padded to a tile] */
#include "experts.h"

enum { WEIGHTS, INPUT };

typedef struct {
    int64_t isa, threads, num_experts;
    PackedMatrix matrix;
} HeadsConfig;

typedef struct {
    Projection projection;
    const MatMulKernels *matmul_kernels;
    const ExpertsKernels *kernels;
    int64_t num_heads, num_tokens, head_rows;
    int32_t *input_of_row;
} HeadsJob;

static void place_row(const void *shared, int64_t input_row, int64_t worker) {
    const HeadsJob *job = shared;
    int64_t row = input_row % job->num_heads * job->head_rows + input_row / job->num_heads;
    job->input_of_row[row] = input_row;
    if (!job->projection.floats)
        job->matmul_kernels->quantize_row(&job->projection.matmul, input_row, row, worker);
}

static void multiply_panel(const void *shared, int64_t item, int64_t worker) {
    const HeadsJob *job = shared;
    const MatMulJob *matmul = &job->projection.matmul;
    int64_t head = item / matmul->num_panels, panel = item % matmul->num_panels;
    Piece piece = {
        .first_row = head * job->head_rows,
        .rows = job->num_tokens,
        .expert = head,
        .panel = panel,
        .next = find_panel(matmul, head, panel + 1),
        .output = matmul->output + head * matmul->matrix.columns + panel * PANEL,
        .output_stride = job->num_heads * matmul->matrix.columns,
    };
    job->kernels->multiply(&job->projection, &piece, job->input_of_row);
}

static size_t lay_out_scratch(HeadsJob *job, int64_t threads, char *memory) {
    Arena arena = {memory, 0};
    int64_t rows = job->num_heads * job->head_rows;
    job->input_of_row = take(&arena, rows * sizeof(int32_t));
    take_matmul_scratch(&job->projection.matmul, &arena, rows, threads);
    return arena.used;
}

static OrtStatus *compute_heads(const HeadsConfig *config, const Tensor *inputs,
                                OrtKernelContext *context, bool is_packed) {
    static const MatMulKernels *const matmul_builds[] = {EACH_BUILD_ADDRESS(matmul_kernels)};
    static const ExpertsKernels *const builds[] = {EACH_BUILD_ADDRESS(experts_kernels)};
    TRY(require_isa(config->isa));
    int64_t heads = config->num_experts, threads = config->threads;
    int64_t width = heads * config->matrix.depth, tokens = inputs[INPUT].size / width;
    TRY(require_rows(inputs, INPUT, tokens, width));
    HeadsJob job = {
        .matmul_kernels = matmul_builds[config->isa],
        .kernels = builds[config->isa],
        .num_heads = heads,
        .num_tokens = tokens,
        .head_rows = ROUND_UP(tokens, matmul_builds[config->isa]->tile_rows),
    };
    REQUIRE(heads * job.head_rows < INT32_MAX, "there are too many tokens");
    MatMulJob *matmul = &job.projection.matmul;
    *matmul = (MatMulJob){.matrix = config->matrix, .input = inputs[INPUT].data};
    TRY(bind_projection(&job.projection, inputs, WEIGHTS, heads, is_packed));
    TRY(make_output(context, 0, &inputs[INPUT], heads * config->matrix.columns, &matmul->output));
    if (!tokens) return NULL;
    choose_amx(matmul, config->isa, tokens);
    char *scratch;
    TRY(borrow_scratch(lay_out_scratch(&job, threads, NULL), &scratch));
    lay_out_scratch(&job, threads, scratch);
    TRY(run_parallel(context, tokens > 2 ? threads : 1, place_row, &job, tokens * heads));
    return run_for_panels(context, threads, multiply_panel, &job, heads, matmul->num_panels);
}

static OrtStatus *compute_floats(const void *config, const Tensor *inputs,
                                 OrtKernelContext *context) {
    return compute_heads(config, inputs, context, false);
}

static OrtStatus *compute_packed(const void *config, const Tensor *inputs,
                                 OrtKernelContext *context) {
    return compute_heads(config, inputs, context, true);
}

#define HEADS_ATTRIBUTES                                                                      \
    TARGET_ATTRIBUTES(HeadsConfig), INT_ATTRIBUTE(HeadsConfig, num_experts, 1, MAX_EXPERTS), \
        SHAPE_ATTRIBUTES(HeadsConfig, matrix)

const Operator float_head_matmul = {
    .name = "FloatHeadMatMul",
    .input_types = {TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = INPUT + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(HeadsConfig),
    .attributes = (const Attribute[]){HEADS_ATTRIBUTES, {0}},
    .compute = compute_floats,
};

const Operator packed_head_matmul = {
    .name = "PackedHeadMatMul",
    .input_types = {TYPE_UINT8, TYPE_FLOAT},
    .num_required_inputs = INPUT + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(HeadsConfig),
    .attributes =
        (const Attribute[]){HEADS_ATTRIBUTES, PACKING_ATTRIBUTES(HeadsConfig, matrix), {0}},
    .compute = compute_packed,
};
