/* The functions of pointwise/, which describes them. Tensors are [rows, width], and any that is optional may be NULL.
 *
 * The gradient of a vector is a sum over rows. It is written as `parts` partial sums, `stride` elements apart.
 */
#include "numbers.h"

enum { NO_GELU, EXACT_GELU, TANH_GELU };

typedef struct {
    float value, slope;
} Curve;

INLINE Curve exact_gelu(float x) {
    /* The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun, is right to 7.5e-8. */
    float density = 0.398942280f * exponential(-0.5f * x * x);
    float t = 1 / (1 + 0.2316419f * fabsf(x));
    float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    float tail = density * t * series;
    float below = x < 0 ? tail : 1 - tail;
    return (Curve){x * below, below + x * density};
}

INLINE Curve tanh_gelu(float x) {
    float gate = sigmoid(x * (1.595769122f + 0.071354816f * x * x)); /* (1 + tanh(y)) / 2 is sigmoid(2 y) */
    return (Curve){x * gate, gate + x * gate * (1 - gate) * (1.595769122f + 0.214064449f * x * x)};
}

/* A row is worked on in float32, in an array that stays in the CPU's L1 cache. */

INLINE void load(float *restrict row, const number *restrict x, count width) {
    for (count i = 0; i < width; i++) row[i] = widened(x[i]);
}

INLINE void store(number *restrict x, const float *restrict row, count width) {
    for (count i = 0; i < width; i++) x[i] = rounded(row[i]);
}

INLINE void add(float *restrict row, const number *restrict x, count width) {
    for (count i = 0; i < width; i++) row[i] += widened(x[i]);
}

INLINE void add_row(float *restrict sums, const float *restrict row, count width) {
    for (count i = 0; i < width; i++) sums[i] += row[i];
}

INLINE void drop(float *row, count width, count seed, count row_number, float rate) {
    uint32_t key = row_key(seed, row_number);
    if (rate)
        for (int32_t i = 0; i < (int32_t)width; i++) row[i] *= dropout(key, i, rate);
}

/* Writes out = residual + dropout(gelu(x)). */
void forward(const number *x, const number *residual, number *out, count gelu, count rows, count width, count seed,
             float rate) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++) {
        float row[width];
        load(row, x + r * width, width);
        if (gelu == EXACT_GELU)
            for (count i = 0; i < width; i++) row[i] = exact_gelu(row[i]).value;
        if (gelu == TANH_GELU)
            for (count i = 0; i < width; i++) row[i] = tanh_gelu(row[i]).value;
        drop(row, width, seed, r, rate);
        if (residual) add(row, residual + r * width, width);
        store(out + r * width, row, width);
    }
}

/* Writes the gradient of `forward`'s x to `dx`, which may be `grad`, and its column sums to `d_bias`. */
void backward(const number *grad, const number *x, number *dx, number *d_bias, count gelu, count parts, count stride,
              count rows, count width, count seed, float rate) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count part = 0; part < parts; part++) {
        float row[width], sums[width];
        memset(sums, 0, sizeof sums);
        for (count r = rows * part / parts; r < rows * (part + 1) / parts; r++) {
            load(row, grad + r * width, width);
            drop(row, width, seed, r, rate);
            if (gelu == EXACT_GELU)
                for (count i = 0; i < width; i++) row[i] *= exact_gelu(widened(x[r * width + i])).slope;
            if (gelu == TANH_GELU)
                for (count i = 0; i < width; i++) row[i] *= tanh_gelu(widened(x[r * width + i])).slope;
            if (dx) store(dx + r * width, row, width);
            if (d_bias) add_row(sums, row, width);
        }
        if (d_bias) store(d_bias + part * stride, sums, width);
    }
}

/* Writes out = silu(gate) * up, where a row of x has `width` gates and then `width` values of `up`. */
void swiglu_forward(const number *restrict x, number *restrict out, count rows, count width) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++)
        for (count i = 0; i < width; i++) {
            float gate = widened(x[2 * r * width + i]), up = widened(x[(2 * r + 1) * width + i]);
            out[r * width + i] = rounded(gate * sigmoid(gate) * up);
        }
}

