//! Chains every image operation, roughly as a diffusion model's decoder does. Values leave the device once, at the end.
//!
//!     cargo run --release --example image -- opencl

use pudu::Settings;
use pudu::image::{Device, Filter};

fn main() -> anyhow::Result<()> {
    let device = match std::env::args().nth(1).as_deref() {
        None | Some("cpu") => Device::cpu(),
        Some("opencl") => Device::opencl(&Settings::default())?,
        Some(_) => anyhow::bail!("usage: image [cpu|opencl]"),
    };

    // 7 pixels wide, 5 high, 3 channels.
    let pixels: Vec<_> = (0..7 * 5 * 3).map(|i| (i as f32 / 4.0).sin()).collect();
    let latent = device.tensor(&[7, 5, 3], &pixels)?;
    let image = latent.upscale(2, Filter::Bilinear)?.pad([1, 1, 0, 0], [1, 1, 0, 0])?;

    // The timestep becomes a fourth channel, the same in every row.
    let [width, height, ..] = image.shape();
    let time = device.tensor(&[1], &[500.0])?.timestep_embedding(width, 10_000)?.repeat(&[width, height])?;

    let result = image.concat(&time, 2)?.group_norm(2, 1e-6)?.tanh()?;
    println!("{:?} on {device}", result.shape());
    println!("the second row: {:.3?}", &result.to_vec()?[width..2 * width]);
    Ok(())
}
