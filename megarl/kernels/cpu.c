/* The local engine's fp32 kernels for x86 with AVX2. cpu.py compiles them and checks their arguments.
 *
 * Every length that is summed over is a multiple of 8. Each result is summed by one thread in a fixed order,
 * so its bits depend neither on the number of threads nor on the other rows of the batch.
 */

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LOAD _mm256_loadu_ps
#define STORE _mm256_storeu_ps
#define SPLAT _mm256_set1_ps

typedef int64_t Size;

/* A tile's 12 sums and its 4 operands fill the 16 registers. */
enum { TILE_ROWS = 3, TILE_COLUMNS = 4, LINE_BYTES = 64, KEYS_LEAD_BYTES = 2048 };
enum { PARALLEL_FROM = 1 << 17 }; /* the fewest elements for which several threads are faster */

__m256 _ZGVdN8v_expf(__m256); /* expf of 8 floats, from glibc's libmvec */

INLINE Size least(Size a, Size b) { return a < b ? a : b; }

/* The horizontal sums of four vectors. */
INLINE __m128 totals(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

/* out[r, c] = x[r] . w[c], for a tile whose shape is known when this is inlined.
 * Meanwhile it prefetches from `ahead` on, `pace` bytes for each 8 floats of depth. */
INLINE void tile(int rows, int columns, const float *x, const float *w, Size depth, float *out, Size stride,
                 const char *ahead, Size pace) {
    __m256 sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (Size k = 0; k < depth; k += 8, ahead += pace) {
        _mm_prefetch(ahead, _MM_HINT_T0);
        if (pace > LINE_BYTES) _mm_prefetch(ahead + LINE_BYTES, _MM_HINT_T0);
        __m256 inputs[TILE_ROWS];
        for (int r = 0; r < rows; r++) inputs[r] = LOAD(x + r * depth + k);
        for (int c = 0; c < columns; c++) {
            __m256 weights = LOAD(w + c * depth + k);
            __asm__("" : "+x"(weights)); /* or gcc would load it again for each row */
            for (int r = 0; r < rows; r++) sums[r][c] = _mm256_fmadd_ps(inputs[r], weights, sums[r][c]);
        }
    }
    for (int r = 0; r < rows; r++) {
        __m128 results = totals(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
        memcpy(out + r * stride, &results, columns * sizeof(float));
    }
}

/* out[:, :columns] = x @ w.T. It reads `w` once, with no packing. While all rows pass over a tile's columns,
 * it prefetches those that are `lead` bytes further on, so that memory and arithmetic overlap. */
static void multiply(const float *x, Size rows, const float *w, Size columns, Size depth, float *out,
                     Size stride, Size lead) {
    Size tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, pace = (TILE_COLUMNS * 32 + tiles - 1) / tiles, c = 0;
    for (; c + TILE_COLUMNS <= columns; c += TILE_COLUMNS) {
        const float *block = w + c * depth;
        const char *ahead = (const char *)block + lead;
        for (Size r = 0; r < rows; ahead += pace * depth / 8) {
            Size left = rows - r, count = left == 4 ? 2 : least(left, TILE_ROWS); /* one row alone is slow */
            float *target = out + r * stride + c;
            if (count == 3) tile(3, TILE_COLUMNS, x + r * depth, block, depth, target, stride, ahead, pace);
            if (count == 2) tile(2, TILE_COLUMNS, x + r * depth, block, depth, target, stride, ahead, pace);
            if (count == 1) tile(1, TILE_COLUMNS, x + r * depth, block, depth, target, stride, ahead, pace);
            r += count;
        }
    }
    for (; c < columns; c++)
        for (Size r = 0; r < rows; r++)
            tile(1, 1, x + r * depth, w + c * depth, depth, out + r * stride + c, stride, (const char *)w, 0);
}

void linear(const float *x, const float *w, float *out, Size rows, Size columns, Size depth, Size threads) {
#pragma omp parallel num_threads(threads)
    {
        Size tiles = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS, team = omp_get_num_threads();
        Size share = (tiles + team - 1) / team * TILE_COLUMNS, first = omp_get_thread_num() * share;
        if (first < columns)
            multiply(x, rows, w + first * depth, least(share, columns - first), depth, out + first, columns,
                     TILE_COLUMNS * depth * sizeof(float));
    }
}

/* Replaces the scores by exp(scale * (score - their maximum)), and returns the sum of those.
 * There must be room to round `count` up to a multiple of 8. */
static float exponentiate(float *scores, Size count, float scale) {
    for (Size t = count; t % 8; t++) scores[t] = scores[0];
    __m256 peaks = LOAD(scores);
    for (Size t = 8; t < count; t += 8) peaks = _mm256_max_ps(peaks, LOAD(scores + t));
    float peak = peaks[0];
    for (int lane = 1; lane < 8; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    __m256 mass = SPLAT(0), lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    for (Size t = 0; t < count; t += 8) {
        __m256 is_real = _mm256_cmp_ps(lanes, SPLAT(count - t), _CMP_LT_OQ);
        /* exp(-60) is lost in any sum with 1, and far smaller weights would make slow subnormal numbers. */
        __m256 exponents = _mm256_max_ps(SPLAT(-60), (LOAD(scores + t) - peak) * scale);
        __m256 weights = _mm256_and_ps(is_real, _ZGVdN8v_expf(exponents));
        STORE(scores + t, weights);
        mass += weights;
    }
    return totals(mass, mass, mass, mass)[0];
}

/* out[:8 * vectors] += weights @ values[:, :8 * vectors], for rows of `size` floats. */
INLINE void mix(int vectors, const float *weights, const float *values, Size count, Size size, float *out) {
    __m256 sums[8] = {0};
    for (Size t = 0; t < count; t++)
        for (int v = 0; v < vectors; v++)
            sums[v] = _mm256_fmadd_ps(SPLAT(weights[t]), LOAD(values + t * size + 8 * v), sums[v]);
    for (int v = 0; v < vectors; v++) STORE(out + 8 * v, LOAD(out + 8 * v) + sums[v]);
}

/* Writes each row's key and value into the cache, and attends to its last `window` positions.
 * `cache` is [2, slots, kv_heads, room, size], and `scratch` is [threads, group, room + 8]. */
void attend(const float *queries, Size query_stride, const float *keys_and_values, Size key_stride,
            float *cache, const Size *slot_of, const Size *position_of, float *out, float *scratch, Size rows,
            Size slots, Size kv_heads, Size group, Size room, Size size, Size window, Size threads) {
    enum { BLOCK = 32 }; /* positions, whose values stay in the L1 cache for all heads of a group */
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
    for (Size task = 0; task < rows * kv_heads; task++) {
        Size row = task / kv_heads, head = task % kv_heads, position = position_of[row];
        float *keys = cache + (slot_of[row] * kv_heads + head) * room * size;
        float *values = keys + slots * kv_heads * room * size;
        const float *key = keys_and_values + row * key_stride + head * size;
        memcpy(keys + position * size, key, size * sizeof(float));
        memcpy(values + position * size, key + kv_heads * size, size * sizeof(float));

        Size count = least(position + 1, window), first = position + 1 - count, stride = room + 8;
        float *scores = scratch + omp_get_thread_num() * group * stride, *sums = out + task * group * size;
        keys += first * size, values += first * size;
        multiply(queries + row * query_stride + head * group * size, group, keys, count, size, scores, stride,
                 KEYS_LEAD_BYTES);
        float masses[group];
        for (Size g = 0; g < group; g++)
            masses[g] = exponentiate(scores + g * stride, count, 1 / sqrtf(size));
        memset(sums, 0, group * size * sizeof(float));
        for (Size t = 0; t < count; t += BLOCK)
            for (Size g = 0; g < group; g++) {
                const float *weights = scores + g * stride + t, *block = values + t * size;
                Size d = 0, length = least(BLOCK, count - t);
                for (; d + 64 <= size; d += 64) mix(8, weights, block + d, length, size, sums + g * size + d);
                for (; d < size; d += 8) mix(1, weights, block + d, length, size, sums + g * size + d);
            }
        for (Size g = 0; g < group; g++)
            for (Size d = 0; d < size; d++) sums[g * size + d] /= masses[g];
    }
}

void rms_norm(const float *x, const float *weight, float *out, Size rows, Size size, float eps,
              Size threads) {
#pragma omp parallel for num_threads(threads) if (rows * size >= PARALLEL_FROM)
    for (Size row = 0; row < rows; row++) {
        const float *in = x + row * size;
        __m256 squares = SPLAT(0);
        for (Size k = 0; k < size; k += 8) squares = _mm256_fmadd_ps(LOAD(in + k), LOAD(in + k), squares);
        float inverse = 1 / sqrtf(totals(squares, squares, squares, squares)[0] / size + eps);
        for (Size k = 0; k < size; k += 8)
            STORE(out + row * size + k, LOAD(in + k) * inverse * LOAD(weight + k));
    }
}

/* silu(gate) * up, from rows that hold the gate and then up. */
void swiglu(const float *x, float *out, Size rows, Size size, Size threads) {
#pragma omp parallel for num_threads(threads) if (rows * size >= PARALLEL_FROM / 8)
    for (Size row = 0; row < rows; row++)
        for (Size k = 0; k < size; k += 8) {
            __m256 gate = LOAD(x + 2 * row * size + k), up = LOAD(x + (2 * row + 1) * size + k);
            STORE(out + row * size + k, gate / (1 + _ZGVdN8v_expf(-gate)) * up);
        }
}

/* Rotates the pairs (x[i], x[i + pairs]) of the first `rotated` heads. `cos` and `sin` are [rows, pairs]. */
void rotate(float *x, const float *cos, const float *sin, Size rows, Size heads, Size rotated, Size size,
            Size pairs) {
    for (Size row = 0; row < rows; row++, cos += pairs, sin += pairs)
        for (Size head = 0; head < rotated; head++) {
            float *restrict low = x + (row * heads + head) * size, *restrict high = low + pairs;
            for (Size i = 0; i < pairs; i++) {
                float a = low[i], b = high[i];
                low[i] = a * cos[i] - b * sin[i], high[i] = b * cos[i] + a * sin[i];
            }
        }
}
