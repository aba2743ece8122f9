//! The audit log: each admin change, with the name of its token.

use std::sync::Arc;

use crate::{
    access::Caller,
    model::{Kind, Name, SubscriptionUpdate, Ttl},
    store::{Admin, Witness},
};

/// The actor calls the witness, so a change is logged even if its caller has left.
pub fn witness(caller: &Caller, name: &Name) -> Witness {
    let (caller, name) = (caller.clone(), name.clone());
    Arc::new(move |change, error| {
        macro_rules! audit {
            ($level:ident, $($fields:tt)+) => {
                tracing::$level!(target: "lapsedb::audit", token = ?caller.name(), container = ?&*name, $($fields)+)
            };
        }
        match (change, error) {
            (_, Some(error)) if error.kind() == Kind::Uncertain => {
                audit!(warn, change = <&str>::from(change), "a change may have been made")
            }
            (_, Some(_)) => {}
            (Admin::Create(_), None) if name.is_database_record() => audit!(info, "database created"),
            (Admin::Delete { .. }, None) if name.is_database_record() => audit!(info, "database deleted"),
            (Admin::Create(container), None) => {
                audit!(info, default_ttl = container.default_ttl.map(Ttl::seconds), "container created");
            }
            (Admin::Update(update), None) => audit!(
                info,
                request_units_per_second = update.throughput.map(|throughput| throughput.per_second()),
                key_only_events = update.key_only_events,
                change_feed = update.change_feed.map(<&str>::from),
                event_retention_seconds = update.event_retention.map(|retention| retention.as_secs()),
                "container updated"
            ),
            (Admin::Redefine { default, .. }, None) => {
                audit!(info, default_ttl = default.map(Ttl::seconds), force = true, "container definition replaced");
            }
            (Admin::SetDefaultTtl { default: Some(ttl), force }, None) => {
                audit!(info, seconds = ttl.seconds(), force, "default TTL set");
            }
            (Admin::SetDefaultTtl { default: None, .. }, None) => audit!(info, "default TTL removed"),
            (Admin::Delete { force }, None) => audit!(info, force, "container deleted"),
            (Admin::Subscribe { name, options, .. }, None) => {
                audit!(info, subscription = ?&**name, push_host = push_host(options), "subscription created");
            }
            (Admin::UpdateSubscription { name, update }, None) => audit!(
                info,
                subscription = ?&**name,
                max_attempts = update.max_attempts.map(Option::unwrap_or_default),
                filter_changed = update.filter.is_some(),
                push_host = push_host(update),
                push_secret_changed = update.push_secret.is_some(),
                "subscription updated"
            ),
            (Admin::Seek { name, start, force }, None) => {
                audit!(info, subscription = ?&**name, ?start, force, "subscription moved")
            }
            (Admin::Unsubscribe { name, force }, None) => {
                audit!(info, subscription = ?&**name, force, "subscription deleted");
            }
            (Admin::CreateIndex(index), None) => {
                audit!(info, index = ?&*index.name, unique = index.is_unique, "index created")
            }
            (Admin::DeleteIndex(name), None) => audit!(info, index = ?&**name, "index deleted"),
            (Admin::EndBuilds, None) => {}
        }
    })
}

/// The rest of the URL may hold a credential.
fn push_host(update: &SubscriptionUpdate) -> Option<String> {
    Some(update.push_endpoint.as_ref()?.as_ref()?.parse::<http::Uri>().ok()?.host()?.to_owned())
}

/// No `count` stands for all of them.
pub fn redrive_started(caller: &Caller, container: &Name, subscription: &Name, count: Option<usize>, drop: bool) {
    let (token, container, subscription) = (caller.name(), &**container, &**subscription);
    tracing::info!(target: "lapsedb::audit", ?token, ?container, ?subscription, count, drop, "redrive started");
}

pub fn backup_started(caller: &Caller, container: Option<&str>) {
    tracing::info!(target: "lapsedb::audit", token = ?caller.name(), container = container.map(tracing::field::debug), "backup started");
}