/* Overwrites `x` with its gradient. */
void swiglu_backward(number *x, const number *grad, count rows, count width) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++) {
        number *gates = x + 2 * r * width, *ups = gates + width;
#pragma omp simd
        for (count i = 0; i < width; i++) {
            float gate = widened(gates[i]), share = sigmoid(gate), d_out = widened(grad[r * width + i]);
            gates[i] = rounded(d_out * widened(ups[i]) * share * (1 + gate * (1 - share)));
            ups[i] = rounded(d_out * gate * share);
        }
    }
}

/* Applies RoPE in place. A row has `heads` of 2 x `half` columns, and starts `stride` after the one before. */
void rotate(number *x, const float *cosines, const float *sines, count stride, count rows, count heads, count half,
            float sign) {
#pragma omp parallel for if (rows * heads * half > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++)
        for (count head = 0; head < heads; head++) {
            number *lefts = x + r * stride + 2 * head * half, *rights = lefts + half;
#pragma omp simd
            for (count i = 0; i < half; i++) {
                float left = widened(lefts[i]), right = widened(rights[i]);
                float cosine = cosines[r * half + i], sine = sign * sines[r * half + i];
                lefts[i] = rounded(left * cosine - right * sine);
                rights[i] = rounded(right * cosine + left * sine);
            }
        }
}

/* Writes total = x + dropout(branch), and its LayerNorm. With no `bias` and no `means`, it is RMSNorm. */
void norm_forward(const number *x, const number *branch, const number *weight, const number *bias, number *total,
                  number *normed, float *means, float *rstd, float eps, count rows, count width, count seed,
                  float rate) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++) {
        float row[width], mean = 0, squares = 0;
        if (branch) {
            load(row, branch + r * width, width);
            drop(row, width, seed, r, rate);
            add(row, x + r * width, width);
            store(total + r * width, row, width);
        }
        load(row, (branch ? total : x) + r * width, width); /* rounded, as the backward pass will see it */
        if (means) {
#pragma omp simd reduction(+ : mean)
            for (count i = 0; i < width; i++) mean += row[i];
            means[r] = mean /= width;
        }
#pragma omp simd reduction(+ : squares)
        for (count i = 0; i < width; i++) squares += (row[i] - mean) * (row[i] - mean);
        float row_rstd = rstd[r] = 1 / sqrtf(squares / width + eps);
        for (count i = 0; i < width; i++) row[i] = (row[i] - mean) * row_rstd * widened(weight[i]);
        if (bias) add(row, bias, width);
        store(normed + r * width, row, width);
    }
}

void norm_backward(const number *d_normed, const number *d_total, const number *total, const float *means,
                   const float *rstd, const number *weight, number *dx, number *d_branch, number *d_weight,
                   number *d_bias, number *d_branch_bias, count parts, count stride, count rows, count width,
                   count seed, float rate) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count part = 0; part < parts; part++) {
        float row[width], standard[width], sums[3][width];
        memset(sums, 0, sizeof sums);
        for (count r = rows * part / parts; r < rows * (part + 1) / parts; r++) {
            float mean = means ? means[r] : 0, row_rstd = rstd[r], along_ones = 0, along_itself = 0;
            load(row, d_normed + r * width, width);
            load(standard, total + r * width, width);
            if (d_bias) add_row(sums[1], row, width);
#pragma omp simd reduction(+ : along_ones, along_itself)
            for (count i = 0; i < width; i++) {
                standard[i] = (standard[i] - mean) * row_rstd;
                sums[0][i] += row[i] * standard[i];
                row[i] *= widened(weight[i]);
                along_ones += row[i];
                along_itself += row[i] * standard[i];
            }
            /* A norm ignores its input's scale and, if centred, its mean, so those components leave the gradient. */
            along_ones = means ? along_ones / width : 0;
            along_itself /= width;
            for (count i = 0; i < width; i++) row[i] = (row[i] - along_ones - standard[i] * along_itself) * row_rstd;
            if (d_total) add(row, d_total + r * width, width);
            store(dx + r * width, row, width);
            drop(row, width, seed, r, rate);
            if (d_branch) store(d_branch + r * width, row, width);
            if (d_branch_bias) add_row(sums[2], row, width);
        }
        store(d_weight + part * stride, sums[0], width);
        if (d_bias) store(d_bias + part * stride, sums[1], width);
        if (d_branch_bias) store(d_branch_bias + part * stride, sums[2], width);
    }
}
