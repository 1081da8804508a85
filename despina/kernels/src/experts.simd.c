#include "experts.h"

#include "activation.h"

/* Float32 products. Each sum is made alike, whatever rows and columns are made along with it. */

enum { DOT_ROWS = 3, DOT_COLUMNS = 4 };

INLINE void add_products(Floats sums[][DOT_COLUMNS], const float *const *x, const float *const *w,
                         int64_t k, int64_t count, int rows) {
    UNROLLED for (int c = 0; c < DOT_COLUMNS; c++) {
        Floats weights = load_some(w[c] + k, count);
        UNROLLED for (int r = 0; r < rows; r++)
            sums[r][c] = fused(load_some(x[r] + k, count), weights, sums[r][c]);
    }
}

INLINE void dot_tile(float totals[][PANEL], int64_t column, const float *const *x,
                     const float *const *w, int64_t depth, int rows) {
    Floats sums[DOT_ROWS][DOT_COLUMNS] = {0};
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) add_products(sums, x, w, k, LANES, rows);
    if (k < depth) add_products(sums, x, w, k, depth - k, rows);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < DOT_COLUMNS; c++)
            totals[r][column + c] = sum_lanes(sums[r][c]);
}

/* totals[r][first + c] = x[r] . weights[c], for 1 to DOT_ROWS rows. Spare rows repeat the last. */
OUTLINE void dot_rows(float totals[][PANEL], int64_t first, const float *const *x, int64_t rows,
                      const float *weights, int64_t columns, int64_t depth) {
    for (int64_t column = 0; column < columns; column += DOT_COLUMNS) {
        const float *w[DOT_COLUMNS];
        for (int c = 0; c < DOT_COLUMNS; c++) w[c] = weights + MIN(column + c, columns - 1) * depth;
        if (rows == 1)
            dot_tile(totals, first + column, x, w, depth, 1);
        else
            dot_tile(totals, first + column, x, w, depth, DOT_ROWS);
    }
}

/* The router */

static void score_experts(const void *shared, int64_t item, int64_t worker) {
    const RouterJob *job = shared;
    int64_t num_experts = job->config.num_experts, parts = CEIL_DIV(num_experts, ROUTER_EXPERTS);
    int64_t expert = item % parts * ROUTER_EXPERTS, token = item / parts * ROUTER_TOKENS;
    int64_t count = MIN(ROUTER_EXPERTS, num_experts - expert);
    int64_t end = MIN(token + ROUTER_TOKENS, job->num_tokens);
    for (; token < end; token += DOT_ROWS) {
        int64_t rows = MIN(DOT_ROWS, end - token);
        const float *x[DOT_ROWS];
        for (int r = 0; r < DOT_ROWS; r++) x[r] = job->input + MIN(token + r, end - 1) * job->depth;
        float totals[DOT_ROWS][PANEL];
        dot_rows(totals, 0, x, rows, job->weight + expert * job->depth, count, job->depth);
        for (int64_t r = 0; r < rows; r++)
            memcpy(job->scores + (token + r) * num_experts + expert, totals[r],
                   count * sizeof(float));
    }
}

static void to_probabilities(float *scores, int64_t count, int64_t scoring) {
    float highest = scores[0], total = 0;
    for (int64_t i = 0; i < count; i++) highest = MAX(highest, scores[i]);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load_some(scores + i, count - i);
        x = scoring == SIGMOID ? sigmoid(x) : power_of_two((x - highest) * LOG2_E);
        store_some(scores + i, x, count - i);
    }
    if (scoring == SIGMOID) return;
    for (int64_t i = 0; i < count; i++) total += scores[i];
    for (int64_t i = 0; i < count; i++) scores[i] /= total;
}

/* The k highest, best first; of equals, the earlier. Even NaNs give k different indexes. */
static void find_top(const float *values, int64_t count, int64_t k, int32_t *top) {
    for (int64_t i = 0; i < count; i++) {
        int64_t place = MIN(i, k);
        for (; place > 0 && values[i] > values[top[place - 1]]; place--)
            if (place < k) top[place] = top[place - 1];
        if (place < k) top[place] = i;
    }
}

