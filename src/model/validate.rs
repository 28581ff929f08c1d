//! Checks every relation between a model's sizes. The back ends' kernels rely on them all.

use anyhow::{Context, Result, bail, ensure};

use super::{
    Activation, Attention, Companion, DeltaNet, Experts, FeedForward, Ffn, Gating, KeyValueSource, Layer, Linear,
    Matrix, Mixer, Model, Norm, Rope, ShortConv, Tweaks,
};

/// The most rows or columns of a matrix, and the longest window or context.
pub const MAX_SIZE: usize = 1 << 24;
pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEAD_SIZE: usize = 1024;
pub const MAX_EXPERTS: usize = 1024;
/// The most experts that one token takes.
pub const MAX_CHOSEN: usize = 64;
const MAX_TAPS: usize = 64;

impl Model {
    pub fn validate(&self) -> Result<()> {
        self.check(None)
    }

    /// A companion's layers share the caches of its `target`.
    fn check(&self, target: Option<&Model>) -> Result<()> {
        within("the number of layers", self.layers.len(), MAX_LAYERS)?;
        within("the context length", self.trained_context, MAX_SIZE)?;
        self.check_embedding().context("the embedding")?;
        self.ropes.iter().try_for_each(check_rope).context("RoPE")?;
        for (index, layer) in self.layers.iter().enumerate() {
            self.check_layer(target.map_or(&self.layers[..index], |target| &target.layers), layer)
                .with_context(|| format!("layer {index}"))?;
        }
        self.check_head().context("the output head")
    }

    fn check_embedding(&self) -> Result<()> {
        let embedding = &self.embedding;
        matrix("the token table", &embedding.tokens, self.vocab(), self.width)?;
        positive("the scale", embedding.scale)?;
        embedding.bias.iter().try_for_each(|bias| vector("the bias", bias, self.width))?;
        if let Some(positions) = &embedding.positions {
            matrix("the position table", positions, self.trained_context, self.width)?;
        }
        let has_room = embedding.deepstack <= self.layers.len() && embedding.per_layer.is_none();
        ensure!(embedding.deepstack == 0 || has_room, "{} layers cannot take an image's rows", embedding.deepstack);
        if let Some(input) = &embedding.per_layer {
            within("the per-layer size", input.size, MAX_SIZE)?;
            matrix("the per-layer table", &input.tokens, self.vocab(), self.per_layer_width())?;
            linear("the per-layer projection", &input.projection, self.per_layer_width(), self.width)?;
            norms([&input.norm], input.size)?;
        }
        Ok(())
    }

    fn check_head(&self) -> Result<()> {
        norms([&self.final_norm], self.width)?;
        let Some(head) = &self.head else { return Ok(()) };
        linear("the projection", &head.output, self.vocab(), self.width)?;
        positive("the logit scale", head.scale)?;
        head.soft_cap.map_or(Ok(()), |cap| positive("the logit cap", cap))
    }

    fn check_layer(&self, earlier: &[Layer], layer: &Layer) -> Result<()> {
        let width = self.width;
        norms([&layer.mixer_norm, &layer.ffn_norm], width)?;
        norms(layer.mixer_post_norm.iter().chain(&layer.ffn_post_norm), width)?;
        let norms_results =
            layer.mixer_post_norm.is_some() || layer.ffn_post_norm.is_some() || layer.per_layer.is_some();
        let any_replace = self.layers.iter().any(|layer| layer.norms_replace);
        ensure!(!(norms_results && any_replace), "norms of the sums and of the blocks' results do not go together");
        positive("the residual scale", layer.residual_scale)?;
        ensure!(layer.output_scale.is_finite(), "the output scale is not finite");
        match &layer.mixer {
            Mixer::Attention(attention) => self.check_attention(earlier, attention)?,
            Mixer::ShortConv(conv) => check_short_conv(conv, width)?,
            Mixer::DeltaNet(net) => check_delta_net(net, width)?,
        }
        match &layer.ffn {
            Ffn::Dense(block) => check_feed_forward(block, width)?,
            Ffn::Experts(_) if layer.norms_replace => bail!("norms that replace the residual do not go with experts"),
            Ffn::Experts(experts) => check_experts(experts, width)?,
        }
        match (&layer.per_layer, &self.embedding.per_layer) {
            (None, None) => Ok(()),
            (Some(block), Some(input)) => {
                linear("the per-layer gate", &block.gate, input.size, width)?;
                linear("the per-layer projection", &block.projection, width, input.size)?;
                norms([&block.norm], width)
            }
            _ => bail!("per-layer embeddings and their blocks must come together"),
        }
    }

