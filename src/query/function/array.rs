//! The functions of arrays, of arrays as sets, and of objects.

use std::borrow::Cow;
use std::collections::HashSet;

use smallvec::SmallVec;

use super::call::{Call, Function, MANY, Outcome, Stop, boolean, defined, function, integer, number};
use crate::model::json::{self, Number};
use crate::query::aggregate::{Accumulator, Aggregate};
use crate::query::budget::STEPS_PER_ELEMENT;
use crate::query::order;
use crate::query::value::{Builder, View};

/// Roughly the memory, and the steps, that an element takes in a set.
const COST_PER_SET_ELEMENT: usize = 96;

type Members<'a> = Vec<(Cow<'a, str>, View<'a>)>;

pub const FUNCTIONS: &[Function] = &[
    function("ARRAY_LENGTH", 1..=1, |call| {
        let array = defined(Some(call.json(0)?).filter(|json| json.starts_with('[')))?;
        let mut reader = json::Reader::new(array);
        reader.enter();
        integer(reader.skip_elements(usize::MAX))
    }),
    function("ARRAY_CONTAINS", 2..=3, |call| {
        let is_partial = call.json(2).is_ok() && call.boolean(2)?;
        boolean(contains(call, call.json(1)?, is_partial)?)
    }),
    function("ARRAY_CONTAINS_ALL", 1..=MANY, |call| contains_rest(call, true)),
    function("ARRAY_CONTAINS_ANY", 1..=MANY, |call| contains_rest(call, false)),
    function("ARRAY_CONCAT", 2..=MANY, |call| {
        let arrays = (0..call.arguments.len()).map(|index| call.elements(index));
        array_of(call, arrays.collect::<Outcome<Vec<_>>>()?.into_iter().flatten())
    }),
    function("ARRAY_SLICE", 2..=3, slice),
    function("ARRAY_SUM", 1..=1, |call| accumulate(call, Aggregate::Sum)),
    function("ARRAY_AVG", 1..=1, |call| accumulate(call, Aggregate::Average)),
    function("ARRAY_MIN", 1..=1, |call| accumulate(call, Aggregate::Minimum)),
    function("ARRAY_MAX", 1..=1, |call| accumulate(call, Aggregate::Maximum)),
    function("ARRAY_MEDIAN", 1..=1, median),
    function("SetUnion", 2..=2, |call| distinct(call, call.elements(0)?.chain(call.elements(1)?), |_| true)),
    function("SetIntersect", 2..=2, |call| {
        let first = set(call, 0)?;
        distinct(call, call.elements(1)?, |element| first.contains(element))
    }),
    function("SetDifference", 2..=2, |call| {
        let second = set(call, 1)?;
        distinct(call, call.elements(0)?, |element| !second.contains(element))
    }),
    function("SetEqual", 2..=2, |call| boolean(set(call, 0)? == set(call, 1)?)),
    function("CHOOSE", 2..=MANY, |call| {
        let chosen = call.json(defined(usize::try_from(call.integer(0)?).ok().filter(|index| *index > 0))?)?;
        call.budget.build(chosen.len())?;
        Ok(chosen.to_owned().into())
    }),
    function("ObjectToArray", 1..=3, object_to_array),
];

fn array_of<'a>(call: &Call<'_>, elements: impl Iterator<Item = Outcome<&'a str>>) -> Outcome {
    let mut array = Builder::array(call.budget);
    for element in elements {
        array.push(element?)?;
    }
    Ok(array.finish())
}

fn contains(call: &Call<'_>, wanted: &str, is_partial: bool) -> Outcome<bool> {
    let part = (is_partial && wanted.starts_with('{')).then(|| members_by_name(call, wanted)).transpose()?;
    let wanted = View::of(Some(wanted));
    for element in call.elements(0)? {
        let found = match (View::of(Some(element?)), &part) {
            (View::Object(object), Some(part)) => has_members(call, object.json, part)?,
            (element, _) => element.equals(&wanted, call.budget)? == Some(true),
        };
        if found {
            return Ok(true);
        }
    }
    Ok(false)
}

fn contains_rest(call: &Call<'_>, needs_all: bool) -> Outcome {
    let _is_array = call.elements(0)?;
    call.test_rest(needs_all, |index| contains(call, call.json(index)?, false))
}

