// A launch of a mixer takes a bundle of up to four segments, each with the two buffers of its slot. Segment i has
// the rows from bound i up to the next.
//
// `table` has `table_stride` values for each row: its place in the cache, the first of the places that it sees and
// their end, but for a window, and the cosines and sines of its rotations.

#define FOUR_BUFFERS(name) global float *name##0, global float *name##1, global float *name##2, global float *name##3
#define BUNDLE_PARAMETERS                                                                              \
    int bound0, int bound1, int bound2, int bound3, int bound4, FOUR_BUFFERS(former), FOUR_BUFFERS(latter), \
        global const int *restrict table, int table_stride

#define SEGMENT_OF(row) (((row) >= bound1) + ((row) >= bound2) + ((row) >= bound3))
#define PICK(segment, a, b, c, d) ((segment) == 0 ? a : (segment) == 1 ? b : (segment) == 2 ? c : d)
#define FIRST_ROW(segment) PICK(segment, bound0, bound1, bound2, bound3)
#define END_ROW(segment) PICK(segment, bound1, bound2, bound3, bound4)
#define BUFFER(name, segment) PICK(segment, name##0, name##1, name##2, name##3)

#define PLACE(row) table[(row) * table_stride]
#define ORIGIN(row) table[(row) * table_stride + 1]
#define HORIZON(row) table[(row) * table_stride + 2]
