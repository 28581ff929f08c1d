// Tiles the result with `x`.

KERNEL void image_repeat(uint count, global float *restrict out, global const float *restrict x, FOUR(from), FOUR(to)) {
    uint i = get_global_id(0);
    if (i < count) out[i] = x[index_of(place(i, VECTOR(to)) % VECTOR(from), VECTOR(from))];
}
