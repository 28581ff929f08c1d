//! The instruction sets, and the choice among them at run time.

/// Implements trait methods that are one expression of intrinsics each.
macro_rules! intrinsics {
    ($($(#[$unsafety:ident])? fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($unsafety)? fn $name(self, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions, and callers vouch for pointers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx2_bits;
#[cfg(target_arch = "x86_64")]
mod avx2_dot;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod dotprod;
#[cfg(target_arch = "aarch64")]
mod i8mm;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_bits;
#[cfg(target_arch = "aarch64")]
mod one_token;
mod scalar;
#[cfg(target_arch = "aarch64")]
mod sme;

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use super::Kernels;

type Detect = fn() -> Option<&'static dyn Kernels>;

/// Slowest first.
const KNOWN: &[(&str, Detect)] = &[
    ("scalar", || Some(&scalar::Scalar)),
    #[cfg(target_arch = "x86_64")]
    ("avx2", avx2::detect),
    #[cfg(target_arch = "x86_64")]
    ("avx512", avx512::detect),
    #[cfg(target_arch = "aarch64")]
    ("neon", neon::detect::<{ neon::PLAIN }>),
    #[cfg(target_arch = "aarch64")]
    ("dotprod", neon::detect::<{ neon::DOTPROD }>),
    #[cfg(target_arch = "aarch64")]
    ("i8mm", neon::detect::<{ neon::I8MM }>),
    #[cfg(target_arch = "aarch64")]
    ("sme", neon::detect_sme::<true>),
    #[cfg(target_arch = "aarch64")]
    ("i8mm+sme", neon::detect_sme::<false>),
];

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa {
    name: &'static str,
    kernels: &'static dyn Kernels,
}

impl Isa {
    /// Slowest first, starting with the scalar code.
    pub fn available() -> Vec<Isa> {
        KNOWN.iter().filter_map(|&(name, detect)| Some(Isa { name, kernels: detect()? })).collect()
    }

    pub fn best() -> Isa {
        Isa::available().pop().expect("the scalar code runs anywhere")
    }

    pub(in crate::backend::cpu) fn kernels(self) -> &'static dyn Kernels {
        self.kernels
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Isa> {
        // Only the one that is named is tried, since trying SME runs its instructions.
        let known = KNOWN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        known.and_then(|&(name, detect)| Some(Isa { name, kernels: detect()? })).with_context(|| {
            let names: Vec<_> = Isa::available().iter().map(|isa| isa.name).collect();
            format!("this CPU has no instruction set {name:?}; it has {}", names.join(", "))
        })
    }
}

impl PartialEq for Isa {
    fn eq(&self, other: &Isa) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name)
    }
}

impl fmt::Debug for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name)
    }
}
