//! Measures thread counts, kernel tunings and placements, and picks the fastest.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::bench::{Bench, Spread};
use super::plan::{GpuPlan, Plan};
use super::{DecodeOn, Engine, Layout, Settings, Weights};
use crate::backend::cpu::Threads;
use crate::backend::opencl::{Device, Tuning};
use crate::system;

/// Plans are ranked by their time for a prompt and an answer of these lengths.
pub const PROMPT_TOKENS: usize = 256;
pub const ANSWER_TOKENS: usize = 128;
/// The CPU gets up to half of it, and the GPU the rest.
const BUDGET: Duration = Duration::from_secs(60);

/// Tokens a second.
#[derive(Clone, Copy)]
pub struct Speed {
    pub prefill: f64,
    pub decode: f64,
}

impl Speed {
    pub fn seconds(self) -> f64 {
        PROMPT_TOKENS as f64 / self.prefill + ANSWER_TOKENS as f64 / self.decode
    }
}

/// Tries plans, and shows `report` each one's name and outcome as it comes.
pub fn tune(weights: &Weights, settings: &Settings, report: &mut Report) -> Result<Plan> {
    weights.check_generates()?;
    let mut base = Layout::on_cpu(&weights.model, settings)?;
    base.sequences = 1;
    base.fit(weights, settings.context.is_none(), available())?;
    // Before the clock starts, since from slow storage this could use up the budget.
    base.read_experts(&weights.model);
    let mut tuner = Tuner { weights, settings, base, report, deadline: Instant::now() + BUDGET };
    let on_cpu = tuner.choose_threads()?;
    let mut on_gpu = Vec::new();
    if settings.gpu_layers != Some(0) {
        match Device::open(&settings.opencl()) {
            Ok(device) => on_gpu = tuner.try_placements(&device, on_cpu)?,
            Err(cause) if settings.gpu_layers.is_some() || settings.device.is_some() => return Err(cause),
            Err(cause) => (tuner.report)("GPU", Err(&cause))?,
        }
    }
    let gpu = fastest(on_gpu).filter(|(_, speed)| speed.seconds() < on_cpu.seconds()).map(|(plan, _)| plan);
    Ok(Plan { threads: tuner.base.threads.decode, prompt_threads: tuner.base.threads.prefill, gpu })
}

pub type Report<'a> = dyn FnMut(&str, Result<&Speed, &anyhow::Error>) -> Result<()> + 'a;

struct Tuner<'a, 'r> {
    weights: &'a Weights,
    settings: &'a Settings,
    /// Everything on the CPU.
    base: Layout,
    report: &'a mut Report<'r>,
    deadline: Instant,
}

impl Tuner<'_, '_> {
    /// Puts the best counts for prefill and for decode into `base`, and returns their speed.
    fn choose_threads(&mut self) -> Result<Speed> {
        let Threads { prefill, decode } = self.base.threads;
        let mut counts = vec![decode, prefill];
        if self.settings.threads.is_none() {
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            counts.extend([2, 4, 6, cores / 2, cores].into_iter().filter(|count| (1..=cores).contains(count)));
        }
        counts.sort_unstable();
        counts.dedup();
        let mut best = Speed { prefill: 0.0, decode: 0.0 };
        for &count in &counts {
            let mut layout = self.base.clone();
            layout.threads = Threads { prefill: count, decode: count };
            let speed = self.measure(layout, BUDGET / 2 / counts.len() as u32)?;
            (self.report)(&format!("CPU, -t {count}"), Ok(&speed))?;
            if speed.prefill > best.prefill {
                (best.prefill, self.base.threads.prefill) = (speed.prefill, count);
            }
            if speed.decode > best.decode {
                (best.decode, self.base.threads.decode) = (speed.decode, count);
            }
        }
        Ok(best)
    }

