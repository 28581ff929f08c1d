//! The functions of `pudu.h`, which cbindgen makes from this file and its comments. `cbindgen.toml` has the rules that
//! hold for all of them, and on which their safety rests.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use super::answer::Update;
use super::engine::{SharedEngine, descriptor};
use super::status::{Fault, Status, contain};
use crate::Source;
use crate::api::Endpoint;

/// A loaded model. 0 is none.
pub type Handle = u64;

/// Gets a share that rises to 1.
pub type OnProgress = Option<unsafe extern "C" fn(share: f32, user: *mut c_void)>;

/// Gets each of the server's chunks, and as `text` what that adds to the answer: whole characters, or "" for a thought
/// or a tool call. Both last until it returns. Returning false cancels the answer.
pub type OnChunk = Option<unsafe extern "C" fn(text: *const c_char, chunk: *const c_char, user: *mut c_void) -> bool>;

/// Such as "0.2.0". It is not to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn pudu_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Loads a GGUF file, or the first part of a split one. `settings` is a JSON object, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_load(
    path: *const c_char,
    settings: *const c_char,
    on_progress: OnProgress,
    user: *mut c_void,
    engine: *mut Handle,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe {
        let path = bytes(path).ok_or_else(|| Status::InvalidSettings.fault("the path is NULL"));
        load(path.map(|path| OsStr::from_bytes(path).into()), settings, on_progress, user, engine, error)
    }
}

/// Loads a stretch of an open file, such as an uncompressed asset. A negative `length` takes the rest of the file.
/// `fd` stays the caller's, keeps its position, and may be closed once this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_load_descriptor(
    fd: c_int,
    offset: i64,
    length: i64,
    settings: *const c_char,
    on_progress: OnProgress,
    user: *mut c_void,
    engine: *mut Handle,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe { load(descriptor(fd, offset, length), settings, on_progress, user, engine, error) }
}

/// Answers a request of /v1/chat/completions, and returns when the answer is over. `on_progress` hears how much of the
/// prompt has been read. `response` gets the object of a request that does not stream, with the token counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_chat(
    engine: Handle,
    request: *const c_char,
    on_chunk: OnChunk,
    on_progress: OnProgress,
    user: *mut c_void,
    response: *mut *mut c_char,
    error: *mut *mut c_char,
) -> Status {
    let callbacks = Callbacks { on_chunk, on_progress, user };
    // SAFETY: the caller keeps to the header's rules.
    unsafe { deliver_text(response, error, || answer(engine, Endpoint::Chat, request, callbacks)) }
}

/// As pudu_chat, for a request of /v1/completions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_complete(
    engine: Handle,
    request: *const c_char,
    on_chunk: OnChunk,
    on_progress: OnProgress,
    user: *mut c_void,
    response: *mut *mut c_char,
    error: *mut *mut c_char,
) -> Status {
    let callbacks = Callbacks { on_chunk, on_progress, user };
    // SAFETY: the caller keeps to the header's rules.
    unsafe { deliver_text(response, error, || answer(engine, Endpoint::Completion, request, callbacks)) }
}

/// Answers a request of /v1/embeddings, with an embedding model or one that was loaded with a "pooling".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_embed(
    engine: Handle,
    request: *const c_char,
    response: *mut *mut c_char,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe { deliver_text(response, error, || SharedEngine::get(engine)?.embed(request_bytes(request)?)) }
}

/// The tokens in the prompt of a request of any form, whether or not they fit. Of several, the longest counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_count_tokens(
    engine: Handle,
    request: *const c_char,
    count: *mut usize,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe { deliver(count, 0, error, || SharedEngine::get(engine)?.count_tokens(request_bytes(request)?)) }
}

/// Where the model runs, as a JSON object. Its "summary" is one line for people, and its "notes" say what loading did
/// otherwise than asked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_placement(
    engine: Handle,
    placement: *mut *mut c_char,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe { deliver_text(placement, error, || Ok(SharedEngine::get(engine)?.placement.to_string())) }
}

/// Cancels the answers that are running or waiting. Later ones are not affected. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn pudu_cancel(engine: Handle) {
    let _ = contain(|| SharedEngine::get(engine).map(|engine| engine.cancel()));
}

/// Gives back the caches, the threads that compute and the GPU's copy of the weights, once the pass under way is over.
/// It does not wait. The engine goes on later, at the cost of making them anew.
#[unsafe(no_mangle)]
pub extern "C" fn pudu_release(engine: Handle) {
    let _ = contain(|| SharedEngine::get(engine).map(|engine| engine.release()));
}

