//! Variants and tile sizes: the defaults for each family of GPUs, and what else is worth timing.

use std::fmt;
use std::ops::BitAnd;

use serde::{Deserialize, Serialize};

use super::info::Info;

/// A set of optional features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variant {
    pub fp16: bool,
    pub subgroups: bool,
    pub integer_dot: bool,
    pub images: bool,
}

impl Variant {
    pub const BASELINE: Variant = Variant { fp16: false, subgroups: false, integer_dot: false, images: false };
    const NAMES: [&str; 4] = ["fp16", "subgroups", "integer dot", "images"];

    fn flags(self) -> [bool; 4] {
        [self.fp16, self.subgroups, self.integer_dot, self.images]
    }

    fn from_fn(flag: impl Fn(usize) -> bool) -> Variant {
        Variant { fp16: flag(0), subgroups: flag(1), integer_dot: flag(2), images: flag(3) }
    }

    /// Each of its features as a set of its own.
    pub fn each(self) -> impl Iterator<Item = Variant> {
        (0..4).filter(move |&one| self.flags()[one]).map(|one| Variant::from_fn(|i| i == one))
    }
}

impl BitAnd for Variant {
    type Output = Variant;

    fn bitand(self, other: Variant) -> Variant {
        Variant::from_fn(|i| self.flags()[i] && other.flags()[i])
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> =
            Variant::NAMES.into_iter().zip(self.flags()).filter_map(|(name, on)| on.then_some(name)).collect();
        f.pad(&if names.is_empty() { "baseline".into() } else { names.join(" + ") })
    }
}

/// The most tokens that an item of a product takes.
pub const MOST_ITEM_TOKENS: usize = 16;

/// The passes that have a product kernel each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    One,
    Few,
    Many,
}

/// An item of `kernels/product.cl` takes `rows` by `tokens` results, `depth` steps at a time. A group is `row_lanes` by
/// `token_lanes` items, `slices` times over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tile {
    pub rows: usize,
    pub tokens: usize,
    pub row_lanes: usize,
    pub token_lanes: usize,
    pub slices: usize,
    pub depth: usize,
}

const fn tile([rows, tokens]: [usize; 2], [row_lanes, token_lanes, slices]: [usize; 3]) -> Tile {
    Tile { rows, tokens, row_lanes, token_lanes, slices, depth: 1 }
}

impl Tile {
    pub fn group(self) -> usize {
        self.row_lanes * self.token_lanes * self.slices
    }

    fn is_valid(self) -> bool {
        within(self.rows, 2, 16)
            && within(self.tokens, 1, MOST_ITEM_TOKENS)
            && within(self.depth, 1, 8)
            && [self.row_lanes, self.token_lanes, self.slices].iter().all(|&size| within(size, 1, 256))
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{} in {}x{}x{}", self.rows, self.tokens, self.row_lanes, self.token_lanes, self.slices)
    }
}

/// A group of `matvec_fused` has `group` items and takes `rows` rows. Each item takes `item_rows` of them, `depth`
/// units at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FusedTile {
    pub group: usize,
    pub rows: usize,
    pub item_rows: usize,
    pub depth: usize,
}

impl FusedTile {
    pub const SMALL: FusedTile = FusedTile { group: 64, rows: 16, item_rows: 2, depth: 1 };

    fn is_valid(self) -> bool {
        within(self.group, 1, 1024)
            && within(self.rows, 2, 32)
            && within(self.item_rows, 1, self.rows.min(8))
            && within(self.depth, 1, 8)
    }
}

fn within(size: usize, low: usize, high: usize) -> bool {
    size.is_power_of_two() && (low..=high).contains(&size)
}

/// How the kernels are shaped for a device. Every size but `submission` is a power of two.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tuning {
    /// Where both are on, `gemm` takes fp16 rather than the integer dot product.
    pub(super) variant: Variant,
    /// For one token, in place of `prepare` and `matvec`, unless the matrix is large.
    pub(super) fused: Option<FusedTile>,
    pub(super) matvec: Tile,
    /// For up to `few_tokens`.
    pub(super) few: Tile,
    pub(super) few_tokens: usize,
    pub(super) gemm: Tile,
    /// Whether `gemm_staged` takes its place where it would not be in int8.
    pub(super) staged: bool,
    /// Items in a group of every other kernel.
    pub(super) group: usize,
    /// The keys that an item of `attend_batch` scores at once, and how far attention's loops are unrolled.
    pub(super) keys: usize,
    pub(super) depth: usize,
    /// Cached places that one group of `attend_one` takes before the cache is split.
    pub(super) stretch: usize,
    /// The int8 multiply-adds that take about 50 ms, which is as long as the GPU is kept from the screen.
    pub(super) submission: usize,
}

