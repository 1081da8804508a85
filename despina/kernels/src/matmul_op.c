/* The PackedMatMul and Hadamard operators: they check their inputs and plan the work. */
#include <string.h>

#include "matmul.h"

enum { WEIGHTS, INPUT, SKIP, NORM, BIAS };

static const MatMulKernels *const BUILDS[] = {EACH_BUILD_ADDRESS(matmul_kernels)};

typedef struct {
    int64_t isa, threads;
    PackedMatrix matrix;
    float epsilon;
} MatMulConfig;

typedef struct {
    MatMulJob job;
    const MatMulKernels *kernels;
    int64_t rows, num_tiles, num_bands;
} Plan;

OrtStatus *bind_weights(MatMulJob *job, const Tensor *weights, int64_t num_experts) {
    const PackedMatrix *matrix = &job->matrix;
    job->padded_depth = ROUND_UP(matrix->depth, matrix->block_size);
    job->num_groups = CEIL_DIV(job->padded_depth, matrix->group_size);
    int64_t num_blocks = job->padded_depth / matrix->block_size;
    int run = run_length(matrix->bits);
    REQUIRE(matrix->bits != 7 && matrix->scale_bytes % 2 == 0 && matrix->block_size % run == 0 &&
                matrix->group_size % run == 0 &&
                (matrix->bits != 4 || matrix->block_size <= MAX_4_BIT_BLOCK) &&
                (matrix->group_size == matrix->block_size || has_column_scales(job)),
            "the bits, scales, blocks and groups do not fit together");
    REQUIRE(!matrix->rotate || matrix->depth % HADAMARD_SIZE == 0,
            "a rotated input must be a multiple of %d wide", HADAMARD_SIZE);
    job->num_panels = CEIL_DIV(matrix->columns, panel_width(&matrix->activation));
    job->panel_bytes =
        num_blocks * header_bytes(matrix) + PANEL * job->padded_depth * matrix->bits / 8;
    REQUIRE(matrix->offset + num_experts * job->num_panels * job->panel_bytes <= weights->size,
            "the packed weights are too short");
    job->weights = (const uint8_t *)weights->data + matrix->offset;
    return NULL;
}

void take_matmul_scratch(MatMulJob *job, Arena *arena, int64_t rows, int64_t threads) {
    job->staging = take(arena, threads * job->padded_depth * sizeof(float));
    job->quantized = take(arena, rows * job->padded_depth);
    job->scales = take(arena, rows * job->num_groups * sizeof(GroupScale));
}

static OrtStatus *bind_rows(MatMulJob *job, const Tensor *inputs, OrtKernelContext *context) {
    const PackedMatrix *matrix = &job->matrix;
    REQUIRE(last_axis(&inputs[INPUT]) == matrix->depth, "the input must be %ld wide",
            matrix->depth);
    TRY(require_size(inputs, SKIP, inputs[INPUT].size));
    TRY(require_size(inputs, NORM, matrix->depth));
    TRY(require_size(inputs, BIAS, (has_gate(&matrix->activation) ? 2 : 1) * matrix->columns));
    job->input = inputs[INPUT].data;
    job->skip = inputs[SKIP].data;
    job->norm = inputs[NORM].data;
    job->bias = inputs[BIAS].data;
    if (inputs[SKIP].rank) TRY(make_output(context, 1, &inputs[INPUT], matrix->depth, &job->sum));
    return make_output(context, 0, &inputs[INPUT], matrix->columns, &job->output);
}

static OrtStatus *plan_bands(Plan *plan, int64_t threads) {
    plan->num_tiles = CEIL_DIV(plan->rows, plan->kernels->tile_rows);
    int64_t rows = plan->num_tiles * plan->kernels->tile_rows;
    plan->num_bands = CEIL_DIV(rows * plan->job.padded_depth, BAND_BYTES);
    Arena sizes = {0}, scratch = {0};
    take_matmul_scratch(&plan->job, &sizes, rows, threads);
    TRY(borrow_scratch(sizes.used, &scratch.memory));
    take_matmul_scratch(&plan->job, &scratch, rows, threads);
    return NULL;
}

static void quantize_row(const void *shared, int64_t row, int64_t worker) {
    const Plan *plan = shared;
    plan->kernels->quantize_row(&plan->job, row, row, worker);
}

static void multiply_panel(const void *shared, int64_t item, int64_t worker) {
    const Plan *plan = shared;
    const MatMulJob *job = &plan->job;
    int64_t band = item / job->num_panels, panel = item % job->num_panels;
    int64_t tile = plan->kernels->tile_rows, columns = job->matrix.columns;
    int64_t first = band * plan->num_tiles / plan->num_bands * tile;
    int64_t end = (band + 1) * plan->num_tiles / plan->num_bands * tile;
    Piece piece = {
        .first_row = first,
        .rows = MIN(end, plan->rows) - first,
        .panel = panel,
        .next = find_panel(job, 0, panel + 1),
        .output = job->output + first * columns + panel * panel_width(&job->matrix.activation),
        .output_stride = columns,
    };
    plan->kernels->multiply_piece(job, &piece);
}

static OrtStatus *compute_matmul(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    const MatMulConfig *config = attributes;
    TRY(require_isa(config->isa));
    Plan plan = {
        .job = {.matrix = config->matrix, .epsilon = config->epsilon},
        .kernels = BUILDS[config->isa],
        .rows = inputs[INPUT].size / config->matrix.depth,
    };
    TRY(bind_weights(&plan.job, &inputs[WEIGHTS], 1));
    TRY(bind_rows(&plan.job, inputs, context));
    TRY(plan_bands(&plan, config->threads));
    TRY(run_for_rows(context, config->threads, quantize_row, &plan, plan.rows));
    return run_for_panels(context, config->threads, multiply_panel, &plan, plan.num_bands,
                          plan.job.num_panels);
}

const Operator packed_matmul = {
    .name = "PackedMatMul",
    .input_types = {TYPE_UINT8, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = INPUT + 1,
    .output_types = {TYPE_FLOAT, TYPE_FLOAT},
    .config_size = sizeof(MatMulConfig),
    .attributes =
        (const Attribute[]){
            TARGET_ATTRIBUTES(MatMulConfig),
            SHAPE_ATTRIBUTES(MatMulConfig, matrix),
            ACTIVATION_ATTRIBUTES(MatMulConfig, matrix),
            PACKING_ATTRIBUTES(MatMulConfig, matrix),
            FLOAT_ATTRIBUTE(MatMulConfig, epsilon),
            {0},
        },
    .compute = compute_matmul,
};

/* Additions alone make up the rotation, so every build gives the same bits. */
static OrtStatus *compute_hadamard(const void *attributes, const Tensor *inputs,
                                   OrtKernelContext *context) {
    int64_t width = last_axis(inputs);
    REQUIRE(width % HADAMARD_SIZE == 0, "the input must be a multiple of %d wide", HADAMARD_SIZE);
    float *output;
    TRY(make_output(context, 0, inputs, width, &output));
    if (inputs->size) memcpy(output, inputs->data, inputs->size * sizeof(float));
    BUILDS[ISA_PORTABLE]->rotate(output, inputs->size);
    return NULL;
}

const Operator hadamard = {
    .name = "Hadamard",
    .input_types = {TYPE_FLOAT},
    .num_required_inputs = 1,
    .output_types = {TYPE_FLOAT},
    .attributes = (const Attribute[]){{0}},
    .compute = compute_hadamard,
};
