//! The calls that change something, and how they are shown.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Error, Result};
use futures_util::{StreamExt, stream};
use serde_json::{Map, json};

use super::{fields::Change, file::place};
use crate::{
    cli::{
        connection::{Connection, call},
        output::{Object, Show},
    },
    proto::*,
};

/// So many containers are worked on at once, to share the server's commits and the network's round trips.
pub const CONTAINERS_AT_ONCE: usize = 32;

pub struct Step {
    pub request: Request,
    pub changes: Vec<Change>,
    /// What it expires or deletes. If any step has one, none is taken without `--force`.
    pub loss: Option<String>,
}

pub enum Request {
    CreateContainer(CreateContainerRequest),
    UpdateContainer(UpdateContainerRequest),
    SetTtl { container: String, seconds: Option<i32> },
    DeleteContainer(DeleteContainerRequest),
    CreateIndex(CreateIndexRequest),
    DeleteIndex(DeleteIndexRequest),
    CreateSubscription(CreateSubscriptionRequest),
    UpdateSubscription(UpdateSubscriptionRequest),
    DeleteSubscription(DeleteSubscriptionRequest),
}

/// Takes each container's steps in order. After a failure it begins no further container, but finishes the others that it
/// has begun, or one might be left without an index. No container is deleted until all the other steps are taken.
///
/// Returns the steps that it took, and those that failed.
pub async fn take_all(steps: Vec<Step>, connection: &Connection, force: bool) -> (Vec<Step>, Vec<(Step, Error)>) {
    let (has_failed, mut outcomes) = (AtomicBool::new(false), Vec::new());
    let take_in_order = async |steps: &[Step]| {
        let (mut outcomes, mut goes_on) = (Vec::new(), !has_failed.load(Relaxed));
        for step in steps {
            let outcome = if goes_on { Some(step.take(connection, force).await) } else { None };
            goes_on = matches!(outcome, Some(Ok(())));
            has_failed.fetch_or(!goes_on, Relaxed);
            outcomes.push(outcome);
        }
        outcomes
    };
    let deletes = |step: &Step| matches!(step.request, Request::DeleteContainer(_));
    for stage in steps.chunk_by(|one, other| deletes(one) == deletes(other)) {
        let containers = stream::iter(stage.chunk_by(|one, other| one.subject().1 == other.subject().1));
        outcomes.extend(containers.map(&take_in_order).buffered(CONTAINERS_AT_ONCE).concat().await);
    }

    let (mut taken, mut failures) = (Vec::new(), Vec::new());
    for (step, outcome) in steps.into_iter().zip(outcomes) {
        match outcome {
            Some(Ok(())) => taken.push(step),
            Some(Err(error)) => failures.push((step, error)),
            None => {}
        }
    }
    (taken, failures)
}

impl Step {
    pub fn deletion(request: Request, loss: String) -> Self {
        Self { request, changes: Vec::new(), loss: Some(loss) }
    }

    /// Without `force` the server guards a TTL itself, since items may have aged since the plan counted them.
    async fn take(&self, connection: &Connection, force: bool) -> Result<()> {
        match &self.request {
            Request::CreateContainer(request) => call!(connection.admin.create_container(request)).map(drop),
            Request::UpdateContainer(request) => call!(connection.admin.update_container(request)).map(drop),
            Request::SetTtl { container, seconds: Some(seconds) } => {
                let (container, seconds) = (container.clone(), *seconds);
                let request = SetDefaultTimeToLiveRequest { container, seconds, force, ..Default::default() };
                call!(connection.admin.set_default_time_to_live(request)).map(drop)
            }
            Request::SetTtl { container, seconds: None } => {
                let request = RemoveDefaultTimeToLiveRequest { container: container.clone(), ..Default::default() };
                call!(connection.admin.remove_default_time_to_live(request)).map(drop)
            }
            Request::DeleteContainer(request) => call!(connection.admin.delete_container(request)).map(drop),
            Request::CreateIndex(request) => call!(connection.admin.create_index(request)).map(drop),
            Request::DeleteIndex(request) => call!(connection.admin.delete_index(request)).map(drop),
            Request::CreateSubscription(request) => call!(connection.admin.create_subscription(request)).map(drop),
            Request::UpdateSubscription(request) => call!(connection.admin.update_subscription(request)).map(drop),
            Request::DeleteSubscription(request) => call!(connection.admin.delete_subscription(request)).map(drop),
        }
        .map_err(Into::into)
    }

    /// Its verb, its container, and the kind and name of the part of that which it concerns.
    fn subject(&self) -> (&'static str, &str, Option<(&'static str, &str)>) {
        match &self.request {
            Request::CreateContainer(it) => ("create", &it.container, None),
            Request::UpdateContainer(it) => ("update", &it.container, None),
            Request::SetTtl { container, .. } => ("update", container, None),
            Request::DeleteContainer(it) => ("delete", &it.container, None),
            Request::CreateIndex(it) => ("create", &it.container, Some(("index", &it.index))),
            Request::DeleteIndex(it) => ("delete", &it.container, Some(("index", &it.index))),
            Request::CreateSubscription(it) => ("create", &it.container, Some(("subscription", &it.subscription))),
            Request::UpdateSubscription(it) => ("update", &it.container, Some(("subscription", &it.subscription))),
            Request::DeleteSubscription(it) => ("delete", &it.container, Some(("subscription", &it.subscription))),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, container, part) = self.subject();
        write!(formatter, "{verb} {}", place(container, part))
    }
}

impl Show for Step {
    fn json(&self) -> String {
        let (verb, container, part) = self.subject();
        let changes =
            self.changes.iter().map(|Change { field, from, to }| (field.clone(), json!({ "from": from, "to": to })));
        Object::default()
            .with("action", verb)
            .with("kind", part.map_or("container", |(kind, _)| kind))
            .with("container", container)
            .with("name", part.map_or(container, |(_, name)| name))
            .with("changes", changes.collect::<Map<_, _>>())
            .with("loss", &self.loss)
            .end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let updates = self.changes.iter().filter(|_| self.subject().0 == "update");
        let updates: Vec<_> = updates.map(|Change { field, from, to }| format!("{field}: {from} -> {to}")).collect();
        vec![
            ("change", self.to_string()),
            ("settings", updates.join(", ")),
            ("loss", self.loss.clone().unwrap_or_default()),
        ]
    }
}
