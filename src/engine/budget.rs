//! Counts the memory that cannot be evicted.
//!
//! A model loads only if its scratch, one full sequence and one checkpoint fit. Further sequences and checkpoints
//! take what is left beside the weights, as they fill.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::companion::Desk;
use super::pass::Tables;
use super::{DecodeOn, Engine, Layout, Weights};
use crate::backend::{StateShape, cpu, opencl};
use crate::model::{Companion, Expert, Experts, Layer, Model};
use crate::{ErrorKind, Setting};

/// The default context is not lowered past this.
const SMALLEST_CONTEXT: usize = 256;

impl Layout {
    /// Holds the layout against `available` bytes, and sets its room for sequences.
    pub(super) fn fit(&mut self, weights: &Weights, may_shrink: bool, available: u64) -> Result<()> {
        let model = &weights.model;
        let asked = self.context;
        while may_shrink && self.context > SMALLEST_CONTEXT && self.memory(model) > available {
            self.context = (self.context / 2).max(SMALLEST_CONTEXT);
            self.batch = self.batch.min(self.context * self.sequences);
        }
        let context = self.context;
        let needed = self.memory(model);
        let free = mib(available);
        ensure!(needed <= available, {
            let fault =
                format!("a context of {context} needs {} MiB of memory, and {free} MiB are available", mib(needed));
            let error = ErrorKind::OutOfMemory.error(fault).see(&[Setting::Context, Setting::Batch]);
            // Each of these holds a copy of the weights.
            let has_experts = model.layers[self.cpu_expert_layers..].iter().any(|layer| layer.experts().is_some());
            error
                .see(self.gpu.as_ref().map(|_| Setting::GpuLayers).as_slice())
                .see(self.gpu.as_ref().filter(|_| has_experts).map(|_| Setting::CpuExperts).as_slice())
                .see(self.qnn.as_ref().map(|_| Setting::Qnn).as_slice())
        });
        if context < asked {
            self.notes.push(format!("lowered the context from {asked} to {context} to fit in {free} MiB of memory"));
        }
        // Mapped weights count as available, but a pass needs them all, and a few passes all the experts.
        let [resident, experts] = self.resident_weights(weights);
        let spare = (available - needed).saturating_sub(resident + experts);
        self.pages_experts = experts > 0 && needed + resident + experts > available;
        if self.pages_experts {
            let size = mib(resident + experts);
            self.notes.push(format!(
                "{size} MiB of weights do not fit in {free} MiB of memory, so experts are read as they are chosen"
            ));
        }
        let on_cpu = self.gpu.as_ref().is_none_or(|gpu| gpu.decode_on == DecodeOn::Cpu);
        let copy = coarse_heads(model).filter(|&bytes| self.prunes_head && on_cpu && bytes <= spare);
        self.prunes_head = copy.is_some();
        self.room = self.one_sequence(model) + spare - copy.unwrap_or(0);
        Ok(())
    }

    /// The least that a run needs. A GPU's share counts where its memory is the host's.
    pub(super) fn memory(&self, model: &Model) -> u64 {
        let mut total =
            Tables::bytes(model, self) as u64 + cpu::memory_needed(model, &self.cpu_span(model), self.threads);
        total += Desk::bytes(model, self) as u64;
        total += self.qnn.as_ref().map_or(0, |qnn| qnn.memory_needed(&self.qnn_matrices(model), self.batch));
        if let Some(gpu) = &self.gpu {
            let [left_to_cpu, taken] = self.expert_spans(model, gpu);
            total += cpu::CpuExperts::memory_needed(model, &left_to_cpu, self.threads);
            if gpu.device.shares_host_memory() {
                total += opencl::memory_needed(model, &self.gpu_span(model, gpu));
                total += opencl::memory_of_experts(model, &taken);
            }
            if gpu.decode_on == DecodeOn::Cpu {
                total += cpu::memory_needed(model, &self.whole_span(model), self.threads);
            }
        }
        total + self.one_sequence(model)
    }

    /// A full slot, and a checkpoint of it.
    fn one_sequence(&self, model: &Model) -> u64 {
        let shapes = self.shapes(model);
        self.slot_bytes(&shapes, self.context) + self.checkpoint_bytes(&shapes)
    }

    /// The most that one takes.
    fn checkpoint_bytes(&self, shapes: &[StateShape]) -> u64 {
        let volatile = shapes.iter().filter(|shape| shape.is_volatile());
        volatile.map(|shape| shape.bytes(shape.ring().map_or(0, |window| window + self.batch)) as u64).sum()
    }

