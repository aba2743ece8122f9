//! What the callers ask for. Few keys and round times make requests collide, and land on deadlines.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    clock::{HOUR, SECOND, duration},
    driver::Driver,
    request::{Edit, Key, Options, QueueOptions, Request, Selection, Value, Verb, partition_key, schema},
};
use crate::{
    model::{
        ChangeFeed::{self, AllVersions, Latest, Off},
        Start, Timestamp,
    },
    store::LeaseUpdate,
};

pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.random_range(0..bound)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// The character of one seed, so that seeds differ by more than their luck.
pub struct Profile {
    pub moves: usize,
    /// Time passes so slowly that requests exhaust a budget, and starve the purge.
    pub busy: bool,
    /// How many of the models are the shards of the first container. Each of the others is a container.
    pub shard_count: u8,
    pub has_filters: bool,
    ids: usize,
    /// One write in so many has an absolute deadline, and likewise each of the options.
    option_odds: usize,
    rates: &'static [i32],
    pub feeds: &'static [ChangeFeed],
    /// One move in so many is of this kind.
    pub step_odds: usize,
    pub clock_odds: usize,
    pub trouble_odds: usize,
    pub crowd_odds: usize,
    admin_odds: usize,
    worker_odds: usize,
}

impl Profile {
    pub fn new(dice: &mut Dice) -> Self {
        let varied = Self {
            busy: false,
            has_filters: dice.one_in(2),
            shard_count: dice.pick(&[1, 1, 2, 3]),
            option_odds: dice.pick(&[3, 10, 1000]),
            moves: dice.pick(&[500, 1500, 3000]),
            ids: dice.pick(&[2, 8, 32]),
            rates: dice.pick(&[&[0][..], &[0, 400], &[400, 400, 1000, 0]]),
            feeds: dice.pick(&[&[Off][..], &[AllVersions], &[Off, Latest, AllVersions], &[Off, Latest]]),
            step_odds: dice.pick(&[3, 6, 20]),
            clock_odds: dice.pick(&[6, 20, 100]),
            trouble_odds: dice.pick(&[40, 200, 2000]),
            crowd_odds: dice.pick(&[8, 200]),
            admin_odds: dice.pick(&[10, 50]),
            worker_odds: dice.pick(&[2, 5, 20]),
        };
        if !dice.one_in(6) {
            return varied;
        }
        // A starved purge keeps earlier defaults in force, and frequent changes of the default then leave
        // backdated items among expired ones.
        let is_importing = dice.one_in(2);
        Self {
            busy: true,
            option_odds: if is_importing { 2 } else { varied.option_odds },
            shard_count: 1,
            moves: 5000,
            ids: 50,
            rates: &[400],
            clock_odds: 10,
            admin_odds: if is_importing { 15 } else { 50 },
            worker_odds: 20,
            ..varied
        }
    }
}

/// Two partitions that lie in each model. They rise from one shard to the next, as a list does.
pub fn partitions<const MODELS: usize>(shard_count: u8) -> [[u8; 2]; MODELS] {
    let (schema, mut partitions) = (schema(shard_count), 0..u8::MAX);
    std::array::from_fn(|model| match model as u8 {
        shard if shard < shard_count => {
            [(); 2].map(|()| partitions.find(|each| schema.shard_of(&partition_key(*each).prefix()) == shard).unwrap())
        }
        _ => [0, 1],
    })
}

impl Driver {
    pub fn draw_request(&mut self, container: usize) -> Request {
        if self.models[container].is_none() && self.dice.one_in(2) {
            self.create(container, None)
        } else if self.dice.one_in(self.profile.admin_odds) {
            self.draw_admin(container)
        } else if self.dice.one_in(self.profile.worker_odds) {
            self.draw_worker(container)
        } else {
            self.draw_data(container)
        }
    }

