// Attention for a batch whose keys are in the cache, with a running softmax over tiles of keys.
//
// A group takes one head of 4 * SLICES queries. For its slice's four queries, an item scores four
// keys of each tile, and sums its share of the head over all of the tile's values.

#define KEYS (4 * LANES)

KERNEL void attend_batch(ATTENTION_PARAMETERS) {
    // Each vector holds a value of the slice's four queries. The padding spreads slices over banks.
    local float4 queries[SLICES][8 * VECTORS + 1], scores[SLICES][KEYS + 1];
    int lane = get_local_id(0) % LANES, slice = get_local_id(0) / LANES, head = get_group_id(0);
    // The last queries have the most work, so they start first.
    int top = first + (get_num_groups(1) - 1 - get_group_id(1)) * 4 * SLICES, last = first + count - 1;
    int oldest = max(position + top - window + 1, 0), seen = position + min(top + 4 * SLICES - 1, last) + 1 - oldest;
    int start = oldest % capacity, stride = kv_heads * VECTORS, offset = head / (heads / kv_heads) * VECTORS;
    int4 own = position + min(top + 4 * slice + (int4)(0, 1, 2, 3), (int4)(last)) - oldest;

    ROLLED for (int q = 0; q < 4; q++) {
        int row = min(top + 4 * slice + q, last);
        float2 moments = head_moments(query_norm, HEAD, QUERY(row, head));
        ROLLED for (int i = lane; i < 8 * VECTORS; i += LANES)
            ((local float *)&queries[slice][i])[q] =
                scale * M_LOG2E_F * prepared(QUERY(row, head), HEAD, i, query_norm, moments, ROPE, position + row);
    }

    float4 peak = -FLT_MAX, total = 0.0f;
    float8 sums[SHARE][4];
    UNROLL for (int s = 0; s < SHARE; s++) UNROLL for (int q = 0; q < 4; q++) sums[s][q] = 0.0f;
    for (int from = 0; from < seen; from += KEYS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        float4 dots[4];
        int slots[4];
        UNROLL for (int k = 0; k < 4; k++) {
            dots[k] = 0.0f;
            slots[k] = wrapped(start + min(from + k * LANES + lane, seen - 1), capacity) * stride + offset;
        }
        _Pragma("unroll 2") for (int v = 0; v < VECTORS; v++) {
            local const float4 *q = &queries[slice][8 * v];
            UNROLL for (int k = 0; k < 4; k++) {
                float8 key = widen(keys[slots[k] + v]);
                dots[k] = dots[k] + q[0] * key.s0 + q[1] * key.s1 + q[2] * key.s2 + q[3] * key.s3 + q[4] * key.s4 +
                          q[5] * key.s5 + q[6] * key.s6 + q[7] * key.s7;
            }
        }
        UNROLL for (int k = 0; k < 4; k++) {
            int4 age = own - (from + k * LANES + lane);
            scores[slice][k * LANES + lane] = select(dots[k], (float4)(-INFINITY), (age < 0) | (age >= window));
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        int filled = min(KEYS, seen - from);
        float4 before = peak;
        for (int k = 0; k < filled; k++) peak = fmax(peak, scores[slice][k]);
        float4 fade = exp2(before - peak);
        total *= fade;
        UNROLL for (int s = 0; s < SHARE; s++) {
            sums[s][0] *= fade.x;
            sums[s][1] *= fade.y;
            sums[s][2] *= fade.z;
            sums[s][3] *= fade.w;
        }
        _Pragma("unroll 4") for (int k = 0; k < filled; k++) {
            float4 weight = exp2(scores[slice][k] - peak);
            int slot = wrapped(start + from + k, capacity) * stride + offset;
            total += weight;
            UNROLL for (int s = 0; s < SHARE; s++) {
                float8 value = widen(values[slot + min(s * LANES + lane, VECTORS - 1)]);
                sums[s][0] += value * weight.x;
                sums[s][1] += value * weight.y;
                sums[s][2] += value * weight.z;
                sums[s][3] += value * weight.w;
            }
        }
    }

    // The results take the queries' place, from where they are written in whole lines.
    local float *results = (local float *)queries[slice];
    float shares[4] = {1.0f / total.x, 1.0f / total.y, 1.0f / total.z, 1.0f / total.w};
    UNROLL for (int s = 0; s < SHARE; s++)
        UNROLL for (int q = 0; q < 4; q++)
            if (s * LANES + lane < VECTORS) vstore8(sums[s][q] * shares[q], q * VECTORS + s * LANES + lane, results);
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int row = top + 4 * slice; row <= min(top + 4 * slice + 3, last); row++, results += 8 * VECTORS)
        ROLLED for (int i = lane; i < HEAD; i += LANES) EMIT(row, head, i, results[i]);
}
