/* Causal attention for heads of D features, with D given to the compiler.
 *
 * A library kernel multiplies one small matrix per head, and with narrow heads the calls cost more
 * than the arithmetic. Here a vector holds one feature of LANES queries, and keys come one by one.
 *
 * Every array is contiguous float32, as batch x positions x heads x D. Query i stands at position
 * first + i * stride. `log_sums` holds each query's base-2 log-sum-exp for the backward pass.
 * A head belongs to one thread, so the result does not depend on how many there are.
 */

#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#define WIDE (D > 8 ? LANES : 8)
#define EACH(i, n) for (int64_t i = 0; i < (n); i++)
#define LN2 0.69314718f

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Features __attribute__((vector_size(4 * WIDE)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

typedef struct {
    int64_t batch, queries, keys, heads, first, stride, threads;
    double scale;
} Shape;

/* Up to LANES queries of one head, and the `keys` that the last of them sees. */
typedef struct {
    int64_t query_at, key_at, row, count, keys;
    Ints places;
} Tile;

static inline Tile tile(const Shape *s, int64_t head, int64_t start) {
    int64_t prompt = head / s->heads, row = s->heads * D, column = head % s->heads * D;
    int64_t count = s->queries - start < LANES ? s->queries - start : LANES;
    Tile t = {(prompt * s->queries + start) * row + column, prompt * s->keys * row + column,
              row, count, s->first + (start + count - 1) * s->stride + 1, {0}};
    EACH(i, count) t.places[i] = s->first + (start + i) * s->stride;
    return t;
}

static inline void load(const Tile *t, const float *from, float scale, Floats to[D]) {
    EACH(d, D) to[d] = (Floats){0};
    EACH(i, t->count) EACH(d, D) to[d][i] = from[t->query_at + i * t->row + d];
    EACH(d, D) to[d] *= scale;
}

static inline void store(const Tile *t, const Floats from[D], float *to) {
    EACH(i, t->count) EACH(d, D) to[t->query_at + i * t->row + d] = from[d][i];
}

static inline Floats dot(const Floats lanes[D], const float *row) {
    Floats sum = lanes[0] * row[0];
    for (int d = 1; d < D; d++) sum += lanes[d] * row[d];
    return sum;
}

/* 2^x where `seen`, and 0 elsewhere or below 2^-60, which keeps slow subnormal numbers out of the
 * products. The series for 2^f, with |f| <= 1/2, is good to float32's last place. NaN stays NaN. */
static inline Floats exp2_where(Floats x, Ints seen) {
    Floats shifted = x + 12582912.f; /* Adding 1.5 * 2^23 leaves round(x) in the low bits. */
    Floats f = (x - (shifted - 12582912.f)) * LN2;
    Floats tail = 1 / 24.f + f * (1 / 120.f + f * (1 / 720.f + f * (1 / 5040.f)));
    Floats series = 1 + f * (1 + f * (1 / 2.f + f * (1 / 6.f + f * tail)));
    Floats power = (Floats)(((Bits)shifted + 127) << 23);
    return (Floats)((Ints)(series * power) & seen & ~(x < -60.f));
}

void forward(const Shape *s, const float *q, const float *k, const float *v, float *out,
             float *log_sums) {
#pragma omp parallel for num_threads(s->threads)
    EACH(head, s->batch * s->heads) for (int64_t start = 0; start < s->queries; start += LANES) {
        Tile t = tile(s, head, start);
        Floats scores[t.keys], query[D], mixed[D] = {{0}}, sum = {0};
        load(&t, q, s->scale / LN2, query);
        Floats top = dot(query, k + t.key_at);
        EACH(j, t.keys) {
            Floats score = scores[j] = dot(query, k + t.key_at + j * t.row);
            Ints higher = (score > top) & (t.places >= (int32_t)j);
            top = (Floats)(((Ints)score & higher) | ((Ints)top & ~higher));
        }
        EACH(j, t.keys) {
            Floats weight = exp2_where(scores[j] - top, t.places >= (int32_t)j);
            sum += weight;
            EACH(d, D) mixed[d] += weight * v[t.key_at + j * t.row + d];
        }
        EACH(d, D) mixed[d] /= sum;
        store(&t, mixed, out);
        EACH(i, t.count) log_sums[head * s->queries + start + i] = top[i] + __builtin_log2f(sum[i]);
    }
}

/* Adds to each key's row of a gradient the tile's rows of `from`, each by its lane's weight.
 * Here a vector holds WIDE features of one row. */
static inline void spread(const Tile *t, const Floats *weights, const float *from, float *to) {
#pragma GCC unroll 8
    for (int d = 0; d < D; d += WIDE) {
        size_t bytes = 4 * (D - d < WIDE ? D - d : WIDE);
        Features rows[LANES] = {{0}};
        EACH(i, t->count) memcpy(&rows[i], from + t->query_at + i * t->row + d, bytes);
        EACH(j, t->keys) {
            Features sum = {0};
            memcpy(&sum, to + t->key_at + j * t->row + d, bytes);
            EACH(i, LANES) sum += rows[i] * ((const float *)&weights[j])[i];
            memcpy(to + t->key_at + j * t->row + d, &sum, bytes);
        }
    }
}

/* `k_grad` and `v_grad` come in as zeros. */
void backward(const Shape *s, const float *q, const float *k, const float *v, const float *out,
              const float *log_sums, const float *out_grad, float *q_grad, float *k_grad,
              float *v_grad) {
#pragma omp parallel for num_threads(s->threads)
    EACH(head, s->batch * s->heads) for (int64_t start = 0; start < s->queries; start += LANES) {
        Tile t = tile(s, head, start);
        Floats weights[t.keys], slopes[t.keys];
        Floats query[D], mixed[D], pull[D], query_grad[D] = {{0}}, mean = {0}, log_sum = {0};
        load(&t, q, s->scale / LN2, query);
        load(&t, out, 1, mixed);
        load(&t, out_grad, 1, pull);
        EACH(d, D) mean += pull[d] * mixed[d];
        EACH(i, t.count) log_sum[i] = log_sums[head * s->queries + start + i];
        EACH(j, t.keys) {
            int64_t at = t.key_at + j * t.row;
            weights[j] = exp2_where(dot(query, k + at) - log_sum, t.places >= (int32_t)j);
            slopes[j] = weights[j] * (dot(pull, v + at) - mean) * (float)s->scale;
        }
        EACH(j, t.keys) EACH(d, D) query_grad[d] += slopes[j] * k[t.key_at + j * t.row + d];
        spread(&t, slopes, q, k_grad);
        spread(&t, weights, out_grad, v_grad);
        store(&t, query_grad, q_grad);
    }
}
