/* Attention against a KV cache whose entries may be in any slots. cached_attention.py has the layout.
 *
 * A query's sums run over its keys in their order, whichever queries are beside it. So its result does not depend on
 * the batch, nor on where a prompt was cut into parts.
 */
#include "dots.h"

#define KEYS 64 /* so many values stay in the L1 cache while the queries pass over them */

typedef struct { count start, stop; } range;
typedef struct { range shared, own; } key_ranges;

#ifdef BF16
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
INLINE vector loaded(const number *x) { return (vector)(__builtin_convertvector(*(const halves *)x, words) << 16); }
#else
INLINE vector loaded(const number *x) { return *(const vector *)x; }
#endif

/* Writes scores[query][key] = q[query] . keys[slots[key]], and may overrun each row by up to a tile's columns. */
INLINE void score(float *scores, count stride, const float *q, count queries, const number *keys, const count *slots,
                  count length, count size) {
    for (count key = 0; key < length; key += COLUMNS) {
        const number *columns[COLUMNS];
        for (int column = 0; column < COLUMNS; column++)
            columns[column] = keys + slots[minimum(key + column, length - 1)] * size;
        for (count first = 0; first < queries; first += ROWS) {
            vector sums[LANES] = {0};
            for (count at = 0; at < size; at += LANES)
                for (int row = 0; row < ROWS; row++) {
                    vector part = *(const vector *)(q + minimum(first + row, queries - 1) * size + at);
                    for (int column = 0; column < COLUMNS; column++)
                        sums[row * COLUMNS + column] += part * loaded(columns[column] + at);
                }
            vector found = totals(sums);
            for (count row = 0; row < minimum(ROWS, queries - first); row++)
                memcpy(scores + (first + row) * stride + key, (float *)&found + row * COLUMNS, COLUMNS * sizeof(float));
        }
    }
}

/* Adds the weighted values to `vectors` vectors of each of a tile's rows. */
INLINE void mix_tile(float *out, const float *weights, count stride, count rows, const number *values,
                     const count *slots, count length, count size, int vectors) {
    vector sums[ROWS][COLUMNS];
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < vectors; i++) sums[row][i] = ((vector *)(out + minimum(row, rows - 1) * size))[i];
    for (count key = 0; key < length; key++)
        for (int row = 0; row < ROWS; row++) {
            float weight = weights[minimum(row, rows - 1) * stride + key];
            for (int i = 0; i < vectors; i++) sums[row][i] += weight * loaded(values + slots[key] * size + i * LANES);
        }
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < vectors; i++) ((vector *)(out + minimum(row, rows - 1) * size))[i] = sums[row][i];
}

/* Computes out[query] += weights[query][key] x values[slots[key]], for each key in turn. */
INLINE void mix_values(float *out, const float *weights, count stride, count queries, const number *values,
                       const count *slots, count length, count size) {
    for (count key = 0; key < length; key += KEYS)
        for (count first = 0; first < queries; first += ROWS) {
            const float *own = weights + first * stride + key;
            count at = 0, rows = queries - first, keys = minimum(KEYS, length - key);
            for (; at + COLUMNS * LANES <= size; at += COLUMNS * LANES)
                mix_tile(out + first * size + at, own, stride, rows, values + at, slots + key, keys, size, COLUMNS);
            for (; at < size; at += LANES)
                mix_tile(out + first * size + at, own, stride, rows, values + at, slots + key, keys, size, 1);
        }
}

/* Takes the softmax in place. `x` needs room to round `length` up to whole vectors. A sink of -inf has no effect. */
INLINE void softmax(float *x, count length, float cap, float sink) {
    count padded = (length + LANES - 1) / LANES * LANES;
    if (cap)
        for (count i = 0; i < padded; i++) x[i] = cap * tanh_of(x[i] / cap);
    for (count i = length; i < padded; i++) x[i] = -INFINITY;
    float row_max = sink, sums[LANES] = {0};
#pragma omp simd reduction(max : row_max)
    for (count i = 0; i < padded; i++) row_max = x[i] > row_max ? x[i] : row_max;
    for (count at = 0; at < padded; at += LANES)
#pragma omp simd
        for (int i = 0; i < LANES; i++) sums[i] += x[at + i] = exponential(x[at + i] - row_max);
    float total = exponential(sink - row_max);
    for (int i = 0; i < LANES; i++) total += sums[i];
    float share = 1 / total;
    for (count i = 0; i < padded; i++) x[i] *= share;
}

