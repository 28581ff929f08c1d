//! The two kinds of network that guess: a model of its own, and the target's companion.

use anyhow::Result;

use super::model::DraftModel;
use crate::engine::{Settings, Weights};

pub struct Network {
    /// `None` for the companion, which the target's engine runs.
    pub(super) model: Option<DraftModel>,
    /// What a guess reads, as a share of what the target's pass does.
    pub(super) share: f32,
    /// The same for its layers, the head counting as one.
    pub(super) share_of_layers: f32,
}

impl Network {
    /// What `settings` ask for, if there is any. A companion becomes part of `target`.
    pub fn load(target: &mut Weights, settings: &Settings) -> Result<Option<Network>> {
        if settings.no_speculation {
            return Ok(None);
        }
        target.add_companion(settings)?;
        let (model, bytes, layers) = match (&target.model.companion, &settings.draft_model) {
            (Some(companion), _) => (None, companion.read_per_guess(), companion.model.layers.len()),
            (None, Some(path)) => {
                let model = DraftModel::load(path, target, settings)?;
                let bytes = model.read_per_guess;
                let layers = model.layers();
                (Some(model), bytes, layers)
            }
            (None, None) => return Ok(None),
        };
        let share = bytes as f32 / target.read_per_pass() as f32;
        Ok(Some(Network {
            model,
            share,
            share_of_layers: (layers + 1) as f32 / (target.model.layers.len() + 1) as f32,
        }))
    }

    /// Bytes that it can come to need beside the target's engine.
    pub fn memory(&self) -> u64 {
        self.model.as_ref().map_or(0, |model| model.memory)
    }

    #[cfg(test)]
    pub fn cheap(self) -> Network {
        Network { share: 0.01, share_of_layers: 0.01, ..self }
    }

    pub fn release(&mut self) {
        if let Some(model) = &mut self.model {
            model.release();
        }
    }
}
