// Clamps some columns of rows, and finishes them as if a product had given them: a group for each token.

// What is not a number stays so.
#define CLAMPED(value) ((value) < least ? least : (value) > most ? most : (value))

KERNEL void clamp_rows(int first, int out_first, global const float *x, int stride, int column, float least, float most,
                       FINISH_PARAMETERS) {
    x += (first + GROUP_X) * stride + column;
    for (int row = 2 * ITEM; row < rows; row += 2 * GROUP) {
        float even = x[row], odd = x[min(row + 1, rows - 1)];
        finish(FINISH, out_first + GROUP_X, row, (float2)(CLAMPED(even), CLAMPED(odd)));
    }
}
