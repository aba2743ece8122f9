//! A file system in memory that can fill up, fail any call, and lose power.
//!
//! It keeps every change that has not been synced in a list. A power cut applies each one to the disk whole, in
//! part or not at all, whatever became of the changes before it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, MutexGuard};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::storage::embedded::disk::file_system::{File, FileSystem, OpenMode, ReadMode};

const SECTOR_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The process dies, so this call and all later ones have no effect.
    Stop,
    /// This one call fails. A write or a sync may have had some or all of its effect.
    Error,
    /// This many calls that need space fail.
    NoSpace(u32),
}

/// The calls that count towards a planned fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Calls {
    All,
    Reads,
    Syncs,
}

#[derive(Clone)]
pub struct Fake(Arc<Mutex<Machine>>);

pub struct Machine {
    random: SmallRng,
    names: BTreeMap<PathBuf, Node>,
    durable_names: BTreeMap<PathBuf, Node>,
    /// Each change is atomic. It sets or removes one name, or two for a rename.
    unsynced_names: Vec<Vec<(PathBuf, Option<Node>)>>,
    /// A removed file takes space for as long as it is open.
    handles: Vec<Weak<Mutex<Inode>>>,
    pub capacity: u64,
    /// The most space that was ever in use.
    pub peak_bytes: u64,
    /// The fault strikes after this many more of these calls.
    pub planned: Option<(Fault, Calls, u32)>,
    pub has_struck: bool,
    is_stopped: bool,
    refusals: u32,
    /// A sync is named by its file, by the change that came before it, and by this.
    pub phase: &'static str,
    last_change: String,
    pub syncs_seen: BTreeSet<String>,
    /// Syncs of this name succeed and do nothing, as if the line had been deleted from the engine.
    pub ignored_sync: Option<String>,
}

#[derive(Clone)]
enum Node {
    Directory,
    File(Arc<Mutex<Inode>>),
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    is_linked: bool,
    open_count: u32,
}

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(offset, written) => {
                bytes.resize(bytes.len().max(offset + written.len()), 0);
                bytes[*offset..][..written.len()].copy_from_slice(written);
            }
            Self::Resize(length) => bytes.resize(*length, 0),
        }
    }
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.bytes);
        self.unsynced.push(change);
    }

    fn persist_some(&mut self, random: &mut SmallRng) {
        for change in self.unsynced.drain(..) {
            match (random.random_range(0..3), change) {
                (0, _) => {}
                (1, Change::Write(offset, written)) => {
                    for (number, sector) in written.chunks(SECTOR_BYTES).enumerate().filter(|_| random.random()) {
                        Change::Write(offset + number * SECTOR_BYTES, sector.to_vec()).apply(&mut self.durable);
                    }
                }
                (_, change) => change.apply(&mut self.durable),
            }
        }
    }
}

impl Fake {
    pub fn new(seed: u64) -> Self {
        let root = BTreeMap::from([(PathBuf::from("/"), Node::Directory)]);
        Self(Arc::new(Mutex::new(Machine {
            random: SmallRng::seed_from_u64(seed),
            names: root.clone(),
            durable_names: root,
            unsynced_names: Vec::new(),
            handles: Vec::new(),
            capacity: u64::MAX,
            peak_bytes: 0,
            planned: None,
            has_struck: false,
            is_stopped: false,
            refusals: 0,
            phase: "",
            last_change: String::new(),
            syncs_seen: BTreeSet::new(),
            ignored_sync: None,
        })))
    }

    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock()
    }
}

impl Machine {
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// A new process finds all that the last one wrote, synced or not.
    pub fn restart(&mut self) {
        (self.planned, self.has_struck, self.is_stopped, self.refusals) = (None, false, false, 0);
    }

    pub fn cut_power(&mut self) {
        for change in std::mem::take(&mut self.unsynced_names).into_iter().filter(|_| self.random.random()) {
            apply_names(&mut self.durable_names, &change);
        }
        let known: BTreeSet<PathBuf> = self.durable_names.keys().cloned().collect();
        self.durable_names.retain(|path, _| path.ancestors().all(|ancestor| known.contains(ancestor)));
        self.names = self.durable_names.clone();
        self.handles.clear();
        for node in self.names.values() {
            if let Node::File(handle) = node {
                let inode = &mut *handle.lock();
                inode.persist_some(&mut self.random);
                (inode.bytes, inode.is_linked) = (inode.durable.clone(), true);
                self.handles.push(Arc::downgrade(handle));
            }
        }
        self.restart();
    }

