/* The LowRankUpdate operator: it checks its inputs and gathers rows into runs. */
#include "low_rank.h"

enum { BASE, INPUT, CHOICES, FACTORS, RANKS };
enum { NO_ADAPTER = -1, MAX_ADAPTER_RANK = 1 << 16 };

typedef struct {
    int64_t isa, threads;
} LowRankConfig;

static int64_t sum_ranks(const Tensor *ranks, int64_t count) {
    int64_t sum = 0;
    for (int64_t i = 0; i < count; i++) sum += ((const int64_t *)ranks->data)[i];
    return sum;
}

static OrtStatus *check_shapes(const LowRankJob *job, const Tensor *inputs, int64_t *max_rank) {
    int64_t rows = inputs[CHOICES].size;
    REQUIRE(inputs[BASE].size == rows * job->columns && inputs[INPUT].size == rows * job->depth,
            "there must be one choice of adapter for each row");
    for (int64_t i = 0; i < inputs[RANKS].size; i++) {
        int64_t rank = ((const int64_t *)inputs[RANKS].data)[i];
        REQUIRE(rank >= 0 && rank <= MAX_ADAPTER_RANK && rank % FACTOR_ALIGNMENT == 0,
                "rank %ld is not a small multiple of %d", rank, FACTOR_ALIGNMENT);
        *max_rank = MAX(*max_rank, rank);
    }
    int64_t total_rank = sum_ranks(&inputs[RANKS], inputs[RANKS].size);
    REQUIRE(inputs[FACTORS].size == total_rank * (job->depth + job->padded_columns),
            "the factors do not match the ranks");
    return NULL;
}

static OrtStatus *gather_runs(const LowRankJob *job, const Tensor *inputs, int64_t *num_runs) {
    const int32_t *choices = inputs[CHOICES].data;
    for (int64_t row = 0; row < inputs[CHOICES].size;) {
        int32_t choice = choices[row];
        REQUIRE(choice >= NO_ADAPTER && choice < inputs[RANKS].size, "no adapter %d", choice);
        int64_t start = sum_ranks(&inputs[RANKS], choice) * (job->depth + job->padded_columns);
        RowRun run = {
            .factors = (const float *)inputs[FACTORS].data + start,
            .rank = choice == NO_ADAPTER ? 0 : ((const int64_t *)inputs[RANKS].data)[choice],
            .first_row = row,
        };
        while (row < inputs[CHOICES].size && choices[row] == choice && run.rows < LOW_RANK_ROWS)
            row++, run.rows++;
        job->runs[(*num_runs)++] = run;
    }
    return NULL;
}

static OrtStatus *compute_update(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    static Task *const builds[] = {EACH_BUILD_ADDRESS(update_run)};
    const LowRankConfig *config = attributes;
    TRY(require_isa(config->isa));
    LowRankJob job = {
        .input = inputs[INPUT].data,
        .base = inputs[BASE].data,
        .depth = last_axis(&inputs[INPUT]),
        .columns = last_axis(&inputs[BASE]),
        .padded_columns = ROUND_UP(last_axis(&inputs[BASE]), FACTOR_ALIGNMENT),
    };
    int64_t max_rank = 0, num_runs = 0;
    TRY(check_shapes(&job, inputs, &max_rank));
    job.staging_size = LOW_RANK_ROWS * (job.padded_columns + max_rank);
    size_t staging = config->threads * job.staging_size * sizeof(float);
    char *scratch;
    TRY(borrow_scratch(staging + inputs[CHOICES].size * sizeof(RowRun), &scratch));
    job.staging = (float *)scratch;
    job.runs = (RowRun *)(scratch + staging);
    TRY(gather_runs(&job, inputs, &num_runs));
    TRY(make_output(context, 0, &inputs[BASE], job.columns, &job.output));
    return run_parallel(context, config->threads, builds[config->isa], &job, num_runs);
}

const Operator low_rank_update = {
    .name = "LowRankUpdate",
    .input_types = {TYPE_FLOAT, TYPE_FLOAT, TYPE_INT32, TYPE_FLOAT, TYPE_INT64},
    .num_required_inputs = RANKS + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(LowRankConfig),
    .attributes =
        (const Attribute[]){
            TARGET_ATTRIBUTES(LowRankConfig),
            {0},
        },
    .compute = compute_update,
};
