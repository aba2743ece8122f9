//! The engine against a map, across merges, cleanings and restarts; then crashes and damage.

use std::{
    collections::BTreeMap,
    fs,
    ops::{ControlFlow, Range},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::*;
use crate::model::Kind;

type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

fn set(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Write {
    Write { key: key.into().into(), value: Some(value.into().into()), is_new: false }
}

fn remove(key: impl Into<Vec<u8>>) -> Write {
    Write { key: key.into().into(), value: None, is_new: false }
}

/// Commits a value that is kept in its run and one that stays in the log.
fn commit(disk: &Disk, number: u8) {
    disk.commit(vec![set([1, number], [number; 20]), set([2, number], [number; 400])]).unwrap();
}

fn clean(disk: &Disk) {
    disk.clean(&|| Ok(())).unwrap();
}

/// Reads every key of a range, by both scans and by lookup.
fn read(view: &dyn View, range: Range<Vec<u8>>) -> Result<Contents> {
    let (mut contents, mut keys) = (Contents::new(), Vec::new());
    view.scan(range.clone(), &mut { usize::MAX }, &mut |key, value| {
        assert_eq!(view.get(key)?.as_deref(), Some(value));
        assert!(view.get_cached(key).is_none_or(|found| found == value));
        contents.insert(key.to_vec(), value.to_vec());
        Ok(ControlFlow::Continue(()))
    })?;
    view.scan_keys(range, &mut |key| {
        keys.push(key.to_vec());
        ControlFlow::Continue(())
    })?;
    assert!(contents.keys().eq(&keys));
    Ok(contents)
}

fn contents(view: &dyn View) -> Result<Contents> {
    read(view, vec![]..vec![u8::MAX])
}

fn copy(store: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    assert!(Command::new("cp").arg("-R").arg(store.join(".")).arg(copy.path()).status().unwrap().success());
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

/// Keys that are prefixes of each other, and some that share more than an entry can state.
fn random_key(random: &mut StdRng) -> Vec<u8> {
    let mut key = vec![7; [0, 0, 9, 600][random.random_range(0..4)]];
    key.extend((0..random.random_range(1..5)).map(|_| random.random_range(0..4u8)));
    key
}

fn random_writes(random: &mut StdRng, model: &mut Contents) -> Vec<Write> {
    let mut writes = BTreeMap::new();
    let most = [3, 60][random.random_range(0..2)];
    for _ in 0..random.random_range(1..most) {
        let length = [0, 30, 255, 256, 2000][random.random_range(0..5)];
        let value = random.random_bool(0.6).then(|| vec![random.random::<u8>(); length]);
        writes.insert(random_key(random), value);
    }
    let apply = |(key, value): (Vec<u8>, Option<Vec<u8>>)| {
        let old = match &value {
            Some(value) => model.insert(key.clone(), value.clone()),
            None => model.remove(&key),
        };
        Write { is_new: old.is_none() && random.random_bool(0.8), key: key.into(), value: value.map(Into::into) }
    };
    writes.into_iter().map(apply).rev().collect()
}

#[test]
fn it_acts_as_a_map_and_a_view_never_changes() {
    for seed in 0..std::env::var("LAPSEDB_ENGINE_SEEDS").map_or(4, |seeds| seeds.parse().unwrap()) {
        let (store, mut random) = (TempDir::new().unwrap(), StdRng::seed_from_u64(seed));
        let (mut disk, mut model) = (Disk::open(store.path()).unwrap(), Contents::new());
        let mut earlier = (disk.view(), model.clone());
        for _ in 0..500 {
            disk.commit(random_writes(&mut random, &mut model)).unwrap();
            let (one, other) = (random_key(&mut random), random_key(&mut random));
            assert_eq!(disk.view().get(&one).unwrap().as_deref(), model.get(&one).map(|value| &value[..]), "{seed}");
            match random.random_range(0..100) {
                0..8 => disk.tree.flush().unwrap(),
                8..10 => clean(&disk),
                10..12 => {
                    drop(disk);
                    disk = Disk::open(store.path()).unwrap();
                }
                12..14 => {
                    assert!(contents(&*earlier.0).unwrap() == earlier.1, "{seed}");
                    earlier = (disk.view(), model.clone());
                }
                14..24 if one < other => {
                    let found = read(&*disk.view(), one.clone()..other.clone()).unwrap();
                    assert!(found.iter().eq(model.range(one..other)), "{seed}");
                }
                _ => {}
            }
        }
        assert!(contents(&*disk.view()).unwrap() == model, "{seed}");
    }
}

#[test]
fn cleaning_beside_commits_brings_no_old_value_back() {
    let (store, mut random) = (TempDir::new().unwrap(), StdRng::seed_from_u64(0));
    let (disk, mut model) = (Disk::open(store.path()).unwrap(), Contents::new());
    thread::scope(|scope| {
        let cleaner = scope.spawn(|| (0..30).for_each(|_| clean(&disk)));
        while !cleaner.is_finished() {
            let before = model.clone();
            let writes = random_writes(&mut random, &mut model);
            for Write { key, .. } in &writes {
                assert_eq!(disk.view().get(key).unwrap().as_deref(), before.get(&key[..]).map(|value| &value[..]));
            }
            disk.commit(writes).unwrap();
        }
    });
    drop(disk);
    assert!(contents(&*Disk::open(store.path()).unwrap().view()).unwrap() == model);
}

#[test]
fn space_comes_back_though_each_segment_has_a_live_value() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    for number in 0..50 {
        commit(&disk, number);
        disk.commit(vec![set([3], vec![number; MIB as usize])]).unwrap();
    }
    disk.commit(vec![remove([3])]).unwrap();
    let expected = contents(&*disk.view()).unwrap();

    disk.reclaim(20 * MIB, &|| Ok(())).unwrap();
    assert!(disk.disk_bytes() > 50 * MIB, "it is not yet twice the live data");
    let pin = Mutex::new(disk.view());
    let renew = || {
        *pin.lock() = disk.view();
        Ok(())
    };
    disk.reclaim(0, &renew).unwrap();
    assert!(disk.disk_bytes() < 2 * MIB && !disk.tree.close_retired());
    assert!(contents(&*disk.view()).unwrap() == expected);
}

#[test]
fn cleaning_needs_little_room() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    for number in 0..16 {
        disk.commit(vec![set([1, number], vec![1; MIB as usize]), set([2], vec![1; MIB as usize])]).unwrap();
        disk.roll(&mut disk.tail.lock()).unwrap();
    }
    let sizes = Mutex::new(Vec::new());
    let note_size = || {
        sizes.lock().push(disk.disk_bytes() / MIB);
        Ok(())
    };
    disk.clean(&note_size).unwrap();
    // Space comes back before all is copied.
    assert!(sizes.lock().len() == 8 && sizes.lock().is_sorted_by(|one, next| one > next), "{sizes:?}");
}

#[test]
fn a_segment_that_cannot_be_read_holds_up_no_other() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    for number in 0..2 {
        commit(&disk, number);
        disk.roll(&mut disk.tail.lock()).unwrap();
    }
    let [first, second] = [0, 1].map(|place| disk.tree.folder.path(disk.tree.version().segments[place].name()));
    cut(&first, 100);
    clean(&disk);
    assert!(first.exists() && !second.exists());
    assert_eq!(disk.view().get(&[2, 0]).unwrap_err().kind(), Kind::DataLoss);
    assert_eq!(disk.view().get(&[2, 1]).unwrap().unwrap(), [1; 400][..]);
}

