// As product.cl, but each item has a job, which names its tokens and its matrix. The loop has no local memory and
// no barrier.
//
// `weights` has the matrices of `experts` experts from `first_expert` on, each padded to whole tiles. The jobs of
// other experts are left to the launches of their buffers.

#define TILE_ROWS (ROW_LANES * ROWS)
#define TILE_TOKENS (TOKEN_LANES * TOKENS)
#define SLICES (GROUP / ROW_LANES / TOKEN_LANES)
#define STEP (TOKENS == 1 && GAP == 2 ? 2 : 1)

#define STORE 0 // y
#define PAIRED 1 // gated(even row, odd row)
#define AFTER_UP 2 // gated(y, out)

#define END_PARAMETERS                                                                                 \
    int rows, global const float *bias, int mode, float a, float b, float limit, float offset,         \
        global float *out, int out_stride
#define END rows, bias, mode, a, b, limit, offset, out, out_stride

// Unlike fmin and clamp, these comparisons let NaN through.
INLINE float gated(float gate, float up, float a, float b, float limit, float offset) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * logistic(gate * (a + b * gate * gate)) * (up + offset);
}

// Writes the results of an even row and the next.
INLINE void end(END_PARAMETERS, int expert, int slot, int row, float2 y) {
    if (row >= rows) return;
    if (bias) y += vload2(0, bias + expert * ROUND_UP(rows, TILE) + row);
    out += slot * out_stride + (mode == PAIRED ? row / 2 : row);
    int count = mode == PAIRED ? 1 : min(rows - row, 2);
    ROLLED for (int n = 0; n < count; n++) {
        float own = n ? y.y : y.x;
        out[n] = mode == STORE ? own : gated(own, mode == PAIRED ? y.y : out[n], a, b, limit, offset);
    }
}

// How many of a job's slots this launch takes.
INLINE int share_of(global const int *jobs, int job, int job_count, int first_expert, int experts) {
    return job < job_count && (uint)(JOB_EXPERT(jobs, job) - first_expert) < (uint)experts ? JOB_COUNT(jobs, job) : 0;
}

// With `by_slot`, the input has a token for each slot.
KERNEL void KERNEL_NAME(int from, int job_count, int span_stride, global const uint4 *restrict weights AND_IMAGE,
                        int first_expert, int experts, int columns, global const float4 *restrict x, int by_slot,
                        global const int *restrict jobs, END_PARAMETERS) {
    uint id = ITEM, spans = DIV_UP(columns, 32), slice = id / (ROW_LANES * TOKEN_LANES);
    uint top = GROUP_Y * TILE_ROWS, left = from + GROUP_X * TOKEN_LANES, lane = id / ROW_LANES % TOKEN_LANES;
    uint row = top + id % ROW_LANES * ROWS, job = min((int)(left + lane), job_count - 1);
    int count = share_of(jobs, left + lane, job_count, first_expert, experts);
    uint token = by_slot ? JOB_SLOT(jobs, job) : JOB_TOKEN(jobs, job);
    uint tile = tile_of((JOB_EXPERT(jobs, job) - first_expert) * ROUND_UP(rows, TILE) + row, spans);

    float sums[TOKENS][ROWS];
    EACH_TOKEN EACH_ROW sums[t][r] = 0.0f;
    uint steps = row < rows && count > 0 ? spans / STEP : 0;
    DEEP for (uint step = slice; step < steps; step += SLICES)
        UNROLL for (uint n = 0; n < STEP; n++) {
            uint span = step * STEP + n;
            multiply(sums, WEIGHTS, tile, row % TILE, span, AT(float4, x, 16 * (SPAN_INDEX(span) * span_stride + token * RECORD)));
        }

#if SLICES == 1
    int expert = JOB_EXPERT(jobs, job) - first_expert, slot = JOB_SLOT(jobs, job);
    ROLLED for (int done = 0; done < count; done++) {
        UNROLL for (int r = 0; r < ROWS; r += 2) end(END, expert, slot + done, row + r, (float2)(sums[0][r], sums[0][r + 1]));
        EACH_TOKEN EACH_ROW if (t + 1 < TOKENS) sums[t][r] = sums[t + 1][r];
    }
#else
    local float partial[SLICES][TILE_TOKENS][TILE_ROWS];
    EACH_TOKEN EACH_ROW partial[slice][lane * TOKENS + t][row - top + r] = sums[t][r];
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (uint i = 2 * id; i < TILE_TOKENS * TILE_ROWS; i += 2 * GROUP) {
        int t = i / TILE_ROWS, r = i % TILE_ROWS, own = left + t / TOKENS;
        if (t % TOKENS >= share_of(jobs, own, job_count, first_expert, experts)) continue;
        float2 y = 0.0f;
        UNROLL_BY(8) for (int s = 0; s < SLICES; s++) y += (float2)(partial[s][t][r], partial[s][t][r + 1]);
        end(END, JOB_EXPERT(jobs, own) - first_expert, JOB_SLOT(jobs, own) + t % TOKENS, top + r, y);
    }
#endif
}