    fn draw_data(&mut self, container: usize) -> Request {
        let key = self.draw_key(container);
        match self.dice.below(40) {
            // With a budget it could take several steps, which the model cannot follow.
            0 if self.profile.rates == [0] && self.dice.one_in(4) => Request::DeleteItems { partition: key.partition },
            0..22 => Request::Write(self.draw_edit(container, key, false)),
            22..26 => {
                let edits = (0..self.dice.pick(&[1, 2, 3, 12])).map(|_| {
                    let key = Key { partition: key.partition, ..self.draw_key(container) };
                    self.draw_edit(container, key, true)
                });
                Request::Batch(edits.collect())
            }
            26..33 => Request::Get(key),
            33..35 => {
                let selections =
                    [Selection::Below, Selection::BelowAndFrom { id: key.id }, Selection::BelowOr { id: key.id }];
                Request::Top { selection: self.dice.pick(&selections), is_descending: self.dice.one_in(2) }
            }
            35..37 => {
                let (partition, after) = (
                    self.dice.pick(&[None, Some(key.partition), Some(key.partition)]),
                    self.dice.pick(&[None, Some(key)]),
                );
                Request::List { partition, after, size: self.dice.pick(&[1, 3, 100]) }
            }
            37 => Request::Count,
            38 => Request::Stats,
            _ => Request::Preview { default: self.draw_default(), least: 0 },
        }
    }

    fn draw_edit(&mut self, container: usize, key: Key, in_batch: bool) -> Edit {
        let ttl = self.dice.pick(&[None, None, None, None, Some(-1), Some(1), Some(1), Some(2), Some(5), Some(600)]);
        let (now, odds) = (self.clock.now, self.profile.option_odds);
        let expire_at =
            self.dice.one_in(odds).then(|| now + self.dice.pick(&[-HOUR, 0, 1, 500, SECOND, 2 * SECOND, HOUR]));
        let value = Value { number: self.dice.below(1000) as i64, ttl, expire_at };
        let verb = match self.dice.below(if in_batch { 30 } else { 12 }) {
            0 | 1 => Verb::Create(value),
            2 => Verb::Replace(value),
            3 => Verb::Delete,
            4 | 5 => Verb::Touch(ttl),
            6 => Verb::Increment,
            12 | 13 => Verb::Get,
            _ => Verb::Upsert(value),
        };
        let conditional = !matches!(verb, Verb::Create(_)) && self.dice.one_in(if in_batch { 15 } else { 4 });
        let etag = conditional.then(|| {
            let entry = self.models[container].as_ref().and_then(|model| model.entries.get(&key));
            let etag = entry.and_then(|entry| entry.etag.clone()).filter(|_| !self.dice.one_in(8));
            etag.unwrap_or_else(|| "stale".to_owned())
        });
        let mut edit = Edit::new(key, verb);
        let (options, mut chance) = (&mut edit.options, || self.dice.one_in(odds));
        options.etag = etag;
        edit.is_conditional = !matches!(verb, Verb::Create(_) | Verb::Get) && chance() && chance();
        options.keep_deadline = matches!(verb, Verb::Replace(_) | Verb::Upsert(_) | Verb::Increment) && chance();
        options.allow_missing = matches!(verb, Verb::Delete) && chance();
        options.keep_etag = matches!(verb, Verb::Touch(_)) && chance();
        options.return_item = matches!(verb, Verb::Touch(_)) && chance();
        if matches!(verb, Verb::Create(_) | Verb::Upsert(_)) && !options.keep_deadline && chance() {
            let age = self.dice.pick(&[-5 * SECOND, 0, 1, 500, 999, SECOND, 2 * SECOND, 5 * SECOND, 8 * SECOND, HOUR]);
            options.update_time = Some(Timestamp(now - age));
        }
        edit
    }

    fn draw_admin(&mut self, container: usize) -> Request {
        let (queue, force) = (self.dice.below(2), self.dice.one_in(2));
        match self.dice.below(25) {
            0..10 => Request::SetDefault { default: self.draw_default(), force },
            10..14 => Request::Update(self.draw_options(container)),
            14..17 => Request::Unsubscribe { queue, force },
            20 | 21 => Request::CreateIndex { index: queue, has_time: force },
            22 => Request::DeleteIndex { index: queue },
            23 | 24 => Request::EndBuilds,
            17 => self.create(container, Some(None)),
            _ => Request::Delete { force: force && self.dice.one_in(2) },
        }
    }

