//! How much more memory this process can take before it is killed.

use std::fs;
use std::path::Path;

/// Bytes that are free or can be evicted, within the limits of this process's control groups.
pub fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut least = field(&read("proc/meminfo".as_ref()), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", "anon", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", group),
            _ => continue,
        };
        // The limit of every group above counts too. File pages are charged as well, but give way.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = Path::new(mount).join(group);
            let Ok(limit) = read(&folder.join(limit)).trim().parse::<u64>() else { continue };
            let room = limit.saturating_sub(field(&read(&folder.join("memory.stat")), used).unwrap_or(0));
            least = Some(least.map_or(room, |least| least.min(room)));
        }
    }
    least
}

/// The number after `name`, on the line that starts with that word.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:    4000 kB\n");

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn without_a_limit_the_kernels_estimate_holds() {
        assert_eq!(available_with(&[]), None);
        let unlimited = [MEMINFO, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(available_with(&unlimited), Some(4000 * 1024));
    }

    #[test]
    fn a_parent_groups_limit_counts() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/user/app\n"),
            ("sys/fs/cgroup/user/app/memory.max", "90000\n"),
            ("sys/fs/cgroup/user/memory.max", "50000\n"),
            ("sys/fs/cgroup/user/memory.stat", "anon_thp 1\nanon 20000\nfile 25000\n"),
        ];
        assert_eq!(available_with(&files), Some(30000));
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_root() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "70000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 10000\n"),
        ];
        assert_eq!(available_with(&files), Some(60000));
    }
}
