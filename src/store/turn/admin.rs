//! An admin's change: one turn of each of a container's shards, all at one instant and in one commit.
//!
//! Every guard runs on all the shards before any of them is changed.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use super::{Context, Decision, Turn, indexes, subscriptions};
use crate::{
    model::{Error, Index, Postdating, Reason, Result, SettingsUpdate, Shard, Timestamp, Ttl, limits, quote},
    storage::{Changes, Effect, Lane},
    store::{
        command::{Admin, Answer, Request},
        expiry,
        mailbox::Work,
    },
};

/// How many expired items a guard passes over before it moves to the slow lane.
const FAST_GUARD_ITEMS: usize = 1000;

/// Each of `group` is at the change. `stored` has those of them that exist.
pub fn administer(context: Context, stored: &[Arc<Shard>], group: &mut [Work]) -> Result<Vec<Decision>> {
    let (command, name) = (&group[0].commands[0], &group[0].name.container);
    let Request::Admin { change, etag, .. } = &command.request else {
        return Err(Error::internal("a container's first shard lacks an admin's change"));
    };
    let refusal = match (stored.first(), command.request.creation()) {
        _ if command.is_abandoned() => Error::timed_out(),
        (None, None) => Error::container_not_found(name),
        (None, Some(container)) => {
            let (id, now) = (rand::random(), context.time.now());
            let create = |work: &Work| {
                let shard = Arc::new(Shard::new(work.name.clone(), container, id, now));
                let (answers, wake_time) =
                    (vec![Ok(Answer::Administered(shard.settings.clone()))], shard.wake_time(now, now));
                Decision {
                    is_in_mass_expiry: false,
                    is_behind: false,
                    changes: Changes { wake_time: Some(wake_time), ..Changes::new(shard, Effect::Durable) },
                    answers,
                    bytes: 0,
                }
            };
            return Ok(group.iter().map(create).collect());
        }
        (Some(first), Some(_)) => first.settings.check_restored().err().unwrap_or_else(|| {
            Error::new(Reason::ContainerExists, format!("the container {} exists; choose another name", quote(name)))
        }),
        (Some(first), None) if usize::from(first.settings.schema.shard_count) != group.len() => {
            Error::container_recreated()
        }
        (Some(_), None) if stored.len() < group.len() => return Err(Error::damaged("a container lacks a shard")),
        (Some(_), None) => return change_all(context, stored, change, etag.as_deref()),
    };
    for command in group.iter_mut().filter_map(|work| work.commands.pop_front()) {
        command.answer(Err(refusal.clone()));
    }
    Ok(Vec::new())
}

fn change_all(context: Context, stored: &[Arc<Shard>], change: &Admin, etag: Option<&str>) -> Result<Vec<Decision>> {
    let time = context.time.read(stored.iter().map(|shard| shard.state.floor).fold(Timestamp(0), Timestamp::max));
    let mut turns: Vec<Turn> = stored.iter().map(|shard| Turn::new(context, shard, time)).collect();
    let mut run = || {
        turns.iter_mut().try_for_each(|turn| turn.before_commands(|_| true))?;
        match turns[0].shard.settings.check_etag(etag).and_then(|()| apply(&mut turns, change)) {
            Err(error) if error.is_fault() => Err(error),
            outcome => turns.iter_mut().try_for_each(Turn::after_commands).map(|()| outcome),
        }
    };
    let outcome = run().inspect_err(|_| turns.iter().for_each(Turn::abandon))?;
    if turns[0].effect != Effect::Delete {
        indexes::end_builds(&mut turns);
    }
    let finish = |turn: Turn| {
        let answer = outcome.clone().map(|()| Answer::Administered(turn.shard.settings.clone()));
        turn.finish(vec![answer])
    };
    Ok(turns.into_iter().map(finish).collect())
}

/// Changes nothing if it fails.
fn apply(turns: &mut [Turn], change: &Admin) -> Result<()> {
    match *change {
        Admin::Create(_) => return Err(Error::internal("a container that exists was to be created")),
        Admin::Update(ref update) => {
            check_update(&turns[0].shard, update)?;
            turns.iter_mut().for_each(|turn| turn.shard.update(update, turn.now));
        }
        Admin::Redefine { default, ref update } => {
            check_update(&turns[0].shard, update)?;
            if turns[0].shard.settings.policy.default_ttl() != default {
                set_default_ttl(turns, default, true)?;
            }
            turns.iter_mut().for_each(|turn| turn.shard.update(update, turn.now));
        }
        Admin::SetDefaultTtl { default, force } => set_default_ttl(turns, default, force)?,
        Admin::Delete { force } => return delete(turns, force),
        Admin::Subscribe { ref name, ref start, ref options } => subscriptions::create(turns, name, start, options)?,
        Admin::UpdateSubscription { ref name, ref update } => subscriptions::update(turns, name, update)?,
        Admin::Seek { ref name, ref start, force } => subscriptions::seek(turns, name, start, force)?,
        Admin::Unsubscribe { ref name, force } => subscriptions::delete(turns, name, force)?,
        Admin::CreateIndex(ref definition) => indexes::create(turns, definition)?,
        Admin::DeleteIndex(ref name) => indexes::delete(turns, name)?,
        Admin::EndBuilds => {}
    }
    turns.iter_mut().for_each(|turn| turn.effect = Effect::Durable);
    Ok(())
}

