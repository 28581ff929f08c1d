//! An image in memory.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn square(side: usize) -> Size {
        Size { width: side, height: side }
    }

    pub fn area(self) -> usize {
        self.width * self.height
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Size {
        Size { width: change(self.width), height: change(self.height) }
    }

    pub fn swapped(self) -> Size {
        Size { width: self.height, height: self.width }
    }

    /// Each column and row, line by line.
    pub fn places(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.height).flat_map(move |y| (0..self.width).map(move |x| (x, y)))
    }
}

/// What sets a stored image upright: the value of EXIF's orientation tag.
#[derive(Clone, Copy, Default)]
pub struct Turn(pub u16);

impl Turn {
    fn swaps(self) -> bool {
        matches!(self.0, 5..=8)
    }

    pub fn upright(self, stored: Size) -> Size {
        if self.swaps() { stored.swapped() } else { stored }
    }
}

/// RGB, a byte each. A turn only changes how it is read.
pub struct Pixels {
    pub size: Size,
    bytes: Vec<u8>,
    origin: isize,
    /// In pixels, to the right and down.
    steps: [isize; 2],
}

impl Pixels {
    pub fn new(stored: Size, bytes: Vec<u8>, turn: Turn) -> Pixels {
        assert_eq!(bytes.len(), 3 * stored.area());
        let mut origin = 0;
        let mut steps = [1, stored.width as isize];
        let mirrored = [matches!(turn.0, 2 | 3 | 7 | 8), matches!(turn.0, 3 | 4 | 6 | 7)];
        for ((step, length), mirrored) in steps.iter_mut().zip([stored.width, stored.height]).zip(mirrored) {
            if mirrored {
                origin += *step * (length as isize - 1);
                *step = -*step;
            }
        }
        if turn.swaps() {
            steps.reverse();
        }
        Pixels { size: turn.upright(stored), bytes, origin, steps }
    }

    #[inline]
    pub fn at(&self, x: usize, y: usize) -> [u8; 3] {
        self.bytes.as_chunks().0[(self.origin + x as isize * self.steps[0] + y as isize * self.steps[1]) as usize]
    }
}