#[test]
fn a_new_key_and_its_removal_leave_nothing() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    commit(&disk, 0);
    disk.tree.flush().unwrap();
    disk.commit(vec![Write { is_new: true, ..set([3], [0]) }]).unwrap();
    disk.commit(vec![remove([3])]).unwrap();
    disk.tree.flush().unwrap();
    assert_eq!(merge::entry_count(&disk.tree.version().runs), 2);
}

#[test]
fn a_commit_that_is_torn_anywhere_is_lost_whole_and_alone() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    commit(&disk, 0);
    disk.tend().unwrap();
    commit(&disk, 1);
    let (expected, start) = (contents(&*disk.view()).unwrap(), disk.tail.lock().end);
    commit(&disk, 2);
    let end = disk.tail.lock().end;
    drop(disk);

    for offset in (start..end).step_by(19) {
        for tear in [cut, flip] {
            let crashed = copy(store.path());
            tear(&crashed.path().join("engine").join(Name::Segment(0).to_string()), offset);
            let disk = Disk::open(crashed.path()).unwrap();
            assert!(contents(&*disk.view()).unwrap() == expected, "{offset}");
            commit(&disk, 3);
            drop(disk);
            assert_eq!(contents(&*Disk::open(crashed.path()).unwrap().view()).unwrap().len(), 6);
        }
    }
}

