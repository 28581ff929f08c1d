//! Each kernel's sources, its shape on a device, and the check that it has to pass there.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;

use super::ops::attention::SHARING_QUERIES;
use super::ops::prepare::Format;
use super::program::{Operation, Program, Shape, sources};
use super::tuning::{FusedTile, Size, Tile, Tuning, Variant};
use super::weights::Layout;
use super::{check, expert_recipes};
use crate::backend::CacheType::{self, F16, Q8_0};
use crate::backend::{KEYS, VALUES};
use crate::quant::Type;

/// The head sizes of published models.
const HEAD_SIZES: [usize; 5] = [64, 96, 128, 256, 512];
/// A type of each kind, for kernels that differ from others only in what does not depend on the type.
pub const SOME_TYPES: [Type; 4] = [Type::F16, Type::Q4_0, Type::Q4_K, Type::Q6_K];
/// Once they are unpacked, which `matvec` checks, their codes and scales are as another type's.
const LIKE_OTHERS: [Type; 6] = [Type::MXFP4, Type::Q2_0, Type::IQ2_XXS, Type::IQ2_S, Type::IQ3_XXS, Type::IQ3_S];

/// What `pudu check` goes through.
pub fn all(tuning: &Tuning) -> Vec<Operation> {
    let mut all = Vec::new();
    let unlike: Vec<_> = Type::ALL.iter().copied().filter(|kind| !LIKE_OTHERS.contains(kind)).collect();
    for (size, types) in [(Size::One, Type::ALL), (Size::Few, &SOME_TYPES[..]), (Size::Many, &unlike[..])] {
        all.extend(types.iter().map(|&kind| product(kind, size, tuning)));
    }
    all.extend(SOME_TYPES.map(scalar_product));
    all.extend((!tuning.staged).then(|| staged_gemm(Type::Q4_K)));
    let fused_types = if tuning.fused.is_some() { Type::ALL } else { &SOME_TYPES };
    let tile = tuning.fused.unwrap_or(FusedTile::SMALL);
    all.extend(fused_types.iter().map(|&kind| fused_matvec(kind, false, tile)));
    all.push(fused_matvec(Type::Q4_0, true, tile));
    all.extend(Format::ALL.map(|format| prepare(format, tuning)));
    all.extend(HEAD_SIZES.iter().flat_map(|&size| [attend_one(size, tuning), attend_batch(size, tuning)]));
    all.extend([attend_scalar(64), cache_store(96, tuning), attend_merge(96, tuning), argmax(tuning)]);
    all.extend([
        with_cache([Q8_0, Q8_0], attend_one(64, tuning)),
        with_cache([Q8_0, Q8_0], attend_batch(128, tuning)),
        with_cache([Q8_0, Q8_0], cache_store(80, tuning)),
        with_cache([F16, Q8_0], attend_one(36, tuning)),
        with_cache([Q8_0, F16], attend_scalar(36)),
    ]);
    all.extend(
        [attend_one(32, tuning), attend_batch(32, tuning), attend_merge(32, tuning), attend_scalar(32)]
            .map(with_tweaks),
    );
    all.extend(expert_recipes::all(tuning));
    all.extend([conv(tuning), delta_net(36, tuning), delta_gate(tuning), clamp(tuning)]);
    all
}

pub fn operation(
    kernel: &'static str,
    sources: &'static [&'static str],
    group: usize,
    check: impl Fn(&Arc<Program>, &mut Rng) -> Result<f32> + 'static,
) -> Operation {
    Operation::plain(kernel, sources, group, Box::new(check))
}

