/* The bag-of-words terms and their gradient, with the arguments of bow/triton_kernels.py. A thread takes whole rows. */
#include "numbers.h"

#define RUN 1024 /* logits that are summed in float32. A sum of 150,000 would lose digits */

void forward(const number *logits, const int64_t *ids, const int64_t *offsets, float *lse, float *sums,
             count stride, count width, count first_id, count rows) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++) {
        const number *row = logits + r * stride;
        float row_max = -INFINITY;
#pragma omp simd reduction(max : row_max)
        for (count i = 0; i < width; i++) row_max = widened(row[i]) > row_max ? widened(row[i]) : row_max;
        double row_sum = 0;
        for (count start = 0; start < width; start += RUN) {
            count stop = minimum(start + RUN, width);
            float part = 0;
#pragma omp simd reduction(+ : part)
            for (count i = start; i < stop; i++) part += exponential(widened(row[i]) - row_max);
            row_sum += part;
        }
        lse[r] = row_max + log(row_sum);
        sums[r] = 0;
        for (count place = offsets[r]; place < offsets[r + 1]; place++)
            if (first_id <= ids[place] && ids[place] < first_id + width) sums[r] += widened(row[ids[place] - first_id]);
    }
}

/* Writes d_lse x softmax + d_sum x how often each id is in the bag. */
void backward(const number *logits, const int64_t *ids, const int64_t *offsets, const float *lse,
              const float *d_lse, const float *d_sums, number *restrict d_logits, count stride, count width,
              count first_id, count rows) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (count r = 0; r < rows; r++) {
        const number *row = logits + r * stride;
        float row_lse = lse[r], d_row_lse = d_lse[r];
        for (count i = 0; i < width; i++)
            d_logits[r * stride + i] = rounded(d_row_lse * exponential(widened(row[i]) - row_lse));
        /* The bag's ids are written again and not added to, since their two terms may nearly cancel. */
        for (count place = offsets[r]; place < offsets[r + 1]; place++) {
            count i = ids[place] - first_id, times = 0;
            if (i < 0 || i >= width) continue;
            for (count other = offsets[r]; other < offsets[r + 1]; other++) times += ids[other] == ids[place];
            d_logits[r * stride + i] = rounded(d_row_lse * exponential(widened(row[i]) - row_lse) + d_sums[r] * times);
        }
    }
}
