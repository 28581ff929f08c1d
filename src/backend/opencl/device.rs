//! A device that hands out programs, and only ones that have passed their check on it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use sha2::{Digest, Sha256};

use super::cache::{Attempt, Entry, Record};
use super::context::Context;
use super::program::{Operation, Program};
use super::tuning::{Tuning, Variant};
use super::{Fp16, Options, discovery, recipes};
use crate::backend::Verdict;
use crate::error::{Classify, ErrorKind};

pub struct Device {
    pub context: Arc<Context>,
    pub(super) tuning: Tuning,
    /// The optional features that the device has and the user allows.
    allowed: Variant,
    library: String,
    cache: Option<std::path::PathBuf>,
    programs: Mutex<HashMap<String, Arc<Program>>>,
    /// The programs that are not as the tuning asks, and what they are instead.
    departures: Mutex<BTreeSet<String>>,
}

impl Device {
    pub fn open(options: &Options) -> Result<Arc<Device>> {
        let found = discovery::choose(options).kind(ErrorKind::Device)?;
        let mut allowed = found.info.offers();
        let name = &found.info.name;
        if options.fp16 == Fp16::On && !allowed.fp16 {
            bail!(ErrorKind::Device.error(format!("fp16 was asked for, but {name} does not have cl_khr_fp16")));
        }
        allowed.fp16 &= options.fp16 != Fp16::Off;
        // These offer subgroups, but their compilers are known to crash on subgroup reductions.
        allowed.subgroups &= !found.info.is_named("Adreno(TM) 6");
        let mut tuning =
            options.tuning.clone().filter(Tuning::is_valid).unwrap_or_else(|| Tuning::default_for(&found.info));
        tuning.variant.fp16 |= options.fp16 == Fp16::On;
        tuning.variant = tuning.variant & allowed;
        let library = found.library.clone();
        let context = Arc::new(Context::open(found, tuning.submission).kind(ErrorKind::Device)?);
        Ok(Arc::new(Device {
            context,
            tuning,
            allowed,
            library,
            cache: options.cache.clone(),
            programs: Mutex::default(),
            departures: Mutex::default(),
        }))
    }

    pub fn describe(&self) -> String {
        self.context.info.describe()
    }

    /// Changes when the device or its driver does.
    pub fn identity(&self) -> String {
        let info = &self.context.info;
        format!("{}, {}, driver {}", info.name, info.version, info.driver)
    }

    /// Changes with anything that shapes the numbers: the driver, the tuning, and each kernel's source and options,
    /// through which every setting has to pass. Ask once the stage is built, when it is known which kernels gave way.
    pub fn arithmetic(&self) -> String {
        let mut hash = Sha256::new().chain_update(format!("{} {:?}", env!("CARGO_PKG_VERSION"), self.tuning));
        for operation in recipes::all(&self.tuning) {
            hash.update(operation.options(
                &self.context.info,
                operation.optional & self.tuning.variant,
                operation.group,
            ));
            hash.update(operation.sources.concat());
        }
        hash.update(format!("{:?}", self.departures.lock().unwrap_or_else(PoisonError::into_inner)));
        let hash = crate::system::hex(&hash.finalize()[..16]);
        format!("{}, kernels {hash}", self.identity())
    }

    pub fn shares_host_memory(&self) -> bool {
        self.context.info.shares_host_memory
    }

    /// The tunings that are worth timing, the device's default first.
    pub fn tunings(&self) -> Vec<Tuning> {
        Tuning::default_for(&self.context.info).neighbours(self.allowed)
    }

    /// The tuned variant of `operation`, or else its baseline or its last resort, with a note that says why.
    pub fn program(&self, operation: &Operation, notes: &mut Vec<String>) -> Result<Arc<Program>> {
        let mut programs = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
        let name = operation.name();
        if let Some(known) = programs.get(&name) {
            return Ok(known.clone());
        }
        let variant = operation.optional & self.tuning.variant;
        let mut outcome = self.fitted(operation, variant);
        if let Some(why) = outcome.as_ref().err().filter(|_| variant != Variant::BASELINE) {
            notes.push(format!("the OpenCL kernel {name} ({variant}) gave way to its baseline: {why:#}"));
            outcome = self.fitted(operation, Variant::BASELINE);
        }
        if let (Err(why), Some(scalar)) = (&outcome, &operation.last_resort)
            && let Ok(program) = self.fitted(scalar, Variant::BASELINE)
        {
            notes.push(format!("the OpenCL kernel {name} gave way to a slow scalar one: {why:#}"));
            outcome = Ok(program);
        }
        let built = outcome.as_ref().ok().map(|program| (&program.name, program.variant, program.group));
        if built != Some((&name, variant, operation.group)) {
            self.departures.lock().unwrap_or_else(PoisonError::into_inner).insert(format!("{name}: {built:?}"));
        }
        let failure = || format!("the OpenCL kernel {name} fails on {}", self.context.info.name);
        let program = outcome.with_context(failure).kind(ErrorKind::Device)?;
        programs.insert(name, program.clone());
        Ok(program)
    }

