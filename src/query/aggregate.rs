//! The aggregates, each of which makes one value of many.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::budget::Budget;
use super::value::{self, Value};
use super::{QueryError, order};
use crate::model::json::Number;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Count,
    Sum,
    Average,
    Minimum,
    Maximum,
    /// The value of a `GROUP BY` expression, as the group's first row has it.
    First,
}

impl Aggregate {
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_uppercase().as_str() {
            "COUNT" => Some(Self::Count),
            "SUM" => Some(Self::Sum),
            "AVG" => Some(Self::Average),
            "MIN" => Some(Self::Minimum),
            "MAX" => Some(Self::Maximum),
            _ => None,
        }
    }
}

/// The state of an aggregate, for the values so far.
#[derive(Debug)]
pub struct Accumulator {
    aggregate: Aggregate,
    count: u64,
    /// `None` once a value was not a number.
    sum: Option<Number>,
    /// What rounding has taken from the sum. With it, the order of the values all but never changes the result.
    lost: f64,
    /// The first, least or greatest value, and for the latter two its encoding.
    kept: Option<(String, Vec<u8>)>,
}

impl Accumulator {
    pub fn new(aggregate: Aggregate) -> Self {
        Self { aggregate, count: 0, sum: Some(Number::Integer(0)), lost: 0.0, kept: None }
    }

    /// Whether no further value can change the result.
    pub fn is_final(&self) -> bool {
        self.aggregate == Aggregate::First && self.kept.is_some()
    }

    pub fn add(&mut self, json: &str, budget: &Budget) -> Result<(), QueryError> {
        self.count += 1;
        let (encoded, better) = match self.aggregate {
            Aggregate::Count => return Ok(()),
            Aggregate::Sum | Aggregate::Average => {
                self.sum = self.sum.zip(Number::parse(json)).map(|(sum, number)| self.plus(sum, number));
                return Ok(());
            }
            Aggregate::First => (Vec::new(), None),
            Aggregate::Minimum => (order::encode(Some(json), budget)?, Some(Ordering::Less)),
            Aggregate::Maximum => (order::encode(Some(json), budget)?, Some(Ordering::Greater)),
        };
        if self.kept.as_ref().is_none_or(|(_, best)| Some(encoded.cmp(best)) == better) {
            budget.build(json.len() + encoded.len())?;
            self.kept = Some((json.to_owned(), encoded));
        }
        Ok(())
    }

    /// For `MIN` or `MAX`: where its value lies in an order that has the best one first.
    pub fn position(&self) -> Option<Vec<u8>> {
        let (_, encoded) = self.kept.as_ref()?;
        Some(encoded.iter().map(|byte| if self.aggregate == Aggregate::Maximum { !byte } else { *byte }).collect())
    }

    /// For a count, which need not see the values.
    pub fn add_unseen(&mut self, count: u64) {
        self.count += count;
    }

    /// Neumaier's compensated summation.
    fn plus(&mut self, sum: Number, number: Number) -> Number {
        let total = sum.plus(number);
        if let Number::Float(total) = total {
            let (one, other) = (sum.to_float(), number.to_float());
            self.lost += if one.abs() >= other.abs() { (one - total) + other } else { (other - total) + one };
        }
        total
    }

    pub fn finish(self) -> Value<'static> {
        let count = Number::Integer(self.count.into());
        let sum = self.sum.map(|sum| if self.lost == 0.0 { sum } else { sum.plus(Number::Float(self.lost)) });
        match self.aggregate {
            Aggregate::Count => value::from_number(count),
            Aggregate::Sum => value::from_number(sum?),
            Aggregate::Average => value::from_number(sum?.divided_by(count)),
            Aggregate::Minimum | Aggregate::Maximum | Aggregate::First => self.kept.map(|(json, _)| Cow::Owned(json)),
        }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.kept.as_ref().map_or(0, |(json, encoded)| json.capacity() + encoded.capacity())
    }
}