    /// Every file that has a name, with its contents.
    pub fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let file = |(path, node): (&PathBuf, &Node)| match node {
            Node::File(inode) => Some((path.clone(), inode.lock().bytes.clone())),
            Node::Directory => None,
        };
        self.names.iter().filter_map(file).collect()
    }

    pub fn used_bytes(&mut self) -> u64 {
        self.handles.retain(|handle| handle.strong_count() > 0);
        let size = |inode: &Inode| if inode.is_linked || inode.open_count > 0 { inode.bytes.len() as u64 } else { 0 };
        self.handles.iter().filter_map(Weak::upgrade).map(|inode| size(&inode.lock())).sum()
    }

    /// Begins a call, and returns whether it must fail after having some of its effect.
    fn begin(&mut self, call: Calls) -> io::Result<bool> {
        let mut must_fail = false;
        match &mut self.planned {
            Some((_, counted, _)) if ![Calls::All, call].contains(counted) => {}
            Some((fault, _, 0)) => {
                match *fault {
                    Fault::Stop => self.is_stopped = true,
                    Fault::Error => must_fail = true,
                    Fault::NoSpace(count) => self.refusals = count,
                }
                (self.planned, self.has_struck) = (None, true);
            }
            Some((_, _, remaining)) => *remaining -= 1,
            None => {}
        }
        if self.is_stopped { Err(io::Error::other("the process is dead")) } else { Ok(must_fail) }
    }

    /// Begins a call that has no effect if it fails.
    fn begin_atomic(&mut self, call: Calls) -> io::Result<()> {
        if self.begin(call)? { Err(injected()) } else { Ok(()) }
    }

    fn take_space(&mut self, bytes: usize) -> io::Result<()> {
        let needed = self.used_bytes() + bytes as u64;
        if self.refusals > 0 || bytes > 0 && needed > self.capacity {
            self.refusals = self.refusals.saturating_sub(1);
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.peak_bytes = self.peak_bytes.max(needed);
        Ok(())
    }

    fn note(&mut self, change: &str, path: &Path) {
        if !path.ends_with("reserve") {
            self.last_change = format!("{change} {}", kind(path));
        }
    }

    /// Returns whether the sync takes effect.
    fn note_sync(&mut self, path: &Path) -> bool {
        let name = format!("{}: sync {} after {}", self.phase, kind(path), self.last_change);
        let is_ignored = self.ignored_sync.as_ref() == Some(&name);
        self.syncs_seen.insert(name);
        !is_ignored
    }

    fn change_names(&mut self, change: Vec<(PathBuf, Option<Node>)>) {
        let mark = |node: Option<&Node>, is_linked| {
            if let Some(Node::File(inode)) = node {
                inode.lock().is_linked = is_linked;
            }
        };
        change.iter().for_each(|(path, _)| mark(self.names.get(path), false));
        change.iter().for_each(|(_, node)| mark(node.as_ref(), true));
        apply_names(&mut self.names, &change);
        self.unsynced_names.push(change);
    }

    fn node(&self, path: &Path) -> io::Result<Node> {
        self.names.get(path).cloned().ok_or(io::ErrorKind::NotFound.into())
    }
}

fn apply_names(names: &mut BTreeMap<PathBuf, Node>, change: &[(PathBuf, Option<Node>)]) {
    for (path, node) in change {
        match node {
            Some(node) => names.insert(path.clone(), node.clone()),
            None => names.remove(path),
        };
    }
}

/// A file's name without its number.
fn kind(path: &Path) -> &str {
    let name = path.file_name().map_or("the parent", |name| name.to_str().unwrap());
    name.split_once('.').filter(|(number, _)| number.len() == 16).map_or(name, |(_, extension)| extension)
}

fn injected() -> io::Error {
    io::Error::other("an injected fault")
}