    fn check_attention(&self, earlier: &[Layer], attention: &Attention) -> Result<()> {
        let &Attention { heads, kv_heads, head_size, window, .. } = attention;
        check_heads(heads, kv_heads, head_size)?;
        let query_rows = heads * head_size * if attention.gated { 2 } else { 1 };
        linear("the query projection", &attention.query, query_rows, self.width)?;
        linear("the output projection", &attention.output, self.width, heads * head_size)?;
        norms(&attention.query_norm, head_size)?;
        positive("the attention scale", attention.scale)?;
        check_tweaks(&attention.tweaks, heads)?;
        within("the window", window.unwrap_or(1), MAX_SIZE)?;
        if let Some(rope) = attention.rope {
            let pairs = self.ropes.get(rope).context("its rotation is missing")?.frequencies.len();
            ensure!(2 * pairs <= head_size, "{pairs} rotated pairs do not fit in a head of {head_size}");
        }
        match &attention.source {
            KeyValueSource::Own(own) => {
                linear("the key projection", &own.key, kv_heads * head_size, self.width)?;
                linear("the value projection", &own.value, kv_heads * head_size, self.width)?;
                norms(own.key_norm.iter().chain(&own.value_norm), head_size)
            }
            &KeyValueSource::Shared(layer) => {
                let Some(Mixer::Attention(owner @ Attention { source: KeyValueSource::Own(_), .. })) =
                    earlier.get(layer).map(|layer| &layer.mixer)
                else {
                    bail!("it shares the cache of layer {layer}, which is not an earlier layer with a cache");
                };
                let alike = (owner.kv_heads, owner.head_size, owner.window) == (kv_heads, head_size, window);
                ensure!(alike, "it shares the cache of layer {layer}, which has other heads or another window");
                Ok(())
            }
        }
    }
}

impl Companion {
    pub fn validate(&self, target: &Model) -> Result<()> {
        let Model { width, ref layers, .. } = self.model;
        self.model.check(Some(target))?;
        let borrows = |layer: &Layer| layer.mixer.shared_cache().is_some();
        let is_alike = |layer: &Layer| matches!(layer.mixer, Mixer::Attention(_)) && borrows(layer) != self.has_cache();
        ensure!(layers.iter().all(is_alike), "its layers must all have a cache, or all share one");
        ensure!(self.model.vocab() == target.vocab(), "its vocabulary has another size");
        matrix("its token table", &self.tokens, target.vocab(), target.width)?;
        norms(self.token_norm.iter().chain(&self.hidden_norm), target.width)?;
        // Its hidden state takes the place of its input.
        within("its width", width, 2 * target.width)?;
        linear("its input", &self.input, width, 2 * target.width)?;
        match &self.output {
            Some(output) => linear("its output", output, target.width, width)?,
            None => ensure!(width == target.width, "it has another width, and no projection back"),
        }
        let Some(clusters) = &self.clusters else { return Ok(()) };
        let count = clusters.centroids.weight.rows();
        linear("the centroids", &clusters.centroids, count, width)?;
        linear("its head", &clusters.head, target.vocab(), width)?;
        within("the number of chosen centroids", clusters.chosen, count)?;
        ensure!(clusters.tokens.len().is_multiple_of(count), "its tokens do not divide evenly among {count} centroids");
        ensure!(clusters.tokens.iter().all(|&id| (id as usize) < target.vocab()), "a centroid has an unknown token");
        Ok(())
    }
}

fn check_rope(rope: &Rope) -> Result<()> {
    let pairs = rope.frequencies.len();
    within("the number of pairs", pairs, MAX_HEAD_SIZE / 2)?;
    let long = rope.frequencies_for(usize::MAX);
    ensure!(long.len() == pairs, "there are {} long frequencies for {pairs} pairs", long.len());
    // An angle must be finite as an f32 at any position.
    let finite = |frequency: &f64| ((frequency * MAX_SIZE as f64) as f32).is_finite();
    ensure!(rope.frequencies.iter().chain(long).all(finite), "its base and factors give angles that are not finite");
    positive("the attention factor", rope.magnitude)
}

fn check_feed_forward(ffn: &FeedForward, width: usize) -> Result<()> {
    let size = ffn.up.weight.rows();
    ffn.gate.iter().chain([&ffn.up]).try_for_each(|up| linear("a feed-forward input", up, size, width))?;
    linear("the feed-forward output", &ffn.down, width, size)
}