pub fn product(kind: Type, size: Size, tuning: &Tuning) -> Operation {
    let (kernel, tile) = match size {
        Size::Many if tuning.staged && (kind.is_float() || !tuning.variant.integer_dot) => return staged_gemm(kind),
        Size::One => ("matvec", tuning.matvec),
        Size::Few => ("gemm_few", tuning.few),
        Size::Many => ("gemm", tuning.gemm),
    };
    let shape = move |group: usize| {
        let Tile { rows, tokens, depth, .. } = tile;
        let row_lanes = tile.row_lanes.min(group);
        let token_lanes = tile.token_lanes.min(group / row_lanes);
        let sizes = [("ROWS", rows), ("TOKENS", tokens), ("ROW_LANES", row_lanes), ("TOKEN_LANES", token_lanes)];
        let local_bytes = if group > row_lanes * token_lanes { 4 * group * rows * tokens } else { 0 };
        Shape { defines: [&sizes[..], &[("DEPTH", depth), ("PAIRS", 1)], &Layout::defines(kind)].concat(), local_bytes }
    };
    let sources = sources!["include/weights", "include/finish", "include/prepared", "include/multiply", "product"];
    // Whoever keeps weights as floats does so for their precision, which sums in fp16 would lose.
    let coded = !kind.is_float();
    Operation {
        subject: kind.to_string(),
        optional: Variant { fp16: coded && size == Size::Many, integer_dot: coded, images: coded, subgroups: false },
        shape: Box::new(shape),
        last_resort: Some(Box::new(scalar_product(kind))),
        ..operation(kernel, sources, tile.group(), move |program, rng| check::product::prepared(kind, program, rng))
    }
}

fn staged_gemm(kind: Type) -> Operation {
    let shape = move |group: usize| {
        let token_lanes = (group / 16).max(2).min(group);
        let row_lanes = group / token_lanes;
        let sizes = [("ROWS", 8), ("TOKENS", 8), ("ROW_LANES", row_lanes), ("TOKEN_LANES", token_lanes)];
        Shape { defines: [&sizes[..], &Layout::defines(kind)].concat(), local_bytes: 1024 * (row_lanes + token_lanes) }
    };
    let sources = sources!["include/weights", "include/finish", "include/prepared", "gemm_staged"];
    Operation {
        subject: kind.to_string(),
        shape: Box::new(shape),
        last_resort: Some(Box::new(scalar_product(kind))),
        ..operation("gemm_staged", sources, 128, move |program, rng| check::product::prepared(kind, program, rng))
    }
}

fn scalar_product(kind: Type) -> Operation {
    let shape = move |group| {
        let sizes = [("ROWS", 2), ("TOKENS", 1), ("ROW_LANES", group), ("TOKEN_LANES", 1)];
        Shape { defines: [&sizes[..], &Layout::defines(kind)].concat(), local_bytes: 0 }
    };
    let sources = sources!["include/weights", "include/finish", "include/prepared", "product_scalar"];
    Operation {
        subject: kind.to_string(),
        shape: Box::new(shape),
        is_last_resort: true,
        ..operation("product_scalar", sources, 32, move |program, rng| check::product::prepared(kind, program, rng))
    }
}

/// With `adds`, the kernel first works out an addition, whose sum is its input.
pub fn fused_matvec(kind: Type, adds: bool, tile: FusedTile) -> Operation {
    let FusedTile { group, rows, item_rows, depth } = tile;
    let shape = move |group: usize| {
        let lanes = (rows / item_rows).min(group);
        let rows = (lanes * item_rows).max(2);
        let slices = group / lanes;
        // Floats fill the registers sooner. A chunk holds both runs of each unit, which can be four units apart.
        let depth = if kind.is_float() { 1 } else { depth.max(4usize.div_ceil(slices)) };
        let mut defines = vec![("TILE_ROWS", rows), ("LANES", lanes), ("DEPTH", depth)];
        defines.extend(adds.then_some(("ADDITION", 1)));
        let local_bytes = 4 * (36 * slices * depth + (slices + 2) * rows + group);
        Shape { defines: [&defines[..], &Layout::defines(kind)].concat(), local_bytes }
    };
    let sources = sources!["include/norms", "include/weights", "include/finish", "matvec_fused"];
    Operation {
        subject: if adds { format!("{kind}, adding") } else { kind.to_string() },
        shape: Box::new(shape),
        ..operation("matvec_fused", sources, group, move |program, rng| check::product::fused(kind, adds, program, rng))
    }
}

