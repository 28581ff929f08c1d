// Attention, with a running softmax over tiles of keys.
//
// Queries go in fours that share a kv head, so each key and value is loaded once for four; a float4 holds one number of
// each. A slice of LANES items takes four queries: an item scores KEYS keys of a tile, and then sums its share of the
// head over all of the tile's values.
//
// attend_batch: one segment. Its queries are numbered by row and then head, and each slice has four of its own.
// attend_one (SPLIT): a group has four heads of one row and one of the `stretches` of its cache, whose places are dealt
// to the slices. With several stretches, attend_merge follows. If it `stores`, no cache_store came before.

#define SLICES (GROUP / LANES)
#define SHARE DIV_UP(QUADS, LANES)
#define EACH_SHARE UNROLL for (int s = 0; s < SHARE; s++)
#define EACH_KEY UNROLL for (int k = 0; k < KEYS; k++)

// A GPU that can unroll this far has the registers for whatever its compiler does.
#define UP_TO(n) (DEPTH > 2 ? (n) : UNSEEN(n))

// There a single row waits mostly for its keys, so all of a key's loads go out at once.
#if defined(SPLIT) && DEPTH > 2
#define THROUGH_A_KEY UNROLL_BY(32)
#else
#define THROUGH_A_KEY DEEP
#endif

#ifdef SPLIT
#define FOURS 1
#define DEALT SLICES
#else
#define FOURS SLICES
#define DEALT 1
#endif

// Query `n` of the group. Those past the end repeat the last.
#define NUMBER(n) min(first + (n), count - 1)
#define ROW(n) (top + NUMBER(n) / sharing)
#define HEAD_OF(n) (kv_head * sharing + REST(NUMBER(n), sharing))

