/* A whole transformer block and its gradient, for a WIDTH that is a multiple of 16.
 *
 * In PyTorch a block is some sixty calls, each of which passes over the whole batch. A small model
 * spends most of its time between them. Here each thread takes a few prompts at a time through the
 * whole block, so that they stay in its cache.
 *
 * The compiler is given WIDTH, HIDDEN, GATED and what the attention needs. Every array is contiguous
 * float32. `weights` are a block's eight parameters, in their order.
 */

#include "attention.c"

#define UP (GATED ? 2 * HIDDEN : HIDDEN)
#define TOKENS 128 /* About so many go through together. */
#define VECTORS (WIDTH / LANES)
#define ACROSS (LANES == 16 && VECTORS % 3 == 0 ? 3 : 2 - VECTORS % 2)
#define DOWN (LANES == 16 ? 8 : 6) /* With ACROSS, a tile that fits the registers. */
#define EACH_VECTOR(i, n) for (int64_t i = 0; i < (n); i += LANES)

typedef float Loose __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Loose *)(pointer))

enum { NORM_1, QUERY, KEY, VALUE, MIX, NORM_2, RISE, FALL, WEIGHTS };
static const int64_t OUTS[] = {1, WIDTH, WIDTH, WIDTH, WIDTH, 1, UP, WIDTH};
static const int64_t INS[] = {WIDTH, WIDTH, WIDTH, WIDTH, WIDTH, WIDTH, WIDTH, HIDDEN};

/* What the forward pass leaves for the backward one, in `kept_per_token` numbers a token. */
typedef struct { float *h_1, *qkv[3], *mixed, *y, *h_2, *up, *active, *log_sums; } Kept;
const int64_t kept_per_token = 7 * WIDTH + UP + GATED * HIDDEN + WIDTH / D;

static Kept kept_at(float *at, int64_t tokens) {
    int64_t n = tokens * WIDTH;
    float *up = at + 7 * n, *active = up + GATED * tokens * UP;
    return (Kept){at, {at + n, at + 2 * n, at + 3 * n}, at + 4 * n, at + 5 * n, at + 6 * n,
                  up, active, active + tokens * HIDDEN};
}

/* c = start + a b, where a's entry (i, k) is at i * down + k * along. `start` may be c, or null. */
static void product(int64_t rows, int64_t inner, int64_t columns, const float *a, int64_t down,
                    int64_t along, const float *b, const float *start, float *c) {
    for (int64_t j = 0; j < columns; j += ACROSS * LANES)
        for (int64_t i = 0; i < rows; i += DOWN) {
            Floats sums[DOWN][ACROSS];
            const float *row[DOWN]; /* Past the last row, that one is repeated. */
            EACH(r, DOWN) row[r] = a + (i + r < rows ? i + r : rows - 1) * down;
            EACH(r, DOWN) EACH(v, ACROSS) sums[r][v] = (Floats){0};
            EACH(k, inner) EACH(r, DOWN) EACH(v, ACROSS)
                sums[r][v] += row[r][k * along] * AT(b + k * columns + j + v * LANES);
            EACH(r, DOWN) if (i + r < rows) EACH(v, ACROSS) {
                int64_t at = (i + r) * columns + j + v * LANES;
                if (start) sums[r][v] += AT(start + at);
                AT(c + at) = sums[r][v];
            }
        }
}

static inline float row_mean(Floats sums) {
    for (int half = LANES / 2; half; half /= 2) EACH(i, half) sums[i] += sums[i + half];
    return sums[0] / WIDTH;
}

/* One row at mean 0 and variance 1. Returns the factor that it was scaled by. */
static inline float standardise(const float *x, Floats z[VECTORS]) {
    Floats sums = {0}, squares = {0};
    EACH(v, VECTORS) sums += z[v] = AT(x + v * LANES);
    float mean = row_mean(sums);
    EACH(v, VECTORS) z[v] -= mean, squares += z[v] * z[v];
    float scale = 1 / __builtin_sqrtf(row_mean(squares) + 1e-5f);
    EACH(v, VECTORS) z[v] *= scale;
    return scale;
}

static void norm(int64_t tokens, const float *x, const float *weight, float *h) {
    EACH(t, tokens) {
        Floats z[VECTORS];
        standardise(x + t * WIDTH, z);
        EACH(v, VECTORS) AT(h + t * WIDTH + v * LANES) = z[v] * AT(weight + v * LANES);
    }
}

/* x_grad = start + the gradient that h_grad sends through the norm. */
static void norm_back(int64_t tokens, const float *x, const float *weight, const float *h_grad,
                      const float *start, float *x_grad, float *weight_grad) {
    EACH(t, tokens) {
        Floats z[VECTORS], pull[VECTORS], sums = {0}, along = {0};
        float scale = standardise(x + t * WIDTH, z);
        EACH(v, VECTORS) {
            AT(weight_grad + v * LANES) += z[v] * AT(h_grad + t * WIDTH + v * LANES);
            sums += pull[v] = AT(weight + v * LANES) * AT(h_grad + t * WIDTH + v * LANES);
            along += pull[v] * z[v];
        }
        float mean = row_mean(sums), slope = row_mean(along);
        EACH(v, VECTORS) AT(x_grad + t * WIDTH + v * LANES) =
            AT(start + t * WIDTH + v * LANES) + scale * (pull[v] - mean - slope * z[v]);
    }
}

