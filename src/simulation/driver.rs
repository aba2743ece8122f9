//! The scheduler of one run: who moves next, and what goes wrong.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
};

use futures_util::FutureExt;

use super::{
    Guarantee, Report,
    clock::{Clock, HOUR, MINUTE, Probation, SECOND, YEAR, duration},
    disk::{Disk, Failure},
    feed::FeedFollower,
    judge::edits,
    log::Moment,
    model::Model,
    request::{Edit, Held, Key, Options, Request, Value, Verb, name},
    tasks::{Call, Tasks},
    watchers::Watcher,
    workload::{Dice, Profile, partitions},
};
use crate::{
    model::{ChangeFeed, Error, Kind, Reason, ShardName, Subscription, Timestamp},
    storage::Lane,
    store::{Overlap, Step, Store},
};

/// Each has a model. They are containers of one shard, or the first few are the shards of one container.
const CONTAINERS: usize = 3;
/// Other containers that take turns in a crowded step, and so make each one's share small.
const CROWD: usize = 120;
/// The most items that one step may purge, and a mass expiry of more than that.
const STEP_PURGE: usize = 512 + CONTAINERS + CROWD;
const MASS: u16 = 2500;
/// More items than two steps of a pass take.
const LARGE_FEED: u16 = 1100;
/// Background work may rest this long after a failed commit.
const REST: i64 = 250;
/// A store that takes more steps than this while time stands still is spinning.
const MOST_STEPS: usize = 2000;

pub struct Driver {
    pub dice: Dice,
    pub profile: Profile,
    pub clock: Clock,
    pub disk: Disk,
    pub store: Store,
    pub tasks: Tasks,
    /// The containers, and then the crowd.
    pub names: Vec<ShardName>,
    pub partitions: [[u8; 2]; CONTAINERS],
    pub models: [Option<Model>; CONTAINERS],
    pub watchers: [Watcher; 4],
    pub feed_followers: [FeedFollower; 3],
    /// The workers' ack ids, by container and subscription.
    pub held: BTreeMap<(usize, usize), Vec<Held>>,
    pub etags: HashSet<String>,
    pub generations: u64,
    /// [`Clock::started`] when the last step decided.
    pub started: i64,
    /// Which containers have had an answer or an event since the step began.
    pub served: [bool; CONTAINERS],
    pub report: Report,
    /// The probation under which the last step decided.
    pub dating: Option<Probation>,
    /// When the last step decided, by the monotonic clock.
    decided: i64,
    /// Which containers may have commands whose callers have left, since the actor was last idle.
    abandoned: [bool; CONTAINERS],
    resting_until: i64,
    /// A step whose commit failed but reached the disk: its time, `dating`, `started` and commands.
    limbo: Option<(i64, Option<Probation>, i64, Vec<Call>)>,
    tracing: bool,
}

impl Driver {
    pub fn new(seed: u64, disk: Disk, tracing: bool) -> Self {
        let (mut dice, clock) = (Dice::new(seed), Clock::new());
        let profile = Profile::new(&mut dice);
        let shard = |index: usize| {
            if index < profile.shard_count.into() { name(0).shard(index as u8) } else { name(index).shard(0) }
        };
        Self {
            partitions: partitions(profile.shard_count),
            store: Store::open(disk.boot(), clock.manual.clone().into(), true).unwrap(),
            tasks: Tasks::default(),
            names: (0..CONTAINERS + CROWD).map(shard).collect(),
            profile,
            models: Default::default(),
            watchers: Default::default(),
            feed_followers: Default::default(),
            held: BTreeMap::new(),
            etags: HashSet::new(),
            generations: 0,
            started: clock.now,
            served: [false; CONTAINERS],
            report: Report::default(),
            dating: None,
            decided: 0,
            abandoned: [false; CONTAINERS],
            resting_until: 0,
            limbo: None,
            tracing,
            dice,
            clock,
            disk,
        }
    }

