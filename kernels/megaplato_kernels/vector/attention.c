/* Flash attention over packed samples. attention/ describes the mask, and attention/vector.py calls these.
 *
 * A thread takes a tile of queries, and gathers the keys that any of them sees, a block at a time. Scores lie as
 * [keys][queries], so a vector has a lane for each query, and a softmax never sums across lanes.
 */
#include "numbers.h"

#define QUERIES 32 /* in a tile */
#define KEYS 64    /* in a block */
#define LOWEST -1e30f
#define ALIGNED __attribute__((aligned(64)))

/* `multiply` keeps ROWS x 2 vectors of sums in registers. */
#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct { /* a tensor of [rows, heads, size] */
    number *data;
    count row_stride, head_stride;
} Heads;

typedef struct {
    Heads q, k, v;
    const int32_t (*tiles)[4]; /* for each tile, the start and end of its queries, and of its sample's keys */
    const int32_t (*query_ranges)[2]; /* for each key, the first query that sees it, and the end of those */
    const int32_t *depths, *limits; /* the sliding window's, if it leaves gaps, or else NULL */
    count tile_count, heads, group, size, seed; /* `heads` are those of k, and each has `group` heads of q */
    float scale, cap, rate;                     /* a cap of 0 is none */
} Problem;

typedef struct {
    count head, start, stop; /* its queries */
    count next_key, key_stop;
    int32_t depths[QUERIES];
    uint32_t dropout_keys[QUERIES];
} Tile;

/* Returns a head's size, padded to whole pairs of vectors. */
INLINE count width_of(const Problem *p) { return (p->size + 2 * LANES - 1) / (2 * LANES) * (2 * LANES); }

INLINE number *key_in(Heads x, count key, count head) { return x.data + key * x.row_stride + head * x.head_stride; }

INLINE number *query_in(Heads x, const Problem *p, const Tile *tile, count query) {
    uint32_t index = tile->start + query, group = p->group;
    return key_in(x, index / group, tile->head * group + index % group);
}

/* Returns the index of a tile's query in a tensor of [queries, heads of k]. */
INLINE count index_of(const Problem *p, const Tile *tile, count query) {
    return (tile->start + query) * p->heads + tile->head;
}

INLINE void load(float *restrict row, const number *restrict x, count size, float factor) {
    for (count i = 0; i < size; i++) row[i] = widened(x[i]) * factor;
}

INLINE void store(number *restrict x, const float *restrict row, count size, float factor) {
    for (count i = 0; i < size; i++) x[i] = rounded(row[i] * factor);
}

enum { WRITES, ADDS };

/* Computes out = a b, or out += a b. `out` is [rows][columns] and `b` [depth][columns]. `a` has any strides, so it
 * may be transposed. Rows are rounded up to a multiple of ROWS, for which `out` and `a` must have room.
 */
INLINE void multiply(float *out, int adds, const float *a, count row_stride, count depth_stride, const float *b,
                     count rows, count columns, count depth) {
    for (count row = 0; row < rows; row += ROWS)
        for (count column = 0; column < columns; column += 2 * LANES) {
            vector sums[ROWS][2] = {0};
            for (count d = 0; d < depth; d++) {
                const vector *pair = (const vector *)(b + d * columns + column);
                for (int r = 0; r < ROWS; r++) {
                    float factor = a[(row + r) * row_stride + d * depth_stride];
                    sums[r][0] += factor * pair[0];
                    sums[r][1] += factor * pair[1];
                }
            }
            for (int r = 0; r < ROWS; r++) {
                vector *pair = (vector *)(out + (row + r) * columns + column);
                if (adds)
                    pair[0] += sums[r][0], pair[1] += sums[r][1];
                else
                    pair[0] = sums[r][0], pair[1] = sums[r][1];
            }
        }
}

static Tile tile_of(const Problem *p, count index, count head) {
    const int32_t *edges = p->tiles[index];
    Tile tile = {head, edges[0], edges[1], edges[2], edges[3]};
    if (p->depths) memcpy(tile.depths, p->depths + tile.start, (tile.stop - tile.start) * sizeof(int32_t));
    for (int i = 0; i < QUERIES; i++) tile.dropout_keys[i] = row_key(row_key(p->seed, head), tile.start + i);
    return tile;
}

/* Loads a tile's part of `x` times `factor`, as `rows`, [QUERIES][width], and as `columns`, [size][QUERIES]. */
static void load_tile(const Problem *p, const Tile *tile, Heads x, float factor, float *restrict rows,
                      float *restrict columns) {
    count width = width_of(p), queries = tile->stop - tile->start;
    memset(rows, 0, QUERIES * width * sizeof(float));
    for (count i = 0; i < queries; i++) load(rows + i * width, query_in(x, p, tile, i), p->size, factor);
    for (count d = 0; d < p->size; d++)
        for (int i = 0; i < QUERIES; i++) columns[d * QUERIES + i] = rows[i * width + d];
}

