//! Finds a driver that yields a device.

use std::collections::HashSet;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, bail, ensure};
use cl3::OpenClRuntime;
use libloading::Library;
use opencl3::device::CL_DEVICE_TYPE_ALL;
use opencl3::error_codes::error_text;
use opencl3::types::cl_device_id;

use super::Options;
use super::info::Info;

/// Bare names as well as paths, and no check that they exist: Android's linker namespaces open
/// some libraries only by name, and hide some that they would open.
const LIBRARIES: &[&str] = &[
    "libOpenCL.so",
    "libOpenCL.so.1",
    "/vendor/lib64/libOpenCL.so",
    "/system/vendor/lib64/libOpenCL.so",
    "/system/lib64/libOpenCL.so",
    "libGLES_mali.so",
    "/vendor/lib64/egl/libGLES_mali.so",
    "/system/vendor/lib64/egl/libGLES_mali.so",
    "libPVROCL.so",
    "/vendor/lib64/libPVROCL.so",
    "libOpenCL-pixel.so",
    "/vendor/lib64/libOpenCL-pixel.so",
];

const NOT_FOUND: &str = "not found";

#[derive(Clone)]
pub struct Found {
    pub library: String,
    pub id: cl_device_id,
    pub info: Info,
}

/// Every library that was tried, with its devices or the reason why it has none.
pub struct Survey(Vec<(String, Result<Vec<Found>, String>)>);

pub fn survey(options: &Options) -> Survey {
    Survey(attempts(options).collect())
}

/// The first GPU that `options` allow, or else the first device of any type.
pub fn choose(options: &Options) -> Result<Found> {
    let wanted = options.device.as_deref().unwrap_or_default().to_lowercase();
    let matches = |found: &&Found| {
        [&found.info.name, &found.info.platform].iter().any(|name| name.to_lowercase().contains(&wanted))
    };
    let mut tried = Survey(Vec::new());
    for attempt in attempts(options) {
        tried.0.push(attempt);
        if let Some(gpu) = tried.devices().filter(matches).find(|found| found.info.is_gpu) {
            return Ok(gpu.clone());
        }
    }
    if let Some(other) = tried.devices().find(matches) {
        return Ok(other.clone());
    }
    let mut names: Vec<_> = tried.devices().map(|found| found.info.name.as_str()).collect();
    names.dedup();
    ensure!(names.is_empty(), "no OpenCL device is named {wanted:?}; there is: {}", names.join(", "));
    let failures = tried.0.iter().filter_map(|(library, outcome)| Some((library, outcome.as_ref().err()?)));
    let telling = failures.filter(|(_, why)| *why != NOT_FOUND || options.library.is_some());
    let causes: Vec<_> = telling.map(|(library, why)| format!("{library}: {why}")).collect();
    let causes = if causes.is_empty() { "no driver library was found".into() } else { causes.join("; ") };
    bail!("no OpenCL device: {causes} (`pudu devices` lists what was tried)")
}

/// Makes `opencl3` call `library`. It loads one for the whole process, named by a variable.
pub fn bind(library: &str) -> Result<()> {
    static BOUND: OnceLock<String> = OnceLock::new();
    let bound = BOUND.get_or_init(|| {
        let _alone = one_at_a_time();
        // SAFETY: Rust's own readers of the environment take the same lock, and no driver has
        // been given work that could read it on another thread.
        unsafe { std::env::set_var("OPENCL_DYLIB_PATH", library) };
        library.into()
    });
    ensure!(bound == library, "this process already uses the OpenCL library {bound}, so it cannot use {library}");
    Ok(())
}

fn attempts(options: &Options) -> impl Iterator<Item = (String, Result<Vec<Found>, String>)> {
    let libraries = match &options.library {
        Some(path) => vec![path.display().to_string()],
        None => {
            // A loader that is opened by its plain name answers to the versioned one from then on, and
            // would hide another loader that has that name. So the versioned one is loaded first.
            let _ = load("libOpenCL.so.1");
            LIBRARIES.iter().map(|name| name.to_string()).collect()
        }
    };
    libraries.into_iter().map(|library| (library.clone(), probe(&library)))
}