impl Tuning {
    /// The name only picks starting sizes: whether a device is used does not depend on it.
    pub(super) fn default_for(info: &Info) -> Tuning {
        let offers = info.offers();
        let variant = Variant { fp16: offers.fp16 && !offers.integer_dot, images: false, ..offers };
        // Sized for a Mali, whose items have 64 registers, and for a quarter of a billion products a millisecond.
        let phone = Tuning {
            variant,
            fused: None,
            matvec: tile([2, 1], [16, 1, 4]),
            few: tile([2, 4], [16, 1, 4]),
            few_tokens: 16,
            gemm: tile([2, 4], [16, 4, 1]),
            staged: false,
            group: 64,
            keys: 1,
            depth: 1,
            stretch: 128,
            submission: 50 * 250_000_000,
        };

        if info.is_adreno() {
            // Wide waves with more registers, and a texture cache that is faster than the path to buffers.
            Tuning {
                variant: Variant { images: offers.images, ..variant },
                matvec: tile([4, 1], [16, 1, 8]),
                few: tile([4, 4], [16, 1, 8]),
                gemm: tile([4, 4], [16, 8, 1]),
                keys: 2,
                depth: 2,
                ..phone
            }
        } else if info.is_cpu {
            // Items are turns of a loop here, and compiling is the larger cost.
            let [matvec, few] = [1, 4].map(|tokens| tile([2, tokens], [8, 1, 2]));
            Tuning { matvec, few, gemm: tile([2, 4], [4, 4, 1]), group: 16, stretch: 256, ..phone }
        } else if info.shares_host_memory || info.is_mali() {
            phone
        } else {
            Tuning {
                variant,
                fused: Some(FusedTile { group: 256, rows: 16, item_rows: 2, depth: 2 }),
                matvec: Tile { depth: 2, ..tile([2, 1], [8, 1, 32]) },
                few: tile([2, 4], [8, 1, 32]),
                few_tokens: 64,
                gemm: Tile { depth: 2, ..tile([4, 8], [8, 4, 4]) },
                staged: true,
                group: 256,
                keys: 4,
                depth: 4,
                stretch: 256,
                submission: 20 * phone.submission,
            }
        }
    }

    /// Whether the kernels can be built so. A saved plan may have been edited.
    pub(super) fn is_valid(&self) -> bool {
        [self.matvec, self.few, self.gemm].into_iter().all(Tile::is_valid)
            && self.fused.is_none_or(FusedTile::is_valid)
            && [self.keys, self.depth].iter().all(|&size| within(size, 1, 8))
            && [self.group, self.stretch, self.few_tokens].iter().all(|&size| within(size, 1, 4096))
            && (1..1 << 56).contains(&self.submission)
    }

    /// This tuning, and those that differ from it in a feature, a design or the size of the tiles. Decode and
    /// prefill use different kernels, so one timing can try a change to each.
    pub(super) fn neighbours(&self, allowed: Variant) -> Vec<Tuning> {
        let base = Tuning { variant: self.variant & allowed, ..self.clone() };
        let Tuning { variant, matvec, gemm, .. } = base;
        let other_design = if self.fused.is_some() { None } else { Some(FusedTile::SMALL) };
        let with = |variant: Variant| Tuning { variant: variant & allowed, ..base };
        let tiled = |matvec, gemm| Tuning { fused: None, staged: false, matvec, gemm, ..base };
        let mut all = Vec::new();
        for tuning in [
            base.clone(),
            Tuning { fused: other_design, staged: false, ..with(Variant { fp16: !variant.fp16, ..variant }) },
            with(Variant { images: !variant.images, ..variant }),
            tiled(Tile { slices: 2 * matvec.slices, ..matvec }, Tile { tokens: 2 * gemm.tokens, ..gemm }),
            tiled(Tile { rows: 2 * matvec.rows, ..matvec }, Tile { rows: 2 * gemm.rows, ..gemm }),
            Tuning { staged: true, ..with(Variant { images: variant.images, ..Variant::BASELINE }) },
        ] {
            if !all.contains(&tuning) {
                all.push(tuning);
            }
        }
        all
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let matvec = self.fused.map_or(self.matvec.to_string(), |_| format!("fused or {}", self.matvec));
        let staged = if self.staged { ", staged in f32" } else { "" };
        f.pad(&format!("{}, matvec {matvec}, gemm {}{staged}", self.variant, self.gemm))
    }
}
