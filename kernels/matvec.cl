// A matrix times one token, with the RMS norm before it folded in.
//
// A group takes TILE_ROWS rows: LANES items lie across them, with ROWS rows each, and SLICES
// along them. The input passes through local memory in chunks, of which an item takes DEPTH units.
// Past the last unit the staged input is 0, so that no branch keeps the loads from going out early.

#define SLICES (GROUP / LANES)
#define ROWS (TILE_ROWS / LANES)
#define CHUNK (SLICES * DEPTH)

#ifdef INTEGER_DOT

#if INTEGER_DOT == 2
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#define DOT(a, b, sum) arm_dot_acc(as_char4(a), as_char4(b), sum)
#else
#define DOT(a, b, sum) (dot(as_char4(a), as_char4(b)) + (sum))
#endif

// A run of the input is two vectors: sixteen 8-bit codes, then their scale and their sum.
typedef uint4 Staged;
typedef uint8 Input;
#define STAGED (4 * CHUNK)

INLINE float stage(local Staged *staged, global const float *x, global const float *norm, uint from, uint units) {
    float squares = 0.0f;
    for (uint i = get_local_id(0); i < 2 * CHUNK; i += GROUP) {
        uint at = min(2 * from + i, 2 * units - 1);
        float16 v = ((global const float16 *)x)[at] * (at == 2 * from + i ? 1.0f : 0.0f);
        squares += sum16(v * v);
        if (norm) v *= ((global const float16 *)norm)[at];
        float peak = fmax(peak16(v), 1e-30f), scale = peak / 127.0f;
        float16 codes = rint(v * (127.0f / peak));
        staged[2 * i] = as_uint4(convert_char16_sat(codes));
        staged[2 * i + 1] = as_uint4((float4)(scale, scale * sum16(codes), 0.0f, 0.0f));
    }
    return squares;
}

INLINE Input input(local const Staged *staged, uint run) { return (uint8)(staged[2 * run], staged[2 * run + 1]); }

INLINE float product(Run w, Input x) {
    uint4 codes = BIAS == 128 ? w.codes ^ 128 * BYTES : BITS(w.codes, 0, WIDTH);
    int sum = DOT(codes.x, x.s0, DOT(codes.y, x.s1, DOT(codes.z, x.s2, DOT(codes.w, x.s3, 0))));
    return w.scale * (sum * as_float(x.s4) - BIAS % 128 * as_float(x.s5)) + w.min * as_float(x.s5);
}

#else

// One vector of padding for each unit keeps the slices in different banks.
typedef float4 Staged;
typedef float16 Input;
#define STAGED (9 * CHUNK)

INLINE float stage(local Staged *staged, global const float *x, global const float *norm, uint from, uint units) {
    float4 squares = 0.0f;
    UNROLL for (uint n = 0; n < DIV_UP(8 * CHUNK, GROUP); n++) {
        uint i = n * GROUP + get_local_id(0), at = min(8 * from + i, 8 * units - 1);
        float4 v = ((global const float4 *)x)[at] * (i < 8 * CHUNK && at == 8 * from + i ? 1.0f : 0.0f);
        float4 weight = norm ? ((global const float4 *)norm)[at] : (float4)(1.0f);
        if (i < 8 * CHUNK) staged[i + i / 8] = v * weight;
        squares += v * v;
    }
    return sum4(squares);
}

INLINE Input input(local const Staged *staged, uint run) {
    staged += 4 * run + run / 2;
    return (float16)(staged[0], staged[1], staged[2], staged[3]);
}

INLINE float product(Run w, Input x) {
    float16 v = unscaled(w);
    float2 sum = v.s01 * x.s01 + v.s23 * x.s23 + v.s45 * x.s45 + v.s67 * x.s67 + v.s89 * x.s89 + v.sab * x.sab +
                 v.scd * x.scd + v.sef * x.sef;
#ifdef HAS_MIN
    return w.scale * (sum.x + sum.y) + w.min * sum16(x);
#else
    return w.scale * (sum.x + sum.y);
#endif
}

#endif

KERNEL void matvec(int first, int tokens, int out_first, WEIGHT_PARAMETERS, int columns,
                   global const float *restrict x, FINISH_PARAMETERS, global const float *restrict norm) {
    local Staged staged[STAGED];
    local float partial[SLICES][TILE_ROWS], partial_squares[GROUP];
    local float2 totals[TILE_ROWS];
    uint id = get_local_id(0), lane = id % LANES, slice = id / LANES;
    uint top = get_group_id(0) * TILE_ROWS, token = get_group_id(1), units = DIV_UP(columns, 32);
    x += (first + token) * units * 32;

    float sums[ROWS], squares = 0.0f;
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0.0f;
    for (uint from = 0; from < units; from += CHUNK) {
        // The weights are asked for first, so that they travel while the input is staged.
        Run runs[DEPTH][2][ROWS];
        UNROLL for (int d = 0; d < DEPTH; d++)
            UNROLL for (int second = 0; second < 2; second++)
                UNROLL for (int r = 0; r < ROWS; r++)
                    runs[d][second][r] = load_run(WEIGHTS, units, top + r * LANES + lane,
                                                  min(from + d * SLICES + slice, units - 1), second);
        squares += stage(staged, x, norm, from, units);
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int d = 0; d < DEPTH; d++)
            UNROLL for (int second = 0; second < 2; second++) {
                Input values = input(staged, run_index(d * SLICES + slice, second));
                UNROLL for (int r = 0; r < ROWS; r++) sums[r] += product(runs[d][second][r], values);
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLL for (int r = 0; r < ROWS; r++) partial[slice][r * LANES + lane] = sums[r];
    partial_squares[id] = squares;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = id; row < TILE_ROWS; row += GROUP) {
        float2 total = 0.0f;
        for (int s = 0; s < SLICES; s++) total.x += partial[s][row];
        for (int i = 0; i < DIV_UP(GROUP, TILE_ROWS); i++)
            if (i * TILE_ROWS + row < GROUP) total.y += partial_squares[i * TILE_ROWS + row];
        totals[row] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint row = 2 * id; row < TILE_ROWS; row += 2 * GROUP) {
        squares = 0.0f;
        for (int i = 0; i < TILE_ROWS; i++) squares += totals[i].y;
        float gain = norm ? norm_gain(norm, columns, squares) : 1.0f;
        finish(FINISH, out_first + token, top + row, gain * (float2)(totals[row].x, totals[row + 1].x));
    }
}
