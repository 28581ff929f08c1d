//! The functions of Kotlin's `pudu.Native`.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use jni::errors::{Error as JniError, ThrowRuntimeExAndDefault};
use jni::objects::{JByteArray, JClass, JObject};
use jni::sys::{jboolean, jint, jlong};
use jni::{Env, EnvUnowned, jni_sig, jni_str};
use serde_json::json;

use super::answer::Answer;
use super::engine::{SharedEngine, descriptor};
use super::handles::Handles;
use super::status::{Fault, Status, contain};
use crate::api::Endpoint;

static ANSWERS: Handles<Answer> = Handles::new();

impl From<JniError> for Fault {
    fn from(error: JniError) -> Fault {
        Status::Failed.fault(error)
    }
}

/// Runs `work`, and has `Native.raise` throw its fault, unless Java is throwing already.
fn native<'local, T: Default>(
    mut env: EnvUnowned<'local>,
    class: JClass<'local>,
    work: impl FnOnce(&mut Env<'local>) -> Result<T, Fault>,
) -> T {
    let outcome = env.with_env(|env| match contain(|| work(env)) {
        Ok(value) => Ok(value),
        Err(_) if env.exception_check() => Err(JniError::JavaException),
        Err(Fault { status, message }) => {
            let message = env.byte_array_from_slice(message.as_bytes())?;
            let arguments = [(status as jint).into(), (&message).into()];
            env.call_static_method(&class, jni_str!("raise"), jni_sig!("(I[B)V"), &arguments).map(|_| T::default())
        }
    });
    outcome.resolve::<ThrowRuntimeExAndDefault>()
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_load<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    path: JByteArray<'local>,
    fd: jint,
    offset: jlong,
    length: jlong,
    settings: JByteArray<'local>,
    listener: JObject<'local>,
) -> jlong {
    native(env, class, |env| {
        let source = if path.is_null() {
            descriptor(fd, offset, length)?
        } else {
            OsStr::from_bytes(&env.convert_byte_array(&path)?).into()
        };
        let settings = env.convert_byte_array(&settings)?;
        let mut listening = Ok(());
        let engine = SharedEngine::load(source, &settings, |share| {
            if listening.is_ok() {
                listening =
                    env.call_method(&listener, jni_str!("onProgress"), jni_sig!("(F)V"), &[share.into()]).map(drop);
            }
        })?;
        // If the listener threw, nobody gets the handle.
        listening.inspect_err(|_| SharedEngine::close(engine))?;
        Ok(engine as jlong)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_placement<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    engine: jlong,
) -> JByteArray<'local> {
    native(env, class, |env| {
        Ok(env.byte_array_from_slice(SharedEngine::get(engine as u64)?.placement.to_string().as_bytes())?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_countTokens<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    engine: jlong,
    request: JByteArray<'local>,
) -> jint {
    native(env, class, |env| {
        let count = SharedEngine::get(engine as u64)?.count_tokens(&env.convert_byte_array(&request)?)?;
        Ok(count.try_into().unwrap_or(jint::MAX))
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_embed<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    engine: jlong,
    request: JByteArray<'local>,
) -> JByteArray<'local> {
    native(env, class, |env| {
        let response = SharedEngine::get(engine as u64)?.embed(&env.convert_byte_array(&request)?)?;
        Ok(env.byte_array_from_slice(response.as_bytes())?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_release(_: EnvUnowned, _: JClass, engine: jlong) {
    super::c::pudu_release(engine as u64);
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_close(_: EnvUnowned, _: JClass, engine: jlong) {
    super::c::pudu_close(engine as u64);
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_start<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    engine: jlong,
    chat: jboolean,
    request: JByteArray<'local>,
) -> jlong {
    native(env, class, |env| {
        let endpoint = if chat { Endpoint::Chat } else { Endpoint::Completion };
        let answer = SharedEngine::get(engine as u64)?.start(endpoint, &env.convert_byte_array(&request)?, true)?;
        Ok(ANSWERS.insert(answer) as jlong)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_next<'local>(
    env: EnvUnowned<'local>,
    class: JClass<'local>,
    answer: jlong,
) -> JByteArray<'local> {
    native(env, class, |env| {
        let update = ANSWERS.get(answer as u64).ok_or_else(Fault::cancelled)?.next()?;
        Ok(env.byte_array_from_slice(json!(update).to_string().as_bytes())?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_pudu_Native_drop<'local>(env: EnvUnowned<'local>, class: JClass<'local>, answer: jlong) {
    native(env, class, |_| {
        // A thread that waits in `next` holds it too.
        if let Some(answer) = ANSWERS.remove(answer as u64) {
            answer.stopper.stop();
        }
        Ok(())
    })
}
