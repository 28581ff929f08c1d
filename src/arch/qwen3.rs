//! Qwen3.

use super::{Family, USUAL};

pub const FAMILY: Family = Family { name: "qwen3", head_norms: true, ..USUAL };