/* A group counts for the sum of its best two. */
static void keep_top_groups(float *merits, const RouterConfig *config) {
    int64_t size = config->num_experts / config->num_groups;
    float group_merits[config->num_groups];
    int32_t ranked[config->num_groups], best[2];
    for (int64_t group = 0; group < config->num_groups; group++) {
        const float *members = merits + group * size;
        find_top(members, size, 2, best);
        group_merits[group] = members[best[0]] + members[best[1]];
    }
    find_top(group_merits, config->num_groups, config->num_groups, ranked);
    for (int64_t rank = config->top_groups; rank < config->num_groups; rank++)
        for (int64_t i = 0; i < size; i++) merits[ranked[rank] * size + i] = -INFINITY;
}

static void choose_experts(const void *shared, int64_t token, int64_t worker) {
    const RouterJob *job = shared;
    const RouterConfig *config = &job->config;
    int64_t count = config->num_experts, k = config->top_k;
    float *scores = job->scores + token * count, *shares = job->shares + token * k, merits[count];
    int32_t *ids = job->ids + token * k;
    if (job->bias)
        for (int64_t i = 0; i < count; i++) scores[i] += job->bias[i];
    to_probabilities(scores, count, config->scoring);
    for (int64_t i = 0; i < count; i++)
        merits[i] = job->choice_bias ? scores[i] + job->choice_bias[i] : scores[i];
    if (config->top_groups < config->num_groups) keep_top_groups(merits, config);
    find_top(merits, count, k, ids);
    float total = 0;
    for (int64_t i = 0; i < k; i++) total += scores[ids[i]];
    total = config->renormalize ? total + config->epsilon : 1;
    for (int64_t i = 0; i < k; i++)
        shares[i] = scores[ids[i]] / total * (job->gains ? job->gains[ids[i]] : 1);
}

/* The experts */

#define MATMUL THIS_BUILD(matmul_kernels)

/* If each band is one row, and all are of one token, they read the same rounded row. */
INLINE bool shares_one_row(const ExpertsJob *job) {
    return job->num_tokens == 1 && job->num_bands == job->top_k;
}

/* A token is rounded once, for all of its experts. */
static void spread_token(const void *shared, int64_t token, int64_t worker) {
    const ExpertsJob *job = shared;
    const int32_t *rows = job->row_of_choice + token * job->top_k;
    MATMUL.quantize_row(&job->up.matmul, token, rows[0], worker);
    if (shares_one_row(job)) return;
    for (int64_t i = 1; i < job->top_k; i++) MATMUL.copy_row(&job->up.matmul, rows[0], rows[i]);
}

/* By band, so that a thread mostly rounds what it has made and will read. */
static void quantize_inner(const void *shared, int64_t index, int64_t worker) {
    const ExpertsJob *job = shared;
    const Band *band = &job->bands[index];
    for (int64_t row = band->first_row; row < band->first_row + band->rows; row++)
        MATMUL.quantize_row(&job->down.matmul, row, row, worker);
}

/* As `multiply_piece`. `input_of_row` is null where the input is sorted already. */
static void multiply_floats(const Projection *projection, const Piece *piece,
                            const int32_t *input_of_row) {
    const PackedMatrix *matrix = &projection->matmul.matrix;
    const Activation *activation = &matrix->activation;
    int64_t depth = matrix->depth, width = panel_width(activation), parts = PANEL / width;
    int64_t count = MIN(width, matrix->columns - piece->panel * width);
    int64_t column = piece->expert * parts * matrix->columns + piece->panel * width;
    const float *bias = projection->matmul.bias ? projection->matmul.bias + column : NULL;
    for (int64_t done = 0; done < piece->rows; done += DOT_ROWS) {
        int64_t rows = MIN(DOT_ROWS, piece->rows - done);
        const float *x[DOT_ROWS];
        for (int r = 0; r < DOT_ROWS; r++) {
            int64_t row = piece->first_row + done + MIN(r, rows - 1);
            x[r] = projection->matmul.input + (input_of_row ? input_of_row[row] : row) * depth;
        }
        float totals[DOT_ROWS][PANEL] = {0};
        for (int64_t part = 0; part < parts; part++)
            dot_rows(totals, part * width, x, rows,
                     projection->floats + (column + part * matrix->columns) * depth, count, depth);
        for (int64_t r = 0; r < rows; r++)
            finish_row(piece->output + (done + r) * piece->output_stride, totals[r], count,
                       activation, bias, matrix->columns);
    }
}

