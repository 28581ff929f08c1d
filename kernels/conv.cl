// A short causal convolution, an item for each channel. `past` holds the `taps - 1` inputs before
// this batch, oldest first. If `gated`, a row is [b, c, v] and gives c * conv(b * v); else silu(conv(x)).

KERNEL void conv(int position, int tokens, global const float *restrict x, int stride, int channels, int gated,
                 global const float *restrict weights, int taps, global float *restrict past,
                 global float *restrict out) {
    int channel = get_global_id(0);
    if (channel >= channels) return;
    x += channel;
    past += channel;
#define INPUT(t)                                                                                       \
    ((t) >= 0 ? x[(t) * stride] * (gated ? x[(t) * stride + 2 * channels] : 1.0f)                      \
              : position > 0 ? past[(taps - 1 + (t)) * channels] : 0.0f)
    for (int t = 0; t < tokens; t++) {
        float sum = 0.0f;
        for (int tap = 0; tap < taps; tap++) sum += weights[channel * taps + tap] * INPUT(t + tap + 1 - taps);
        out[t * ROUND_UP(channels, 32) + channel] = sum * (gated ? x[t * stride + channels] : logistic(sum));
    }
    for (int age = 0; age < taps - 1; age++) past[age * channels] = INPUT(tokens + age + 1 - taps);
}