    /// The mapped weights that every token reads, and the mapped experts. A GPU's have been released, and tables are
    /// read by row.
    fn resident_weights(&self, weights: &Weights) -> [u64; 2] {
        let model = &weights.model;
        if !weights.gguf.is_mapped() {
            return [0, 0];
        }
        let bytes = match &self.gpu {
            Some(gpu) if gpu.decode_on == DecodeOn::Gpu => {
                self.cpu_matrices(model).map(|matrix| matrix.data().len()).sum()
            }
            _ => model.read_by_every_token(),
        };
        let companion = weights.model.companion.as_deref().filter(|_| match &self.gpu {
            Some(gpu) if gpu.decode_on == DecodeOn::Gpu => !self.gpu_span(&weights.model, gpu).companion,
            _ => true,
        });
        let companion = companion.map_or(0, Companion::bytes);
        [bytes + companion, self.cpu_experts(model).map(Experts::bytes).sum()].map(|bytes| bytes as u64)
    }

    /// Brings the CPU's experts into memory, if they fit there.
    pub(super) fn read_experts(&self, model: &Model) {
        let experts = self.cpu_experts(model).filter(|_| !self.pages_experts).flat_map(|layer| &layer.each);
        experts.flat_map(Expert::linears).for_each(|linear| linear.weight.data().touch());
    }

    /// The routed experts that the CPU multiplies.
    fn cpu_experts<'a>(&self, model: &'a Model) -> impl Iterator<Item = &'a Experts> + use<'a> {
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.decode_on == DecodeOn::Gpu);
        let layers = gpu.map_or(model.layers.len(), |gpu| gpu.cut.max(self.cpu_expert_layers));
        // A companion's stay on the CPU where all the others do.
        let all_stay = gpu.is_none() || self.cpu_expert_layers == model.layers.len();
        let companions = model.companion.iter().filter(move |_| all_stay).flat_map(|own| own.model.experts());
        model.layers[..layers].iter().filter_map(Layer::experts).chain(companions)
    }

    /// What a slot takes in all the stages once it has held `tokens`.
    fn slot_bytes(&self, shapes: &[StateShape], tokens: usize) -> u64 {
        let copies = |layer: usize| match &self.gpu {
            Some(gpu) => {
                u64::from(layer < gpu.cut || gpu.device.shares_host_memory())
                    + u64::from(gpu.decode_on == DecodeOn::Cpu)
            }
            None => 1,
        };
        shapes.iter().enumerate().map(|(layer, shape)| copies(layer) * shape.held(tokens) as u64).sum()
    }
}

impl Engine {
    /// What a run with one full sequence takes.
    pub(crate) fn least_memory(&self) -> u64 {
        let copy = coarse_heads(&self.model).filter(|_| self.layout.prunes_head);
        self.layout.memory(&self.model) + copy.unwrap_or(0)
    }

    /// What the slots and their checkpoints take.
    pub(crate) fn held_memory(&self) -> u64 {
        let checkpoints = self.sequences.iter().flat_map(|sequence| &sequence.checkpoints);
        let shares = checkpoints.map(|checkpoint| (checkpoint.bytes() / Arc::strong_count(checkpoint)) as u64);
        let slots = self.sequences.iter().map(|sequence| self.layout.slot_bytes(&self.shapes, sequence.longest));
        slots.chain(shares).sum()
    }

    /// The most that a checkpoint takes.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        self.layout.checkpoint_bytes(&self.shapes)
    }

    /// What they may still take.
    pub(crate) fn spare_memory(&self) -> u64 {
        self.layout.room.saturating_sub(self.held_memory() + self.guest_memory)
    }

    /// Counts memory against the slots' room, in place of the last such amount.
    pub(crate) fn set_guest_memory(&mut self, bytes: u64) {
        self.guest_memory = bytes;
    }

    /// What `slot` will take on the way to holding `tokens`.
    pub(crate) fn growth(&self, slot: usize, tokens: usize) -> u64 {
        let bytes = |tokens| self.layout.slot_bytes(&self.shapes, tokens);
        bytes(tokens).saturating_sub(bytes(self.sequences[slot].longest))
    }

    /// Whether slots of these lengths fit together, with nothing beside them.
    pub(crate) fn has_room_for(&self, lengths: impl Iterator<Item = usize>) -> bool {
        lengths.map(|tokens| self.layout.slot_bytes(&self.shapes, tokens)).sum::<u64>() <= self.layout.room
    }

    /// The length that a slot's memory goes by.
    pub(crate) fn longest(&self, slot: usize) -> usize {
        self.sequences[slot].longest
    }

    /// Gives up the first checkpoint of the slot that has the most, and says whether there was one.
    pub(crate) fn drop_checkpoint(&mut self) -> bool {
        let lists = self.sequences.iter_mut().map(|sequence| &mut sequence.checkpoints);
        let costly = lists.filter(|list| list.first().is_some_and(|first| first.bytes() > 0));
        costly.max_by_key(|list| list.len()).map(|list| list.remove(0)).is_some()
    }

    /// Leaves the slots no more than one full sequence is promised.
    #[cfg(test)]
    pub(crate) fn make_memory_short(&mut self) -> u64 {
        self.layout.room = self.layout.one_sequence(&self.model);
        self.layout.room
    }
}