    pub fn run(mut self) -> Report {
        for _ in 0..self.profile.moves {
            if self.dice.one_in(self.profile.trouble_odds * 4) || (self.is_poisoned() && self.dice.one_in(8)) {
                let clean = self.dice.one_in(4);
                if clean && !self.is_poisoned() && self.dice.one_in(2) {
                    self.only_read();
                }
                self.restart(clean);
            } else if self.dice.one_in(self.profile.step_odds) {
                // Steps come in runs, as they would on an actor that keeps up.
                while self.step(true) && !self.dice.one_in(3) {}
            } else if self.dice.one_in(50) {
                self.abandon_call();
            } else {
                self.move_other();
            }
        }
        self.wind_down();
        self.report
    }

    /// The models of all the shards of a model's container.
    pub fn siblings(&self, model: usize) -> Range<usize> {
        let sharded = 0..usize::from(self.profile.shard_count);
        if sharded.contains(&model) { sharded } else { model..model + 1 }
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.tracing {
            println!("{} {}", self.clock.now, line());
        }
    }

    /// Anyone but the actor moves.
    fn move_other(&mut self) {
        if self.dice.one_in(self.profile.clock_odds) {
            self.move_clock();
        } else if self.dice.one_in(10) {
            self.move_watcher();
        } else if self.dice.one_in(10) {
            self.move_feed_follower();
        } else {
            let container = self.dice.pick(&[0, 0, 0, 0, 1, 1, 2]);
            let request = self.draw_request(container);
            self.send(container, request);
        }
    }

    fn send(&mut self, container: usize, request: Request) {
        self.report.count("operations", 1);
        let unmetered = self.models[container].as_ref().is_some_and(Model::is_serverless);
        // Its charges would fall on the budget long before the model heard of them.
        let request = if request.is_query() && !unmetered { Request::Stats } else { request };
        let future = request.clone().send(self.store.clone(), self.names[container].clone()).boxed_local();
        self.tasks.spawn(
            Call { unmetered, may_filter: self.profile.has_filters, ..Call::new(container, request, &self.clock) },
            future,
        );
        self.poll();
    }

    /// No step is under way, so the command must never be applied: the model does not hear of it.
    fn abandon_call(&mut self) {
        if let Some(call) = self.tasks.abandon(self.dice.below(4)) {
            self.trace(|| format!("{call:?} is abandoned"));
            self.report.count("calls abandoned", 1);
            self.abandoned[call.container] = true;
            self.poll();
        }
    }

    pub fn note_abandoned(&mut self, models: Range<usize>) {
        self.abandoned[models].fill(true);
    }

    fn poll(&mut self) {
        let answers = self.tasks.poll(&self.clock);
        if !answers.is_empty() {
            self.judge(answers, self.clock.now);
        }
    }

    fn move_clock(&mut self) {
        let now = self.clock.now;
        match self.dice.below(40) {
            _ if self.profile.busy && !self.dice.one_in(300) => self.clock.advance(self.dice.pick(&[1, 10, 20, 40])),
            0 => self.step_clock(),
            1 if self.clock.error != 0 => self.clock.step(-self.clock.error),
            2 => self.clock.advance(self.dice.pick(&[20 * SECOND, 5 * MINUTE - 1, 5 * MINUTE, HOUR, 25 * HOUR])),
            3..12 => {
                let deadlines = self.models.iter().flatten().flat_map(|model| model.live(now));
                let wait = deadlines.map(|entry| entry.deadline - now).min().unwrap_or(1).min(10 * SECOND);
                self.clock.advance(wait - self.dice.pick(&[0, 0, 1]));
            }
            _ => self.clock.advance(self.dice.pick(&[1, 1, 10, 100, 250, 500, SECOND, SECOND, 3 * SECOND])),
        }
        self.check_time();
    }

    fn step_clock(&mut self) {
        let by = self.dice.pick(&[-YEAR, -HOUR, -2 * SECOND, -1, 2 * SECOND, MINUTE, MINUTE + 1, HOUR, YEAR, YEAR]);
        self.report.count(if by < 0 { "clock steps back" } else { "clock steps forward" }, 1);
        self.report.count("clock steps of a year", usize::from(by.abs() == YEAR));
        self.clock.step(by);
    }

    fn check_time(&mut self) {
        self.trace(|| format!("the wall clock shows {}", self.clock.wall));
        let (shown, now) = (self.store.now().0, self.clock.now);
        check!(Final, shown >= now, "the store's time is {shown}, behind {now}");
        check!(Exact, shown <= now, "the store's time is {shown}, ahead of {now}");
        self.poll();
    }

