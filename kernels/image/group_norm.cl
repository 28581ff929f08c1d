// A work-group for each group of channels: `run` values, or what is left of an image's `image_size`.

#define PLUS(a, b) ((a) + (b))
REDUCTION(float, group_sum, sub_group_reduce_add, PLUS)

// Kahan's summation, as an item may add up millions of values.
INLINE void accumulate(float *sum, float *excess, float value) {
    float term = value - *excess, next = *sum + term;
    *excess = (next - *sum) - term;
    *sum = next;
}

KERNEL void image_group_norm(uint groups, global float *restrict out, global const float *restrict x, uint image_size,
                             uint run, float epsilon) {
    local float scratch[GROUP];
    uint id = get_local_id(0), group = get_group_id(0), image = group / groups, start = (group - image * groups) * run;
    uint size = min(run, image_size - start);
    x += image * image_size + start;
    out += image * image_size + start;

    // Values are measured from the first of them, so that a large mean costs no digits.
    float origin = x[0], sum = 0.0f, excess = 0.0f;
    for (uint i = id; i < size; i += GROUP) accumulate(&sum, &excess, x[i] - origin);
    float mean = group_sum(sum, scratch) / size;
    sum = excess = 0.0f;
    for (uint i = id; i < size; i += GROUP) {
        float deviation = (x[i] - origin) - mean;
        accumulate(&sum, &excess, deviation * deviation);
    }
    float gain = rsqrt(group_sum(sum, scratch) / size + epsilon);
    for (uint i = id; i < size; i += GROUP) out[i] = ((x[i] - origin) - mean) * gain;
}
