// The gated delta rule: a group for each value head, and an item for each column of its matrix.
// A row of `mixed` is [q, k, v] after the convolution; one of `x` is [q, k, v, gate, alpha, beta].

KERNEL void delta_net(int position, int tokens, global const float *restrict x, global const float *restrict mixed,
                      int key_heads, int value_heads, int size, global const float *restrict alpha_bias,
                      global const float *restrict decay, global const float *restrict norm,
                      global float *restrict matrices, global float *restrict raw, global float *restrict out) {
    int head = get_group_id(0), keys = key_heads * size, values = value_heads * size, channels = 2 * keys + values;
    int x_stride = ROUND_UP(channels + values + 2 * value_heads, 32), out_stride = ROUND_UP(values, 32);
    float epsilon = norm_epsilon(norm, size);
    x += channels;
    raw += head * size;
    out += head * size;

    for (int j = get_local_id(0); j < size; j += GROUP) {
        global float *column = matrices + head * size * size + j;
        if (position == 0)
            for (int i = 0; i < size; i++) column[i * size] = 0.0f;
        for (int t = 0; t < tokens; t++) {
            global const float *row = mixed + t * ROUND_UP(channels, 32);
            global const float *q = row + head % key_heads * size, *k = q + keys;
            float qq = 0.0f, kk = 0.0f, qk = 0.0f, qs = 0.0f, ks = 0.0f;
            for (int i = 0; i < size; i++) {
                qq += q[i] * q[i];
                kk += k[i] * k[i];
                qk += q[i] * k[i];
                qs += q[i] * column[i * size];
                ks += k[i] * column[i * size];
            }
            float q_gain = rsqrt((qq + epsilon) * size), k_gain = rsqrt(kk + epsilon);
            float alpha = x[t * x_stride + values + head] + alpha_bias[head];
            float keep = exp(decay[head] * (alpha > 20.0f ? alpha : log1p(exp(alpha))));
            float beta = logistic(x[t * x_stride + values + value_heads + head]);
            float change = (row[2 * keys + head * size + j] - keep * k_gain * ks) * beta * k_gain;
            for (int i = 0; i < size; i++) column[i * size] = keep * column[i * size] + k[i] * change;
            raw[t * out_stride + j] = q_gain * (keep * qs + qk * change);
        }
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (int t = 0; t < tokens; t++) {
        float2 moments = head_moments(norm, size, raw + t * out_stride);
        for (int j = get_local_id(0); j < size; j += GROUP) {
            float gate = x[t * x_stride + head * size + j];
            out[t * out_stride + j] = normed(norm, size, moments, j, raw[t * out_stride + j]) * gate * logistic(gate);
        }
    }
}