/* Gathers the next block: each key's row in `found`, and `k` and `v` as [KEYS][width]. Returns how many it has. */
static count next_keys(const Problem *p, Tile *tile, int32_t *found, float *k, float *v) {
    count keys = 0, key = tile->next_key, width = width_of(p);
    for (; key < tile->key_stop && keys < KEYS; key++) {
        int32_t first = p->query_ranges[key][0], end = p->query_ranges[key][1];
        found[keys] = key;
        keys += (first < tile->stop) & (end > tile->start) & (first < end);
    }
    tile->next_key = key;
    for (count j = 0; j < keys; j++) {
        load(k + j * width, key_in(p->k, found[j], tile->head), p->size, 1);
        load(v + j * width, key_in(p->v, found[j], tile->head), p->size, 1);
    }
    return keys;
}

/* Applies the cap and the mask to one key's scores. */
INLINE void finish_scores(const Problem *p, const Tile *tile, int32_t key, float *restrict scores) {
    if (p->cap)
        for (int i = 0; i < QUERIES; i++) scores[i] = p->cap * tanh_of(scores[i] / p->cap);
    int32_t first = p->query_ranges[key][0] - tile->start;
    int32_t end = minimum(p->query_ranges[key][1], tile->stop) - tile->start;
    int32_t limit = p->limits ? p->limits[key] : 1;
#pragma omp simd
    for (int i = 0; i < QUERIES; i++)
        scores[i] = (first <= i) & (i < end) & (tile->depths[i] < limit) ? scores[i] : -INFINITY;
}

/* Adds one block to the online softmax. For each query, `row_max` has its largest score so far, and `row_sum` the sum
 * of exp(score - row_max). The scores become weights on that scale, and `rescale` gets the factor for earlier weights.
 */
INLINE void update_softmax(const Problem *p, const Tile *tile, const int32_t *found, count keys,
                           float (*scores)[QUERIES], float *restrict row_max, float *restrict row_sum,
                           float *restrict rescale) {
    memcpy(rescale, row_max, QUERIES * sizeof(float));
    for (count j = 0; j < keys; j++) {
        finish_scores(p, tile, found[j], scores[j]);
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) row_max[i] = scores[j][i] > row_max[i] ? scores[j][i] : row_max[i];
    }
    for (int i = 0; i < QUERIES; i++) row_sum[i] *= rescale[i] = exponential(rescale[i] - row_max[i]);
    for (count j = 0; j < keys; j++) {
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) row_sum[i] += scores[j][i] = exponential(scores[j][i] - row_max[i]);
        if (p->rate)
            for (int i = 0; i < QUERIES; i++) scores[j][i] *= dropout(tile->dropout_keys[i], found[j], p->rate);
    }
}

/* Computes one tile's output. `k` and `v` are scratch space for a block. */
static void forward_tile(const Problem *p, Tile tile, Heads out, const float *sinks, float *lse, float *k,
                         float *v) {
    count width = width_of(p), size = p->size, queries = tile.stop - tile.start;
    ALIGNED float q[QUERIES * width], q_columns[size * QUERIES], sums[QUERIES * width], scores[KEYS][QUERIES];
    float row_max[QUERIES], row_sum[QUERIES], rescale[QUERIES];
    int32_t found[KEYS];
    load_tile(p, &tile, p->q, p->scale, q, q_columns);
    memset(sums, 0, sizeof sums);
    for (int i = 0; i < QUERIES; i++) {
        int has_sink = sinks && i < queries;
        row_max[i] = has_sink ? fmaxf(sinks[index_of(p, &tile, i)], LOWEST) : LOWEST;
        row_sum[i] = has_sink;
    }
    for (count keys; (keys = next_keys(p, &tile, found, k, v));) {
        multiply(*scores, WRITES, k, width, 1, q_columns, keys, QUERIES, size);
        update_softmax(p, &tile, found, keys, scores, row_max, row_sum, rescale);
        for (count i = 0; i < queries; i++)
            if (rescale[i] != 1)
                for (count d = 0; d < width; d++) sums[i * width + d] *= rescale[i];
        multiply(sums, ADDS, *scores, 1, QUERIES, v, queries, width, keys);
    }
    for (count i = 0; i < queries; i++) {
        store(query_in(out, p, &tile, i), sums + i * width, size, 1 / row_sum[i]);
        lse[index_of(p, &tile, i)] = row_max[i] + logf(row_sum[i]);
    }
}

/* Writes the output and each softmax's log-sum-exp. `sinks`, which may be NULL, and `lse` are [queries, heads of k]. */
void forward(const Problem *p, Heads out, const float *sinks, float *lse) {
#pragma omp parallel
    {
        ALIGNED float block[2][KEYS * width_of(p)];
        memset(block, 0, sizeof block);
#pragma omp for schedule(dynamic) collapse(2)
        for (count head = 0; head < p->heads; head++)
            for (count index = 0; index < p->tile_count; index++)
                forward_tile(p, tile_of(p, index, head), out, sinks, lse, block[0], block[1]);
    }
}

