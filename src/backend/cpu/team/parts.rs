//! Ways to cut mutable memory into parts that threads can fill side by side.

use std::marker::PhantomData;
use std::ops::Range;

use arrayvec::ArrayVec;

/// # Safety
/// Parts with different indices must not overlap.
pub unsafe trait Parts: Sync {
    type Part;

    fn count(&self) -> usize;

    /// # Safety
    /// `index` must be below `count`, and taken once.
    unsafe fn take(&self, index: usize) -> Self::Part;
}

/// A row-major table, cut into tiles that are numbered down each column of tiles in turn.
pub struct Grid<'a, T> {
    first: *mut T,
    rows: usize,
    columns: usize,
    tile_rows: usize,
    tile_columns: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a grid only hands out disjoint parts of the slice that it borrows.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(table: &'a mut [T], columns: usize, tile_rows: usize, tile_columns: usize) -> Self {
        let rows = table.len() / columns;
        Grid { first: table.as_mut_ptr(), rows, columns, tile_rows, tile_columns, borrow: PhantomData }
    }

    /// Tiles of whole rows.
    pub fn rows(table: &'a mut [T], columns: usize, tile_rows: usize) -> Self {
        Grid::new(table, columns, tile_rows, columns)
    }

    /// Tiles of whole columns.
    pub fn columns(table: &'a mut [T], columns: usize, tile_columns: usize) -> Self {
        Grid::new(table, columns, usize::MAX, tile_columns)
    }

    /// Tiles in a column of tiles. A table with no rows still has one, so that it pairs with others.
    fn tiles_down(&self) -> usize {
        self.rows.div_ceil(self.tile_rows).max(1)
    }
}

// SAFETY: tiles do not overlap.
unsafe impl<'a, T: Send> Parts for Grid<'a, T> {
    type Part = Tile<'a, T>;

    fn count(&self) -> usize {
        self.tiles_down() * self.columns.div_ceil(self.tile_columns)
    }

    unsafe fn take(&self, index: usize) -> Tile<'a, T> {
        // A single token's grids are one tile high, and their parts are short enough to feel a division.
        let (down, across) = if self.rows <= self.tile_rows {
            (0, index)
        } else {
            (index % self.tiles_down(), index / self.tiles_down())
        };
        let (row, column) = (down * self.tile_rows, across * self.tile_columns);
        Tile {
            first: self.first.wrapping_add(row * self.columns + column),
            stride: self.columns,
            rows: row..row + self.tile_rows.min(self.rows - row),
            columns: column..column + self.tile_columns.min(self.columns - column),
            borrow: PhantomData,
        }
    }
}

pub struct Tile<'a, T> {
    first: *mut T,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T> Tile<'_, T> {
    /// Where the tile lies in its table.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The tile's part of a row, which is counted as in the table.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: the row is in this tile, which nobody else has.
        unsafe {
            std::slice::from_raw_parts_mut(self.first.add((row - self.rows.start) * self.stride), self.columns.len())
        }
    }

    /// The tile's part of each row, with the row's number in the table.
    pub fn each_row(&mut self) -> impl Iterator<Item = (usize, &mut [T])> {
        let (first, stride, len) = (self.first, self.stride, self.columns.len());
        // SAFETY: each row of this tile is given out once.
        self.rows()
            .enumerate()
            .map(move |(i, row)| (row, unsafe { std::slice::from_raw_parts_mut(first.add(i * stride), len) }))
    }
}

// SAFETY: each side's parts are disjoint, and two mutable borrows cannot overlap.
unsafe impl<A: Parts, B: Parts> Parts for (A, B) {
    type Part = (A::Part, B::Part);

    fn count(&self) -> usize {
        assert_eq!(self.0.count(), self.1.count());
        self.0.count()
    }

    unsafe fn take(&self, index: usize) -> Self::Part {
        // SAFETY: the caller's promise holds for both sides, which have the same count.
        unsafe { (self.0.take(index), self.1.take(index)) }
    }
}

// SAFETY: as for a pair.
unsafe impl<P: Parts, const N: usize> Parts for [P; N] {
    type Part = [P::Part; N];

    fn count(&self) -> usize {
        assert!(self.iter().all(|parts| parts.count() == self[0].count()));
        self[0].count()
    }

    unsafe fn take(&self, index: usize) -> Self::Part {
        // SAFETY: the caller's promise holds for all, which have the same count.
        self.each_ref().map(|parts| unsafe { parts.take(index) })
    }
}

pub const MOST_IN_SERIES: usize = 32;

/// The parts of several tables, one table after another. A part comes with the number of its table.
pub struct Series<P> {
    /// Each with the index of its first part.
    tables: ArrayVec<(usize, P), MOST_IN_SERIES>,
    count: usize,
}

impl<P: Parts> FromIterator<P> for Series<P> {
    fn from_iter<I: IntoIterator<Item = P>>(tables: I) -> Self {
        let mut series = Series { tables: ArrayVec::new(), count: 0 };
        for table in tables {
            let first = series.count;
            series.count += table.count();
            series.tables.push((first, table));
        }
        series
    }
}

// SAFETY: an index names one part of one table, and the tables' mutable borrows cannot overlap.
unsafe impl<P: Parts> Parts for Series<P> {
    type Part = (usize, P::Part);

    fn count(&self) -> usize {
        self.count
    }

    unsafe fn take(&self, index: usize) -> Self::Part {
        let number = self.tables.partition_point(|(first, _)| *first <= index) - 1;
        let (first, table) = &self.tables[number];
        // SAFETY: the index lies before the next table's first, and the caller takes it once.
        (number, unsafe { table.take(index - first) })
    }
}
