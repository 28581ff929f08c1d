// What the matrix kernels do with their sums, so that no launch is spent on it.

#define STORE 0    // a * y, soft-capped at b if b is not 0
#define ADD 1      // (out + a * y) * b
#define ACTIVATE 2 // activation(y), times `factors` if there are any
#define GATE 3     // activation(even row) * odd row

#define FINISH_PARAMETERS                                                                              \
    int rows, global const float *bias, int bias_stride, int bias_offset, int mode, float a, float b,  \
        global float *out, int out_stride, int out_offset, global const float *factors, int factor_stride, \
        int factor_offset
#define FINISH                                                                                         \
    rows, bias, bias_stride, bias_offset, mode, a, b, out, out_stride, out_offset, factors, factor_stride, factor_offset

// The logit of the normal distribution's share below y, as src/backend/normal.rs has it.
INLINE float2 normal_logit(float2 y) {
    float2 u = y * y;
    return y * (1.595704f + u * (0.07287865f + u * (-2.28672e-4f + u * (-6.386518e-5f + u * 2.346696e-6f))));
}

// Writes the results of an even row and the next.
INLINE void finish(FINISH_PARAMETERS, int token, int row, float2 y) {
    if (row >= rows) return;
    bool both = row + 1 < rows;
    if (bias) y += vload2(0, bias + (token * bias_stride + bias_offset + row));
    out += token * out_stride + out_offset;
    if (mode == ADD) {
        y = ((float2)(out[row], out[row + both]) + a * y) * b;
    } else if (mode == STORE && b == 0.0f) {
        y *= a;
    } else {
        // SiLU, GELU and tanh are all made of one logistic function.
        float2 z = mode == STORE ? 2.0f * a / b * y : a == 0.0f ? normal_logit(y) : y * (a + b * y * y);
        float2 s = (float2)(logistic(z.x), logistic(z.y));
        if (mode == GATE) {
            out[row / 2] = y.x * s.x * y.y;
            return;
        }
        y = mode == STORE ? b * (2.0f * s - 1.0f) : y * s;
        if (factors) {
            factors += token * factor_stride + factor_offset;
            y *= (float2)(factors[row], factors[row + both]);
        }
    }
    out[row] = y.x;
    if (both) out[row + 1] = y.y;
}
