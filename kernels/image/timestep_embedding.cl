// A row for each timestep: cosines, then sines, then a zero if `dim` is odd.

KERNEL void image_timestep_embedding(uint count, global float *restrict out, global const float *restrict timesteps,
                                     uint dim, global const float *restrict frequencies) {
    uint i = get_global_id(0), row = i / dim, column = i - row * dim, pairs = dim / 2;
    if (i >= count) return;
    if (column < pairs)
        out[i] = cos(timesteps[row] * frequencies[column]);
    else if (column < 2 * pairs)
        out[i] = sin(timesteps[row] * frequencies[column - pairs]);
    else
        out[i] = 0.0f;
}