    /// Steps the actor, and says whether it had work. `unruly` lets others move meanwhile.
    fn step(&mut self, unruly: bool) -> bool {
        let (store, time) = (self.store.clone(), self.clock.now);
        // In a small share DeleteItems takes several steps, which the model cannot follow.
        let is_deleting = self.tasks.calls().any(|call| matches!(call.request, Request::DeleteItems { .. }));
        if unruly && self.dice.one_in(self.profile.crowd_odds) && !is_deleting {
            self.names[CONTAINERS..].iter().for_each(|name| store.actor().mailbox.wake_by(name, Timestamp(0)));
        }
        self.check_floors();
        let calm = !self.is_poisoned() && self.resting_until <= time;
        self.begin_step();
        let Some(step) = store.actor().decide(Lane::Fast) else {
            self.abandoned = [false; CONTAINERS];
            if calm && self.run_filters() {
                return true;
            } else if calm {
                self.check_idle();
                if !unruly || self.dice.one_in(10) {
                    self.check_items(Guarantee::Exact);
                    self.check_space();
                }
            }
            return false;
        };
        let owed = self.owed_turns(calm);
        let mut next = self.finish_step(step, owed, unruly);
        while let Some(step) = next {
            self.report.count("steps decided during a commit", 1);
            self.begin_step();
            // What the last commit's answers have set off came too late for this step, so it owes nothing.
            next = self.finish_step(step, [false; CONTAINERS], unruly);
        }
        true
    }

    /// The containers that the step which has just decided must serve.
    fn owed_turns(&mut self, calm: bool) -> [bool; CONTAINERS] {
        let time = self.clock.now;
        let due = |model: &Model| calm && model.is_serverless() && model.expired(time).next().is_some();
        let mut owed = self.models.each_ref().map(|model| model.as_ref().is_some_and(due));
        for call in self.tasks.calls().filter(|call| !call.request.is_read() && !call.request.is_long_poll()) {
            owed[call.container] = true;
        }
        // The shards of an admin's change wait for each other, and then have a step to themselves.
        let sharded = usize::from(self.profile.shard_count);
        let is_gathering = self.tasks.calls().any(|call| call.request.is_admin() && call.container < sharded);
        if sharded > 1 && (is_gathering || self.abandoned.contains(&true)) {
            owed = [false; CONTAINERS];
        }
        owed
    }

