//! How a session shows that it belongs to a node: by an advisory lock with these two keys.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// "Laps" in ASCII.
pub const LOCK_CLASS: i32 = 0x4c61_7073;

/// Names one link among those of all nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token(pub i32);

impl Token {
    pub fn random() -> Self {
        Self(rand::random_range(1..=i32::MAX))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The links on which the node has a transaction that may write, and since when.
#[derive(Default)]
pub struct OpenWrites(Mutex<HashMap<Token, Instant>>);

impl OpenWrites {
    pub fn add(&self, token: Token) {
        self.0.lock().insert(token, Instant::now());
    }

    pub fn remove(&self, token: Token) {
        self.0.lock().remove(&token);
    }

    pub fn older_than(&self, age: Duration) -> Vec<i64> {
        self.0.lock().iter().filter(|(_, since)| since.elapsed() >= age).map(|(token, _)| token.0.into()).collect()
    }
}
