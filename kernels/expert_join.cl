// Adds what a token's experts gave to the residual: a group for each token of a piece that starts at row `first`.
//
//   change = routed_norm(sum of weight * result) + logistic(gate) * shared_norm(shared)
//   hidden = (hidden + scale * norm(change)) * after
//
// The norms are RMS norms without a bias. Any of them may be missing, as may the shared expert and its gate. Without
// `visits`, `results` has the sum itself. An item reads back only its own parts of `change`.

#define PLUS(a, b) ((a) + (b))
REDUCTION(float, group_sum, sub_group_reduce_add, PLUS)

#define EACH_OWN for (int i = ITEM; i < quads; i += GROUP)

INLINE float gain_of(global const float *norm, int size, global const float4 *x, local float *scratch) {
    if (!norm) return 1.0f;
    int quads = DIV_UP(size, 32) * 8;
    float squares = 0.0f;
    EACH_OWN squares += sum4(x[i] * x[i]);
    return norm_gain(norm, size, group_sum(squares, scratch));
}

INLINE float4 weighed(global const float *norm, float gain, global const float4 *x, int i) {
    return norm ? gain * x[i] * ((global const float4 *)norm)[i] : gain * x[i];
}

KERNEL void expert_join(int first, int size, int chosen, global const int *restrict visits,
                        global const float *restrict weights, global const float4 *restrict results,
                        global const float *restrict routed_norm, global const float4 *restrict shared,
                        global const float *restrict shared_norm, global const float *restrict gates,
                        global const float *restrict norm, float scale, float after, global float4 *restrict change,
                        global float4 *restrict hidden) {
    local float scratch[GROUP];
    int token = GROUP_X, quads = DIV_UP(size, 32) * 8, start = (first + token) * quads;
    change += start;
    EACH_OWN {
        float4 sum = visits ? (float4)(0.0f) : results[token * quads + i];
        for (int visit = token * chosen; visit < (token + 1) * chosen; visit++)
            sum += weights[visit] * results[JOB_SLOT(visits, visit) * quads + i];
        change[i] = sum;
    }
    float gain = gain_of(routed_norm, size, change, scratch);
    float share = gain_of(shared_norm, size, shared + start, scratch);
    if (gates) share *= logistic(gates[(first + token) * 32]);
    if (routed_norm || shared) EACH_OWN {
        float4 sum = weighed(routed_norm, gain, change, i);
        change[i] = shared ? sum + weighed(shared_norm, share, shared + start, i) : sum;
    }
    gain = scale * gain_of(norm, size, change, scratch);
    EACH_OWN hidden[start + i] = (hidden[start + i] + weighed(norm, gain, change, i)) * after;
}
