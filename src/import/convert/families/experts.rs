//! The keys and tensors of a mixture of experts.

use anyhow::{Result, ensure};

use super::{Config, Description, Input, Pick, Wanted, tensor, weight};

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    pub width: usize,
    pub hidden: usize,
}

impl Experts {
    /// Also sets the keys. `hidden` is the key of an expert's width.
    pub fn read(config: &Config, hidden: &str, model: &mut Description) -> Result<Experts> {
        let config = config.clone().aliased("num_experts", "num_local_experts");
        let config = config.aliased("num_experts_per_tok", "top_k_experts");
        let count = config.size("num_experts", None)?;
        let used = config.size("num_experts_per_tok", None)?;
        let hidden = config.size(hidden, None)?;
        ensure!(used <= count, "config.json: a token cannot use {used} of {count} experts");
        config.only("norm_topk_prob", &[true.into()])?;
        model.set_sizes(&[
            ("expert_count", count),
            ("expert_used_count", used),
            ("expert_feed_forward_length", hidden),
        ]);
        Ok(Experts { count, width: config.size("hidden_size", None)?, hidden })
    }

    pub fn router(&self, source: &str) -> Wanted {
        weight("ffn_gate_inp", source, &[self.width, self.count])
    }

    /// The experts under `block`, in the layer whose sources start with `layer`. They are stored stacked, or else one
    /// by one with these names for gate, up and down.
    pub fn matrices(&self, input: &Input, layer: &str, block: &str, alone: [&str; 3]) -> [Wanted; 3] {
        if input.has(&format!("{layer}{block}.gate_up_proj")) {
            return self.stacked(&format!("{block}.gate_up_proj"), &format!("{block}.down_proj"));
        }
        let [gate, up, down] = alone.map(|name| format!("{block}.*.{name}.weight"));
        self.named(&gate, &up, &down)
    }

    /// Each expert's gate and up are one matrix.
    pub fn stacked(&self, gate_up: &str, down: &str) -> [Wanted; 3] {
        halves(self.named(gate_up, gate_up, down))
    }

    pub fn named(&self, gate: &str, up: &str, down: &str) -> [Wanted; 3] {
        let &Experts { count, width, hidden } = self;
        [
            tensor("ffn_gate_exps.weight", gate, &[width, hidden, count]),
            tensor("ffn_up_exps.weight", up, &[width, hidden, count]),
            tensor("ffn_down_exps.weight", down, &[hidden, width, count]),
        ]
    }
}

/// Takes gate from the first half of its source's rows, and up from the second.
pub fn halves([gate, up, down]: [Wanted; 3]) -> [Wanted; 3] {
    let rows = gate.dims[1];
    [gate.rows(Pick::new(2 * rows, |row| row)), up.rows(Pick::new(2 * rows, move |row| rows + row)), down]
}
