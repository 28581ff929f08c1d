// RMS or layer norm, a group for each token. With a `base`, out = (base + scale * norm(x)) * after.

#define PLUS(a, b) ((a) + (b))
REDUCTION(float, group_sum, sub_group_reduce_add, PLUS)

KERNEL void norm(int first, int size, global const float *restrict x, global const float *restrict weights,
                 global float *restrict out, global const float *restrict base, float scale, float after) {
    local float scratch[GROUP];
    int id = get_local_id(0), start = (first + get_group_id(0)) * ROUND_UP(size, 32);
    float sum = 0.0f, squares = 0.0f;
    for (int i = id; i < size; i += GROUP) sum += x[start + i];
    float mean = norm_mean(weights, size, group_sum(sum, scratch));
    for (int i = id; i < size; i += GROUP) squares += (x[start + i] - mean) * (x[start + i] - mean);
    float2 moments = (float2)(mean, norm_gain(weights, size, group_sum(squares, scratch)));
    for (int i = id; i < size; i += GROUP) {
        float y = normed(weights, size, moments, i, x[start + i]);
        out[start + i] = base ? (base[start + i] + scale * y) * after : y;
    }
}