/* For one key: turns its scores into its weights after dropout, and those weights' gradients into the scores'. */
INLINE void softmax_backward(const Problem *p, const Tile *tile, int32_t key, const float *lse,
                             const float *deltas, float *restrict weights, float *restrict d_scores) {
    float factors[QUERIES], slopes[QUERIES];
    finish_scores(p, tile, key, weights);
    for (int i = 0; i < QUERIES; i++) factors[i] = slopes[i] = 1;
    if (p->rate)
        for (int i = 0; i < QUERIES; i++) factors[i] = dropout(tile->dropout_keys[i], key, p->rate);
    if (p->cap)
        for (int i = 0; i < QUERIES; i++)
            slopes[i] = weights[i] < LOWEST ? 0 : 1 - weights[i] / p->cap * (weights[i] / p->cap);
#pragma omp simd
    for (int i = 0; i < QUERIES; i++) {
        float weight = exponential(weights[i] - lse[i]);
        d_scores[i] = weight * (factors[i] * d_scores[i] - deltas[i]) * slopes[i];
        weights[i] = weight * factors[i];
    }
}

/* Writes the tile's part of `dq`, and adds to the gradients of the keys and values in `sums`, [rows][2][size]. */
static void backward_tile(const Problem *p, Tile tile, Heads out, Heads d_out, Heads dq, const float *lse,
                          float *deltas, float *sums, float *k, float *v) {
    count width = width_of(p), size = p->size, queries = tile.stop - tile.start;
    ALIGNED float q[QUERIES * width], q_columns[size * QUERIES], grad[QUERIES * width], grad_columns[size * QUERIES];
    ALIGNED float dq_sums[QUERIES * width], weights[KEYS][QUERIES], d_scores[KEYS][QUERIES];
    float local_lse[QUERIES] = {0}, own_deltas[QUERIES] = {0};
    int32_t found[KEYS];
    load_tile(p, &tile, p->q, p->scale, q, q_columns);
    load_tile(p, &tile, d_out, 1, grad, grad_columns);
    memset(dq_sums, 0, sizeof dq_sums);
    for (count i = 0; i < queries; i++) {
        const number *result = query_in(out, p, &tile, i);
        float delta = 0;
#pragma omp simd reduction(+ : delta)
        for (count d = 0; d < size; d++) delta += widened(result[d]) * grad[i * width + d];
        own_deltas[i] = deltas[index_of(p, &tile, i)] = delta;
        local_lse[i] = lse[index_of(p, &tile, i)];
    }
    for (count keys; (keys = next_keys(p, &tile, found, k, v));) {
        multiply(*weights, WRITES, k, width, 1, q_columns, keys, QUERIES, size);
        multiply(*d_scores, WRITES, v, width, 1, grad_columns, keys, QUERIES, size);
        for (count j = 0; j < keys; j++)
            softmax_backward(p, &tile, found[j], local_lse, own_deltas, weights[j], d_scores[j]);
        multiply(dq_sums, ADDS, *d_scores, 1, QUERIES, k, queries, width, keys);
        /* The block's keys and values are used up, so their gradients take their place. */
        multiply(k, WRITES, *d_scores, QUERIES, 1, q, keys, width, queries);
        multiply(v, WRITES, *weights, QUERIES, 1, grad, keys, width, queries);
        for (count j = 0; j < keys; j++) {
            float *pair = sums + found[j] * 2 * size;
            for (count d = 0; d < size; d++) pair[d] += k[j * width + d];
            for (count d = 0; d < size; d++) pair[size + d] += v[j * width + d];
        }
    }
    for (count i = 0; i < queries; i++) store(query_in(dq, p, &tile, i), dq_sums + i * width, size, p->scale);
}

/* The gradients of a key and its value are sums over tiles. So that no two threads write to one place, and the order
 * of the sums is fixed, each head's tiles are dealt out to `parts`, which have their own [rows][2][size] in `sums`.
 * `deltas` receives each query's out . d_out, and has the shape of `lse`.
 */
void backward(const Problem *p, Heads out, Heads d_out, Heads dq, Heads dk, Heads dv, const float *lse,
              float *deltas, float *sums, count parts, count rows) {
    count size = p->size;
#pragma omp parallel
    {
        ALIGNED float block[2][KEYS * width_of(p)];
        memset(block, 0, sizeof block);
#pragma omp for schedule(dynamic)
        for (count task = 0; task < p->heads * parts; task++) {
            float *own = memset(sums + task * rows * 2 * size, 0, rows * 2 * size * sizeof(float));
            for (count index = task % parts; index < p->tile_count; index += parts)
                backward_tile(p, tile_of(p, index, task / parts), out, d_out, dq, lse, deltas, own, block[0],
                              block[1]);
        }
#pragma omp for
        for (count key = 0; key < rows; key++)
            for (count head = 0; head < p->heads; head++) {
                float *pair = sums + (head * parts * rows + key) * 2 * size;
                for (count part = 1; part < parts; part++)
                    for (count d = 0; d < 2 * size; d++) pair[d] += pair[part * rows * 2 * size + d];
                store(key_in(dk, key, head), pair, size, 1);
                store(key_in(dv, key, head), pair + size, size, 1);
            }
    }
}
