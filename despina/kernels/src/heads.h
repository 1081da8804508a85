/* Takes new tokens' heads from the operator's inputs, and writes keys and values into the pool. */
#pragma once

#include "kv_codec.h"

static void normalize(float *head, const float *weight, const AttentionJob *job) {
    float mean = sum_of_squares(head, job->dims) / job->config.head_size;
    float factor = 1 / sqrtf(mean + job->config.qk_norm_epsilon);
    for (int64_t d = 0; d < job->config.head_size; d++) head[d] = head[d] * factor * weight[d];
}

INLINE void turn_pairs(float *restrict xs, float *restrict ys, int step, const float *cos,
                   const float *sin, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float x = xs[i * step], y = ys[i * step];
        xs[i * step] = x * cos[i] - y * sin[i];
        ys[i * step] = y * cos[i] + x * sin[i];
    }
}

static void copy_head(float *head, const AttentionJob *job, Rows rows, int64_t token,
                      int64_t index) {
    int64_t size = job->config.head_size;
    memcpy(head, rows.data + token * rows.stride + index * size, size * sizeof(float));
    for (int64_t d = size; d < job->dims; d++) head[d] = 0;
}

static void norm_and_rotate(float *head, const AttentionJob *job, const float *norm,
                            int64_t token) {
    if (norm) normalize(head, norm, job);
    int64_t count = job->rotary_size;
    if (!count) return;
    const float *cos = job->cos + token * count, *sin = job->sin + token * count;
    if (job->config.rotary_interleaved)
        turn_pairs(head, head + 1, 2, cos, sin, count);
    else
        turn_pairs(head, head + count, 1, cos, sin, count);
}

INLINE void write_head(const AttentionJob *job, int64_t token, int64_t kv_head, int dtype) {
    int64_t position = job->positions[token], slot = position % PAGE, dims = job->dims;
    int64_t size = element_bytes(dtype);
    char *page = find_page(job, job->block_table_of_token[token], kv_head, position);
    float head[MAX_HEAD_SIZE], *scales = page_scales(job, page);
    copy_head(head, job, job->keys, token, kv_head);
    norm_and_rotate(head, job, job->key_norm, token);
    scales[slot] = store_head(page + slot * size, PAGE, head, dims, dtype);
    copy_head(head, job, job->values, token, kv_head);
    if (job->value_norm) normalize(head, job->value_norm, job);
    scales[PAGE + slot] = store_head(page + (PAGE + slot) * dims * size, 1, head, dims, dtype);
}

static void write_token(const void *shared, int64_t token, int64_t worker) {
    const AttentionJob *job = shared;
    for (int64_t kv_head = 0; kv_head < job->config.num_kv_heads; kv_head++)
        WITH_KV_DTYPE(job->config.kv_dtype, write_head(job, token, kv_head, dtype))
}
