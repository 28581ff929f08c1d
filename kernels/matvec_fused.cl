// A matrix times one token, with the RMS norm before it folded in: for GPUs on which a launch of `prepare` costs
// more than every group repeating its work.
//
// A group takes TILE_ROWS rows: LANES items lie across them, with ROWS rows each, and SLICES
// along them. The input passes through local memory in chunks, of which an item takes DEPTH units.
// Past the last unit the staged input is 0, so that no branch keeps the loads from going out early.

#define SLICES (GROUP / LANES)
#define ROWS (TILE_ROWS / LANES)
#define CHUNK (SLICES * DEPTH)

// With the row as a constant offset, NVIDIA's compiler makes Q8_0 a tenth slower, and Q4_K a little faster.
#ifdef Q8_0
#define ROW_IN_TILE(lane, next) lane + next, 0
#else
#define ROW_IN_TILE(lane, next) lane, next
#endif

#ifdef ADDITION
// The input is (x + scale * norm(y)) * after, which saves that sum a launch of its own. Every
// group works it out, and the first also stores it.
#define INPUT_PARAMETERS                                                                               \
    global const float4 *x, global const float4 *y, global const float4 *y_norm, float y_scale, float after
#define INPUT_ARGUMENTS x, y, y_norm, y_scale, after
#define INPUT(at) ((x[at] + y_scale * y[at] * y_norm[at]) * after)
#define AND_ADDITION                                                                                   \
    , global const float4 *restrict y, global const float4 *restrict y_norm, float y_scale, float after, \
        global float4 *restrict added
#else
#define INPUT_PARAMETERS global const float4 *x
#define INPUT_ARGUMENTS x
#define INPUT(at) x[at]
#define AND_ADDITION
#endif

// One vector of padding for each unit keeps the slices in different banks.
#define STAGED (9 * CHUNK)
#define STAGED_RUN(run) (4 * (run) + (run) / 2)

INLINE float stage(local float4 *staged, INPUT_PARAMETERS, global const float4 *norm, uint from, uint units) {
    float4 squares = 0.0f;
    UNROLL for (uint n = 0; n < DIV_UP(8 * CHUNK, GROUP); n++) {
        uint i = n * GROUP + ITEM, at = min(8 * from + i, 8 * units - 1);
        float4 v = INPUT(at) * (i < 8 * CHUNK && at == 8 * from + i ? 1.0f : 0.0f);
        float4 weight = norm ? norm[at] : (float4)(1.0f);
        if (i < 8 * CHUNK) staged[i + i / 8] = v * weight;
        squares += v * v;
    }
    return sum4(squares);
}

INLINE float product(Codes codes, Scales scales, local const float4 *x) {
    float sum = 0.0f;
    float4 total = 0.0f;
    EACH_QUAD {
        float4 v = unscaled(codes, q), input = x[q];
        sum = v.w * input.w + (v.z * input.z + (v.y * input.y + (v.x * input.x + sum)));
        total = q == 0 ? input : total + input;
    }
#ifdef HAS_MIN
    return scales.x * sum + scales.y * sum4(total);
#else
    return scales.x * sum;
#endif
}

// A value from each item is summed in two steps: one for each row of the tile, then all of those.
INLINE float column_sum(local const float *values, uint row) {
    float sum = 0.0f;
    for (int i = 0; i < DIV_UP(GROUP, TILE_ROWS); i++)
        if (i * TILE_ROWS + row < GROUP) sum += values[i * TILE_ROWS + row];
    return sum;
}

INLINE float rows_sum(local const float *values) {
    float sum = 0.0f;
    for (int i = 0; i < TILE_ROWS; i++) sum += values[i];
    return sum;
}

KERNEL void matvec_fused(int first, int out_first, global const uint4 *restrict weights, int columns,
                         global const float4 *restrict x, FINISH_PARAMETERS,
                         global const float *restrict norm AND_ADDITION) {
    local float4 staged[STAGED];
    local float partial[SLICES][TILE_ROWS], partial_squares[GROUP];
    local float totals[TILE_ROWS], total_squares[TILE_ROWS];
    uint id = ITEM, lane = id % LANES, slice = id / LANES;
    uint top = GROUP_X * TILE_ROWS, token = GROUP_Y, units = DIV_UP(columns, 32);
    x += (first + token) * units * 8;

#ifdef ADDITION
    y += (first + token) * units * 8;
    float4 y_squares = 0.0f;
    for (uint i = id; i < 8 * units; i += GROUP) y_squares += y[i] * y[i];
    partial_squares[id] = sum4(y_squares);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = id; row < TILE_ROWS; row += GROUP) total_squares[row] = column_sum(partial_squares, row);
    barrier(CLK_LOCAL_MEM_FENCE);
    y_scale *= norm_gain((global const float *)y_norm, columns, rows_sum(total_squares));
    for (uint i = id; top == 0 && i < 8 * units; i += GROUP) added[(first + token) * units * 8 + i] = INPUT(i);
#endif

    float sums[ROWS], squares = 0.0f;
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0.0f;
    for (uint from = 0; from < units; from += CHUNK) {
        // The weights are asked for first, so that they travel while the input is staged.
        Codes codes[DEPTH][2][ROWS];
        Scales scales[DEPTH][2][ROWS];
        UNROLL for (int d = 0; d < DEPTH; d++)
            UNROLL for (int second = 0; second < 2; second++)
                UNROLL for (int r = 0; r < ROWS; r++) {
                    uint unit = min(from + d * SLICES + slice, units - 1);
#define RUN weights, tile_of(top, units), top % TILE + ROW_IN_TILE(lane, r * LANES), RUN_OF_UNIT(unit, second)
                    codes[d][second][r] = run_codes(RUN);
                    scales[d][second][r] = run_scales(RUN);
                }
        squares += stage(staged, INPUT_ARGUMENTS, (global const float4 *)norm, from, units);
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int d = 0; d < DEPTH; d++)
            UNROLL for (int second = 0; second < 2; second++) {
                local const float4 *values = staged + STAGED_RUN(run_index(d * SLICES + slice, second));
                UNROLL for (int r = 0; r < ROWS; r++) sums[r] += product(codes[d][second][r], scales[d][second][r], values);
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLL for (int r = 0; r < ROWS; r++) partial[slice][r * LANES + lane] = sums[r];
    partial_squares[id] = squares;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = id; row < TILE_ROWS; row += GROUP) {
        float total = 0.0f;
        for (int s = 0; s < SLICES; s++) total += partial[s][row];
        totals[row] = total;
        total_squares[row] = column_sum(partial_squares, row);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = 2 * id; row < TILE_ROWS; row += 2 * GROUP) {
        float gain = norm ? norm_gain(norm, columns, rows_sum(total_squares)) : 1.0f;
        finish(FINISH, out_first + token, top + row, gain * (float2)(totals[row], totals[row + 1]));
    }
}
