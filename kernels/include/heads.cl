// What the attention kernels share. They are built for one HEAD size.
//
// A row of `qkv` holds the queries, each followed by its gate if `gated`, then the keys and the values if the layer
// has a cache of its own. A slot's buffers are its keys and its values: rings of `capacity` places,
// [place][kv head][PADDED], in f16 or as coded_cache.cl says.

#define ATTENTION_PARAMETERS                                                                           \
    int stretches, int stores, BUNDLE_PARAMETERS, global const float *restrict qkv, int qkv_stride,    \
        int heads, int kv_heads, int gated, global const float *restrict query_norm,                   \
        global const float *restrict key_norm, global const float *restrict value_norm, int rope_at,   \
        int pairs, int halves, float scale, int capacity, int window, int ahead,                       \
        global float *restrict parts, global float *restrict out, global const float *restrict tweaks

#define PADDED ROUND_UP(HEAD, 8)
#define QUADS (PADDED / 4)

// The first place that a row sees, and the end of them. Both `window` and `ahead` count its own.
#define OLDEST(row) max(PLACE(row) - window + 1, ORIGIN(row))
#define SIGHT(row) min(PLACE(row) + ahead, HORIZON(row))

#define QUERY(row, head) (qkv + (row) * qkv_stride + (head) * (1 + gated) * HEAD)
// `which` is 0 for the key and 1 for the value.
#define FRESH(which, row, head) (QUERY(row, heads) + ((which) * kv_heads + (head)) * HEAD)
#define FRESH_NORM(which) ((which) ? value_norm : key_norm)
#define TURNS(row) ((global const float *)table + (row) * table_stride + rope_at)

// `tweaks` has the temperature's scale and period, the cap on scores or 0, and each head's sink or -INFINITY. The cap and
// the sinks are in the units of exp2.
#ifdef TWEAKS
#define TEMPERATURE(row) (1.0f + tweaks[0] * native_log((float)(1 + (PLACE(row) - ORIGIN(row)) / (int)tweaks[1])))
#define WITH_SINK(head, total, peak) ((total) + power_of_two(tweaks[3 + (head)] - (peak)))
#else
#define TEMPERATURE(row) 1.0f
#define WITH_SINK(head, total, peak) (total)
#endif

// cap * tanh(score / cap). Of these two forms each kernel takes the one with which it does not spill on a Mali.
INLINE float4 capped(float4 scores, global const float *tweaks) {
#if defined(TWEAKS) && defined(SPLIT)
#define CAPPED(score) (tweaks[2] == 0.0f ? (score) : tweaks[2] * (2.0f * logistic(2.0f / tweaks[2] * (score)) - 1.0f))
    return (float4)(CAPPED(scores.x), CAPPED(scores.y), CAPPED(scores.z), CAPPED(scores.w));
#elif defined(TWEAKS)
    float cap = tweaks[2];
    float4 fade = native_exp2(fmax(-2.0f * M_LOG2E_F * native_recip(cap) * fabs(scores), -120.0f));
    return cap == 0.0f ? scores : copysign(cap * native_divide(1.0f - fade, 1.0f + fade), scores) + 0.0f * scores;
#else
    return scores;
#endif
}

// Value `i` of a query, in the units of exp2.
#define PREPARED_QUERY(row, head, i, moments)                                                          \
    (scale * M_LOG2E_F * TEMPERATURE(row) * prepared(QUERY(row, head), i, query_norm, moments, TURNS(row), pairs, halves))

// Puts value `i` of a row's key or value into the cache.
#define STORE_FRESH(which, row, head, i, moments)                                                      \
    vstore_half_rte(                                                                                   \
        prepared(FRESH(which, row, head), i, FRESH_NORM(which), moments, TURNS(row), (which) ? 0 : pairs, halves), \
        (PLACE(row) % capacity * kv_heads + (head)) * PADDED + (i),                                    \
        (global half *)((which) ? BUFFER(latter, SEGMENT_OF(row)) : BUFFER(former, SEGMENT_OF(row))))

// Writes value `i` of a head's result.
#define EMIT(row, head, i, y)                                                                          \
    out[(row) * ROUND_UP(heads * HEAD, 32) + (head) * HEAD + (i)] =                                    \
        gated ? (y) * logistic(QUERY(row, head)[HEAD + (i)]) : (y)

// What one stretch of the cache leaves for attend_merge: a head's sums, its peak and its total.
#define PART_OF(row, head, stretch) (parts + ((((row) - bound0) * heads + (head)) * stretches + (stretch)) * (HEAD + 2))

// Value `i` of head `x` after its norm and rotation; 0 in the padding. `halves` is 0 for adjacent pairs, and else the
// number of parts of the head that are each paired by halves.
INLINE float prepared(global const float *x, int i, global const float *norm, float2 moments,
                      global const float *turns, int pairs, int halves) {
    if (i >= HEAD) return 0.0f;
    float own = norm ? normed(norm, HEAD, moments, i, x[i]) : x[i];
    if (i >= 2 * pairs) return own;
    int reach = halves == 2 ? pairs / 2 : pairs, earlier = i >= 2 * reach ? reach : 0;
    bool second = halves ? i - 2 * earlier >= reach : i % 2;
    int pair = halves ? i - earlier - second * reach : i / 2, j = halves ? (second ? i - reach : i + reach) : i ^ 1;
    float other = norm ? normed(norm, HEAD, moments, j, x[j]) : x[j];
    return own * turns[2 * pair] + (second ? other : -other) * turns[2 * pair + 1];
}

// For a place that has gone round the ring at most once.
INLINE int wrapped(int place, int capacity) { return place < capacity ? place : place - capacity; }
