/* Computes x @ weight.T + bias, for decoding. It reads the weights once, in memory order, and sums in float32.
 *
 * The weights are `number`s. In bf16 it needs AVX-512's instruction for that type, and rounds x to it.
 */
#include "dots.h"

#define BLOCK_BYTES (1 << 19) /* the rows of x that pass over the weights together, and stay in the L2 cache */
#define AHEAD_BYTES 4096      /* how far beyond the next tile's weights to prefetch */
#define WIDTH (count)(sizeof(vector) / sizeof(number))

#ifdef BF16
#include <immintrin.h>
#define TARGET __attribute__((target("avx512bf16")))
TARGET INLINE vector added(vector sum, vector a, vector b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
#define TARGET
INLINE vector added(vector sum, vector a, vector b) { return sum + a * b; }
#endif

/* Copies a row of x to its tile, in which the rows are interleaved, a vector at a time. */
INLINE void pack(number *packed, const void *x, count row, count inputs, count is_float) {
    number *to = packed + row / ROWS * ROWS * inputs + row % ROWS * WIDTH;
    for (count at = row * inputs; at < (row + 1) * inputs; at += WIDTH, to += ROWS * WIDTH)
        if (is_float)
            for (count i = 0; i < WIDTH; i++) to[i] = rounded(((const float *)x)[at + i]);
        else
            memcpy(to, (const number *)x + at, sizeof(vector));
}

/* Returns the dot products of `rows` rows of a packed tile. Each step prefetches `advance` more bytes from `ahead`. */
TARGET INLINE vector tile(const vector *x, int rows, const vector *weights[], count steps, const char *ahead,
                          count advance) {
    vector sums[LANES] = {0};
    for (count step = 0; step < steps; step++, x += ROWS, ahead += advance) {
        for (int column = 0; column < COLUMNS; column++) {
            __builtin_prefetch(ahead + column * (advance / COLUMNS), 0, 2);
            for (int row = 0; row < rows; row++)
                sums[row * COLUMNS + column] = added(sums[row * COLUMNS + column], x[row], weights[column][step]);
        }
    }
    return totals(sums);
}

/* x, the bias and `out` are float32 if `is_float`, and otherwise numbers. A vector's width must divide `inputs`.
 * `packed` is scratch space of the size of x, with its rows rounded up to whole tiles.
 */
TARGET void matmul(void *out, const void *x, const number *weight, const void *bias, number *packed, count rows,
                   count outputs, count inputs, count is_float) {
    count row_bytes = inputs * sizeof(number), steps = inputs / WIDTH;
    count block = (BLOCK_BYTES / row_bytes / 32 + 1) * 32;
#pragma omp parallel if (rows * outputs * inputs > 8 * PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (count row = 0; row < rows; row++) pack(packed, x, row, inputs, is_float);
        for (count first = 0; first < rows; first += block) {
            count stop = minimum(rows, first + block), tiles = (stop - first + ROWS - 1) / ROWS;
            count advance = COLUMNS * sizeof(vector) / tiles + 1;
#pragma omp for nowait
            for (count output = 0; output < outputs; output += COLUMNS) {
                count columns = minimum(COLUMNS, outputs - output);
                const vector *weights[COLUMNS];
                vector biases = {0};
                for (int column = 0; column < COLUMNS; column++)
                    weights[column] = (const vector *)(weight + minimum(output + column, outputs - 1) * inputs);
                for (int lane = 0; bias && lane < LANES; lane++) {
                    count at = minimum(output + lane % COLUMNS, outputs - 1);
                    biases[lane] = is_float ? ((const float *)bias)[at] : widened(((const number *)bias)[at]);
                }
                const char *ahead = (const char *)weights[0] + COLUMNS * row_bytes + AHEAD_BYTES;
                for (count row = first; row < stop; row += ROWS, ahead += steps * advance) {
                    const vector *own = (const vector *)(packed + row * inputs);
                    vector found = biases + (stop - row == 1 ? tile(own, 1, weights, steps, ahead, advance)
                                                             : tile(own, ROWS, weights, steps, ahead, advance));
                    for (count each = 0; each < minimum(ROWS, stop - row); each++) {
                        const float *sums = (const float *)&found + each * COLUMNS;
                        count at = (row + each) * outputs + output;
                        if (is_float && columns == COLUMNS)
                            memcpy((float *)out + at, sums, COLUMNS * sizeof(float));
                        else if (is_float)
                            memcpy((float *)out + at, sums, columns * sizeof(float));
                        else
                            for (count i = 0; i < columns; i++) ((number *)out)[at + i] = rounded(sums[i]);
                    }
                }
            }
        }
    }
}