    /// Checks the baseline of `operation` anew, each optional feature by itself, and the tuned set of them.
    pub fn verdicts(&self, operation: &Operation) -> Vec<Verdict> {
        let mut variants = vec![Variant::BASELINE];
        variants.extend((operation.optional & self.allowed).each());
        variants.extend(Some(operation.optional & self.tuning.variant).filter(|tuned| !variants.contains(tuned)));
        let verdict = |variant: Variant| {
            let outcome = self.fitted(operation, variant).and_then(|program| match program.error.get() {
                Some(&just_measured) => Ok(Ok(just_measured)),
                None => operation.measure(&program, 0),
            });
            let outcome = outcome.unwrap_or_else(|why| Err(format!("{why:#}")));
            Verdict { backend: "opencl".into(), kernel: operation.name(), variant: variant.to_string(), outcome }
        };
        variants.into_iter().map(verdict).collect()
    }

    /// The program with the largest group that the device and the kernel allow.
    fn fitted(&self, operation: &Operation, variant: Variant) -> Result<Arc<Program>> {
        let info = &self.context.info;
        for group in (0..=operation.group.ilog2()).rev().map(|power| 1 << power) {
            if group <= info.largest_group
                && (operation.shape)(group).local_bytes <= info.local_memory
                && let Some(program) = self.trusted(operation, variant, group)?
            {
                return Ok(program);
            }
        }
        bail!("no work-group size fits the device")
    }

    /// From the cache, or else built and checked. `None` if the group is too large for the kernel.
    fn trusted(&self, operation: &Operation, variant: Variant, group: usize) -> Result<Option<Arc<Program>>> {
        let entry =
            self.entry(&[operation.options(&self.context.info, variant, group), operation.sources.concat()].concat());
        let build =
            |binary: Option<&[u8]>| Program::build(&self.context, operation, variant, group, binary).map(Arc::new);
        let own = entry.attempt();
        match entry.read() {
            Some(Record::Failed(why)) => bail!(why),
            Some(Record::TooLarge) => return Ok(None),
            Some(Record::Passed(binary)) => {
                if let Some(program) = build(Some(&binary)).ok().filter(|program| program.instance().is_ok()) {
                    return Ok(Some(program));
                }
            }
            None => (),
        }
        let _attempts = self.begin(own, variant)?;
        // Only slow code can stand in for a baseline, so its failure is not remembered.
        let condemn = |why: String| {
            if variant != Variant::BASELINE {
                entry.write(&Record::Failed(why.clone()));
            }
            anyhow!(why)
        };
        let program =
            build(None).map_err(|why| if Program::is_rejection(&why) { condemn(format!("{why:#}")) } else { why })?;
        if !program.fits()? {
            entry.write(&Record::TooLarge);
            return Ok(None);
        }
        operation.measure(&program, 0)?.map_err(condemn)?;
        entry.write(&Record::Passed(program.binary().unwrap_or_default()));
        Ok(Some(program))
    }

    /// Marks a build as under way, unless its like has ended the process before. What crashes a compiler
    /// in one kernel would in the next, so the blame goes to the optional features, for good.
    fn begin(&self, mut own: Attempt, variant: Variant) -> Result<Vec<Attempt>> {
        let mut attempts: Vec<_> = variant.each().map(|feature| self.entry(&feature.to_string()).attempt()).collect();
        ensure!(attempts.iter().all(|attempt| attempt.crashes == 0), "the driver has crashed on this variant");
        attempts.iter_mut().for_each(Attempt::begin);
        if variant == Variant::BASELINE {
            own.begin();
            // One crash may have been another thread's.
            ensure!(own.crashes < 2, "the driver has crashed on it twice");
        }
        attempts.push(own);
        Ok(attempts)
    }

    fn entry(&self, subject: &str) -> Entry {
        Entry::new(self.cache.as_deref(), &[&self.library, &self.identity(), subject])
    }
}