static inline Floats unless(Ints zeroed, Floats x) { return (Floats)((Ints)x & ~zeroed); }

static inline Floats sigmoid(Floats x) {
    Ints negative = x < 0;
    Floats e = exp2_where((Floats)((Bits)x | 0x80000000u) / LN2, ~(Ints){0});
    return (unless(~negative, e) + unless(negative, 1 + (Floats){0})) / (1 + e);
}

/* The batch is cut into chunks of about TOKENS tokens, in one way for any number of threads. A
 * thread takes another chunk whenever it is free, so one that has lost its core holds up little. */
typedef struct { int64_t taken, from_start, from_end; } Queue;

static int64_t prompts_a_chunk(int64_t keys) { return 1 + (TOKENS - 1) / keys; }

int64_t chunks(const Shape *s) {
    return (s->batch + prompts_a_chunk(s->keys) - 1) / prompts_a_chunk(s->keys);
}

/* Thread 0 takes chunks in order from the start, and the others from the end. -1 if none is left.
 */
static int64_t take(const Shape *s, Queue *queue, int64_t thread) {
    if (__atomic_fetch_add(&queue->taken, 1, __ATOMIC_RELAXED) >= chunks(s)) return -1;
    if (thread == 0) return queue->from_start++;
    return chunks(s) - 1 - __atomic_fetch_add(&queue->from_end, 1, __ATOMIC_RELAXED);
}

/* A chunk's prompts as a shape for one thread. `first` receives the index of its first token. */
static Shape chunk_shape(const Shape *s, int64_t chunk, int64_t *first) {
    int64_t most = prompts_a_chunk(s->keys), left = s->batch - chunk * most;
    Shape few = *s;
    few.batch = left < most ? left : most, few.threads = 1;
    *first = chunk * most * s->keys;
    return few;
}

/* `turned` has room for the weights. `kept` has room for every token if `keeps`, and otherwise for
 * TOKENS and one more prompt for each thread. */
void block_forward(const Shape *s, float *const *weights, float *turned, const float *input,
                   float *output, float *kept, int64_t keeps) {
    float *w[WEIGHTS];
    EACH(n, WEIGHTS) w[n] = turned, turned += OUTS[n] * INS[n];
    EACH(n, WEIGHTS) EACH(i, INS[n]) EACH(o, OUTS[n])
        w[n][i * OUTS[n] + o] = weights[n][o * INS[n] + i];
    Queue queue = {0};
#pragma omp parallel for num_threads(s->threads)
    EACH(thread, s->threads) {
        for (int64_t chunk, first; (chunk = take(s, &queue, thread)) >= 0;) {
            Shape few = chunk_shape(s, chunk, &first);
            int64_t m = few.batch * s->keys, place = keeps ? first : thread * (TOKENS + s->keys);
            Kept k = kept_at(kept + place * kept_per_token, m);
            const float *x = input + first * WIDTH;
            norm(m, x, w[NORM_1], k.h_1);
            EACH(n, 3) product(m, WIDTH, WIDTH, k.h_1, WIDTH, 1, w[QUERY + n], 0, k.qkv[n]);
            forward(&few, k.qkv[0], k.qkv[1], k.qkv[2], k.mixed, k.log_sums);
            product(m, WIDTH, WIDTH, k.mixed, WIDTH, 1, w[MIX], x, k.y);
            norm(m, k.y, w[NORM_2], k.h_2);
            product(m, WIDTH, UP, k.h_2, WIDTH, 1, w[RISE], 0, k.up);
            EACH(t, m) EACH_VECTOR(j, HIDDEN) {
                Floats u = AT(k.up + t * UP + j);
                AT(k.active + t * HIDDEN + j) =
                    GATED ? u * sigmoid(u) * AT(k.up + t * UP + HIDDEN + j) : unless(u <= 0, u);
            }
            product(m, HIDDEN, WIDTH, k.active, HIDDEN, 1, w[FALL], k.y, output + first * WIDTH);
        }
    }
}

/* Layer n's gradient is summed over chunks, and a norm's over tokens, always in the batch's order.
 * Thread 0 meets them in that order, and adds to the sums at once. Another thread leaves its
 * chunk's terms to be added afterwards. So the sums are the same, bit for bit, on any number of
 * threads. */
typedef struct { float *grads[WEIGHTS], *h_1, *h_2; int adds; } Terms;

/* Room for one chunk's terms: each layer's gradient, and that of each norm's output. */
int64_t terms_a_chunk(const Shape *s) {
    return WIDTH * (2 + 4 * WIDTH + UP + HIDDEN) + 2 * WIDTH * prompts_a_chunk(s->keys) * s->keys;
}

