//! Damaged, missing and stray files, on the real file system.

use std::{fs, os::unix::fs::FileExt, path::PathBuf, process::Command};

use tempfile::TempDir;

use super::*;
use crate::{model::Kind, storage::embedded::disk::folder::Name};

fn open(directory: &Path) -> Result<Disk> {
    let options = Options::new(ManualClock::default().into(), ERASE_WITHIN);
    Disk::open_with(directory, Options { mib: KIB, has_threads: false, ..options })
}

fn new_store() -> (TempDir, Disk) {
    let directory = TempDir::new().unwrap();
    let disk = open(directory.path()).unwrap();
    (directory, disk)
}

fn path(directory: &TempDir, name: Name) -> PathBuf {
    directory.path().join("engine").join(name.to_string())
}

fn copy(directory: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    assert!(Command::new("cp").arg("-R").arg(directory.join(".")).arg(copy.path()).status().unwrap().success());
    copy
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

fn cut(path: &Path, length: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

#[test]
fn stray_files_stop_no_start_and_are_left_alone() {
    let directory = TempDir::new().unwrap();
    let mut strays = vec![".DS_Store", "._.DS_Store", ".gitkeep", "Thumbs.db", "lost+found/file"];
    fs::create_dir(directory.path().join("lost+found")).unwrap();
    for number in 0..2 {
        strays.iter().for_each(|stray| fs::write(directory.path().join(stray), "stray").unwrap());
        let disk = open(directory.path()).unwrap();
        commit_pair(&disk, number);
        erase(&disk).unwrap();
        assert_eq!(contents(&*disk.view()).unwrap().len(), 2 * usize::from(number + 1));
        assert!(strays.iter().all(|stray| directory.path().join(stray).exists()));
        // Once the store exists, any name is allowed.
        strays.extend(["notes.txt", "engine/.DS_Store", "engine/1.wal", "engine/0000000000000001.sst.bak"]);
    }
}

#[test]
fn a_commit_that_is_torn_anywhere_is_lost_whole_and_alone() {
    let (directory, disk) = new_store();
    commit_pair(&disk, 0);
    disk.tend().unwrap();
    commit_pair(&disk, 1);
    let (expected, start) = (contents(&*disk.view()).unwrap(), disk.tree.version().wal_end());
    commit_pair(&disk, 2);
    let end = disk.tree.version().wal_end();
    drop(disk);

    for offset in (start..end).step_by(19) {
        for tear in [cut, flip] {
            let crashed = copy(directory.path());
            tear(&path(&crashed, Name::Wal(0)), offset);
            let disk = open(crashed.path()).unwrap();
            assert!(contents(&*disk.view()).unwrap() == expected, "{offset}");
            commit_pair(&disk, 3);
            drop(disk);
            assert_eq!(contents(&*open(crashed.path()).unwrap().view()).unwrap().len(), 6);
        }
    }
}

#[test]
fn a_segment_that_cannot_be_read_holds_up_no_other() {
    let (directory, disk) = new_store();
    commit_pair(&disk, 0);
    let second = disk.tree.rotate_wal().unwrap();
    commit_pair(&disk, 1);
    cut(&path(&directory, Name::Wal(0)), 100);
    assert_eq!(erase(&disk).unwrap_err().kind(), Kind::DataLoss);
    assert!(path(&directory, Name::Wal(0)).exists() && !path(&directory, Name::Wal(second)).exists());
    assert_eq!(disk.view().get(&[2, 0]).unwrap_err().kind(), Kind::DataLoss);
    assert_eq!(disk.view().get(&[2, 1]).unwrap().unwrap(), [1; 400][..]);

    disk.commit(vec![remove([2, 0])]).unwrap();
    erase(&disk).unwrap();
}

#[test]
fn a_damaged_table_fails_collections_ever_more_rarely_and_stops_no_write() {
    let (directory, disk) = new_store();
    disk.commit((0..200).map(|number| set([1, number], [1; 30])).collect()).unwrap();
    flush(&disk);
    let table = disk.tree.version().tables().next().unwrap().handle.number;
    flip(&path(&directory, Name::Table(table)), 10);
    disk.commit(vec![set([2], vec![1; 50_000])]).unwrap();
    disk.set_live_bytes(0);

    let mut attempts = 0;
    // This is an hour, at four ticks a second.
    for _ in 0..4 * 60 * 60 {
        if is_due(&disk, Job::CollectGarbage) {
            background::run(Job::CollectGarbage, &disk.tree, &disk.clock);
            attempts += 1;
        }
        disk.tend().unwrap();
    }
    assert!((10..30).contains(&attempts), "{attempts}");
    assert!(!must_stall(&disk));
    commit_pair(&disk, 0);
}

#[test]
fn a_damaged_value_is_still_refused_after_it_has_moved_and_can_be_removed() {
    let (directory, disk) = new_store();
    (0..2).for_each(|number| commit_pair(&disk, number));
    flip(&path(&directory, Name::Wal(0)), 100);
    erase(&disk).unwrap();
    drop(disk);

    let disk = open(directory.path()).unwrap();
    assert!(!path(&directory, Name::Wal(0)).exists());
    assert_eq!(disk.view().get(&[2, 0]).unwrap_err().kind(), Kind::DataLoss);
    assert_eq!(disk.view().get_cached(&[2, 0]), None);
    disk.commit(vec![remove([2, 0])]).unwrap();
    assert_eq!(contents(&*disk.view()).unwrap().len(), 3);
}

#[test]
fn a_flush_that_fails_ends_writing_and_loses_nothing() {
    let (directory, disk) = new_store();
    commit_pair(&disk, 0);
    let obstacle = path(&directory, Name::Table(disk.tree.next_number() + 1));
    fs::create_dir(&obstacle).unwrap();
    for outcome in [flush::flush(&disk.tree), disk.commit(vec![set([3], [0])]), disk.tend()] {
        assert_eq!(outcome.unwrap_err().reason(), "STORAGE_FAILED");
    }
    assert_eq!(contents(&*disk.view()).unwrap().len(), 2);
    drop(disk);
    fs::remove_dir(obstacle).unwrap();
    assert_eq!(contents(&*open(directory.path()).unwrap().view()).unwrap().len(), 2);
}

/// Damages a copy of a store, and returns whether that was noticed. If not, the store must be whole.
fn is_noticed(directory: &Path, expected: &Contents, file: &Path, what: &str, damage: impl Fn(&Path)) -> bool {
    let copy = copy(directory);
    damage(&copy.path().join(file.strip_prefix(directory).unwrap()));
    match open(copy.path()).and_then(|disk| contents(&*disk.view())) {
        Ok(found) => assert!(found == *expected, "{file:?} {what} went unnoticed"),
        Err(error) => {
            assert!([Kind::DataLoss, Kind::Precondition].contains(&error.kind()), "{file:?} {what}: {error}");
            return true;
        }
    }
    false
}

#[test]
fn no_flipped_byte_or_short_or_missing_file_goes_unnoticed() {
    let flips_per_file = count_from_environment("LAPSEDB_DAMAGE_FLIPS", 8);
    let (directory, disk) = new_store();
    // This leaves a value file, a WAL segment before the checkpoint, and three that must be replayed.
    for segment in 0..5 {
        disk.tree.rotate_wal().unwrap();
        (0..4).for_each(|number| commit_pair(&disk, 4 * segment + number));
        match segment {
            0 => erase(&disk).unwrap(),
            1 => flush(&disk),
            _ => {}
        }
    }
    let expected = contents(&*disk.view()).unwrap();
    disk.close().unwrap();
    drop(disk);

    let mut count = 0;
    for file in files(directory.path()) {
        let mut harm = |what: &str, damage: &dyn Fn(&Path)| {
            count += u32::from(is_noticed(directory.path(), &expected, &file, what, damage));
        };
        harm("removed", &|path| fs::remove_file(path).unwrap());
        // The zeros that end a segment mean nothing.
        let length = fs::read(&file).unwrap().iter().rposition(|byte| *byte != 0).map_or(0, |last| last as u64 + 1);
        for offset in (0..length).rev().step_by(length.div_ceil(flips_per_file).max(1) as usize) {
            harm(&format!("flipped at {offset}"), &|path| flip(path, offset));
            harm(&format!("cut at {offset}"), &|path| cut(path, offset));
        }
    }
    assert!(count > 120, "only {count} damages mattered");
}