/// In the order of their names. Of repeated names the last wins.
fn members_by_name<'a>(call: &Call<'_>, object: &'a str) -> Outcome<Members<'a>> {
    let mut members = Members::new();
    for member in json::children(object) {
        call.budget.work(COST_PER_SET_ELEMENT)?;
        members.push((member.name(), View::of(Some(member.value))));
    }
    members.reverse();
    members.sort_by(|one, other| one.0.cmp(&other.0));
    members.dedup_by(|one, other| one.0 == other.0);
    Ok(members)
}

/// Whether every member of `part` is equal to the same member of `object`.
fn has_members(call: &Call<'_>, object: &str, part: &Members<'_>) -> Outcome<bool> {
    call.budget.work(object.len() + part.len())?;
    let mut found = SmallVec::<[_; 4]>::from_elem(None, part.len());
    for member in json::children(object) {
        let name = member.name();
        if let Ok(place) = part.binary_search_by(|(wanted, _)| wanted.cmp(&name)) {
            found[place] = Some(member.value);
        }
    }
    for (actual, (_, wanted)) in found.into_iter().zip(part) {
        if View::of(actual).equals(wanted, call.budget)? != Some(true) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn slice(call: &Call<'_>) -> Outcome {
    let (start, length) = (call.integer(1)?, call.optional(2, Call::integer)?.unwrap_or(i64::MAX));
    let start = if start < 0 { start + call.elements(0)?.count() as i64 } else { start };
    let [start, length] = [start, length].map(|count| usize::try_from(count).unwrap_or(0));
    array_of(call, call.elements(0)?.skip(start).take(length))
}

fn accumulate(call: &Call<'_>, aggregate: Aggregate) -> Outcome {
    let mut accumulator = Accumulator::new(aggregate);
    for element in call.elements(0)? {
        accumulator.add(element?, call.budget)?;
    }
    defined(accumulator.finish())
}

fn median(call: &Call<'_>) -> Outcome {
    let numbers = call.elements(0)?.map(|element| {
        call.budget.build(size_of::<Number>())?;
        call.budget.work(COST_PER_SET_ELEMENT)?;
        defined(Number::parse(element?))
    });
    let mut numbers = numbers.collect::<Outcome<Vec<_>>>()?;
    let count = numbers.len();
    if count == 0 {
        return Err(Stop::Undefined);
    }
    let mut ranked = |rank| *numbers.select_nth_unstable_by(rank, |left, right| left.compare(*right)).1;
    number(ranked((count - 1) / 2).plus(ranked(count / 2)).divided_by(Number::Integer(2)))
}

/// A key that only equal elements share.
fn set_key(call: &Call<'_>, element: &str) -> Outcome<Vec<u8>> {
    let key = order::encode(Some(element), call.budget)?;
    call.budget.work(COST_PER_SET_ELEMENT)?;
    call.budget.build(COST_PER_SET_ELEMENT + key.len())?;
    Ok(key)
}

fn set(call: &Call<'_>, index: usize) -> Outcome<HashSet<Vec<u8>>> {
    call.elements(index)?.map(|element| set_key(call, element?)).collect()
}

/// The first occurrence of each element whose key is wanted.
fn distinct<'a>(
    call: &Call<'_>,
    elements: impl Iterator<Item = Outcome<&'a str>>,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Outcome {
    let (mut seen, mut array) = (HashSet::new(), Builder::array(call.budget));
    for element in elements {
        let element = element?;
        let key = set_key(call, element)?;
        if is_wanted(&key) && seen.insert(key) {
            array.push(element)?;
        }
    }
    Ok(array.finish())
}

fn object_to_array(call: &Call<'_>) -> Outcome {
    let View::Object(object) = call.view(0) else { return Err(Stop::Undefined) };
    let quoted = |index, default: &'static str| {
        call.optional(index, Call::string).map(|name| json::quote(&name.unwrap_or(default.into())))
    };
    let (key_name, value_name) = (quoted(1, "k")?, quoted(2, "v")?);
    // Of repeated names the last wins, so the members are met from the end.
    let (mut names, mut members) = (HashSet::new(), Vec::new());
    for member in json::children(object.json) {
        call.budget.work(STEPS_PER_ELEMENT + COST_PER_SET_ELEMENT)?;
        call.budget.build(COST_PER_SET_ELEMENT)?;
        members.push(member);
    }
    members.reverse();
    members.retain(|member| names.insert(member.name()));
    let mut array = Builder::array(call.budget);
    for member in members.iter().rev() {
        array.push_parts(&["{", &key_name, ":", member.quoted_name, ",", &value_name, ":", member.value, "}"])?;
    }
    Ok(array.finish())
}
