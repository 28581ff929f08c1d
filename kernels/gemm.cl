// A matrix times many tokens.
//
// A group takes TILE_ROWS rows by TILE_TOKENS tokens, one unit of columns at a time, through
// local memory. An item keeps ROWS by TOKENS sums in registers, in squares of four by four,
// and fetches its share of the next unit while it works on this one.

#define ROW_LANES (TILE_ROWS / ROWS)
#define TOKEN_LANES (TILE_TOKENS / TOKENS)
#define WEIGHT_RUNS DIV_UP(2 * TILE_ROWS, GROUP)
#define INPUT_RUNS DIV_UP(2 * TILE_TOKENS, GROUP)
#define EACH_SUM UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < ROWS / 4; r++)

#ifdef FP16
typedef half real;
typedef half4 real4;
#else
typedef float real;
typedef float4 real4;
#endif

// Stores a run down a column of a tile. In fp16 it is scaled to at most 1, so that no sum overflows.
INLINE void stage(local real *tile, local float *scales, int width, int column, int second, float4 *v) {
#ifdef FP16
    float peak = fmax(peak16(v), 1e-30f);
    scales[second * width + column] = peak;
    EACH_QUAD v[q] *= 1.0f / peak;
#endif
    EACH_QUAD {
        local real *top = tile + (16 * second + 4 * q) * width + column;
        top[0] = (real)v[q].x;
        top[width] = (real)v[q].y;
        top[2 * width] = (real)v[q].z;
        top[3 * width] = (real)v[q].w;
    }
}

INLINE void fetch(global const uint4 *weights AND_IMAGE, uint rows, global const float4 *x, uint tokens,
                  uint units, uint unit, Run *runs,
                  float4 (*inputs)[4]) {
    UNROLL for (int n = 0; n < WEIGHT_RUNS; n++) {
        uint i = n * GROUP + get_local_id(0), row = get_group_id(1) * TILE_ROWS + i % TILE_ROWS;
        runs[n] = load_run(WEIGHTS, units, min(row, ROUND_UP(rows, TILE) - 1), unit, i / TILE_ROWS % 2);
    }
    UNROLL for (int n = 0; n < INPUT_RUNS; n++) {
        uint i = n * GROUP + get_local_id(0), token = get_group_id(0) * TILE_TOKENS + i / 2;
        global const float4 *run = x + min(token, tokens - 1) * 8 * units + 4 * run_index(unit, i % 2);
        EACH_QUAD inputs[n][q] = run[q];
    }
}

KERNEL void gemm(int first, int tokens, int out_first, global const uint4 *restrict weights AND_IMAGE, int columns,
                 global const float4 *restrict x, FINISH_PARAMETERS) {
    local real4 weight_tile[32][TILE_ROWS / 4], input_tile[32][TILE_TOKENS / 4];
#ifdef FP16
    local float4 weight_scales[2][TILE_ROWS / 4], input_scales[2][TILE_TOKENS / 4];
#else
    local float *weight_scales = 0, *input_scales = 0;
#endif
    uint id = get_local_id(0), units = DIV_UP(columns, 32);
    // Neighbouring items share what they read from both tiles.
    uint row_lane = id / 2 % ROW_LANES, token_lane = id % 2 + id / (2 * ROW_LANES) * 2;
    x += first * 8 * units;

    float4 sums[TOKENS][ROWS / 4];
    EACH_SUM sums[t][r] = 0.0f;
    Run runs[WEIGHT_RUNS];
    float4 inputs[INPUT_RUNS][4];
    fetch(WEIGHTS, rows, x, tokens, units, 0, runs, inputs);
    for (uint unit = 0; unit < units; unit++) {
        UNROLL for (int n = 0; n < WEIGHT_RUNS; n++) {
            uint i = n * GROUP + id;
            float4 run[4];
            EACH_QUAD run[q] = unscaled(runs[n], q) * runs[n].scale + runs[n].min;
            if (i < 2 * TILE_ROWS)
                stage((local real *)weight_tile, (local float *)weight_scales, TILE_ROWS, i % TILE_ROWS,
                      i / TILE_ROWS, run);
        }
        UNROLL for (int n = 0; n < INPUT_RUNS; n++) {
            uint i = n * GROUP + id;
            if (i < 2 * TILE_TOKENS)
                stage((local real *)input_tile, (local float *)input_scales, TILE_TOKENS, i / 2, i % 2, inputs[n]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch(WEIGHTS, rows, x, tokens, units, min(unit + 1, units - 1), runs, inputs);
        for (int second = 0; second < 2; second++) {
#ifdef FP16
            half4 partial[TOKENS][ROWS / 4];
            EACH_SUM partial[t][r] = (half4)(0.0h);
#else
#define partial sums
#endif
            UNROLL for (int k = 0; k < 16; k++) {
                real4 w[ROWS / 4];
                UNROLL for (int r = 0; r < ROWS / 4; r++) w[r] = weight_tile[16 * second + k][r * ROW_LANES + row_lane];
                UNROLL for (int t = 0; t < TOKENS; t += 4) {
                    real4 v = input_tile[16 * second + k][t / 4 * TOKEN_LANES + token_lane];
                    UNROLL for (int r = 0; r < ROWS / 4; r++) {
                        partial[t][r] += w[r] * v.x;
                        partial[t + 1][r] += w[r] * v.y;
                        partial[t + 2][r] += w[r] * v.z;
                        partial[t + 3][r] += w[r] * v.w;
                    }
                }
            }
#ifdef FP16
            EACH_SUM sums[t][r] += convert_float4(partial[t][r]) * weight_scales[second][r * ROW_LANES + row_lane] *
                                   ((local float *)&input_scales[second][t / 4 * TOKEN_LANES + token_lane])[t % 4];
#endif
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // The sums move up one place each time round: the code stays short, and they stay in registers.
    ROLLED for (int done = 0; done < TOKENS; done++) {
        int token = get_group_id(0) * TILE_TOKENS + (done / 4 * TOKEN_LANES + token_lane) * 4 + done % 4;
        if (token >= tokens) break;
        UNROLL for (int r = 0; r < ROWS / 4; r++) {
            int row = get_group_id(1) * TILE_ROWS + (r * ROW_LANES + row_lane) * 4;
            finish(FINISH, out_first + token, row, sums[0][r].lo);
            finish(FINISH, out_first + token, row + 2, sums[0][r].hi);
        }
        EACH_SUM if (t + 1 < TOKENS) sums[t][r] = sums[t + 1][r];
    }
}