fn check_update(first: &Shard, update: &SettingsUpdate) -> Result<()> {
    update.throughput.map_or(Ok(()), |throughput| throughput.check_division(first.settings.schema.shard_count))?;
    let key_only_events = update.key_only_events.unwrap_or(first.settings.key_only_events);
    update.change_feed.unwrap_or(first.settings.change_feed).check_with(key_only_events)?;
    if update.key_only_events == Some(true) {
        first.live_subscriptions().try_for_each(|each| each.options.check_filter(true))?;
    }
    Ok(())
}

fn set_default_ttl(turns: &mut [Turn], default: Option<Ttl>, force: bool) -> Result<()> {
    for turn in turns.iter() {
        turn.check_guard_is_short()?;
        if !force && expiry::walk_doomed(turn.storage, turn.stored, default, turn.now, || Break(()))?.is_break() {
            return Err(Error::would_expire(None));
        }
    }
    // Turning TTL off is always possible. Nothing expires while it is, so that adds one period at most.
    if default.is_some() && turns.iter().any(|turn| turn.shard.settings.policy.past.len() >= limits::PAST_SETTINGS) {
        let message = format!(
            "items that expired under {} earlier TTL settings still wait for the purge; let it catch up, \
             or raise request_units_per_second",
            limits::PAST_SETTINGS
        );
        return Err(Error::new(Reason::PurgeBehind, message));
    }
    for turn in turns {
        turn.shard.set_default_ttl(default, turn.now);
        // Whether an item outlives a probation depends on the default.
        turn.shard.state.postdating.iter_mut().for_each(Postdating::begin_pass);
    }
    Ok(())
}

fn delete(turns: &mut [Turn], force: bool) -> Result<()> {
    if !force {
        for turn in turns.iter() {
            let (shard, state) = (&turn.shard, &turn.shard.state);
            // Items that wait for the purge are absent, but their expirations are owed to subscriptions.
            let mut owed =
                shard.live_subscriptions().map(|each| each.backlog_count(&state.log) + each.dead_letters.count);
            if owed.any(|count| count + state.items.count > 0) || turn.holds_live_item()? {
                let message = "the container holds items or unacknowledged expirations; set force to delete them too";
                return Err(Error::new(Reason::ContainerNotEmpty, message));
            }
        }
        for Turn { shard, .. } in turns.iter() {
            shard.live_subscriptions().try_for_each(|each| each.check_filtered(shard.state.log.last))?;
        }
    }
    turns.iter_mut().for_each(|turn| turn.effect = Effect::Delete);
    Ok(())
}

impl Turn<'_> {
    /// A guard is one seek in each index, unless expired items can lie among the live ones.
    fn check_guard_is_short(&self) -> Result<()> {
        let is_behind = self.shard.first_deadline().is_some_and(|deadline| deadline <= self.now);
        let may_be_long = is_behind
            && !self.shard.state.items.is_countable()
            && self.shard.state.items.count > FAST_GUARD_ITEMS as u64;
        if may_be_long && self.share.lane == Lane::Fast { Err(Error::slow_path()) } else { Ok(()) }
    }

    fn holds_live_item(&self) -> Result<bool> {
        self.check_guard_is_short()?;
        let (shard, items) = (self.stored, &self.stored.state.items);
        // An item whose `ttl` is -1 is in no index, unless it has an absolute deadline.
        let mut indexed_count = items.index_counts[Index::Inherited as usize] + items.index_counts[Index::Own as usize];
        for index in Index::ALL {
            let from = if index == Index::Absolute { items.first(index) } else { shard.first_live(index, self.now) };
            let found = expiry::walk(self.storage, shard, (index, from, Timestamp::MAX), |header| {
                indexed_count += u64::from(header.ttl_position().is_none());
                Ok(if shard.settings.is_expired(header, self.now) { Continue(()) } else { Break(()) })
            })?;
            if found.is_break() {
                return Ok(true);
            }
        }
        Ok(indexed_count < items.count)
    }
}
