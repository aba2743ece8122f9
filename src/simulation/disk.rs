//! An engine whose commits can fail and whose power can be cut, and the faults planted in it.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use prost::Message;

use crate::{
    model::{Error, FeedEntry, Header, Reason, Result},
    storage::{
        Lane, Snapshot, Storage, Traits, Transaction,
        embedded::{
            Embedded,
            disk::tests::crashing::CrashingEngine,
            engine::{Engine, Meanwhile, View, Write},
            layout::{PREFIX_BYTES, STATE, Table},
            memory::Map,
        },
        records::{FeedEntryRecord, HeaderRecord, decode},
    },
};

const SHARD: u8 = Table::Shards as u8;
const ITEM: u8 = Table::Items as u8;
const INDEX_ENTRY: u8 = Table::Indexes as u8;
const EVENT: u8 = Table::Events as u8;
const CHANGE: u8 = Table::Feed as u8;
const LEASE_RETURN: u8 = Table::Returns as u8;

/// A defect that a checker must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    LateWriteTime,
    ForgottenFloor,
    NoSync,
    KeptIndexEntry,
    LostEvent,
    OneContainerToAStep,
    KeptLease,
    LostChange,
    ForgottenBatch,
}

/// A way for a commit to fail that the store must survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing is written, and the next commit may succeed.
    Refused,
    /// The writes are made but not synced. No commit succeeds until a restart.
    Unsynced,
    /// The same, except that the writes did reach the disk.
    Applied,
}

#[derive(Default)]
pub struct State {
    written: Map,
    synced: Map,
    /// If set, it takes every commit that reaches the disk, and serves every read.
    real: Option<CrashingEngine>,
    fault: Option<Fault>,
    pub poisoned: bool,
    pub is_full: bool,
    /// What befalls the next commit, and what befell the last.
    pub planned: Option<Failure>,
    pub failed: Option<Failure>,
}

#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

impl Disk {
    pub fn new(fault: Option<Fault>) -> Self {
        Self(Arc::new(Mutex::new(State { fault, ..State::default() })))
    }

    pub fn with_real_engine(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { real: Some(CrashingEngine::new(seed)), ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Opens what a power cut would leave.
    pub fn boot(&self) -> Box<dyn Storage> {
        let mut state = self.state();
        (state.written, state.poisoned) = (state.synced.clone(), false);
        state.real = state.real.take().map(CrashingEngine::after_power_cut);
        let fault = state.fault;
        drop(state);
        let storage = Embedded::new(Box::new(self.clone())).unwrap();
        if fault == Some(Fault::OneContainerToAStep) { Box::new(Narrow(storage)) } else { Box::new(storage) }
    }

    pub fn key_count(&self) -> usize {
        self.view().count_keys(vec![0]..vec![u8::MAX]).unwrap() as usize
    }
}

impl Engine for Disk {
    fn view(&self) -> Arc<dyn View> {
        let state = self.state();
        state.real.as_ref().map_or_else(|| Arc::new(state.written.clone()) as _, CrashingEngine::view)
    }

    fn commit(&self, mut writes: Vec<Write>) -> Result<()> {
        let mut keys: Vec<&[u8]> = writes.iter().map(|write| &write.key[..]).collect();
        keys.sort_unstable();
        check!(Durable, keys.windows(2).all(|pair| pair[0] != pair[1]), "one commit writes a key twice");

        let state = &mut *self.state();
        state.failed = if state.poisoned { Some(Failure::Refused) } else { state.planned.take() };
        if state.failed == Some(Failure::Refused) {
            return Err(Error::new(Reason::StorageFailed, "the disk refused the commit"));
        }
        let is_present = |write: &Write| state.written.get(&write.key).unwrap().is_some();
        let is_honest = state.fault.is_some() || !writes.iter().any(|write| write.is_new && is_present(write));
        check!(Durable, is_honest, "a write that is marked as new replaces a key");
        if let Some(fault) = state.fault {
            writes = writes.into_iter().filter_map(|write| fault.spoil(write)).collect();
        }
        if let Some(real) = state.real.as_mut().filter(|_| state.failed != Some(Failure::Unsynced)) {
            real.commit(writes.clone());
        }
        state.written.apply(writes);
        if state.failed != Some(Failure::Unsynced) && state.fault != Some(Fault::NoSync) {
            state.synced = state.written.clone();
        }
        state.poisoned = state.failed.is_some();
        if state.poisoned { Err(Error::uncertain("the sync failed")) } else { Ok(()) }
    }

    fn commit_overlapping(&self, writes: Vec<Write>, meanwhile: Meanwhile) -> Result<()> {
        let outcome = self.commit(writes);
        let (failed, written) = {
            let state = self.state();
            (state.failed, state.written.clone())
        };
        match failed {
            None => meanwhile(self.view()),
            Some(Failure::Unsynced | Failure::Applied) => meanwhile(Arc::new(written)),
            Some(Failure::Refused) => {}
        }
        outcome
    }

    fn has_failed(&self) -> bool {
        self.state().poisoned
    }

    fn is_full(&self) -> bool {
        self.state().is_full
    }

    fn blocks(&self) -> bool {
        false
    }
}

impl Fault {
    fn spoil(self, mut write: Write) -> Option<Write> {
        match (self, write.key[0], &mut write.value) {
            (Self::LateWriteTime, ITEM, Some(value)) => {
                let mut header = Header::from(decode::<HeaderRecord>(value).unwrap());
                (header.update_time, header.countdown_start) =
                    (header.update_time.next(), header.countdown_start.next());
                *value = HeaderRecord::without_key(&header).encode_to_vec().into();
            }
            (Self::ForgottenFloor, SHARD, Some(value)) if write.key[PREFIX_BYTES] == STATE => {
                // Of two values for one field the last counts, and the floor is the first field.
                let mut state = value.to_vec();
                prost::encoding::int64::encode(1, &0, &mut state);
                *value = state.into();
            }
            (Self::ForgottenBatch, CHANGE, Some(value)) => {
                let entry = FeedEntry::try_from(decode::<FeedEntryRecord>(value).unwrap()).unwrap();
                *value = FeedEntryRecord::from(&FeedEntry { batch: entry.number, ..entry }).encode_to_vec().into();
            }
            (Self::LostChange, CHANGE, Some(_)) if write.key.last() == Some(&30) => return None,
            (Self::LostEvent, EVENT, Some(_)) if write.key.last() == Some(&3) => return None,
            (Self::KeptIndexEntry, INDEX_ENTRY, None) | (Self::KeptLease, LEASE_RETURN, None) => return None,
            _ => {}
        }
        Some(write)
    }
}

/// Storage that lets a step serve only one container.
struct Narrow(Embedded);

impl Storage for Narrow {
    fn traits(&self) -> Traits {
        Traits { shards_per_transaction: 1, ..self.0.traits() }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        self.0.snapshot()
    }

    fn begin(&self, lane: Lane) -> Result<Box<dyn Transaction>> {
        self.0.begin(lane)
    }

    fn tend(&self) -> Result<()> {
        self.0.tend()
    }

    fn reclaim(&self) -> Result<()> {
        self.0.reclaim()
    }

    fn disk_bytes(&self) -> Result<u64> {
        self.0.disk_bytes()
    }
}