/// Drivers start threads and register exit handlers, so none is ever unloaded.
fn load(library: &str) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: running a driver's initialisers is the purpose of the search.
    unsafe { Library::new(library) }.map(ManuallyDrop::new).map_err(|error| why_not_opened(library, &error))
}

/// A driver sets itself up in its first calls, reading the environment. PoCL then shows a second thread
/// devices that are half made.
fn one_at_a_time() -> MutexGuard<'static, ()> {
    static SEARCH: Mutex<()> = Mutex::new(());
    SEARCH.lock().unwrap_or_else(PoisonError::into_inner)
}

fn probe(library: &str) -> Result<Vec<Found>, String> {
    let _alone = one_at_a_time();
    let opened = load(library)?;
    // SAFETY: the library is loaded already, and every function of the table is optional.
    let driver = unsafe { OpenClRuntime::load(library) }.map_err(|error| error.to_string())?;
    let platforms = match list(|room, to, count| driver.clGetPlatformIDs(room, to, count)) {
        Some(Ok(platforms)) if !platforms.is_empty() => platforms,
        Some(Ok(_)) => return Err("it has no platform".into()),
        Some(Err(code)) => return Err(format!("it has no platform ({})", error_text(code))),
        // SAFETY: the symbol is only looked up.
        None if unsafe { opened.get::<*const ()>("loadOpenCLPointer") }.is_ok() => {
            return Err("it is a Pixel's private loader, which exports only enableOpenCL and loadOpenCLPointer".into());
        }
        None => return Err("it does not export the OpenCL functions".into()),
    };
    let mut found = Vec::new();
    for platform in platforms {
        let devices = list(|room, to, count| driver.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, to, count));
        for id in devices.and_then(Result::ok).unwrap_or_default() {
            found.push(Found { library: library.into(), id, info: Info::query(&driver, platform, id) });
        }
    }
    if found.is_empty() { Err("its platforms have no device".into()) } else { Ok(found) }
}

/// The linker's own words, which name a missing dependency or a namespace, unless there is just no such file.
fn why_not_opened(library: &str, error: &libloading::Error) -> String {
    let text = std::error::Error::source(error).map_or(error.to_string(), ToString::to_string);
    let (glibc, bionic) =
        (format!("{library}: cannot open shared object file: No such"), format!("\"{library}\" not found"));
    if text.starts_with(&glibc) || text.ends_with(&bionic) { NOT_FOUND.into() } else { text.replace('\n', " ") }
}

/// The handles that one `clGet*IDs` call lists; `None` if the library lacks the function.
fn list<T>(ask: impl Fn(u32, *mut *mut T, *mut u32) -> Option<i32>) -> Option<Result<Vec<*mut T>, i32>> {
    let mut count = 0;
    let mut status = ask(0, null_mut(), &mut count)?;
    let mut handles = vec![null_mut(); count as usize];
    if status == 0 && count > 0 {
        status = ask(count, handles.as_mut_ptr(), null_mut())?;
    }
    Some(if status == 0 { Ok(handles) } else { Err(status) })
}

impl Survey {
    fn devices(&self) -> impl Iterator<Item = &Found> {
        self.0.iter().flat_map(|(_, outcome)| outcome.iter().flatten())
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // One driver often answers to several names.
        let mut shown = HashSet::new();
        for (library, outcome) in &self.0 {
            match outcome {
                Ok(_) => writeln!(f, "{library}:")?,
                Err(why) => writeln!(f, "{library}: {why}")?,
            }
            for device in outcome.iter().flatten() {
                match shown.insert(device.id) {
                    true => write!(f, "{}", device.info)?,
                    false => writeln!(f, "  {}, as above", device.info.name)?,
                }
            }
        }
        Ok(())
    }
}
