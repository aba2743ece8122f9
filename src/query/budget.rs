//! Limits on what one item can cost.
//!
//! A short query can name a large property many times, or join it with itself, so the size of the
//! text bounds neither time nor memory. So all code that reads or builds a value must charge this
//! budget.

use std::cell::Cell;

use super::QueryError;

/// The most work on one item. A step is about one byte read.
const MAX_STEPS: usize = 256 << 20;

/// The most bytes of new values built for one item, those already dropped included.
const MAX_BUILT_BYTES: usize = 32 << 20;

/// The same for a condition, which holds up other writes while it is judged. It may also read its item twice.
const MAX_CONDITION_STEPS: usize = 2 << 20;
const MAX_CONDITION_BUILT_BYTES: usize = 4 << 20;

/// The most values that the names of `FROM` and `JOIN` take for one item. No array in an item is longer.
const MAX_JOINED_VALUES: usize = 1 << 20;

/// The most work on all the groups and rows that a scan has collected, which nothing can interrupt.
const MAX_STEPS_AFTER_SCAN: usize = 2 << 30;

/// What it costs to look at one element of an array, beside its bytes.
pub const STEPS_PER_ELEMENT: usize = 32;

/// What a budget allows.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    steps: usize,
    built_bytes: usize,
    steps_after_scan: usize,
}

impl Allowance {
    /// Enough for a plain query of a few kilobytes. It is too little to compile a regular expression.
    pub const SMALL: Self = Self { steps: 16 << 10, built_bytes: 16 << 10, steps_after_scan: 256 << 10 };
}

impl Default for Allowance {
    fn default() -> Self {
        Self { steps: MAX_STEPS, built_bytes: MAX_BUILT_BYTES, steps_after_scan: MAX_STEPS_AFTER_SCAN }
    }
}

#[derive(Debug, Default)]
pub struct Budget {
    max: Allowance,
    steps: Cell<usize>,
    built_bytes: Cell<usize>,
    kept_bytes: Cell<usize>,
    joined_values: Cell<usize>,
    earlier_steps: Cell<usize>,
}

impl Budget {
    pub fn new(max: Allowance) -> Self {
        Self { max, ..Self::default() }
    }

    pub fn for_condition(item_bytes: usize) -> Self {
        let steps = MAX_CONDITION_STEPS + 2 * item_bytes;
        Self::new(Allowance { steps, built_bytes: MAX_CONDITION_BUILT_BYTES, ..Allowance::default() })
    }

    pub fn work(&self, steps: usize) -> Result<(), QueryError> {
        spend(&self.steps, steps, self.max.steps, "steps of work on one item")
    }

    pub fn build(&self, bytes: usize) -> Result<(), QueryError> {
        spend(&self.built_bytes, bytes, self.max.built_bytes, "bytes of values built for one item")
    }

    /// Whether a loop may keep a copy of a value. As much may be kept as may be built, and running out fails nothing.
    pub fn try_keep(&self, bytes: usize) -> bool {
        let total = self.kept_bytes.get() + bytes;
        (total <= self.max.built_bytes).then(|| self.kept_bytes.set(total)).is_some()
    }

    /// Whether it is that of a query which may take its time.
    pub fn is_ample(&self) -> bool {
        self.max.steps == MAX_STEPS
    }

    /// Whether the work after the scan may go on to rows that its page does not need.
    pub fn has_work_to_spare(&self) -> bool {
        self.earlier_steps.get() < self.max.steps_after_scan / 16
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() > self.max.steps || self.built_bytes.get() > self.max.built_bytes
    }

    pub fn join(&self) -> Result<(), QueryError> {
        self.work(2 * STEPS_PER_ELEMENT)?;
        spend(&self.joined_values, 1, MAX_JOINED_VALUES, "rows of joins and subqueries for one item")
    }

    /// Does work whose values are then dropped, or held under another limit, and so no longer count.
    pub fn releasing<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.built_bytes.get();
        let result = work();
        self.built_bytes.set(before);
        result
    }

    /// Starts again for the next collected group or row, each of which may cost as much as an item.
    pub fn renew(&self) -> Result<(), QueryError> {
        self.built_bytes.set(0);
        self.kept_bytes.set(0);
        self.joined_values.set(0);
        spend(
            &self.earlier_steps,
            self.steps.take(),
            self.max.steps_after_scan,
            "steps of work on groups and sorted rows",
        )
    }
}

fn spend(spent: &Cell<usize>, amount: usize, limit: usize, unit: &'static str) -> Result<(), QueryError> {
    spent.set(spent.get().saturating_add(amount));
    if spent.get() > limit {
        return Err(QueryError::TooComplex { limit, unit });
    }
    Ok(())
}