KERNEL void KERNEL_NAME(ATTENTION_PARAMETERS) {
    // The queries, and at the end the sums. The padding spreads slices over banks.
    local float4 vectors[SLICES][PADDED + 1], weights[SLICES][KEYS * LANES + 1], of_lane[SLICES][LANES + 1];
    local float4 peaks[SLICES], totals[SLICES];
    local float2 moments[4 * FOURS + 2];
    uint id = ITEM;
    int lane = id % LANES, slice = id / LANES;
    int sharing = heads / kv_heads, kv_head = REST(GROUP_X, kv_heads);
#ifdef SPLIT
    int top = bound0 + GROUP_Y / stretches, stretch = REST(GROUP_Y, stretches);
    int first = GROUP_X / kv_heads * 4, count = sharing, fresh = stores && stretch == stretches - 1 ? 2 : 0;
#else
    // The last queries have the most work, so they start first.
    int first = ((uint)get_num_groups(1) - 1 - GROUP_Y) * 4 * SLICES, count = (bound1 - bound0) * sharing;
    int top = bound0, fresh = 0;
#endif

    ROLLED for (int n = id; n < 4 * FOURS + fresh; n += GROUP) {
        int which = n - 4 * FOURS;
        moments[n] = head_moments(which < 0 ? query_norm : FRESH_NORM(which), HEAD,
                                  which < 0 ? QUERY(ROW(n), HEAD_OF(n)) : FRESH(which, top, kv_head));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int at = id; at < (4 * FOURS + fresh) * PADDED; at += GROUP) {
        int n = at / PADDED, i = REST(at, PADDED);
        if (n < 4 * FOURS)
            ((local float *)&vectors[n / 4][i])[REST(n, 4)] = PREPARED_QUERY(ROW(n), HEAD_OF(n), i, moments[n]);
        else
            STORE_FRESH(n - 4 * FOURS, top, kv_head, i, moments[n]);
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

    int oldest = OLDEST(ROW(0)), seen = SIGHT(ROW(4 * FOURS - 1)) - oldest;
#ifdef SPLIT
    // The last stretch is never empty, and so it has the row's own place.
    int before = stretch * seen / stretches;
    seen = (stretch + 1) * seen / stretches - before;
    oldest += before;
#else
    // The places that each query sees, counted from the oldest.
    local int2 sights[SLICES][4];
    for (int n = id; n < 4 * SLICES; n += GROUP)
        sights[n / 4][REST(n, 4)] = (int2)(OLDEST(ROW(n)), SIGHT(ROW(n))) - oldest;
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    int start = oldest % capacity, stride = kv_heads * PADDED * 2;
#define AGE(k) (from + (k) * DEALT + (DEALT > 1 ? slice : 0))
#ifdef CODED_SIDES
    global const float *sides[2] = {BUFFER(former, SEGMENT_OF(top)), BUFFER(latter, SEGMENT_OF(top))};
    const int keys = 0, values = 1;
#define CACHED(which, age, quad)                                                                       \
    cached_quad(which, sides[which], HEAD_AT(which, wrapped(start + min(age, seen - 1), capacity), kv_head), quad)
#else
    global const uint2 *keys = (global const uint2 *)BUFFER(former, SEGMENT_OF(top)) + kv_head * QUADS;
    global const uint2 *values = (global const uint2 *)BUFFER(latter, SEGMENT_OF(top)) + kv_head * QUADS;
#define CACHED(cache, age, quad) widen(AT(uint2, cache, wrapped(start + min(age, seen - 1), capacity) * stride + 8 * (quad)), 0)
#endif

    float4 peak = -FLT_MAX, total = 0.0f, sums[SHARE][4];
    EACH_SHARE EACH_QUAD sums[s][q] = 0.0f;
    for (int from = 0; from < seen; from += KEYS * LANES * DEALT) {
        float4 scores[KEYS], best = peak;
        EACH_KEY scores[k] = 0.0f;
        if (AGE(lane) < seen) {
            THROUGH_A_KEY for (int i = 0; i < UP_TO(QUADS); i++) {
                local const float4 *query = &vectors[FOURS > 1 ? slice : 0][4 * i];
                EACH_KEY {
                    float4 key = CACHED(keys, AGE(k * LANES + lane), i);
                    scores[k] = query[3] * key.w + (query[2] * key.z + (query[1] * key.y + (query[0] * key.x + scores[k])));
                }
            }
        }
        EACH_KEY {
            int age = AGE(k * LANES + lane);
            scores[k] = capped(scores[k], tweaks);
#ifdef SPLIT
#define MASKED(q) (age < seen ? PART(scores[k], q) : -INFINITY)
#else
#define MASKED(q) (age >= sights[slice][q].x && age < sights[slice][q].y ? PART(scores[k], q) : -INFINITY)
#endif
            scores[k] = (float4)(MASKED(0), MASKED(1), MASKED(2), MASKED(3));
            best = fmax(best, scores[k]);
        }
        of_lane[slice][lane] = best;
        barrier(CLK_LOCAL_MEM_FENCE);

        int filled = min(UP_TO(KEYS * LANES), DIV_UP(seen - AGE(0), DEALT));
        DEEP for (int other = 0; other < min(filled, UP_TO(LANES)); other++) best = fmax(best, of_lane[slice][other]);
        float4 fade = powers_of_two(peak - best);
        peak = best;
        total *= fade;
        EACH_SHARE EACH_QUAD sums[s][q] *= fade;
        EACH_KEY {
            float4 weight = powers_of_two(scores[k] - peak);
            // Oclgrind would assign it in parts, after an undefined whole that it then reports.
            vstore4(weight, 0, (local float *)&weights[slice][k * LANES + lane]);
            total += weight;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        DEEP for (int k = 0; k < filled; k++) {
            float4 weight = weights[slice][k];
            EACH_SHARE {
                float4 value = CACHED(values, AGE(k), min(s * LANES + lane, QUADS - 1));
                EACH_QUAD sums[s][q] += weight * PART(value, q);
            }
        }
    }

    of_lane[slice][lane] = total;
    if (lane == 0) peaks[slice] = peak;
    EACH_SHARE EACH_QUAD if (s * LANES + lane < QUADS) vectors[slice][4 * (s * LANES + lane) + q] = sums[s][q];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane == 0) {
        DEEP for (int other = 1; other < UP_TO(LANES); other++) total += of_lane[slice][other];
        totals[slice] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#define OF_QUERY(four) ((local const float *)&(four))[REST(n, 4)]
    ROLLED for (int at = id; at < min(4 * FOURS, count - first) * HEAD; at += GROUP) {
        int n = at / HEAD, i = REST(at, HEAD);
#ifdef SPLIT
        float highest = -FLT_MAX, sum = 0.0f, all = 0.0f;
        DEEP for (int other = 0; other < UP_TO(SLICES); other++) highest = fmax(highest, OF_QUERY(peaks[other]));
        DEEP for (int other = 0; other < UP_TO(SLICES); other++) {
            float fade = power_of_two(OF_QUERY(peaks[other]) - highest);
            sum += fade * OF_QUERY(vectors[other][i]);
            all += fade * OF_QUERY(totals[other]);
        }
        if (stretches == 1) {
            EMIT(top, HEAD_OF(n), i, sum / WITH_SINK(HEAD_OF(n), all, highest));
        } else {
            PART_OF(top, HEAD_OF(n), stretch)[i] = sum;
            if (i == 0) vstore2((float2)(highest, all), 0, PART_OF(top, HEAD_OF(n), stretch) + HEAD);
        }
#else
        float all = WITH_SINK(HEAD_OF(n), OF_QUERY(totals[n / 4]), OF_QUERY(peaks[n / 4]));
        EMIT(ROW(n), HEAD_OF(n), i, OF_QUERY(vectors[n / 4][i]) / all);
#endif
    }
}