pub fn prepare(format: Format, tuning: &Tuning) -> Operation {
    let (subject, define) = match format {
        Format::Int8 => ("int8", "CODED"),
        Format::Fp16 => ("fp16", "HALVES"),
        Format::F32 => ("f32", "UNCHANGED"),
    };
    let sources = sources!["include/norms", "include/reduce", "include/prepared", "prepare"];
    let check = move |program: &Arc<Program>, rng: &mut Rng| check::rowwise::prepare(format, program, rng);
    Operation {
        subject: subject.into(),
        shape: Box::new(move |group| Shape { defines: vec![(define, 1)], local_bytes: 4 * group }),
        ..reducing(operation("prepare", sources, tuning.group, check))
    }
}

pub fn argmax(tuning: &Tuning) -> Operation {
    reducing(operation("argmax", sources!["include/reduce", "argmax"], tuning.group, check::rowwise::argmax))
}

pub fn clamp(tuning: &Tuning) -> Operation {
    operation("clamp_rows", sources!["include/finish", "clamp"], tuning.group.min(64), check::rowwise::clamp)
}

pub fn reducing(operation: Operation) -> Operation {
    let shape = Box::new(|group| Shape { defines: Vec::new(), local_bytes: 8 * group });
    Operation { optional: Variant { subgroups: true, ..Variant::BASELINE }, shape, ..operation }
}

macro_rules! attention_sources {
    ($file:literal) => {
        sources!["include/norms", "include/bundle", "include/heads", "include/coded_cache", $file]
    };
}

pub fn cache_store(size: usize, tuning: &Tuning) -> Operation {
    let plain =
        operation("cache_store", attention_sources!("cache_store"), tuning.group.min(128), check::attention::store);
    for_head(plain, size, |_| Shape::default())
}

pub fn attend_merge(size: usize, tuning: &Tuning) -> Operation {
    let plain =
        operation("attend_merge", attention_sources!("attend_merge"), tuning.group.min(64), check::attention::merge);
    for_head(plain, size, |_| Shape::default())
}

pub fn attend_one(size: usize, tuning: &Tuning) -> Operation {
    let plain = operation("attend_one", attention_sources!("attend"), tuning.group, check::attention::one);
    attend(plain, size, 1, tuning.depth, |_| ("SPLIT", 1))
}

pub fn attend_batch(size: usize, tuning: &Tuning) -> Operation {
    let plain = operation("attend_batch", attention_sources!("attend"), tuning.group.min(128), check::attention::batch);
    attend(plain, size, tuning.keys, tuning.depth, |slices| ("QUERIES", SHARING_QUERIES * slices))
}

