//! The bounds on what requests may hold. [`super::outbox`] has the one on replies.

use crate::quota::Quota;

const MIB: usize = 1 << 20;
/// Requests up to this size have a bound of their own, so that a flood of large ones spares them.
pub const SMALL_REQUEST_BYTES: usize = 32 << 10;
/// Roughly what any call takes, beside its request.
pub const CALL_BYTES: usize = 2 << 10;

pub struct Quotas {
    /// Bytes of requests that are still arriving, by connection: their containers are not known yet.
    pub arriving: Quota,
    /// Bytes of requests that are being worked on or wait for the actor, by container.
    pub small_requests: Quota,
    pub large_requests: Quota,
    /// Threads that parse or compress large messages, by container or connection.
    pub threads: Quota,
    /// Large replies that are about to be encoded, by container.
    pub encoders: Quota,
    /// Open streams, by container.
    pub watches: Quota,
    pub bulk_writes: Quota,
}

impl Default for Quotas {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            arriving: Quota::new(32 * MIB, 64 * MIB).with_minimum(2 * SMALL_REQUEST_BYTES),
            small_requests: Quota::new(48 * MIB, 64 * MIB),
            large_requests: Quota::new(48 * MIB, 96 * MIB),
            threads: Quota::new(cores, 2 * cores),
            encoders: Quota::new(cores.div_ceil(2), cores.div_ceil(2)),
            watches: Quota::new(10_000, 12_000),
            bulk_writes: Quota::new(32, 48),
        }
    }
}
