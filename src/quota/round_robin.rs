//! A queue whose holders take turns, so that a flood from one delays another by one element.

use std::collections::{HashMap, VecDeque};

use super::flat::Holder;

pub struct RoundRobin<T> {
    /// None is empty.
    queues: HashMap<Holder, VecDeque<T>>,
    /// The keys of `queues`, in the order of their turns.
    turns: VecDeque<Holder>,
}

impl<T> Default for RoundRobin<T> {
    fn default() -> Self {
        Self { queues: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<T> RoundRobin<T> {
    pub fn push(&mut self, holder: Holder, element: T) {
        let queue = self.queues.entry(holder.clone()).or_default();
        queue.push_back(element);
        if queue.len() == 1 {
            self.turns.push_back(holder);
        }
    }

    pub fn peek(&self) -> Option<&T> {
        self.queues.get(self.turns.front()?)?.front()
    }

    pub fn pop(&mut self) -> Option<T> {
        let holder = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&holder)?;
        let element = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&holder);
        } else {
            self.turns.push_back(holder);
        }
        element
    }
}
