//! What went wrong, in a form that a program can act on.
//!
//! Inside the crate errors are `anyhow`'s. The place that knows what kind a failure is of puts an [`Error`] in the
//! chain, and the conversion at the crate's edge finds it there.

use std::fmt;

/// A failure. It displays as one line that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    settings: Vec<Setting>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The file is no model, is damaged, or needs what pudu lacks.
    InvalidModel,
    /// The model's file changed while it was in use. Load it again.
    ModelChanged,
    /// The settings contradict each other or the model.
    InvalidSettings,
    /// The request is faulty: its messages, its sampling or its constraint.
    InvalidRequest,
    /// The prompt does not fit in the context.
    PromptTooLong,
    /// The chat template is missing or faulty, or it refused the messages.
    Template,
    /// A constrained answer could not be made valid.
    Constraint,
    /// There is not enough memory.
    OutOfMemory,
    /// A GPU or an NPU is missing, or failed.
    Device,
    /// The caller ended the work.
    Cancelled,
    /// Anything else.
    Other,
}

/// A choice of the caller's that bears on an error. Each front end has its own name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// [`crate::Settings::context`]
    Context,
    /// [`crate::Settings::batch`]
    Batch,
    /// [`crate::Settings::sequences`]
    Sequences,
    /// [`crate::Settings::gpu_layers`]
    GpuLayers,
    /// [`crate::Settings::cpu_expert_layers`]
    CpuExperts,
    /// [`crate::Settings::decode_on`]
    DecodeOn,
    /// [`crate::Settings::qnn`]
    Qnn,
    /// [`crate::Settings::no_mmap`]
    NoMmap,
    /// [`crate::Settings::draft_model`]
    DraftModel,
    /// [`crate::Session::set_chat_template`]
    ChatTemplate,
    /// [`crate::Embedder`], in place of a session
    Embedder,
    /// [`crate::Settings::pooling`]
    Pooling,
    /// [`crate::Overflow::Truncate`]
    Truncate,
    /// [`crate::Settings::projector`]
    Projector,
    /// [`crate::Settings::image_max_tokens`]
    ImageMaxTokens,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn error(self, message: impl fmt::Display) -> Error {
        Error { kind: self, message: message.to_string(), settings: Vec::new() }
    }
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The settings that could avoid it.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    /// Names settings that could avoid it.
    pub fn see(mut self, settings: &[Setting]) -> Error {
        self.settings.extend_from_slice(settings);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<&anyhow::Error> for Error {
    fn from(error: &anyhow::Error) -> Error {
        let message = format!("{error:#}");
        if let Some(known) = error.downcast_ref::<Error>() {
            return Error { message, ..known.clone() };
        }
        match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            Some(std::io::ErrorKind::OutOfMemory) => ErrorKind::OutOfMemory.error(message),
            Some(_) => ErrorKind::Io.error(message),
            None => ErrorKind::Other.error(message),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Error {
        Error::from(&error)
    }
}

pub(crate) trait Classify<T> {
    /// Gives a failure this kind, unless its cause has one.
    fn kind(self, kind: ErrorKind) -> Result<T, Error>;
}

impl<T, E: Into<anyhow::Error>> Classify<T> for Result<T, E> {
    fn kind(self, kind: ErrorKind) -> Result<T, Error> {
        self.map_err(|cause| match Error::from(cause.into()) {
            unknown @ Error { kind: ErrorKind::Other, .. } => Error { kind, ..unknown },
            known => known,
        })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn a_kind_survives_any_context_and_the_first_one_counts() {
        let inner: Result<(), Error> = Err(ErrorKind::PromptTooLong.error("too long").see(&[Setting::Context]));
        let error = inner.context("line 3").context("file").kind(ErrorKind::InvalidRequest).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PromptTooLong);
        assert_eq!(error.settings(), [Setting::Context]);
        assert_eq!(error.to_string(), "file: line 3: too long");

        let missing = std::fs::read("/no/such/file").context("model").kind(ErrorKind::InvalidModel);
        assert_eq!(missing.unwrap_err().kind(), ErrorKind::Io);
        assert_eq!(
            None::<()>.context("bad").kind(ErrorKind::InvalidModel).unwrap_err().kind(),
            ErrorKind::InvalidModel
        );
    }
}
