//! Finds the folder for downloads, GPU programs and plans.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::calls::user_id;

const TERMUX_HOME: &str = "/data/data/com.termux/files/home";
/// The place that `adb shell` can write to, and the user that it belongs to.
const ADB_FOLDER: &str = "/data/local/tmp";
const ADB_USER: u32 = 2000;

/// The cache folder, made if it is missing: `chosen`, else `PUDU_CACHE`, else the first usual place that is this
/// user's alone.
pub fn cache_dir(chosen: Option<&Path>) -> Result<PathBuf> {
    match chosen {
        Some(folder) => prepare(folder).with_context(|| format!("cannot use the cache folder {}", folder.display())),
        None => find(|name| std::env::var_os(name)),
    }
}

/// How a hash is written, in a file's name and on the hub.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether a file of the cache is one that pudu derived. `PUDU_CACHE` may be a folder that has other things in it.
pub fn is_named_by_hash(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    name.len() == 32 && name.iter().all(u8::is_ascii_hexdigit)
}

fn find(variable: impl Fn(&str) -> Option<OsString>) -> Result<PathBuf> {
    let variable = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable("PUDU_CACHE") {
        // It may be read-only, and still hold models.
        return prepare(&folder).with_context(|| format!("cannot use PUDU_CACHE={}", folder.display()));
    }
    // Each is a folder that has to be there already, and the cache's place in it.
    let own = format!("pudu-{}", user_id());
    let places = [
        (variable("XDG_CACHE_HOME"), "pudu"),
        (variable("HOME"), ".cache/pudu"),
        (Some(TERMUX_HOME.into()), ".cache/pudu"),
        (Some(ADB_FOLDER.into()), &own),
        (variable("TMPDIR"), &own),
        (Some("/tmp".into()), &own),
    ];
    let mut faults = Vec::new();
    for (base, name) in places {
        let Some(base) = base.filter(|base| base.is_absolute() && (base.is_dir() || name == "pudu")) else { continue };
        let folder = base.join(name);
        match prepare(&folder).and_then(|real| check_own(&folder).map(|()| real)) {
            Ok(real) => return Ok(real),
            Err(fault) => faults.push(format!("{}: {fault}", folder.display())),
        }
    }
    bail!("found no cache folder ({}); set PUDU_CACHE to one", faults.join("; "))
}

/// Makes `folder`, and gives its real path.
fn prepare(folder: &Path) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    Ok(folder.canonicalize()?)
}

/// The cache has to take files. It holds GPU programs that pudu runs, so nobody else may own, fill or swap it.
fn check_own(folder: &Path) -> Result<()> {
    let (entry, target, parent) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?, folder.parent());
    ensure!(entry.uid() == user_id() && target.uid() == user_id(), "it belongs to another user");
    ensure!(target.mode() & 0o022 == 0, "other users can write to it");
    let parent = fs::metadata(parent.unwrap_or(folder))?;
    let trusted = [0, user_id()].contains(&parent.uid()) || cfg!(target_os = "android") && parent.uid() == ADB_USER;
    let sticky = parent.mode() & 0o1000 != 0;
    ensure!(trusted && (sticky || parent.mode() & 0o002 == 0), "other users can replace it");
    tempfile::tempfile_in(folder)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn find_with(variables: &[(&str, &Path)]) -> Result<PathBuf> {
        find(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    fn scratch() -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir().unwrap();
        let real = folder.path().canonicalize().unwrap();
        (folder, real)
    }

    #[test]
    fn the_variables_count_in_order() {
        let (_keep, root) = scratch();
        let (chosen, xdg) = (root.join("a/b"), root.join("xdg"));
        let all = [("PUDU_CACHE", &*chosen), ("XDG_CACHE_HOME", &xdg), ("HOME", &root), ("TMPDIR", &root)];
        let expected =
            [chosen.clone(), xdg.join("pudu"), root.join(".cache/pudu"), root.join(format!("pudu-{}", user_id()))];
        for (first, expected) in expected.iter().enumerate() {
            assert_eq!(&find_with(&all[first..]).unwrap(), expected);
            assert_eq!(fs::metadata(expected).unwrap().mode() & 0o777, 0o700);
        }
    }

    #[test]
    fn an_unusable_home_is_passed_over() {
        let (_keep, root) = scratch();
        for home in ["", "relative", "/proc", "/no/such/home"] {
            assert_eq!(find_with(&[("HOME", Path::new(home)), ("TMPDIR", &root)]).unwrap().parent(), Some(&*root));
        }
    }

    #[test]
    fn a_folder_that_others_can_fill_or_swap_is_passed_over() {
        for open in [".cache/pudu", ".cache"] {
            let (_keep, root) = scratch();
            prepare(&root.join(".cache/pudu")).unwrap();
            fs::set_permissions(root.join(open), fs::Permissions::from_mode(0o777)).unwrap();
            assert_eq!(find_with(&[("HOME", &root), ("TMPDIR", &root)]).unwrap().parent(), Some(&*root));
        }
    }

    #[test]
    fn a_chosen_folder_that_fails_is_an_error() {
        let error = find_with(&[("PUDU_CACHE", Path::new("/proc/pudu"))]).unwrap_err();
        assert_eq!(error.to_string(), "cannot use PUDU_CACHE=/proc/pudu");
    }
}
