//! The audit log: each admin change, with the name of its token.

use crate::{
    access::Caller,
    model::{Kind, Name, Ttl},
    store::{Admin, Witness},
};

/// The actor calls the witness, so a change is logged even if its caller has left.
pub fn witness(caller: &Caller, name: &Name) -> Witness {
    let (caller, name) = (caller.clone(), name.clone());
    Box::new(move |change, error| {
        macro_rules! audit {
            ($level:ident, $($fields:tt)+) => {
                tracing::$level!(target: "lapsedb::audit", token = ?caller.name(), container = ?&*name, $($fields)+)
            };
        }
        match (change, error) {
            (_, Some(error)) if error.kind() == Kind::Uncertain => audit!(warn, ?change, "a change may have been made"),
            (_, Some(_)) => {}
            (Admin::Create(container), None) => {
                audit!(info, default_ttl = container.default_ttl.map(Ttl::seconds), "container created");
            }
            (Admin::Update(update), None) => audit!(
                info,
                request_units_per_second = update.throughput.map(|throughput| throughput.per_second()),
                key_only_events = update.key_only_events,
                event_retention_seconds = update.event_retention.map(|retention| retention.as_secs()),
                "container updated"
            ),
            (Admin::SetDefaultTtl { default: Some(ttl), force }, None) => {
                audit!(info, seconds = ttl.seconds(), force, "default TTL set");
            }
            (Admin::SetDefaultTtl { default: None, .. }, None) => audit!(info, "default TTL removed"),
            (Admin::Delete { force }, None) => audit!(info, force, "container deleted"),
            (Admin::Subscribe { name, .. }, None) => audit!(info, subscription = ?&**name, "subscription created"),
            (Admin::Unsubscribe { name, force }, None) => {
                audit!(info, subscription = ?&**name, force, "subscription deleted");
            }
        }
    })
}

pub fn backup_started(caller: &Caller) {
    tracing::info!(target: "lapsedb::audit", token = ?caller.name(), "backup started");
}