static Terms terms_at(float *at, int64_t tokens) {
    Terms terms = {0};
    EACH(n, WEIGHTS) terms.grads[n] = at, at += OUTS[n] * INS[n];
    terms.h_1 = at, terms.h_2 = at + tokens * WIDTH;
    return terms;
}

/* Through layer n: its weight's gradient goes to `terms`, and x_grad = start + its input's. */
static void layer_back(int n, int64_t m, float *const *w, const Terms *terms, const float *x,
                       const float *grad, const float *start, float *x_grad) {
    float *own = terms->grads[n];
    product(OUTS[n], m, INS[n], grad, 1, OUTS[n], x, terms->adds ? own : 0, own);
    product(m, OUTS[n], INS[n], grad, OUTS[n], 1, w[n], start, x_grad);
}

/* Adds to a norm's gradient exactly as `norm_back` does. */
static void add_norm_terms(int64_t tokens, const float *x, const float *h_grad, float *sum) {
    EACH(t, tokens) {
        Floats z[VECTORS];
        standardise(x + t * WIDTH, z);
        EACH(v, VECTORS) AT(sum + v * LANES) += z[v] * AT(h_grad + t * WIDTH + v * LANES);
    }
}

/* Adds the terms of weight n that the chunks from `start` on have left in `late`. */
static void add_late_terms(const Shape *s, int n, int64_t start, const float *input, float *kept,
                           float *late, float *sum) {
    for (int64_t chunk = start, first; chunk < chunks(s); chunk++) {
        int64_t m = chunk_shape(s, chunk, &first).batch * s->keys;
        Terms terms = terms_at(late + chunk * terms_a_chunk(s), m);
        if (n == NORM_1)
            add_norm_terms(m, input + first * WIDTH, terms.h_1, sum);
        else if (n == NORM_2)
            add_norm_terms(m, kept_at(kept + first * kept_per_token, m).y, terms.h_2, sum);
        else
            EACH_VECTOR(i, OUTS[n] * INS[n]) AT(sum + i) += AT(terms.grads[n] + i);
    }
}

/* `sums` come in as zeros, with all the weights' gradients in a row. `spare` is as large as a
 * `kept` that keeps nothing, and each gradient takes its own value's place in it. With several
 * threads, `late` has room for the terms of every chunk. */
void block_backward(const Shape *s, float *const *w, const float *input, float *kept,
                    const float *output_grad, float *input_grad, float *sums, float *spare,
                    float *late) {
    Queue queue = {0};
#pragma omp parallel for num_threads(s->threads)
    EACH(thread, s->threads) {
        for (int64_t chunk, first; (chunk = take(s, &queue, thread)) >= 0;) {
            Shape few = chunk_shape(s, chunk, &first);
            int64_t m = few.batch * s->keys, row = first * WIDTH;
            Kept k = kept_at(kept + first * kept_per_token, m);
            Kept g = kept_at(spare + thread * (TOKENS + s->keys) * kept_per_token, m);
            Terms terms = terms_at(thread ? late + chunk * terms_a_chunk(s) : sums, m);
            float unused[WIDTH] = {0};
            terms.adds = thread == 0;
            if (!terms.adds) {
                g.h_1 = terms.h_1, g.h_2 = terms.h_2;
                terms.grads[NORM_1] = terms.grads[NORM_2] = unused;
            }
            layer_back(FALL, m, w, &terms, k.active, output_grad + row, 0, g.active);
            EACH(t, m) EACH_VECTOR(j, HIDDEN) {
                Floats u = AT(k.up + t * UP + j), pull = AT(g.active + t * HIDDEN + j);
                if (GATED) {
                    Floats open = sigmoid(u), value = AT(k.up + t * UP + HIDDEN + j);
                    AT(g.up + t * UP + j) = pull * value * open * (1 + u * (1 - open));
                    AT(g.up + t * UP + HIDDEN + j) = pull * u * open;
                } else
                    AT(g.up + t * UP + j) = unless(u <= 0, pull);
            }
            layer_back(RISE, m, w, &terms, k.h_2, g.up, 0, g.h_2);
            norm_back(m, k.y, w[NORM_2], g.h_2, output_grad + row, g.y, terms.grads[NORM_2]);
            layer_back(MIX, m, w, &terms, k.mixed, g.y, 0, g.mixed);
            memset(g.qkv[1], 0, 2 * m * WIDTH * sizeof(float));
            backward(&few, k.qkv[0], k.qkv[1], k.qkv[2], k.mixed, k.log_sums, g.mixed, g.qkv[0],
                     g.qkv[1], g.qkv[2]);
            EACH(n, 3)
                layer_back(QUERY + n, m, w, &terms, k.h_1, g.qkv[n], n ? g.h_1 : 0, g.h_1);
            norm_back(m, input + row, w[NORM_1], g.h_1, g.y, input_grad + row,
                      terms.grads[NORM_1]);
        }
    }
    Terms total = terms_at(sums, 0);
#pragma omp parallel for num_threads(s->threads) schedule(dynamic)
    EACH(n, WEIGHTS) add_late_terms(s, n, queue.from_start, input, kept, late, total.grads[n]);
}
