/* A tile of dot products, which is how decoding multiplies: both operands stay in rows, so neither is transposed.
 *
 * Each dot product is summed in a vector of its own, and the tile's vectors are then reduced to one. The order of the
 * sums is the same at every place in the tile, so a row's result never depends on the rows beside it.
 */
#include "numbers.h"

#if defined __AVX512F__
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#else
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#endif
#define ROWS 4                 /* of a tile */
#define COLUMNS (LANES / ROWS) /* so that its sums take half of the registers */

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define SHUFFLED(a, b, places) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(4 * LANES)))){places})

/* Returns a vector whose lane i is the total of sums[i]. It overwrites `sums`. */
INLINE vector totals(vector sums[LANES]) {
#pragma GCC unroll 4
    for (int left = LANES / 2; left; left /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < left; i++)
            sums[i] = SHUFFLED(sums[2 * i], sums[2 * i + 1], EVEN) + SHUFFLED(sums[2 * i], sums[2 * i + 1], ODD);
    return sums[0];
}
