// What the attention kernels share. A row of `qkv` holds the queries, each followed by its gate
// if `gated`, then the keys and the values if the layer `owns` its cache. The cache is a ring of
// `capacity` positions, [position][kv head][size padded to 8], in f16. Row 0 is at `position`.

#define ATTENTION_PARAMETERS                                                                           \
    int position, int first, int count, global const float *restrict qkv, int qkv_stride, int heads,   \
        int kv_heads, int size, int gated, int owns, global const float *restrict query_norm,          \
        global const float *restrict key_norm, global const float *restrict value_norm,                \
        global const uint *restrict turns, int pairs, int halves, float magnitude, float scale,        \
        global uint4 *restrict keys, global uint4 *restrict values, int capacity, int window,          \
        global float *restrict parts, global float *restrict out

#define QUERY(row, head) (qkv + (row) * qkv_stride + (head) * (1 + gated) * size)
#define KEY(row, head) (QUERY(row, heads) + (head) * size)
#define VALUE(row, head) KEY(row, kv_heads + (head))
#define ROPE turns, pairs, halves, magnitude
#define NO_ROPE turns, 0, halves, magnitude

// Writes value `i` of a head's result.
#define EMIT(row, head, i, y)                                                                          \
    out[(row) * ROUND_UP(heads * size, 32) + (head) * size + (i)] =                                    \
        gated ? (y) * logistic(QUERY(row, head)[size + (i)]) : (y)

// Value `i` of head `x` after its norm and rotation; 0 in the padding.
INLINE float prepared(global const float *x, int size, int i, global const float *norm, float2 moments,
                      global const uint *turns, int pairs, int halves, float magnitude, int position) {
    if (i >= size) return 0.0f;
    float own = norm ? normed(norm, size, moments, i, x[i]) : x[i];
    if (i >= 2 * pairs) return own;
    bool second = halves ? i >= pairs : i % 2;
    int pair = halves ? i - second * pairs : i / 2, j = halves ? pair + !second * pairs : i ^ 1;
    float other = norm ? normed(norm, size, moments, j, x[j]) : x[j];
    // A frequency is a 32-bit fraction of a turn, so whole turns wrap away with no loss of precision.
    float angle = as_int(turns[pair] * (uint)position) * 0x1p-31f;
    return magnitude * (own * cospi(angle) + (second ? other : -other) * sinpi(angle));
}

// For a slot that has gone round at most once.
INLINE int wrapped(int slot, int capacity) { return slot < capacity ? slot : slot - capacity; }

// In the kernels that are built for one HEAD size, LANES items share a head's VECTORS of eight.
#define VECTORS DIV_UP(HEAD, 8)
#define SHARE DIV_UP(VECTORS, LANES)
#define SLICES (GROUP / LANES)