/// An item scores `keys` keys at once. `dealing` says what the group's slices do.
fn attend(
    plain: Operation,
    size: usize,
    keys: usize,
    depth: usize,
    dealing: fn(usize) -> (&'static str, usize),
) -> Operation {
    let padded = size.next_multiple_of(8);
    let shape = move |group: usize| {
        let lanes = (padded / 4).next_power_of_two().min(group);
        let slices = group / lanes;
        let local_bytes = 16 * slices * (padded + (keys + 1) * lanes + 10);
        Shape { defines: vec![("LANES", lanes), ("KEYS", keys), ("DEPTH", depth), dealing(slices)], local_bytes }
    };
    Operation { last_resort: Some(Box::new(attend_scalar(size))), ..for_head(plain, size, shape) }
}

fn attend_scalar(size: usize) -> Operation {
    let plain = operation("attend_scalar", attention_sources!("attend_scalar"), 16, check::attention::batch);
    let shape = |group| Shape { defines: vec![("QUERIES", group), ("LANES", 1), ("KEYS", 1)], local_bytes: 0 };
    Operation { is_last_resort: true, ..for_head(plain, size, shape) }
}

/// An attention kernel for a cache of these types. By itself it is for f16.
pub fn with_cache(types: [CacheType; 2], operation: Operation) -> Operation {
    let sides = usize::from(types[KEYS] == Q8_0) << KEYS | usize::from(types[VALUES] == Q8_0) << VALUES;
    if sides == 0 {
        return operation;
    }
    let plain_shape = operation.shape;
    let shape = move |group| {
        let mut shape = plain_shape(group);
        shape.defines.push(("CODED_SIDES", sides));
        shape
    };
    Operation {
        subject: format!("{} {}/{}", operation.subject, types[KEYS], types[VALUES]),
        shape: Box::new(shape),
        last_resort: operation.last_resort.map(|scalar| Box::new(with_cache(types, *scalar))),
        ..operation
    }
}

/// An attention kernel that takes a temperature, a soft cap and sinks.
pub fn with_tweaks(operation: Operation) -> Operation {
    let plain_shape = operation.shape;
    let shape = move |group| {
        let mut shape = plain_shape(group);
        shape.defines.push(("TWEAKS", 1));
        shape
    };
    Operation {
        subject: format!("{}, tweaked", operation.subject),
        shape: Box::new(shape),
        last_resort: operation.last_resort.map(|scalar| Box::new(with_tweaks(*scalar))),
        ..operation
    }
}

fn for_head(operation: Operation, size: usize, shape: impl Fn(usize) -> Shape + 'static) -> Operation {
    let shape = move |group| {
        let mut shape = shape(group);
        shape.defines.push(("HEAD", size));
        shape
    };
    Operation { subject: format!("head {size}"), shape: Box::new(shape), ..operation }
}

pub fn conv(tuning: &Tuning) -> Operation {
    operation("conv", sources!["include/bundle", "conv"], tuning.group.min(64), check::recurrent::conv)
}

pub fn delta_net(size: usize, tuning: &Tuning) -> Operation {
    let sources = sources!["include/bundle", "delta_net"];
    for_head(operation("delta_net", sources, tuning.group.min(128), check::recurrent::delta_net), size, move |group| {
        // An item holds sixteen values of the state.
        let slices = size.div_ceil(16).next_power_of_two().min(group);
        Shape { defines: vec![("SLICES", slices)], local_bytes: 16 * group + 32 * slices }
    })
}

pub fn delta_gate(tuning: &Tuning) -> Operation {
    operation("delta_gate", sources!["include/norms", "delta_gate"], tuning.group.min(64), check::recurrent::delta_gate)
}

#[cfg(test)]
mod tests {
    use super::super::{Device, Options};
    use super::*;

    #[test]
    fn every_kernel_is_right_on_random_shapes() {
        let device = Device::open(&Options::default()).unwrap();
        let is_other = |kind: &Type| !SOME_TYPES.contains(kind) && !LIKE_OTHERS.contains(kind);
        let other_scalars = Type::ALL.iter().copied().filter(is_other).map(scalar_product);
        for operation in all(&device.tuning).into_iter().chain(other_scalars) {
            let program = Program::build(&device.context, &operation, Variant::BASELINE, operation.group, None);
            let program = Arc::new(program.unwrap());
            for seed in 1..8 {
                let verdict = operation.measure(&program, seed).unwrap();
                assert!(verdict.is_ok(), "{} with seed {seed}: {verdict:?}", operation.name());
            }
        }
    }

    #[test]
    fn work_beyond_a_submission_is_cut_into_even_launches_that_give_the_same() {
        let tuning = Tuning { submission: 1000, ..Device::open(&Options::default()).unwrap().tuning.clone() };
        let device = Device::open(&Options { tuning: Some(tuning), ..Options::default() }).unwrap();
        let pieces = |work| device.context.pieces(3..36, work, 4).collect::<Vec<_>>();
        assert_eq!(pieces(30), [3..23, 23..36]);
        assert_eq!([pieces(1).len(), pieces(5000).len()], [1, 9]);

        for operation in [product(Type::Q4_0, Size::Many, &device.tuning), attend_batch(16, &device.tuning)] {
            assert!(device.verdicts(&operation)[0].outcome.is_ok(), "{}", operation.name());
        }
    }
}
