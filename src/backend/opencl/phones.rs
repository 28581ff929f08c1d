//! The programs that a phone would be given, for `scripts/gpu-counts`.

use super::info::Info;
use super::ops::prepare::Format;
use super::tuning::{Size, Tuning};
use super::{expert_recipes, recipes};
use crate::quant::Type;

/// The name, the options and the source of each default kernel that Q4_0 and Q4_K_M models use, on a GPU called `name`
/// that has OpenCL 3, fp16, integer dot products and images.
pub fn phone_programs(name: &str) -> Vec<[String; 3]> {
    let info = Info {
        name: name.into(),
        version: "OpenCL 3.0".into(),
        extensions: "cl_khr_fp16 cl_khr_integer_dot_product".into(),
        shares_host_memory: true,
        largest_image: usize::MAX,
        ..Info::default()
    };
    let tuning = &Tuning::default_for(&info);
    let mut all = Vec::new();
    for size in [Size::One, Size::Few, Size::Many] {
        // Q4_K_M has Q5_0 and Q8_0 where rows are no multiple of 256. Small matrices may stay in floats.
        let types = [Type::Q4_0, Type::Q4_K, Type::Q6_K, Type::Q5_0, Type::Q8_0, Type::F16];
        all.extend(types.map(|kind| recipes::product(kind, size, tuning)));
    }
    all.extend([Format::Int8, Format::F32].map(|format| recipes::prepare(format, tuning)));
    for recipe in [recipes::attend_one, recipes::attend_batch, recipes::attend_merge, recipes::cache_store] {
        all.extend([64, 128, 256].map(|size| recipe(size, tuning)));
    }
    all.extend([recipes::conv(tuning), recipes::delta_net(128, tuning), recipes::delta_gate(tuning)]);
    all.extend(
        [recipes::attend_one, recipes::attend_batch]
            .into_iter()
            .flat_map(|recipe| [64, 128, 256].map(|size| recipes::with_tweaks(recipe(size, tuning)))),
    );
    all.extend(expert_recipes::all(tuning));
    all.push(recipes::argmax(tuning));
    all.into_iter()
        .map(|operation| {
            let options = operation.options(&info, operation.optional & tuning.variant, operation.group);
            [operation.name(), options, operation.sources.concat()]
        })
        .collect()
}