    fn try_placements(&mut self, device: &Device, on_cpu: Speed) -> Result<Vec<(GpuPlan, Speed)>> {
        let all = self.weights.model.layers.len() + 1;
        let layers = self.settings.gpu_layers.unwrap_or(all).min(all);
        // The plan is followed from any folder; a bare name stays one.
        let library = self.settings.opencl_library.clone();
        let library = library.map(|path| path.canonicalize().ok().filter(|_| path.iter().count() > 1).unwrap_or(path));
        let mut plan = GpuPlan {
            layers: NonZeroUsize::new(layers).unwrap_or(NonZeroUsize::MIN),
            decode_on: DecodeOn::Gpu,
            cpu_expert_layers: self.base.cpu_expert_layers,
            tuning: None,
            identity: device.identity(),
            device: self.settings.device.clone(),
            library,
        };
        // Experts that the GPU has no room for need not keep the rest off it.
        let has_experts = self.weights.model.experts().next().is_some();
        if has_experts && self.layout_for(&plan).is_err() {
            plan.cpu_expert_layers = all - 1;
        }
        let may_leave_experts = has_experts && plan.cpu_expert_layers == 0;
        let plan = |layers, tuning: &Tuning| GpuPlan {
            layers: NonZeroUsize::new(layers).unwrap_or(NonZeroUsize::MIN),
            tuning: Some(tuning.clone()),
            ..plan.clone()
        };
        let tunings = device.tunings();
        let slice = BUDGET / 2 / (tunings.len() as u32 + 1 + u32::from(may_leave_experts));
        let mut found = Vec::new();
        for tuning in &tunings {
            found.extend(self.try_plan(plan(layers, tuning), slice)?);
        }
        if self.settings.gpu_layers.is_none() {
            let best = fastest(found.clone()).and_then(|(best, _)| best.tuning).or(tunings.first().cloned());
            if let Some(tuning) = best {
                found.extend(self.try_plan(plan(all / 2, &tuning), slice)?);
                if may_leave_experts {
                    found.extend(self.try_plan(GpuPlan { cpu_expert_layers: all - 1, ..plan(all, &tuning) }, slice)?);
                }
            }
        }
        let best_prefill = found.iter().max_by(|a, b| a.1.prefill.total_cmp(&b.1.prefill)).cloned();
        if let Some((best, speed)) = best_prefill.filter(|_| self.settings.decode_on != Some(DecodeOn::Gpu)) {
            // Both halves of this plan have been measured already.
            let plan = GpuPlan { decode_on: DecodeOn::Cpu, ..best };
            let outcome = self.layout_for(&plan).map(|_| Speed { decode: on_cpu.decode, ..speed });
            found.extend(self.record(plan, outcome)?);
        }
        Ok(found)
    }

    fn try_plan(&mut self, plan: GpuPlan, slice: Duration) -> Result<Option<(GpuPlan, Speed)>> {
        // Building kernels and uploading weights take time that no slice bounds.
        let outcome = match self.layout_for(&plan) {
            Ok(_) if Instant::now() > self.deadline => Err(anyhow!("out of time; a second run has the kernels built")),
            layout => layout.and_then(|layout| self.measure(layout, slice)),
        };
        self.record(plan, outcome)
    }

    fn record(&mut self, plan: GpuPlan, outcome: Result<Speed>) -> Result<Option<(GpuPlan, Speed)>> {
        (self.report)(&format!("GPU, -ngl {plan}"), outcome.as_ref())?;
        Ok(outcome.ok().map(|speed| (plan, speed)))
    }

    fn layout_for(&self, plan: &GpuPlan) -> Result<Layout> {
        let model = &self.weights.model;
        let mut layout = self.base.clone();
        layout.cpu_expert_layers = plan.cpu_expert_layers;
        layout.offload(model, plan.open(self.settings)?, plan.layers.get(), plan.decode_on);
        layout.fit(self.weights, false, available())?;
        // Decoding on the CPU reads the mapping at every token, so that has to stay in memory too.
        let both_fit = plan.decode_on == DecodeOn::Gpu || layout.memory(model) + self.weights.size() <= available();
        ensure!(both_fit, "two copies of the weights do not fit in memory");
        Ok(layout)
    }

    /// Takes about `slice`, half for each phase. A slow plan is measured on fewer tokens.
    fn measure(&self, layout: Layout, slice: Duration) -> Result<Speed> {
        let context = layout.context;
        let mut bench = Bench::new(Engine::with_layout(self.weights, layout, &mut |_| {})?, 0)?;
        let prefill = sample(slice / 2, 16, PROMPT_TOKENS.min(context), |count| bench.prefill(count))?;
        let decode = sample(slice / 2, 2, ANSWER_TOKENS.min(context), |count| bench.decode(count))?;
        Ok(Speed { prefill, decode })
    }
}

/// The median of a few rates, each over as many tokens as a first try shows to fit in `time`.
fn sample(time: Duration, fewest: usize, most: usize, mut rate: impl FnMut(usize) -> Result<f64>) -> Result<f64> {
    const RUNS: usize = 3;
    let (start, fewest) = (Instant::now(), fewest.min(most));
    let first = rate(fewest)?;
    let count = ((first * time.as_secs_f64()) as usize / RUNS).clamp(fewest, most);
    let mut rates = Vec::new();
    while rates.len() < RUNS && start.elapsed() < time {
        rates.push(rate(count)?);
    }
    Ok(if rates.is_empty() { first } else { Spread::of(rates).median })
}

fn fastest(plans: Vec<(GpuPlan, Speed)>) -> Option<(GpuPlan, Speed)> {
    plans.into_iter().min_by(|a, b| a.1.seconds().total_cmp(&b.1.seconds()))
}

fn available() -> u64 {
    system::available_memory().unwrap_or(u64::MAX)
}
