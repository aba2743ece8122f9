//! The data of the query rows: orders in three shapes, each a function of its index, so that every answer is known.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    fmt,
};

use clap::ValueEnum;

use crate::item;

/// Primes above any number of orders, so that each gives every order a value of its own.
const TOTAL_STEP: u64 = 2_654_435_761;
const PLACED_STEP: u64 = 2_246_822_519;
const ORDERS_PER_CUSTOMER: u64 = 10;
const REGIONS: u64 = 13;
pub const TOP: u64 = 10;
/// How many totals a narrow range has.
pub const NARROW: u64 = 100;
/// How many rows a paged query has, if there are enough orders.
pub const PAGED_ROWS: u64 = 10_000;
pub const PAGE_SIZE: u32 = 1000;
/// The properties of each index.
pub const INDEXES: [&[&str]; 3] = [&["email"], &["status", "placed"], &["total"]];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, ValueEnum)]
pub enum Shape {
    /// 500 bytes, with the queried properties first
    Flat,
    /// 1 KB, with those properties in an inner object, after an array that has the same names
    Nested,
    /// 140 bytes, with nothing else
    Small,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Query {
    Partitions,
    Equality,
    Top,
    Maximum,
    Either,
    TwoIndexes,
    FilteredTop,
    PagedSort,
    PagedRange,
    Filter,
    Count,
    Group,
}

#[derive(Clone, Copy)]
pub struct Orders {
    pub shape: Shape,
    pub count: u64,
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Query {
    pub const INDEXED: [Self; 9] = [
        Self::Partitions,
        Self::Equality,
        Self::Top,
        Self::Maximum,
        Self::Either,
        Self::TwoIndexes,
        Self::FilteredTop,
        Self::PagedSort,
        Self::PagedRange,
    ];
    /// These run before there is any index.
    pub const UNINDEXED: [Self; 3] = [Self::Filter, Self::Count, Self::Group];

    pub fn title(self) -> &'static str {
        match self {
            Self::Partitions => "`IN` of two partition keys",
            Self::Equality => "equality on an index",
            Self::Top => "`TOP 10 ... ORDER BY`",
            Self::Maximum => "`MAX` of an indexed path",
            Self::Either => "`OR` of two indexes",
            Self::TwoIndexes => "a common value and a range of 100, on two indexes",
            Self::FilteredTop => "`TOP 10` of a common value, in another index's order",
            Self::PagedSort => "filter, sort and page through 10,000 rows",
            Self::PagedRange => "page through a range of 10,000 rows",
            Self::Filter => "filter with no index",
            Self::Count => "`COUNT(1)`",
            Self::Group => "`GROUP BY` with no index",
        }
    }

    pub fn is_sorted(self) -> bool {
        matches!(self, Self::Top | Self::FilteredTop | Self::PagedSort)
    }
}

impl Orders {
    pub fn json(self, index: u64) -> String {
        let (id, customer, email) = (item::id(index), self.customer(index), Self::email(index));
        let status = if index.is_multiple_of(self.held_step()) { "held" } else { "paid" };
        let (total, placed, region) = (self.total(index), self.placed(index), index % REGIONS);
        let head = format!(r#""id":"{id}","customer":"{customer}""#);
        let queried =
            format!(r#""email":"{email}","status":"{status}","total":{total},"placed":{placed},"region":"r{region}""#);
        let line = |line| {
            let sku = item::id(index + line);
            format!(r#"{{"sku":"{sku}","title":"Oak shelf, 80 cm\n","total":{line},"status":"sent","tags":["a","b"]}}"#)
        };
        let lines = |count: u64| (0..count).map(line).collect::<Vec<_>>().join(",");
        match self.shape {
            Shape::Flat => format!(r#"{{{head},{queried},"lines":[{}],"note":"{}"}}"#, lines(2), id.repeat(10)),
            Shape::Nested => format!(r#"{{{head},"lines":[{}],"order":{{{queried}}}}}"#, lines(9)),
            Shape::Small => format!("{{{head},{queried}}}"),
        }
    }

    /// The names that lead to a queried property, with `separator` between them.
    pub fn path(self, name: &str, separator: char) -> String {
        if self.shape == Shape::Nested { format!("order{separator}{name}") } else { name.to_owned() }
    }

    pub fn customer(self, index: u64) -> String {
        format!("c{}", index % self.customer_count())
    }

    pub fn email(index: u64) -> String {
        format!("u{index}@example.com")
    }

    /// The `total` of each row of a query about the order `index`, in ascending order unless the query sorts.
    pub fn answer(self, query: Query, index: u64) -> Vec<u64> {
        let every = |first: u64, step: u64| (first % step..self.count).step_by(step as usize);
        let totals = |first, step| every(first, step).map(|index| self.total(index));
        let paid =
            || (0..self.count).filter(|index| !index.is_multiple_of(self.held_step())).map(|index| self.total(index));
        let mut answer: Vec<u64> = match query {
            Query::Partitions => {
                [index, index + 1].into_iter().flat_map(|each| totals(each, self.customer_count())).collect()
            }
            Query::Equality | Query::Filter => vec![self.total(index)],
            Query::Top => (self.count - TOP..self.count).rev().collect(),
            Query::Maximum => vec![self.count - 1],
            Query::Either => BTreeSet::from([self.total(index), index]).into_iter().collect(),
            Query::TwoIndexes => paid().filter(|total| (index..index + NARROW).contains(total)).collect(),
            Query::FilteredTop => {
                let mut highest = BinaryHeap::from_iter(paid());
                (0..TOP).map_while(|_| highest.pop()).collect()
            }
            Query::PagedSort => {
                let mut held: Vec<u64> = every(0, self.held_step()).collect();
                held.sort_by_key(|index| Reverse(self.placed(*index)));
                held.into_iter().map(|index| self.total(index)).collect()
            }
            Query::PagedRange => (0..self.count.min(PAGED_ROWS)).collect(),
            Query::Count => vec![self.count],
            Query::Group => (0..REGIONS).map(|region| totals(region, REGIONS).sum()).collect(),
        };
        if !query.is_sorted() {
            answer.sort_unstable();
        }
        answer
    }

    fn total(self, index: u64) -> u64 {
        index * TOTAL_STEP % self.count
    }

    fn placed(self, index: u64) -> u64 {
        index * PLACED_STEP % self.count
    }

    fn customer_count(self) -> u64 {
        self.count / ORDERS_PER_CUSTOMER
    }

    fn held_step(self) -> u64 {
        (self.count / PAGED_ROWS).max(1)
    }
}