/// The bytes of the coarse copies that would pay: the head's, and a companion's.
fn coarse_heads(model: &Model) -> Option<u64> {
    let models = model.companion.iter().filter_map(|companion| companion.with_own_head()).chain([model]);
    models.filter_map(cpu::coarse_head_bytes).map(|bytes| bytes as u64).reduce(|all, one| all + one)
}

pub(super) fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::engine::tests::weights;

    #[test]
    fn only_the_default_context_shrinks_to_fit() {
        let weights = weights("phi3-short");
        let layout = |context| Layout::on_cpu(&weights.model, &Settings { context, ..Settings::default() }).unwrap();
        let room = layout(Some(1024)).memory(&weights.model);

        let mut default = layout(None);
        default.fit(&weights, true, room).unwrap();
        assert_eq!(default.context, 1024);
        assert!(default.notes[0].starts_with("lowered the context from 4096 to 1024"));

        let refusal = crate::Error::from(layout(Some(2048)).fit(&weights, false, room).unwrap_err());
        assert!(refusal.to_string().starts_with("a context of 2048 needs "), "{refusal}");
        assert_eq!(
            (refusal.kind(), refusal.settings()),
            (ErrorKind::OutOfMemory, &[Setting::Context, Setting::Batch][..])
        );
        assert!(layout(None).fit(&weights, true, 0).unwrap_err().to_string().starts_with("a context of 256 needs"));
    }

    #[test]
    fn experts_beyond_the_memory_are_not_refused_and_leave_nothing_to_spare() {
        let weights = weights("../variant/lfm2moe");
        let mut roomy = Layout::on_cpu(&weights.model, &Settings::default()).unwrap();
        let mut short = roomy.clone();
        let needed = roomy.memory(&weights.model);
        roomy.fit(&weights, true, needed + 2 * weights.size()).unwrap();
        short.fit(&weights, true, needed + weights.read_per_pass() as u64).unwrap();
        assert_eq!([roomy.pages_experts, short.pages_experts], [false, true]);
        assert!(roomy.notes.is_empty() && short.notes[0].ends_with("experts are read as they are chosen"));
        assert_eq!((short.context, short.room), (roomy.context, short.one_sequence(&weights.model)));
    }

    #[test]
    fn the_cpu_keeps_the_experts_that_opencl_does_not_take() {
        let mut weights = weights("../draft/qwen35moe");
        weights.add_companion(&Settings::default()).unwrap();
        let model = &weights.model;
        let layers = model.layers.len();
        let device = opencl::Device::open(&opencl::Options::default()).unwrap();
        // The MTP block has experts too.
        for (on_gpu, cpu_expert_layers, decode_on, kept) in [
            (layers + 1, 0, DecodeOn::Gpu, 0),
            (layers, 0, DecodeOn::Gpu, 1),
            (layers + 1, 1, DecodeOn::Gpu, 1),
            (layers + 1, layers, DecodeOn::Gpu, layers + 1),
            (layers + 1, 0, DecodeOn::Cpu, layers + 1),
        ] {
            let mut layout = Layout::on_cpu(model, &Settings { cpu_expert_layers, ..Settings::default() }).unwrap();
            assert_eq!(layout.cpu_experts(model).count(), layers + 1);
            layout.offload(model, device.clone(), on_gpu, decode_on);
            assert_eq!(layout.cpu_experts(model).count(), kept, "-ngl {on_gpu} -ncmoe {cpu_expert_layers}");
        }
    }

    #[test]
    fn each_thread_has_its_scratch_counted() {
        let model = weights("llama").model;
        let [one, nine] = [1, 9].map(|threads| {
            Layout::on_cpu(&model, &Settings { threads: Some(threads), ..Settings::default() }).unwrap().memory(&model)
        });
        assert!(nine - one > 8 * (100 << 10), "{one} {nine}");
    }

    #[test]
    fn checkpoints_keep_within_the_budget_and_one_always_fits() {
        for family in ["gemma3", "qwen35"] {
            let settings = Settings { context: Some(64), batch: Some(4), gpu_layers: Some(0), ..Settings::default() };
            let mut engine = Engine::new(&weights(family), &settings, &mut |_| {}).unwrap();
            let room = engine.make_memory_short();
            let inputs = (0..64).collect::<Vec<_>>().into();
            for end in [30, 40, 50] {
                engine.fill(0, &inputs, end).unwrap();
                engine.checkpoint(0).unwrap();
                assert!(engine.held_memory() <= room, "{family}");
            }
            engine.fill(0, &inputs, 64).unwrap();
            assert_eq!([50, 45].map(|target| engine.reach(0, target)), [50, 0], "{family}");
        }
    }
}