impl FileSystem for Fake {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn File>> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        let inode = match (machine.node(path), mode) {
            (Ok(Node::File(inode)), _) => inode,
            (Err(_), OpenMode::Create) => {
                machine.node(path.parent().unwrap())?;
                machine.take_space(0)?;
                let inode = Arc::<Mutex<Inode>>::default();
                machine.handles.push(Arc::downgrade(&inode));
                machine.change_names(vec![(path.to_owned(), Some(Node::File(inode.clone())))]);
                inode
            }
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        if mode == OpenMode::Create {
            machine.note("create", path);
            inode.lock().change(Change::Resize(0));
        }
        inode.lock().open_count += 1;
        Ok(Box::new(FakeFile { fake: self.clone(), inode, path: path.to_owned() }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        machine.take_space(0)?;
        let node = machine.node(from)?;
        machine.note("rename", from);
        machine.change_names(vec![(from.to_owned(), None), (to.to_owned(), Some(node))]);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        machine.node(path)?;
        machine.change_names(vec![(path.to_owned(), None)]);
        Ok(())
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        if machine.node(path).is_err() {
            machine.change_names(vec![(path.to_owned(), Some(Node::Directory))]);
        }
        Ok(())
    }

    fn make_private(&self, _directory: &Path) -> io::Result<()> {
        self.machine().begin_atomic(Calls::All)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        machine.node(directory)?;
        let inside = machine.names.keys().filter(|path| path.parent() == Some(directory));
        Ok(inside.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect())
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        let path = if path.ends_with("..") { path.ancestors().nth(2).unwrap() } else { path };
        let machine = &mut *self.machine();
        machine.begin_atomic(Calls::Syncs)?;
        if machine.note_sync(path) {
            for change in machine.unsynced_names.extract_if(.., |change| change[0].0.parent() == Some(path)) {
                apply_names(&mut machine.durable_names, &change);
            }
        }
        Ok(())
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        machine.note("take", path);
        Ok(Box::new(()))
    }

    fn available_bytes(&self, _path: &Path) -> io::Result<u64> {
        let mut machine = self.machine();
        machine.begin_atomic(Calls::All)?;
        let used = machine.used_bytes();
        Ok(machine.capacity.saturating_sub(used))
    }
}

struct FakeFile {
    fake: Fake,
    inode: Arc<Mutex<Inode>>,
    path: PathBuf,
}

impl Drop for FakeFile {
    fn drop(&mut self) {
        self.inode.lock().open_count -= 1;
    }
}

impl File for FakeFile {
    fn read_at(&self, offset: u64, length: usize, _mode: ReadMode) -> io::Result<Vec<u8>> {
        self.fake.machine().begin_atomic(Calls::Reads)?;
        let inode = self.inode.lock();
        let bytes = inode.bytes.get(offset as usize..offset as usize + length);
        bytes.map(<[u8]>::to_vec).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut machine = self.fake.machine();
        let must_fail = machine.begin(Calls::All)?;
        let growth = (offset as usize + bytes.len()).saturating_sub(self.inode.lock().bytes.len());
        let has_partial_effect = must_fail || machine.refusals > 0;
        let outcome = if must_fail { Err(injected()) } else { machine.take_space(growth) };
        let length = match outcome {
            Ok(()) => bytes.len(),
            Err(_) if has_partial_effect => machine.random.random_range(0..=2 * bytes.len()).min(bytes.len()),
            Err(_) => 0,
        };
        machine.note("write", &self.path);
        if length > 0 {
            self.inode.lock().change(Change::Write(offset as usize, bytes[..length].to_vec()));
        }
        outcome
    }

    fn length(&self) -> io::Result<u64> {
        self.fake.machine().begin_atomic(Calls::All)?;
        Ok(self.inode.lock().bytes.len() as u64)
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        let mut machine = self.fake.machine();
        machine.begin_atomic(Calls::All)?;
        machine.note("truncate", &self.path);
        self.inode.lock().change(Change::Resize(length as usize));
        Ok(())
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        let mut machine = self.fake.machine();
        machine.begin_atomic(Calls::All)?;
        let growth = (length as usize).saturating_sub(self.inode.lock().bytes.len());
        machine.take_space(growth)?;
        self.inode.lock().change(Change::Resize(length as usize));
        Ok(())
    }

    fn sync_data(&self) -> io::Result<()> {
        let mut machine = self.fake.machine();
        let must_fail = machine.begin(Calls::Syncs)?;
        let inode = &mut *self.inode.lock();
        // As on Linux, what a failed sync did not write stays readable, and no later sync writes it.
        if must_fail {
            inode.persist_some(&mut machine.random);
            return Err(injected());
        }
        if machine.note_sync(&self.path) {
            inode.unsynced.drain(..).for_each(|change| change.apply(&mut inode.durable));
        }
        Ok(())
    }
}
