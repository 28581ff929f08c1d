// On any axis, the result takes a run of `x` and a run of `y` in turn.

KERNEL void image_concat(uint count, global float *restrict out, global const float *x, global const float *y,
                         uint x_run, uint y_run) {
    uint i = get_global_id(0), turn = i / (x_run + y_run), within = i - turn * (x_run + y_run);
    if (i >= count) return;
    out[i] = within < x_run ? x[turn * x_run + within] : y[turn * y_run + within - x_run];
}
