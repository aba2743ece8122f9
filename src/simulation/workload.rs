//! What the callers ask for. Few keys and round times make requests collide, and land on deadlines.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    clock::{HOUR, SECOND},
    driver::Driver,
    request::{Edit, Key, Options, Request, Value, Verb},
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
    ids: usize,
    rates: &'static [i32],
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
            moves: dice.pick(&[500, 1500, 3000]),
            ids: dice.pick(&[2, 8, 32]),
            rates: dice.pick(&[&[0][..], &[0, 400], &[400, 400, 1000, 0]]),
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
        Self {
            busy: true,
            moves: 5000,
            ids: 50,
            rates: &[400],
            clock_odds: 10,
            admin_odds: 50,
            worker_odds: 20,
            ..varied
        }
    }
}

impl Driver {
    pub fn draw_request(&mut self, container: usize) -> Request {
        if self.models[container].is_none() && self.dice.one_in(2) {
            Request::Create { default: self.draw_default(), options: self.draw_options() }
        } else if self.dice.one_in(self.profile.admin_odds) {
            self.draw_admin()
        } else if self.dice.one_in(self.profile.worker_odds) {
            self.draw_worker(container)
        } else {
            self.draw_data(container)
        }
    }

    fn draw_data(&mut self, container: usize) -> Request {
        let key = self.draw_key();
        match self.dice.below(40) {
            0..22 => Request::Write(self.draw_edit(container, key, false)),
            22..26 => {
                let edits = (0..self.dice.pick(&[1, 2, 3, 12])).map(|_| {
                    let key = Key { partition: key.partition, ..self.draw_key() };
                    self.draw_edit(container, key, true)
                });
                Request::Batch(edits.collect())
            }
            26..35 => Request::Get(key),
            35..37 => {
                let (partition, after) =
                    (self.dice.pick(&[None, Some(0), Some(1)]), self.dice.pick(&[None, Some(key)]));
                Request::List { partition, after, size: self.dice.pick(&[1, 3, 100]) }
            }
            37 => Request::Count,
            38 => Request::Stats,
            _ => Request::Preview { default: self.draw_default(), least: 0 },
        }
    }

    fn draw_edit(&mut self, container: usize, key: Key, in_batch: bool) -> Edit {
        let ttl = self.dice.pick(&[None, None, None, None, Some(-1), Some(1), Some(1), Some(2), Some(5), Some(600)]);
        let value = Value { number: self.dice.below(1000) as i64, ttl };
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
        Edit { key, verb, etag }
    }

    fn draw_admin(&mut self) -> Request {
        let (queue, force) = (self.dice.below(2), self.dice.one_in(2));
        match self.dice.below(20) {
            0..10 => Request::SetDefault { default: self.draw_default(), force },
            10..14 => Request::Update(self.draw_options()),
            14..17 => Request::Unsubscribe { queue, force },
            17 => Request::Create { default: None, options: self.draw_options() },
            _ => Request::Delete { force: force && self.dice.one_in(2) },
        }
    }

    fn draw_worker(&mut self, container: usize) -> Request {
        let queue = self.dice.below(2);
        let subscribed = self.models[container].as_ref().is_some_and(|model| model.log.queues.contains_key(&queue));
        let held = self.held.entry((container, queue)).or_default();
        match self.dice.below(12) {
            roll if roll == 0 || (!subscribed && roll < 6) => {
                let max_age = self.dice.pick(&[None, None, Some(2 * SECOND), Some(20 * SECOND)]);
                Request::Subscribe { queue, from_oldest: self.dice.one_in(2), max_age }
            }
            1 => Request::Backlog { queue },
            2..7 if !held.is_empty() => {
                let lease = self.dice.pick(&[None, None, Some(0), Some(5 * SECOND)]);
                let mut ids = Vec::new();
                for _ in 0..self.dice.pick(&[1, 2, 6]).min(held.len()) {
                    let index = self.dice.below(held.len());
                    ids.push(if self.dice.one_in(3) { held[index] } else { held.remove(index) });
                }
                Request::UpdateLeases { queue, ids, lease }
            }
            _ => Request::Pull {
                queue,
                max_count: self.dice.pick(&[1, 2, 5, 50]),
                lease: self.dice.pick(&[SECOND, 3 * SECOND, 30 * SECOND]),
                wait: self.dice.pick(&[0, 0, 0, 0, 0, 0, SECOND, 5 * SECOND]),
            },
        }
    }

    fn draw_key(&mut self) -> Key {
        Key { partition: self.dice.below(2) as u8, id: self.dice.below(self.profile.ids) as u16 }
    }

    fn draw_default(&mut self) -> Option<i32> {
        self.dice.pick(&[None, Some(-1), Some(1), Some(1), Some(2), Some(3), Some(10), Some(3600), Some(i32::MAX)])
    }

    fn draw_options(&mut self) -> Options {
        Options {
            rate: self.dice.pick(self.profile.rates),
            key_only: self.dice.one_in(4),
            retention: self.dice.pick(&[SECOND, 4 * SECOND, 30 * SECOND, 24 * HOUR]),
        }
    }
}
