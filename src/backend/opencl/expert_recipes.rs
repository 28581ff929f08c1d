//! The recipes of a mixture of experts.

use super::check;
use super::program::{Operation, Shape, sources};
use super::recipes::{self, SOME_TYPES, operation, reducing};
use super::tuning::{Size, Tile, Tuning};
use crate::model::{MAX_CHOSEN, MAX_EXPERTS};
use crate::quant::Type;

pub fn all(tuning: &Tuning) -> Vec<Operation> {
    let mut all = vec![route(tuning), sort(tuning), gather(tuning), join(tuning)];
    all.extend([Size::One, Size::Many].iter().flat_map(|&size| SOME_TYPES.map(|kind| product(kind, size, tuning))));
    all
}

pub fn route(tuning: &Tuning) -> Operation {
    let sources = sources!["include/reduce", "include/jobs", "expert_route"];
    let shape = |group| Shape {
        defines: vec![("MOST_EXPERTS", MAX_EXPERTS), ("MOST_CHOSEN", MAX_CHOSEN)],
        local_bytes: 4 * (group + 2 * MAX_EXPERTS + MAX_CHOSEN),
    };
    Operation {
        shape: Box::new(shape),
        ..reducing(operation("expert_route", sources, tuning.group, check::experts::route))
    }
}

pub fn sort(tuning: &Tuning) -> Operation {
    let plain = operation("expert_sort", sources!["include/jobs", "expert_sort"], tuning.group, check::experts::sort);
    Operation { shape: Box::new(|group| Shape { defines: Vec::new(), local_bytes: 8 * group }), ..plain }
}

pub fn gather(tuning: &Tuning) -> Operation {
    operation("expert_gather", sources!["expert_gather"], tuning.group.min(64), check::experts::gather)
}

pub fn join(tuning: &Tuning) -> Operation {
    let sources = sources!["include/norms", "include/reduce", "include/jobs", "expert_join"];
    reducing(operation("expert_join", sources, tuning.group, check::experts::join))
}

/// It has the tiles and the variants of the plain product.
pub fn product(kind: Type, size: Size, tuning: &Tuning) -> Operation {
    let unstaged = Tuning { staged: false, matvec: Tile { tokens: 1, ..tuning.matvec }, ..tuning.clone() };
    Operation {
        kernel: if size == Size::One { "expert_matvec" } else { "expert_gemm" },
        sources: sources!["include/weights", "include/prepared", "include/multiply", "include/jobs", "expert_product"],
        check: Box::new(move |program, rng| check::experts::product(kind, program, rng)),
        last_resort: None,
        ..recipes::product(kind, size, &unstaged)
    }
}
