//! Which cores to use. A phone's little cores slow a team down, since every phase waits for them.

use std::path::Path;

use crate::system::affinity;

/// Decode is bound by memory, which this many of a phone's fast cores saturate.
const PHONE_DECODE_THREADS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threads {
    pub prefill: usize,
    pub decode: usize,
}

impl Threads {
    /// One thread for each fast core that the process may use.
    pub fn detect() -> Threads {
        // This also knows of a container's CPU quota.
        let limit = std::thread::available_parallelism().map_or(1, usize::from);
        let Threads { prefill, decode } = Topology::detect().threads();
        Threads { prefill: prefill.min(limit), decode: decode.min(limit) }
    }
}

/// The allowed cores, fastest first.
pub struct Topology {
    cores: Vec<usize>,
    fast: usize,
    /// Whether some core of the machine, allowed or not, is a little one.
    mixed: bool,
}

impl Topology {
    pub fn detect() -> Topology {
        Topology::read(Path::new("/sys/devices/system/cpu"), &affinity::allowed_cores())
    }

    fn read(sysfs: &Path, allowed: &[usize]) -> Topology {
        let text = |core: usize, file: &str| std::fs::read_to_string(sysfs.join(format!("cpu{core}/{file}"))).ok();
        let all = |file: &str| -> Option<Vec<u64>> {
            allowed.iter().map(|&core| text(core, file)?.trim().parse().ok()).collect()
        };
        // A little core has under half of the best one's capacity, but most of its clock rate.
        let (speeds, little) = match (all("cpu_capacity"), all("cpufreq/cpuinfo_max_freq")) {
            (Some(capacities), _) => (capacities, 0.5),
            (None, Some(rates)) => (rates, 0.9),
            (None, None) => (vec![1; allowed.len()], 0.0),
        };
        let (slowest, fastest) = (speeds.iter().min().copied(), speeds.iter().max().copied().unwrap_or(0));
        let is_little =
            |speed: u64| (speed as f64) < little * fastest as f64 && (little < 0.9 || Some(speed) == slowest);
        let mut ranked: Vec<_> = allowed.iter().copied().zip(speeds.iter().copied()).collect();
        ranked.sort_by_key(|&(_, speed)| std::cmp::Reverse(speed));
        let fast = ranked.iter().filter(|&&(_, speed)| !is_little(speed)).count();
        Topology { cores: ranked.iter().map(|&(core, _)| core).collect(), fast, mixed: slowest < Some(fastest) }
    }

    fn threads(&self) -> Threads {
        let prefill = self.fast.max(1);
        let phone = self.mixed && cfg!(any(target_arch = "aarch64", test));
        Threads { prefill, decode: if phone { prefill.min(PHONE_DECODE_THREADS) } else { prefill } }
    }

    /// Where thread number `thread` should run; `None` leaves it to the system.
    pub fn cores_for(&self, thread: usize) -> Option<CoreSet> {
        (thread < self.fast && self.fast < self.cores.len()).then(|| CoreSet(self.cores[..self.fast].to_vec()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CoreSet(Vec<usize>);

impl CoreSet {
    /// Keeps the calling thread on these cores until the result is dropped.
    pub fn pin(&self) -> affinity::Pinned {
        affinity::pin(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topology(file: &str, speeds: &[u64], allowed: &[usize]) -> Topology {
        let sysfs = tempfile::tempdir().unwrap();
        for (core, speed) in speeds.iter().enumerate() {
            let path = sysfs.path().join(format!("cpu{core}/{file}"));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{speed}\n")).unwrap();
        }
        Topology::read(sysfs.path(), allowed)
    }

    const ALL: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7];
    const RATE: &str = "cpufreq/cpuinfo_max_freq";

    #[test]
    fn little_cores_are_left_out() {
        let cases: [(&str, [u64; 8], &[usize], usize); 7] = [
            ("cpu_capacity", [380, 380, 380, 380, 380, 380, 1024, 1024], &[6, 7], 2),
            ("cpu_capacity", [400, 400, 400, 400, 1024, 1024, 1024, 1024], &[4, 5, 6, 7], 4),
            ("cpu_capacity", [280, 280, 280, 280, 855, 855, 855, 1024], &[7, 4, 5, 6], 4),
            ("cpu_capacity", [370, 370, 920, 920, 920, 870, 870, 1024], &[7, 2, 3, 4, 5, 6], 4),
            (RATE, [1800, 1800, 1800, 1800, 1800, 1800, 2200, 2200], &[6, 7], 2),
            (RATE, [1800, 1800, 1800, 1800, 2400, 2400, 2400, 2400], &[4, 5, 6, 7], 4),
            (RATE, [1800, 1800, 1800, 1800, 2420, 2420, 2420, 2840], &[7, 4, 5, 6], 4),
        ];
        for (file, speeds, fast, decode) in cases {
            let topology = topology(file, &speeds, ALL);
            assert_eq!(topology.threads(), Threads { prefill: fast.len(), decode }, "{speeds:?}");
            assert_eq!(topology.cores_for(0), Some(CoreSet(fast.to_vec())));
            assert_eq!(topology.cores_for(fast.len()), None);
        }
    }

    #[test]
    fn equal_or_unreadable_cores_are_all_used_unpinned() {
        for topology in [topology("cpu_capacity", &[1024; 8], ALL), topology("cpu_capacity", &[300, 1024], ALL)] {
            assert_eq!(topology.threads(), Threads { prefill: 8, decode: 8 });
            assert_eq!(topology.cores_for(0), None);
        }
    }

    #[test]
    fn only_allowed_cores_count() {
        let speeds = [280, 280, 280, 280, 855, 855, 855, 1024];
        assert_eq!(topology("cpu_capacity", &speeds, &[0, 1, 2]).threads().prefill, 3);
        assert_eq!(topology("cpu_capacity", &speeds, &[0, 1, 4, 5]).cores_for(1), Some(CoreSet(vec![4, 5])));
    }
}
