//! The real program, on the real clock, and under faults.
//!
//! The ignored tests need a tool, root, or a minute or two. `.ci/run` runs them.

mod connections;
mod damage;
#[cfg(target_os = "linux")]
mod disk;
mod erasure;
#[cfg(target_os = "linux")]
mod failed_disk;
mod fairness;
mod fixtures;
mod kill;
mod lanes;
mod overload;
mod reload;
mod serve;
#[cfg(target_os = "linux")]
mod slow_disk;
mod space;
#[cfg(target_os = "linux")]
mod upgrade;

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Every file below a directory.
fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn copy_directory(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-R").arg(from.join(".")).arg(to).status().unwrap().success());
}