/// Cancels the answers, waits for the pass under way, and frees the model. Closing it again does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn pudu_close(engine: Handle) {
    let _ = contain(|| {
        SharedEngine::close(engine);
        Ok(())
    });
}

/// Frees a response, a placement or an error. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pudu_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: it came from `CString::into_raw`, and the caller has not changed its length.
        drop(unsafe { CString::from_raw(text) });
    }
}

struct Callbacks {
    on_chunk: OnChunk,
    on_progress: OnProgress,
    user: *mut c_void,
}

unsafe fn load(
    source: Result<Source, Fault>,
    settings: *const c_char,
    on_progress: OnProgress,
    user: *mut c_void,
    engine: *mut Handle,
    error: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller keeps to the header's rules.
    unsafe {
        deliver(engine, 0, error, || {
            if engine.is_null() {
                return Err(Status::InvalidSettings.fault("the place for the engine is NULL"));
            }
            SharedEngine::load(source?, bytes(settings).unwrap_or(b"{}"), |share| {
                if let Some(on_progress) = on_progress {
                    on_progress(share, user);
                }
            })
        })
    }
}

unsafe fn answer(engine: Handle, endpoint: Endpoint, request: *const c_char, to: Callbacks) -> Result<String, Fault> {
    // SAFETY: the caller keeps to the header's rules.
    let request = unsafe { request_bytes(request)? };
    let answer = SharedEngine::get(engine)?.start(endpoint, request, to.on_chunk.is_some())?;
    loop {
        match (answer.next()?, to.on_chunk, to.on_progress) {
            (Update::Response(response), ..) => return Ok(response.to_string()),
            // SAFETY: the function and its argument are the caller's own.
            (Update::Progress(share), _, Some(on_progress)) => unsafe { on_progress(share, to.user) },
            (Update::Chunk(chunk), Some(on_chunk), _) => {
                let choice = &chunk["choices"][0];
                let text =
                    c_string(choice["delta"]["content"].as_str().or(choice["text"].as_str()).unwrap_or_default());
                let chunk = c_string(&chunk.to_string());
                // SAFETY: as above, and both strings outlive the call.
                if !unsafe { on_chunk(text.as_ptr(), chunk.as_ptr(), to.user) } {
                    return Err(Fault::cancelled());
                }
            }
            _ => {}
        }
    }
}

/// Runs `work`, and sets both outputs whatever comes of it.
unsafe fn deliver<T>(
    output: *mut T,
    empty: T,
    error: *mut *mut c_char,
    work: impl FnOnce() -> Result<T, Fault>,
) -> Status {
    let (value, fault) = match contain(work) {
        Ok(value) => (value, None),
        Err(fault) => (empty, Some(fault)),
    };
    // SAFETY: each is null, or may be written to.
    unsafe {
        if !output.is_null() {
            output.write(value);
        }
        if !error.is_null() {
            error.write(fault.as_ref().map_or(null_mut(), |fault| c_string(&fault.message).into_raw()));
        }
    }
    fault.map_or(Status::Ok, |fault| fault.status)
}

unsafe fn deliver_text(
    output: *mut *mut c_char,
    error: *mut *mut c_char,
    work: impl FnOnce() -> Result<String, Fault>,
) -> Status {
    let hand_over = |text: String| if output.is_null() { null_mut() } else { c_string(&text).into_raw() };
    // SAFETY: each is null, or may be written to.
    unsafe { deliver(output, null_mut(), error, || work().map(hand_over)) }
}

unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: it ends in a NUL, and lasts for the call.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

unsafe fn request_bytes<'a>(request: *const c_char) -> Result<&'a [u8], Fault> {
    // SAFETY: as for `bytes`.
    unsafe { bytes(request) }.ok_or_else(|| Status::InvalidRequest.fault("the request is NULL"))
}

/// A NUL would end the string early. JSON has none, since it escapes them.
fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

#[test]
fn a_panic_becomes_a_status_and_a_message() {
    let mut count = 7;
    let mut error = null_mut();
    // SAFETY: both outputs are variables here, and the error is freed once.
    unsafe {
        assert_eq!(deliver(&mut count, 0, &mut error, || panic!("index {}", 3)), Status::Failed);
        assert_eq!((count, CStr::from_ptr(error)), (0, c"a bug in pudu: index 3"));
        pudu_free(error);
    }
}
