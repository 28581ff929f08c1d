// Nearest or bilinear. `taps` has an entry for each position of each axis of the result, the first axis first.

typedef struct {
    uint low, high;
    float weight;
} Tap;

INLINE float blend(float low, float high, float weight) { return low * (1.0f - weight) + high * weight; }

KERNEL void image_upscale(uint count, global float *restrict out, global const float *restrict x, FOUR(from), FOUR(to),
                          global const Tap *restrict taps, int bilinear) {
    uint i = get_global_id(0);
    if (i >= count) return;
    uint4 at = place(i, VECTOR(to));
    global const Tap *column = taps + at.x, *row = taps + to0 + at.y;
    uint channel = taps[to0 + to1 + at.z].low, image = taps[to0 + to1 + to2 + at.w].low;
    global const float *plane = x + (image * from2 + channel) * from1 * from0;
    global const float *upper = plane + row->low * from0, *lower = plane + row->high * from0;
    if (bilinear)
        out[i] = blend(blend(upper[column->low], upper[column->high], column->weight),
                       blend(lower[column->low], lower[column->high], column->weight), row->weight);
    else
        out[i] = upper[column->low];
}