fn check_experts(experts: &Experts, width: usize) -> Result<()> {
    let Experts { router, each, .. } = experts;
    within("the number of experts", each.len(), MAX_EXPERTS)?;
    within("the number of chosen experts", router.chosen, each.len().min(MAX_CHOSEN))?;
    linear("the router", &router.projection, each.len(), width)?;
    router.bias.iter().try_for_each(|bias| vector("the router's bias", bias, each.len()))?;
    norms([&router.norm, &experts.norm, &experts.post_norm].into_iter().flatten(), width)?;
    ensure!(experts.gating != Gating::Plain(Activation::GeluExact), "experts do not take the exact GELU");
    let size = each[0].up.weight.rows();
    let form = |linear: &Linear| (linear.weight.kind(), linear.bias.is_some());
    for expert in each {
        [&expert.gate, &expert.up].into_iter().try_for_each(|up| linear("an expert's input", up, size, width))?;
        linear("an expert's output", &expert.down, width, size)?;
        ensure!(expert.scale.is_finite(), "an expert's scale is not finite");
        ensure!(expert.linears().map(form) == each[0].linears().map(form), "the experts differ in type or bias");
    }
    let Some(shared) = &experts.shared else { return Ok(()) };
    shared.gate.iter().try_for_each(|gate| linear("the shared expert's gate", gate, 1, width))?;
    norms(&shared.post_norm, width)?;
    check_feed_forward(&shared.block, width)
}

fn check_tweaks(tweaks: &Tweaks, heads: usize) -> Result<()> {
    if let Some(temperature) = tweaks.temperature {
        positive("the temperature's scale", temperature.scale)?;
        within("the temperature's period", temperature.period, MAX_SIZE)?;
    }
    tweaks.soft_cap.map_or(Ok(()), |cap| positive("the cap on attention scores", cap))?;
    tweaks.sinks.iter().try_for_each(|sinks| vector("the list of sinks", sinks, heads))
}

fn check_short_conv(conv: &ShortConv, width: usize) -> Result<()> {
    linear("the convolution's input", &conv.input, 3 * width, width)?;
    check_kernel(&conv.kernel, conv.taps, width)?;
    linear("the convolution's output", &conv.output, width, width)
}

fn check_delta_net(net: &DeltaNet, width: usize) -> Result<()> {
    check_heads(net.value_heads, net.key_heads, net.head_size)?;
    let values = net.value_heads * net.head_size;
    let channels = 2 * net.key_heads * net.head_size + values;
    linear("the delta net's input", &net.qkv, channels, width)?;
    linear("the delta net's gate", &net.gate, values, width)?;
    linear("alpha", &net.alpha, net.value_heads, width)?;
    linear("beta", &net.beta, net.value_heads, width)?;
    vector("alpha's bias", &net.alpha_bias, net.value_heads)?;
    vector("the decay", &net.decay, net.value_heads)?;
    check_kernel(&net.kernel, net.taps, channels)?;
    norms([&net.norm], net.head_size)?;
    linear("the delta net's output", &net.output, width, values)
}

fn check_heads(heads: usize, key_heads: usize, head_size: usize) -> Result<()> {
    within("the number of heads", heads, MAX_SIZE)?;
    within("the head length", head_size, MAX_HEAD_SIZE)?;
    ensure!(heads.is_multiple_of(key_heads), "{heads} heads do not divide evenly among {key_heads} key heads");
    Ok(())
}

fn check_kernel(kernel: &[f32], taps: usize, channels: usize) -> Result<()> {
    within("the convolution's length", taps, MAX_TAPS)?;
    vector("the convolution's kernel", kernel, taps * channels)
}

fn within(what: &str, value: usize, limit: usize) -> Result<()> {
    ensure!((1..=limit).contains(&value), "{what} is {value}, outside the limits of 1 to {limit}");
    Ok(())
}

fn positive(what: &str, value: f32) -> Result<()> {
    ensure!(value.is_normal() && value > 0.0, "{what} is {value:?}, and must be finite and above 0");
    Ok(())
}

fn vector(what: &str, values: &[f32], len: usize) -> Result<()> {
    ensure!(values.len() == len, "{what} has {} values, not {len}", values.len());
    ensure!(values.iter().all(|value| value.is_finite()), "{what} has values that are not finite");
    Ok(())
}

fn matrix(what: &str, matrix: &Matrix, rows: usize, columns: usize) -> Result<()> {
    let shape = (matrix.rows(), matrix.columns());
    ensure!(shape == (rows, columns), "{what} is {} by {}, not {rows} by {columns}", shape.0, shape.1);
    ensure!(rows.max(columns) <= MAX_SIZE, "{what} is {rows} by {columns}, over the limit of {MAX_SIZE}");
    Ok(())
}

fn linear(what: &str, linear: &Linear, rows: usize, columns: usize) -> Result<()> {
    matrix(what, &linear.weight, rows, columns)?;
    linear.bias.iter().try_for_each(|bias| vector("a bias", bias, rows))
}

fn norms<'a>(norms: impl IntoIterator<Item = &'a Norm>, size: usize) -> Result<()> {
    for norm in norms {
        norm.bias.iter().chain([&norm.weight]).try_for_each(|values| vector("a norm", values, size))?;
        ensure!(norm.epsilon.is_finite() && norm.epsilon >= 0.0, "a norm's epsilon is negative or not finite");
    }
    Ok(())
}
