/* What all kernels share. They are plain loops that the compiler turns into vector code, so these functions have no
 * branch and call no library. Tensors hold `number`s, and all arithmetic is in float32.
 */
#ifdef __clang__
#error "they need gcc, and this is clang"
#endif

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* Below this many elements, waking the other threads costs more than it saves. */
#define PARALLEL_ELEMENTS 16384

typedef int64_t count;

INLINE count minimum(count a, count b) { return a < b ? a : b; }

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

#ifdef BF16
typedef uint16_t number; /* the upper half of a float32 */
INLINE float widened(number x) { return from_bits((uint32_t)x << 16); }
INLINE number rounded(float x) { return (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16; } /* ties go to even */
#else
typedef float number;
INLINE float widened(number x) { return x; }
INLINE number rounded(float x) { return x; }
#endif

/* Returns exp(x) to float32's precision, as 2^n exp(r) with |r| <= ln(2) / 2. It is 0 below -80, so that later
 * arithmetic meets few denormal numbers, which are slow. It stops growing at 88, and NaN stays NaN.
 */
INLINE float exponential(float x) {
    float bounded = x > 88.0f ? 88.0f : x < -80.0f ? -80.0f : x;
    float shifted = bounded * 1.44269504f + 12582912.0f; /* adding 1.5 x 2^23 leaves n in the last bits */
    float n = shifted - 12582912.0f;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2), in two parts */
    float tail = 1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f)));
    float result = (1 + r * (1 + r * (0.5f + r * tail))) * from_bits((bits_of(shifted) + 127) << 23);
    return x < -80.0f ? 0 : result;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/* Returns tanh(x). Near 0 it uses the series: the other form loses digits there, which a soft cap of 50 magnifies. */
INLINE float tanh_of(float x) {
    float y = x * x, series = x + x * y * (-1 / 3.0f + y * (2 / 15.0f + y * (-17 / 315.0f + y * (62 / 2835.0f))));
    return y < 0.09f ? series : 2 * sigmoid(2 * x) - 1;
}

/* Dropout's mask is a hash of the seed and the element's place, so the backward pass computes it again. */

INLINE uint32_t mix(uint32_t x) { /* MurmurHash3's 32-bit finaliser */
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

INLINE uint32_t row_key(uint32_t seed, uint32_t row) { return mix(mix(seed) ^ row); }

/* Returns what dropout multiplies an element by: 0, or 1 / (1 - rate). */
INLINE float dropout(uint32_t row_key, uint32_t column, float rate) {
    int32_t drawn = mix(row_key + column * 0x9E3779B9u) >> 8;
    return drawn >= (int32_t)(rate * 16777216.0f) ? 1 / (1 - rate) : 0;
}
