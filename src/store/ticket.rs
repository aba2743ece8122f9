//! What one call may use: its time, and its shares of the server's memory.
//!
//! A reply is admitted before it is built. The store asks the ticket for room once it knows how large
//! the reply will be. If there is none, the work fails before it has had any effect, and the ticket
//! remembers how much was wanted, so that the caller can wait for that and try again.

use std::time::Instant;

use parking_lot::Mutex;

use crate::{
    model::{Error, Result},
    quota::Permit,
};

/// A smaller reply is bounded well enough by the limits on streams and connections.
const COUNTED_REPLY_BYTES: usize = 4 << 10;
/// A growing page asks for room in steps of at most this.
const LARGEST_STEP_BYTES: usize = 256 << 10;

/// The default has no limits.
#[derive(Default)]
pub struct Ticket {
    deadline: Option<Instant>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    request: Option<Permit>,
    reply: Option<Permit>,
    wanted: Option<usize>,
}

impl Ticket {
    pub fn new(deadline: Option<Instant>, reply: Option<Permit>) -> Self {
        Self { deadline, memory: Mutex::new(Memory { request: None, reply, wanted: None }) }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Counts the request's memory while the call, or a command that it left behind, has this ticket.
    pub fn hold_request(&self, permit: Option<Permit>) {
        self.memory.lock().request = permit;
    }

    /// Makes sure of room for a reply of `bytes` in all.
    pub fn reserve_reply(&self, bytes: usize) -> Result<()> {
        if bytes < COUNTED_REPLY_BYTES {
            return Ok(());
        }
        let memory = &mut *self.memory.lock();
        let rounded = bytes.next_power_of_two().min(bytes.next_multiple_of(LARGEST_STEP_BYTES));
        if memory.reply.as_mut().is_none_or(|permit| permit.try_grow_to(rounded)) {
            return Ok(());
        }
        memory.wanted = Some(rounded);
        Err(Error::overloaded("too many replies are waiting to be read"))
    }

    /// If room for the reply was refused, a wait for it.
    pub fn wait_for_room(&self) -> Option<impl Future<Output = ()>> {
        let memory = &mut *self.memory.lock();
        let room = memory.reply.as_mut()?.exchange(memory.wanted.take()?);
        Some(async {
            let permit = room.await;
            self.memory.lock().reply = Some(permit);
        })
    }

    /// The permit for a reply that has been built and takes `bytes`, unless that is too small to count.
    pub fn finish_reply(&self, bytes: usize) -> Option<Permit> {
        let memory = &mut *self.memory.lock();
        memory.wanted = None;
        let permit = memory.reply.as_mut()?;
        permit.resize(if bytes < COUNTED_REPLY_BYTES { 0 } else { bytes });
        (permit.amount() > 0).then(|| permit.split_off())
    }
}
