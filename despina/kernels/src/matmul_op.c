/* The PackedMatMul and Hadamard operators: they check their inputs and plan the work. */
#include <math.h>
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

static void find_levels(MatMulJob *job) {
    const PackedMatrix *matrix = &job->matrix;
    const int8_t *table = (const int8_t *)matrix->table;
    job->has_table = matrix->table[0] || matrix->table[1];
    int lowest = job->has_table || matrix->has_minimums ? 0 : -(1 << (matrix->bits - 1));
    int highest = job->has_table ? 0 : lowest + (1 << matrix->bits) - 1;
    for (size_t i = 0; job->has_table && i < sizeof matrix->table; i++)
        lowest = MIN(lowest, table[i]), highest = MAX(highest, table[i]);
    job->lowest_level = lowest;
    job->largest_level = MAX(-lowest, highest);
}

static bool has_kernel(const MatMulJob *job) {
    const PackedMatrix *matrix = &job->matrix;
    int64_t bits = matrix->bits, size = matrix->block_size;
    if (matrix->scale_bytes % 2) return false;
    if (matrix->has_steps) {
        if (matrix->scale_bytes != 2 || matrix->has_zero_points) return false;
        if (bits == 2 && !matrix->has_minimums) return false;
#define ACCEPT(...) \
    if (is_format(job, __VA_ARGS__)) return true;
        FOR_TWO_LEVEL_FORMATS(ACCEPT)
        return false;
    }
    bool is_whole = size % RUN == 0, is_narrow = size * job->largest_level <= MAX_NARROW_SUM;
    if (matrix->has_minimums || (job->has_table && matrix->has_zero_points)) return false;
    if (job->has_table && bits == 4) return size == STRIP || size == RUN;
    if (job->has_table) return bits <= 2 && is_whole && is_narrow;
    return bits == 6 ? size % STRIP == 0
                     : is_whole && (bits == 5 || bits == 8 || (bits == 4 && is_narrow));
}

OrtStatus *bind_weights(MatMulJob *job, const Tensor *weights, int64_t num_experts) {
    const PackedMatrix *matrix = &job->matrix;
    job->padded_depth = ROUND_UP(matrix->depth, span_length(matrix));
    job->num_groups = CEIL_DIV(job->padded_depth, matrix->group_size);
    find_levels(job);
    REQUIRE(has_kernel(job) && (matrix->group_size == span_length(matrix) ||
                                (has_column_scales(job) && matrix->group_size % RUN == 0)),
            "the bits, scales, blocks and groups do not fit together");
    REQUIRE(!matrix->rotate || matrix->depth % HADAMARD_SIZE == 0,
            "a rotated input must be a multiple of %d wide", HADAMARD_SIZE);
    job->num_panels = CEIL_DIV(matrix->columns, panel_width(&matrix->activation));
    job->panel_bytes = job->padded_depth / span_length(matrix) * span_bytes(matrix);
    REQUIRE(matrix->offset + num_experts * job->num_panels * job->panel_bytes <= weights->size,
            "the packed weights are too short");
    job->weights = (const uint8_t *)weights->data + matrix->offset;
    return NULL;
}

void take_matmul_scratch(MatMulJob *job, Arena *arena, int64_t rows, int64_t threads) {
    job->staging = take(arena, threads * job->padded_depth * sizeof(float));
    job->quantized = take(arena, rows * job->padded_depth);
    job->scales = take(arena, rows * job->num_groups * sizeof(GroupScale));
    if (job->matrix.has_steps)
        job->block_sums = take(arena, rows * job->num_groups * sizeof(BlockSums));
    if (!job->amx.is_used) return;
    int64_t num_groups = rows * job->num_groups; /* and the last tile may read 15 rows too many */
    job->amx.rows = rows;
    job->amx.quantized = take(arena, (num_groups + 15) * job->matrix.group_size);
    job->amx.scales = take(arena, num_groups * sizeof(GroupScale));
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
    choose_amx(&plan.job, config->isa, plan.rows);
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

/* Joins rotated runs of HADAMARD_SIZE into one that is rotated as a whole. */
static void widen_rotation(float *run, int64_t size) {
    for (int64_t distance = HADAMARD_SIZE; distance < size; distance *= 2)
        for (float *x = run; x < run + size; x += 2 * distance)
            for (int64_t i = 0; i < distance; i++) {
                float other = x[distance + i];
                x[distance + i] = x[i] - other;
                x[i] += other;
            }
    float factor = sqrtf((float)HADAMARD_SIZE / size);
    for (int64_t i = 0; i < size; i++) run[i] *= factor;
}

/* Additions alone make up the rotation, so every build gives the same bits. */
static OrtStatus *compute_hadamard(const void *attributes, const Tensor *inputs,
                                   OrtKernelContext *context) {
    int64_t width = last_axis(inputs);
    int64_t size = inputs[1].size ? *(const int64_t *)inputs[1].data : HADAMARD_SIZE;
    REQUIRE(size >= HADAMARD_SIZE && !(size & (size - 1)), "no rotation has %ld values", size);
    REQUIRE(width % size == 0, "the input must be a multiple of %ld wide", size);
    float *output;
    TRY(make_output(context, 0, inputs, width, &output));
    if (inputs->size) memcpy(output, inputs->data, inputs->size * sizeof(float));
    BUILDS[ISA_PORTABLE]->rotate(output, inputs->size);
    for (int64_t start = 0; size > HADAMARD_SIZE && start < inputs->size; start += size)
        widen_rotation(output + start, size);
    return NULL;
}

const Operator hadamard = {
    .name = "Hadamard",
    .input_types = {TYPE_FLOAT, TYPE_INT64},
    .num_required_inputs = 1,
    .output_types = {TYPE_FLOAT},
    .attributes = (const Attribute[]){{0}},
    .compute = compute_hadamard,
};
