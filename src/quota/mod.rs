//! A bound on memory or slots that no one holder can exhaust.
//!
//! A holder may take more only while what it then has stays below a fixed multiple of what is left
//! free. Network switches share their buffers among ports in the same way, as *dynamic thresholds*.
//! So one holder can use most of an idle quota, busy holders end up with equal shares, and some room
//! stays free for a newcomer, unless there are so many holders that each has a single permit.

mod flat;
mod nested;
mod round_robin;

pub use self::{
    flat::{Holder, Permit, Quota},
    nested::{NestedPermit, NestedQuota},
    round_robin::RoundRobin,
};
