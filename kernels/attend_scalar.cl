// The last resort for attention: an item takes one query of one segment, one value at a time.

#ifdef CODED_SIDES
#define CACHED(which, cache, i) cached_value(which, cache, at / PADDED * HEAD_BYTES(which), i)
#else
#define CACHED(which, cache, i) vload_half(at + (i), (global const half *)cache)
#endif

KERNEL void attend_scalar(ATTENTION_PARAMETERS) {
    int sharing = heads / kv_heads, kv_head = GROUP_X, n = GROUP_Y * GROUP + ITEM;
    int row = bound0 + n / sharing, head = kv_head * sharing + REST(n, sharing);
    if (row >= bound1) return;
    float query[HEAD], sums[HEAD], peak = -FLT_MAX, total = 0.0f;
    float2 moments = head_moments(query_norm, HEAD, QUERY(row, head));
    ROLLED for (int i = 0; i < HEAD; i++) {
        query[i] = PREPARED_QUERY(row, head, i, moments);
        sums[i] = 0.0f;
    }
    for (int place = OLDEST(row); place < SIGHT(row); place++) {
        int at = (place % capacity * kv_heads + kv_head) * PADDED;
        float score = 0.0f, before = peak;
        ROLLED for (int i = 0; i < HEAD; i++) score += query[i] * CACHED(0, former0, i);
        score = capped((float4)(score), tweaks).x;
        peak = fmax(peak, score);
        float fade = exp2(before - peak), weight = exp2(score - peak);
        total = total * fade + weight;
        ROLLED for (int i = 0; i < HEAD; i++) sums[i] = sums[i] * fade + weight * CACHED(1, latter0, i);
    }
    ROLLED for (int i = 0; i < HEAD; i++) EMIT(row, head, i, sums[i] / WITH_SINK(head, total, peak));
}