static void multiply(const Projection *projection, const Piece *piece,
                     const int32_t *input_of_row) {
    if (projection->floats)
        multiply_floats(projection, piece, input_of_row);
    else
        MATMUL.multiply_piece(&projection->matmul, piece);
}

/* One band times one panel, into the projection's own rows of output. */
static void multiply_band(const ExpertsJob *job, const Projection *projection, int64_t item,
                          const int32_t *input_of_row) {
    const MatMulJob *matmul = &projection->matmul;
    const Band *band = &job->bands[item / matmul->num_panels];
    const Band *next = &job->bands[(item + 1) / matmul->num_panels % job->num_bands];
    int64_t panel = item % matmul->num_panels, columns = matmul->matrix.columns;
    int64_t width = panel_width(&matmul->matrix.activation);
    Piece piece = {
        .first_row = input_of_row && shares_one_row(job) ? job->row_of_choice[0] : band->first_row,
        .rows = band->rows,
        .expert = band->expert,
        .panel = panel,
        .next = find_panel(matmul, next->expert, (item + 1) % matmul->num_panels),
        .output = matmul->output + band->first_row * columns + panel * width,
        .output_stride = columns,
    };
    multiply(projection, &piece, input_of_row);
}

static void multiply_up(const void *shared, int64_t item, int64_t worker) {
    const ExpertsJob *job = shared;
    multiply_band(job, &job->up, item, job->token_of_row);
}

static void multiply_down(const void *shared, int64_t item, int64_t worker) {
    const ExpertsJob *job = shared;
    multiply_band(job, &job->down, item, NULL);
}

/* Unless `multiply_down` has left them all, each band's results are made on the way. */
static void sum_panel(const void *shared, int64_t panel, int64_t worker) {
    const ExpertsJob *job = shared;
    const MatMulJob *down = &job->down.matmul;
    int64_t columns = down->matrix.columns, count = MIN(PANEL, columns - panel * PANEL);
    float *sums = job->sums + worker * (job->num_tokens + job->max_band_rows) * PANEL;
    memset(sums, 0, job->num_tokens * PANEL * sizeof(float));
    for (int64_t b = 0; b < job->num_bands; b++) {
        const Band *band = &job->bands[b], *next = &job->bands[(b + 1) % job->num_bands];
        Piece piece = {
            .first_row = band->first_row,
            .rows = band->rows,
            .expert = band->expert,
            .panel = panel,
            .next = find_panel(down, next->expert, panel + (next == job->bands)),
            .output = down->output ? down->output + band->first_row * columns + panel * PANEL
                                   : sums + job->num_tokens * PANEL,
            .output_stride = down->output ? columns : PANEL,
        };
        if (!down->output) multiply(&job->down, &piece, NULL);
        for (int64_t r = 0; r < band->rows; r++) {
            float *sum = sums + job->token_of_row[band->first_row + r] * PANEL;
            const float *result = piece.output + r * piece.output_stride;
            Floats share = splat(job->share_of_row[band->first_row + r]);
            UNROLLED for (int c = 0; c < PANEL; c += LANES)
                AT(Floats, sum + c) = fused(AT(Floats, result + c), share, AT(Floats, sum + c));
        }
    }
    for (int64_t token = 0; token < job->num_tokens; token++)
        memcpy(job->output + token * columns + panel * PANEL, sums + token * PANEL,
               count * sizeof(float));
}

const ExpertsKernels THIS_BUILD(experts_kernels) = {
    score_experts,  choose_experts, spread_token, multiply_up,
    quantize_inner, multiply_down,  sum_panel,    multiply,
};
