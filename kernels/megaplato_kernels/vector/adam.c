/* AdamW, with the gradient's clipping before it and the copy of the weights after it, in one pass over memory. */
#include "numbers.h"

/* Rounds as `dithered_bf16` in rounding.py does. */
INLINE number dithered(float x) {
#ifdef BF16
    return (bits_of(x) + ((bits_of(x) >> 16) * 40503 & 0xFFFF)) >> 16;
#else
    return x;
#endif
}

/* Takes one step. `factor` scales the gradient, and `keep` is 1 - lr x weight decay. `step_size` and `correction`
 * include the two moments' bias corrections, and `share1` and `share2` are 1 - beta. `working` receives the weights in
 * the precision of the forward pass, and may be NULL.
 */
void update(float *restrict weights, const float *restrict gradients, float *restrict means, float *restrict squares,
            number *restrict working, count length, float factor, float keep, float step_size,
            float share1, float share2, float correction, float eps) {
#pragma omp parallel for if (length > PARALLEL_ELEMENTS)
    for (count start = 0; start < length; start += 1024) {
        count stop = minimum(start + 1024, length);
        for (count i = start; i < stop; i++) {
            float gradient = gradients[i] * factor;
            means[i] += share1 * (gradient - means[i]);
            squares[i] += share2 * (gradient * gradient - squares[i]);
            weights[i] = weights[i] * keep - step_size * means[i] / (sqrtf(squares[i]) * correction + eps);
        }
        if (working)
            for (count i = start; i < stop; i++) working[i] = dithered(weights[i]);
    }
}
