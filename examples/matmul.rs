//! One matrix product on one thread: what `scripts/arm-counts` counts, and a quick way to time a kernel.
//!
//!     cargo run --release --example matmul -- ISA TYPE ROWS COLUMNS TOKENS REPEATS

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [isa, kind, rows, columns, tokens, repeats] = &arguments[..] else {
        bail!("usage: matmul ISA TYPE ROWS COLUMNS TOKENS REPEATS");
    };
    let sizes = [rows.parse()?, columns.parse()?, tokens.parse()?, repeats.parse()?];
    let seconds = pudu::repeat_product(isa, kind, sizes)?.as_secs_f64();
    println!("{:.1} GMAC/s", sizes[..3].iter().product::<usize>() as f64 / seconds / 1e9);
    Ok(())
}
