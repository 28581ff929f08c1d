// Places in a dense tensor of four axes, of which the first varies fastest.

#define FOUR(name) uint name##0, uint name##1, uint name##2, uint name##3
#define VECTOR(name) (uint4)(name##0, name##1, name##2, name##3)

INLINE uint4 place(uint index, uint4 sizes) {
    uint row = index / sizes.x, plane = row / sizes.y, image = plane / sizes.z;
    return (uint4)(index - row * sizes.x, row - plane * sizes.y, plane - image * sizes.z, image);
}

INLINE uint index_of(uint4 at, uint4 sizes) { return ((at.w * sizes.z + at.z) * sizes.y + at.y) * sizes.x + at.x; }