typedef struct {
    const number *q, *keys, *values; /* at one head of the cache */
    const float *sinks;
    number *out;
    count heads, group, size;
    float scale, cap;
} head;

/* Computes attention for `rows` rows from `first`, whose shared ranges overlap and never move back. */
static void attend_rows(head h, const key_ranges *ranges, const count *slots, count first, count rows, float *scratch,
                        count stride) {
    count size = h.size, group = h.group, queries = rows * group;
    float *q = scratch, *out = q + queries * size, *weights = out + queries * size;
    count start = ranges[first].shared.start, length = ranges[first + rows - 1].shared.stop - start;
    for (count row = 0; row < rows; row++)
        for (count i = 0; i < group * size; i++)
            q[row * group * size + i] = widened(h.q[(first + row) * h.heads * size + i]) * h.scale;
    memset(out, 0, queries * size * sizeof(float));

    score(weights, stride, q, queries, h.keys, slots + start, length, size);
    for (count row = 0; row < rows; row++) { /* a row's own scores follow the shared ones that it sees */
        key_ranges its = ranges[first + row];
        count from = its.shared.start - start, to = its.shared.stop - start, own = its.own.stop - its.own.start;
        float *scores = weights + row * group * stride;
        score(scores + to, stride, q + row * group * size, group, h.keys, slots + its.own.start, own, size);
        for (count i = 0; i < group; i++, scores += stride) {
            softmax(scores + from, to - from + own, h.cap, h.sinks ? h.sinks[i] : -INFINITY);
            memmove(scores + length, scores + to, own * sizeof(float));
            memset(scores, 0, from * sizeof(float));
            memset(scores + to, 0, (length - to) * sizeof(float));
        }
    }
    mix_values(out, weights, stride, queries, h.values, slots + start, length, size);
    for (count row = 0; row < rows; row++) {
        range own = ranges[first + row].own;
        float *sums = out + row * group * size;
        mix_values(sums, weights + row * group * stride + length, stride, group, h.values, slots + own.start,
                   own.stop - own.start, size);
        for (count i = 0; i < group * size; i++) h.out[(first + row) * h.heads * size + i] = rounded(sums[i]);
    }
}

/* Writes k and v, [rows, kv heads, size], to the slots `written` of the cache, and then attends, if there is a `q`.
 *
 * `runs` has the first row of each run of rows that go together, and then the number of rows. Each of `threads` has
 * `room` floats of `scratch`, where the scores of a run's queries lie `stride` apart.
 */
void attend(number *out, const number *q, const number *k, const number *v, number *cache, const count *written,
            const count *slots, const key_ranges *ranges, const count *runs, const float *sinks, float *scratch,
            count threads, count room, count stride, count run_count, count heads, count kv_heads, count capacity,
            count size, float scale, float cap) {
    count group = heads / kv_heads, rows = runs[run_count];
    number *values = cache + kv_heads * capacity * size;
#pragma omp parallel num_threads(threads) if (rows * heads * stride * size > 2 * PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (count each = 0; each < rows * kv_heads; each++) {
            count to = (each % kv_heads * capacity + written[each / kv_heads]) * size;
            memcpy(cache + to, k + each * size, size * sizeof(number));
            memcpy(values + to, v + each * size, size * sizeof(number));
        }
#pragma omp for schedule(dynamic) nowait
        for (count task = 0; task < (q ? kv_heads * run_count : 0); task++) {
            count own = task / run_count, run = task % run_count, at = own * capacity * size;
            head h = {q + own * group * size, cache + at, values + at, sinks ? sinks + own * group : NULL,
                      out + own * group * size, heads, group, size, scale, cap};
            float *own_scratch = scratch + omp_get_thread_num() * room;
            attend_rows(h, ranges, slots, runs[run], runs[run + 1] - runs[run], own_scratch, stride);
        }
    }
}