    fn draw_worker(&mut self, container: usize) -> Request {
        let queue = self.dice.below(2);
        let subscribed = self.models[container].as_ref().is_some_and(|model| model.log.queues.contains_key(&queue));
        let queues = self.models[container].iter().filter_map(|model| model.log.queues.get(&queue));
        let dead: Vec<u64> = queues.flat_map(|queue| queue.dead.iter().copied()).take(3).collect();
        let max_attempts = self.dice.pick(&[None, None, Some(1), Some(2)]);
        let time = self.clock.now - self.dice.pick(&[-SECOND, 0, 1, 500, 2 * SECOND, 20 * SECOND]);
        let held = self.held.entry((container, queue)).or_default();
        match self.dice.below(12) {
            roll if roll == 0 || (!subscribed && roll < 6) => {
                // The model tells what was dropped by its age from the count, so a subscription that is
                // sought, or whose dead letters are dropped, has no age.
                let max_age = self.dice.pick(&[None, Some(2 * SECOND), Some(20 * SECOND)]).filter(|_| queue == 0);
                let options = QueueOptions {
                    max_age,
                    max_attempts,
                    is_filtered: self.profile.has_filters && self.dice.one_in(2),
                };
                let start = [Start::Now, Start::Oldest, Start::At(Timestamp(time))][self.dice.below(3)].clone();
                Request::Subscribe { queue, start, options }
            }
            7 if self.dice.one_in(8) => Request::LimitAttempts { queue, max_attempts },
            7 if queue == 1 && self.dice.one_in(3) => Request::Seek { queue, time, force: self.dice.one_in(2) },
            8 if !dead.is_empty() => {
                Request::Redrive { queue, sequences: dead, drop: queue == 1 && self.dice.one_in(3) }
            }
            9 if self.dice.one_in(3) => Request::Filter { queue },
            1 => Request::Backlog { queue },
            2..7 if !held.is_empty() => {
                let update = match self.dice.below(9) {
                    0..4 => LeaseUpdate::Acknowledge,
                    4 | 5 => LeaseUpdate::Extend(duration(5 * SECOND)),
                    6 | 7 => LeaseUpdate::HandBack {
                        delay: duration(self.dice.pick(&[0, 0, SECOND])),
                        reason: Some("no".into()),
                    },
                    _ => LeaseUpdate::DeadLetter { reason: None },
                };
                let mut ids = Vec::new();
                for _ in 0..self.dice.pick(&[1, 2, 6]).min(held.len()) {
                    let index = self.dice.below(held.len());
                    ids.push(if self.dice.one_in(3) { held[index] } else { held.remove(index) });
                }
                Request::UpdateLeases { queue, ids, update }
            }
            _ => Request::Pull {
                queue,
                max_count: self.dice.pick(&[1, 2, 5, 50]),
                lease: self.dice.pick(&[SECOND, 3 * SECOND, 30 * SECOND]),
                wait: self.dice.pick(&[0, 0, 0, 0, 0, 0, SECOND, 5 * SECOND]),
            },
        }
    }

    /// With no `default`, one is drawn.
    fn create(&mut self, container: usize, default: Option<Option<i32>>) -> Request {
        let (default, options) = (default.unwrap_or_else(|| self.draw_default()), self.draw_options(container));
        Request::Create { default, options, shard_count: self.siblings(container).len() as u8 }
    }

    pub fn draw_key(&mut self, container: usize) -> Key {
        Key { partition: self.dice.pick(&self.partitions[container]), id: self.dice.below(self.profile.ids) as u16 }
    }

    fn draw_default(&mut self) -> Option<i32> {
        self.dice.pick(&[None, Some(-1), Some(1), Some(1), Some(2), Some(3), Some(10), Some(3600), Some(i32::MAX)])
    }

    fn draw_options(&mut self, container: usize) -> Options {
        let feed = self.dice.pick(self.profile.feeds);
        Options {
            feed,
            // The model has no budget for a read of several shards.
            rate: if self.siblings(container).len() > 1 { 0 } else { self.dice.pick(self.profile.rates) },
            key_only: feed != AllVersions && self.dice.one_in(4),
            retention: self.dice.pick(&[SECOND, 4 * SECOND, 30 * SECOND, 24 * HOUR]),
        }
    }
}