    /// Commits a step that has just decided, and judges it. Returns the next one, if that decided meanwhile.
    fn finish_step<'a>(&mut self, step: Step<'a>, mut owed: [bool; CONTAINERS], unruly: bool) -> Option<Step<'a>> {
        let time = self.clock.now;
        self.report.count("steps", 1);
        let writes: usize = self.tasks.calls().map(|call| edits(&call.request).len()).sum();
        self.served = [false; CONTAINERS];
        self.trace(|| "a step decides".to_owned());
        self.poll();

        while unruly && !self.dice.one_in(2) {
            self.move_other();
        }
        let trouble = unruly && self.dice.one_in(self.profile.trouble_odds / 4);
        if trouble && self.dice.one_in(4) {
            drop(step);
            self.restart(false);
            return None;
        }
        let stops = unruly && !trouble && self.dice.one_in(self.profile.trouble_odds * 2);
        if stops {
            self.report.count("stops in the middle of a step", 1);
            self.store.abandon();
        }
        let overlap = if unruly && !stops && self.dice.one_in(3) { Overlap::Always } else { Overlap::Never };
        let (failure, next) = self.commit(step, trouble, overlap);
        if failure == Some(Failure::Applied) {
            self.limbo = Some((time, self.dating, self.started, Vec::new()));
        }
        let events = self.follow_step(time);
        check!(Isolated, events <= STEP_PURGE + writes, "one step recorded {events} events");
        let calls: Vec<Call> = self.tasks.calls().map(|call| call.clone()).collect();
        let answers = self.tasks.poll(&self.clock);
        self.judge(answers, time);
        self.follow_countdowns();
        self.check_departures();
        self.disk.state().failed = None;
        if stops {
            self.restart(true);
            return None;
        }

        // A barrier, a long poll or a filter may have used a container's turn, and answers nobody.
        for call in calls {
            // A pull may still be running the filter of a subscription that has just been deleted.
            let may_filter =
                self.has_filter(call.container) || (call.may_filter && matches!(call.request, Request::Pull { .. }));
            if call.request.is_read() || call.request.is_long_poll() || may_filter {
                owed[self.siblings(call.container)].fill(false);
            }
        }
        let kept_waiting = (0..CONTAINERS)
            .find(|index| owed[*index] && !self.served[*index] && !self.abandoned[*index] && failure.is_none());
        check!(Isolated, kept_waiting.is_none(), "a step at {time} did nothing for container {kept_waiting:?}");
        next
    }

    /// Does what the server does in the background, and says whether there was any of that.
    fn run_filters(&mut self) -> bool {
        let (snapshot, mut behind) = (self.store.actor().storage.snapshot().unwrap(), Vec::new());
        for container in 0..CONTAINERS {
            let Some(record) = snapshot.shard(&self.names[container]).unwrap() else { continue };
            let subscriptions = record.live_subscriptions().filter(|each| each.is_filter_behind(&record.state.log));
            behind.extend(subscriptions.map(|each| (container, each.name.parse().unwrap())));
        }
        behind.iter().for_each(|&(container, queue)| self.send(container, Request::Filter { queue }));
        !behind.is_empty()
    }

    fn has_filter(&self, container: usize) -> bool {
        self.models[container].iter().flat_map(|model| model.log.queues.values()).any(|queue| queue.options.is_filtered)
    }

    fn begin_step(&mut self) {
        // A shard that has had no turn for a minute cannot tell a step that held from one that changed.
        if self.clock.monotonic - std::mem::replace(&mut self.decided, self.clock.monotonic) >= MINUTE {
            self.clock.era += 1;
        }
        (self.dating, self.started) = (self.clock.probation(), self.clock.started);
    }

    fn commit<'a>(&mut self, step: Step<'a>, trouble: bool, overlap: Overlap) -> (Option<Failure>, Option<Step<'a>>) {
        // With no answer to go by, the model cannot tell what was throttled or pulled, or only waited for a filter.
        let has_filter: [bool; CONTAINERS] = std::array::from_fn(|container| self.has_filter(container));
        let foreseeable = |call: &mut Call| {
            let serverless = self.models[call.container].as_ref().is_none_or(Model::is_serverless);
            let may_filter = call.request.is_admin() && has_filter[call.container];
            call.request.is_read() || (serverless && !may_filter && !matches!(call.request, Request::Pull { .. }))
        };
        self.disk.state().planned = trouble.then(|| match self.tasks.calls().all(foreseeable) {
            true => Failure::Applied,
            false => self.dice.pick(&[Failure::Refused, Failure::Refused, Failure::Unsynced]),
        });
        let next = step.commit_and_decide(overlap);
        self.disk.state().planned = None;
        let failure = self.disk.state().failed;
        self.trace(|| format!("the step commits, with the failure {failure:?}"));
        if let Some(failure) = failure {
            self.resting_until = self.clock.now + REST;
            let applied = failure == Failure::Applied;
            self.report.count(if applied { "commits that failed but were applied" } else { "commits that failed" }, 1);
        }
        (failure, next)
    }

    /// Follows what a step did of its own accord, and returns how many events it recorded.
    fn follow_step(&mut self, now: i64) -> usize {
        let (snapshot, moment) =
            (self.store.actor().storage.snapshot().unwrap(), Moment { now, started: self.started });
        let mut total = 0;
        for (index, model) in self.models.iter_mut().enumerate() {
            let Some(model) = model else { continue };
            let record = snapshot.shard(&self.names[index]).unwrap();
            if let Some(record) = &record {
                let events = model.follow_purge(&*snapshot, record, now, &mut self.report);
                self.served[index] |= events > 0;
                total += events;
                self.report.count("events trimmed", model.follow_trim(record, moment));
                self.report.count("changes trimmed", model.follow_feed_trim(record, moment));
            }
            self.report.count("events dropped from a backlog", model.follow_drops(record.as_deref(), moment));
            if let Some(record) = &record {
                model.follow_dead_letters(&*snapshot, record, now);
                let has_backdated = record.state.items.backdated.iter().any(|first| first.time < Timestamp::MAX);
                self.report.count("backdated items among expired ones", has_backdated.into());
            }
        }
        self.report.count("expirations", total);
        total
    }

    /// A fault is only for a failed commit, and says that nothing was written only if that is so.
    pub fn fault(&mut self, call: Call, error: &Error) {
        if error.is(Reason::ShuttingDown) && self.store.actor().mailbox.is_closed() {
            return;
        }
        let failed = self.disk.state().failed;
        check!(Durable, failed.is_some(), "{call:?} failed on a sound disk with {error:?}");
        let misleading = call.request.is_read()
            && !matches!(call.request, Request::Filter { .. })
            && error.kind() == Kind::Uncertain;
        check!(Durable, !misleading, "{call:?} writes nothing, and failed with {error:?}");
        if let (Some(Failure::Applied), Some((.., calls))) = (failed, &mut self.limbo)
            && !call.request.is_read()
        {
            check!(Durable, error.kind() == Kind::Uncertain, "{call:?} was applied, and failed with {error:?}");
            calls.push(call);
        }
    }

    fn is_poisoned(&self) -> bool {
        self.disk.state().poisoned
    }

    /// Quiet hours, after which what is in memory is far ahead of the last durable commit.
    fn only_read(&mut self) {
        for wait in [HOUR, HOUR, SECOND] {
            self.drain_after(wait);
            for container in 0..CONTAINERS {
                self.send(container, Request::Get(Key { partition: self.partitions[container][0], id: 0 }));
            }
        }
    }

    /// Cuts the power or stops cleanly, lets time pass, perhaps steps the clock, and starts again.
    fn restart(&mut self, clean: bool) {
        self.tasks = Tasks::default();
        self.watchers.iter_mut().for_each(|watcher| watcher.watch = None);
        self.feed_followers.iter_mut().for_each(|follower| follower.watch = None);
        if clean {
            self.report.count("clean stops", 1);
            self.store.abandon();
            self.begin_step();
            self.store.actor().finish();
            self.follow_step(self.clock.now);
            self.follow_countdowns();
            self.disk.state().failed = None;
        } else {
            self.report.count("power cuts", 1);
        }
        let stopped = self.clock.now;
        self.clock.advance(self.dice.pick(&[0, 0, 1, SECOND, 10 * SECOND, 2 * HOUR]));
        match self.dice.below(4) {
            0 => self.step_clock(),
            1 => self.clock.step(-self.dice.pick(&[3 * SECOND, 3 * HOUR])),
            _ => {}
        }
        self.store = Store::open(self.disk.boot(), self.clock.manual.clone().into(), true).unwrap();
        let (now, wall) = (self.store.now().0, self.clock.wall);
        let shards = self.store.actor().storage.snapshot().unwrap().all_shards().unwrap();
        let probations = shards.iter().filter_map(|shard| shard.state.postdating?.probation);
        let resumed = probations
            .filter(|probation| duration(wall.max(now) - now) == probation.step)
            .map(|probation| probation.end.0)
            .max();
        self.clock.restart_at(now, resumed);
        self.trace(|| format!("the store starts, with the wall clock at {wall}"));

        if let Some((time, dating, started, calls)) = self.limbo.take() {
            (self.dating, self.started) = (dating, started);
            self.follow_step(time);
            calls.iter().for_each(|call| drop(self.obey(call, time)));
            self.follow_countdowns();
        }
        self.check_items(Guarantee::Durable);
        self.check_departures();
        let snapshot = self.store.actor().storage.snapshot().unwrap();
        for (name, model) in self.names.iter().zip(&mut self.models) {
            let (Some(model), Some(record)) = (model, snapshot.shard(name).unwrap()) else { continue };
            let (stored, log) = (&record.state.log, &model.log);
            check!(Durable, (stored.last, stored.trimmed) == (log.last(), log.trimmed), "the log is {stored:?}");
            let unjudged = |each: &Subscription| match each.options.filter {
                Some(_) => (each.delivered + 1..=stored.last)
                    .filter(|sequence| log.event(*sequence).passes_filter())
                    .count() as u64,
                None => 0,
            };
            let backlogs = record
                .live_subscriptions()
                .map(|each| (each.name.parse().unwrap(), each.backlog_count(stored) + unjudged(each)));
            let backlogs: BTreeMap<usize, u64> = backlogs.collect();
            let expected = log.queues.iter().map(|(number, queue)| (*number, queue.backlog.len() as u64));
            check!(Durable, expected.eq(backlogs.clone()), "the backlogs are {backlogs:?}");
            check!(Final, model.floor <= now, "the store starts at {now}, though {} had passed", model.floor);
            // The budget goes back to its last durable state, which may be in debt.
            (model.tokens, model.filled) = (-1000.0, now);
        }
        let follows_the_wall = resumed.is_some() || (wall..=wall.max(stopped)).contains(&now);
        check!(Exact, follows_the_wall, "the store starts at {now}, the wall at {wall}");
        self.resting_until = 0;
    }

    /// Lets all that can expire do so, and then deletes the rest. Storage must end with no key.
    fn wind_down(&mut self) {
        if self.is_poisoned() {
            self.restart(false);
        }
        self.drain_after(REST);
        if self.dice.one_in(40) {
            self.expire_en_masse();
        }
        if self.dice.one_in(15) {
            self.switch_a_large_feed();
        }
        for container in 0..CONTAINERS {
            self.send(container, Request::SetDefault { default: Some(1), force: true });
        }
        for wait in [0, 10 * MINUTE, 10 * MINUTE, 25 * HOUR] {
            self.drain_after(wait);
        }
        for container in 0..CONTAINERS {
            self.send(container, Request::Unsubscribe { queue: 0, force: true });
        }
        self.drain_after(0);
        for container in 0..CONTAINERS {
            self.send(container, Request::Delete { force: true });
        }
        self.drain_after(0);
        check!(Isolated, self.disk.key_count() == 0, "keys are left after every container was deleted");
    }

    /// More items expire at once than a step may purge, while another container is written to.
    fn expire_en_masse(&mut self) {
        self.report.count("mass expiries", 1);
        let feed = self.dice.pick(self.profile.feeds);
        self.load(feed, Some(1), MASS);
        self.clock.advance(SECOND);
        self.send(1, Request::Write(self.edit(1, 0, Verb::Upsert(Value::default()))));
        self.drain_after(0);
    }

    /// The feed is turned on, up, down and off over so many items that its passes take several steps.
    fn switch_a_large_feed(&mut self) {
        self.load(ChangeFeed::Off, None, LARGE_FEED);
        for _ in 0..40 {
            if self.dice.one_in(3) {
                let feed = self.dice.pick(&[ChangeFeed::Off, ChangeFeed::Latest, ChangeFeed::AllVersions]);
                self.send(0, Request::Update(Options { rate: 0, key_only: false, feed, retention: MINUTE }));
            }
            for _ in 0..self.dice.below(4) {
                let id = self.dice.below(LARGE_FEED.into()) as u16;
                let verb = self.dice.pick(&[Verb::Upsert(Value::default()), Verb::Touch(None), Verb::Delete]);
                self.send(0, Request::Write(self.edit(0, id, verb)));
            }
            (0..6).for_each(|_| self.move_feed_follower());
            self.step(false);
            if self.dice.one_in(20) {
                self.restart(false);
            }
        }
        self.drain_after(0);
    }

    /// Makes the first container anew, with `count` items in one partition.
    fn load(&mut self, feed: ChangeFeed, default: Option<i32>, count: u16) {
        let options = Options { rate: 0, key_only: false, feed, retention: MINUTE };
        self.send(0, Request::Delete { force: true });
        self.send(0, Request::Create { default, options, shard_count: self.profile.shard_count });
        self.drain_after(0);
        for first in (0..count).step_by(100) {
            let edits = (first..first + 100).map(|id| self.edit(0, id, Verb::Upsert(Value::default())));
            self.send(0, Request::Batch(edits.collect()));
        }
        self.drain_after(0);
    }

    fn edit(&self, container: usize, id: u16, verb: Verb) -> Edit {
        Edit::new(Key { partition: self.partitions[container][0], id }, verb)
    }

    fn drain_after(&mut self, wait: i64) {
        self.clock.advance(wait);
        self.check_time();
        check!(Isolated, (0..MOST_STEPS).any(|_| !self.step(false)), "the actor never comes to rest");
    }
}
