// Attention for one token, which also norms, rotates and stores its key and value.
//
// A group takes one head and one of `count` stretches of the cache. An item scores one key of each
// tile, and keeps a running softmax over its slice's values. With several stretches, each leaves
// its sums, its peak and its total in `parts` for attend_merge.

KERNEL void attend_one(ATTENTION_PARAMETERS) {
    // The token's own query, key and value. No group reads what another stores in this launch.
    local float8 fresh[3][VECTORS], slice_sums[SLICES][VECTORS];
    local float scores[GROUP], peaks[SLICES], totals[SLICES];
    int id = get_local_id(0), lane = get_local_id(0) % LANES, slice = get_local_id(0) / LANES;
    int head = get_group_id(0), kv_head = head / (heads / kv_heads), part = get_group_id(1), at = position + first;
    int oldest = max(at - window + 1, 0), cached = at + !owns - oldest, stretch = DIV_UP(cached, count);
    int seen = min(stretch, cached - part * stretch), start = (oldest + part * stretch) % capacity;
    int stride = kv_heads * VECTORS, offset = kv_head * VECTORS;
    bool takes_own = owns && part == 0;

    ROLLED for (int n = id; n < (takes_own ? 3 : 1) * 8 * VECTORS; n += GROUP) {
        int which = (n >= 8 * VECTORS) + (n >= 16 * VECTORS), i = n - which * 8 * VECTORS;
        global const float *x = which == 0 ? QUERY(first, head) : KEY(first, (which - 1) * kv_heads + kv_head);
        global const float *norm = which == 0 ? query_norm : which == 1 ? key_norm : value_norm;
        float2 moments = head_moments(norm, HEAD, x);
        float y = prepared(x, HEAD, i, norm, moments, turns, which < 2 ? pairs : 0, halves, magnitude, at);
        ((local float *)fresh)[n] = which == 0 ? scale * M_LOG2E_F * y : y;
        if (which > 0 && head * kv_heads == kv_head * heads)
            vstore_half_rte(y, i, (global half *)((which == 1 ? keys : values) + at % capacity * stride + offset));
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    float peak = -FLT_MAX, total = 0.0f;
    float8 sums[SHARE];
    UNROLL for (int s = 0; s < SHARE; s++) sums[s] = 0.0f;
    if (takes_own && slice == SLICES - 1) {
        float8 products = 0.0f;
        for (int v = 0; v < VECTORS; v++) products += fresh[0][v] * fresh[1][v];
        peak = sum8(products);
        total = 1.0f;
        UNROLL for (int s = 0; s < SHARE; s++) sums[s] = fresh[2][min(s * LANES + lane, VECTORS - 1)];
    }
    for (int from = 0; from < seen; from += GROUP) {
        int filled = min(GROUP, seen - from);
        if (id < filled) {
            int slot = wrapped(start + from + id, capacity) * stride + offset;
            float8 products = 0.0f;
            _Pragma("unroll 8") for (int v = 0; v < VECTORS; v++) products += fresh[0][v] * widen(keys[slot + v]);
            scores[id] = sum8(products);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        float before = peak;
        for (int k = slice; k < filled; k += SLICES) peak = fmax(peak, scores[k]);
        float fade = exp2(before - peak);
        total *= fade;
        UNROLL for (int s = 0; s < SHARE; s++) sums[s] *= fade;
        // Four values at a time, with no branch between their loads.
        for (int next = slice; next < filled; next += 4 * SLICES)
            UNROLL for (int n = 0; n < 4; n++) {
                int k = min(next + n * SLICES, filled - 1);
                int slot = wrapped(start + from + k, capacity) * stride + offset;
                float weight = k == next + n * SLICES ? exp2(scores[k] - peak) : 0.0f;
                total += weight;
                UNROLL for (int s = 0; s < SHARE; s++)
                    sums[s] += weight * widen(values[slot + min(s * LANES + lane, VECTORS - 1)]);
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    if (lane == 0) peaks[slice] = peak;
    barrier(CLK_LOCAL_MEM_FENCE);
    float top = -FLT_MAX;
    for (int s = 0; s < SLICES; s++) top = fmax(top, peaks[s]);
    float fade = exp2(peak - top);
    if (lane == 0) totals[slice] = total * fade;
    UNROLL for (int s = 0; s < SHARE; s++)
        if (s * LANES + lane < VECTORS) slice_sums[slice][s * LANES + lane] = sums[s] * fade;
    barrier(CLK_LOCAL_MEM_FENCE);
    parts += (head * count + part) * (HEAD + 2);
    for (int i = id; i < HEAD; i += GROUP) {
        float sum = 0.0f, all = 0.0f;
        for (int s = 0; s < SLICES; s++) {
            sum += ((local float *)slice_sums[s])[i];
            all += totals[s];
        }
        if (count == 1) {
            EMIT(first, head, i, sum / all);
        } else {
            parts[i] = sum;
            if (i == 0) vstore2((float2)(top, all), 0, parts + HEAD);
        }
    }
}
