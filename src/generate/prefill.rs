//! Evaluates a prompt, starting from whatever the engine has of it.

use anyhow::Result;

use super::{Cancel, Event};
use crate::engine::{Engine, Phase, Want};

/// Prompts that share a long start tend to part within this many tokens of their end.
const USUAL_TAIL: usize = 128;

fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

pub struct Prefill<'a> {
    ids: &'a [u32],
    /// Tokens that need no evaluating.
    pub reused: usize,
    /// Where to take checkpoints, in order.
    marks: Vec<usize>,
}

impl<'a> Prefill<'a> {
    /// Takes the engine back to where `ids` parts from what it holds. `next` is the prompt expected
    /// after this one, if that is known; `to_save` says that the state will go into a prompt cache.
    pub fn new(engine: &mut Engine, ids: &'a [u32], next: Option<&[u32]>, to_save: bool) -> Result<Prefill<'a>> {
        // The last token is always evaluated, for its logits.
        let last = ids.len() - 1;
        let shared = shared_prefix(engine.tokens(), &ids[..last]);
        let reused = engine.rewind(shared)?;
        // Where the next prompt will part from this one: failing better knowledge, where this one did.
        let parting = match next.and_then(<[u32]>::split_last) {
            Some((_, next)) => shared_prefix(&ids[..last], next),
            None if to_save && engine.is_recurrent() && shared < last / 2 => {
                last.saturating_sub(USUAL_TAIL).max(shared)
            }
            None => shared,
        };
        let marks = [engine.is_volatile().then_some(parting), to_save.then_some(last)];
        Ok(Prefill { ids, reused, marks: marks.into_iter().flatten().collect() })
    }

    /// Ends with what `want` asks for the last token, unless it is cancelled: then it returns false.
    pub fn run(&self, engine: &mut Engine, want: Want, cancel: &Cancel, emit: &mut dyn FnMut(Event)) -> Result<bool> {
        let (mut done, total) = (self.reused, self.ids.len());
        while done < total && !cancel.is_cancelled() {
            emit(Event::Prefill { done: done - self.reused, total: total - self.reused });
            if self.marks.contains(&done) {
                engine.checkpoint()?;
            }
            let mark = self.marks.iter().copied().find(|&mark| mark > done);
            let end = mark.unwrap_or(total).min(done + engine.layout().batch);
            engine.forward(Phase::Prompt, &self.ids[done..end], if end == total { want } else { Want::Nothing })?;
            done = end;
        }
        emit(Event::Prefilled);
        Ok(done == total)
    }
}
