//! What one call may use: its time, and its shares of the server's memory.
//!
//! A reply is admitted before it is built. The store asks the ticket for room once it knows how large
//! the reply will be. If there is none, the work fails before it has had any effect, and the ticket
//! remembers how much was wanted, so that the caller can wait for that and try again.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{
    model::{Error, Name, Result},
    quota::{Holder, NestedPermit, NestedQuota, Permit},
};

/// A smaller reply is bounded well enough by the limits on streams and connections.
const COUNTED_REPLY_BYTES: usize = 4 << 10;
const LARGE_REPLY_BYTES: usize = 256 << 10;
/// A growing page asks for room in steps of at most this.
const LARGEST_STEP_BYTES: usize = 256 << 10;

/// The default has no limits.
#[derive(Default)]
pub struct Ticket {
    deadline: Option<Instant>,
    /// The quota for replies, and the connection that they go to.
    replies: Option<(Arc<NestedQuota>, Holder)>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    container: Option<Name>,
    request: Option<Permit>,
    reply: Option<NestedPermit>,
    wanted: Option<usize>,
}

impl Ticket {
    pub fn new(deadline: Option<Instant>, replies: Option<(Arc<NestedQuota>, Holder)>) -> Self {
        Self { deadline, replies, memory: Mutex::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Counts the request's memory while the call, or a command that it left behind, has this ticket.
    /// Its replies count against the same container.
    pub fn hold_request(&self, container: Name, permit: Permit) {
        let memory = &mut *self.memory.lock();
        (memory.container, memory.request) = (Some(container), Some(permit));
    }

    pub fn container(&self) -> Option<Name> {
        self.memory.lock().container.clone()
    }

    pub fn release_request(&self) {
        self.memory.lock().request = None;
    }

    /// Makes sure of room for a reply of `bytes` in all.
    pub fn reserve_reply(&self, bytes: usize) -> Result<()> {
        if bytes < COUNTED_REPLY_BYTES {
            return Ok(());
        }
        let memory = &mut *self.memory.lock();
        if memory.reply.as_ref().is_some_and(|permit| permit.amount() >= bytes) {
            return Ok(());
        }
        let rounded = bytes.next_power_of_two().min(bytes.next_multiple_of(LARGEST_STEP_BYTES));
        memory.reply = self.take_permit(memory);
        if memory.reply.as_mut().is_none_or(|permit| permit.try_grow_to(rounded)) {
            return Ok(());
        }
        memory.wanted = Some(rounded);
        Err(Error::overloaded("too many replies are waiting to be read"))
    }

    /// The container of the reply, if much room is reserved for that.
    pub fn large_reply(&self) -> Option<Name> {
        let memory = self.memory.lock();
        memory
            .reply
            .as_ref()
            .filter(|permit| permit.amount() > LARGE_REPLY_BYTES)
            .and_then(|_| memory.container.clone())
    }

    /// If room for the reply was refused, a wait for it.
    pub fn wait_for_room(&self) -> Option<impl Future<Output = ()>> {
        let memory = &mut *self.memory.lock();
        let (wanted, mut permit) = (memory.wanted.take()?, memory.reply.take()?);
        Some(async move {
            permit.wait_for(wanted).await;
            self.memory.lock().reply = Some(permit);
        })
    }

    /// Gives back the room for a reply that is not coming yet.
    pub fn release_reply(&self) {
        self.finish_reply(0);
    }

    /// The permit for a reply that has been built and takes `bytes`, unless that is too small to count.
    pub fn finish_reply(&self, bytes: usize) -> Option<NestedPermit> {
        let memory = &mut *self.memory.lock();
        memory.wanted = None;
        if bytes < COUNTED_REPLY_BYTES {
            memory.reply = None;
            return None;
        }
        let mut permit = self.take_permit(memory)?;
        permit.resize(bytes);
        Some(permit)
    }

    fn take_permit(&self, memory: &mut Memory) -> Option<NestedPermit> {
        let (quota, connection) = self.replies.as_ref()?;
        let container = || memory.container.clone().map_or(Holder::Anyone, Holder::Container);
        Some(memory.reply.take().unwrap_or_else(|| quota.empty(container(), connection.clone())))
    }
}