#[test]
fn reading_alone_sees_what_a_start_would_and_changes_no_file() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    commit(&disk, 0);
    disk.tree.flush().unwrap();
    commit(&disk, 1);
    let expected = contents(&*disk.view()).unwrap();
    commit(&disk, 2);
    // The directory stays locked, its last commit is torn, and it holds an unfinished run.
    cut(&disk.tree.folder.path(Name::Segment(0)), disk.tail.lock().end - 1);
    fs::write(disk.tree.folder.path(Name::Run(9)), "unfinished").unwrap();
    fs::write(store.path().join("format"), "anything").unwrap();

    let all_bytes = || files(store.path()).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>();
    let before = all_bytes();
    assert!(contents(&*read_only(store.path()).unwrap()).unwrap() == expected);
    assert!(all_bytes() == before);
}

#[test]
fn a_crash_before_or_after_the_manifest_is_replaced_loses_nothing() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    (0..10).for_each(|number| commit(&disk, number));
    let (expected, before) = (contents(&*disk.view()).unwrap(), copy(store.path()));
    clean(&disk);
    drop(disk);

    // Each has the files from before the cleaning and from after it, and one of the two manifests.
    for (manifest, others) in [(before.path(), store.path()), (store.path(), before.path())] {
        let crashed = copy(manifest);
        for file in files(others) {
            let place = crashed.path().join(file.strip_prefix(others).unwrap());
            if !place.exists() {
                fs::copy(file, place).unwrap();
            }
        }
        let count = files(crashed.path()).len();
        let disk = Disk::open(crashed.path()).unwrap();
        assert!(contents(&*disk.view()).unwrap() == expected);
        assert_eq!(files(crashed.path()).len(), count - 1, "the file that it does not name is removed");
        clean(&disk);
    }
}

#[test]
fn a_damaged_value_is_still_refused_after_it_has_moved_and_can_be_removed() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    (0..2).for_each(|number| commit(&disk, number));
    let first = disk.tree.folder.path(Name::Segment(0));
    flip(&first, 100);
    clean(&disk);
    drop(disk);

    let disk = Disk::open(store.path()).unwrap();
    assert!(!first.exists());
    assert_eq!(disk.view().get(&[2, 0]).unwrap_err().kind(), Kind::DataLoss);
    assert_eq!(disk.view().get_cached(&[2, 0]), None);
    disk.commit(vec![remove([2, 0])]).unwrap();
    assert_eq!(contents(&*disk.view()).unwrap().len(), 3);
}

#[test]
fn a_flush_that_fails_ends_writing_and_loses_nothing() {
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    commit(&disk, 0);
    fs::write(disk.tree.folder.path(Name::Run(1)), "in the way").unwrap();
    for outcome in [disk.tree.flush(), disk.commit(vec![set([3], [0])]), disk.tend()] {
        assert_eq!(outcome.unwrap_err().reason(), "STORAGE_FAILED");
    }
    assert_eq!(contents(&*disk.view()).unwrap().len(), 2);
    drop(disk);
    assert_eq!(contents(&*Disk::open(store.path()).unwrap().view()).unwrap().len(), 2);
}

/// Damages a copy of a store, and returns whether that was noticed. If not, it must be whole.
fn noticed(store: &Path, expected: &Contents, file: &Path, what: &str, damage: impl Fn(&Path)) -> bool {
    let copy = copy(store);
    damage(&copy.path().join(file.strip_prefix(store).unwrap()));
    match Disk::open(copy.path()).and_then(|disk| contents(&*disk.view())) {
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
    let flips_per_file: u64 = std::env::var("LAPSEDB_DAMAGE_FLIPS").map_or(8, |flips| flips.parse().unwrap());
    let store = TempDir::new().unwrap();
    let disk = Disk::open(store.path()).unwrap();
    // Two segments are behind the checkpoint, and three must be replayed.
    for segment in 0..5 {
        disk.roll(&mut disk.tail.lock()).unwrap();
        (0..4).for_each(|number| commit(&disk, 4 * segment + number));
        if segment < 2 {
            disk.tree.flush().unwrap();
        }
    }
    let expected = contents(&*disk.view()).unwrap();
    disk.close().unwrap();
    drop(disk);

    let mut count = 0;
    for file in files(store.path()) {
        let mut harm = |what: &str, damage: &dyn Fn(&Path)| {
            count += u32::from(noticed(store.path(), &expected, &file, what, damage));
        };
        harm("removed", &|path| fs::remove_file(path).unwrap());
        // Up to the zeros that end a segment.
        let length = fs::read(&file).unwrap().iter().rposition(|byte| *byte != 0).map_or(0, |last| last as u64 + 1);
        for offset in (0..length).rev().step_by(length.div_ceil(flips_per_file).max(1) as usize) {
            harm(&format!("flipped at {offset}"), &|path| flip(path, offset));
            harm(&format!("cut at {offset}"), &|path| cut(path, offset));
        }
    }
    assert!(count > 120, "only {count} damages mattered");
}
