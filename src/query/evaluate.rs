//! Evaluates expressions, for one row or one group.

use std::borrow::Cow;
use std::cmp::Ordering;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::budget::Budget;
use super::item::ItemView;
use super::scope::Scope;
use super::set::{LazySet, ValueSet};
use super::syntax::{Expression, Invariant, ItemFunction, Operator, Step, Term};
use super::value::{self, Builder, Value, View, and, not, or};
use super::{QueryError, function, like};
use crate::model::json::{self, Number, Reader};

/// What any operator costs, beside the bytes of its operands.
const STEPS_PER_OPERATOR: usize = 16;

type Evaluated<'a> = Result<Value<'a>, QueryError>;

impl<'a> Scope<'a> {
    /// For a whole filter, key or projection, whose value may be ready.
    pub fn value_of(&self, expression: &'a Expression) -> Evaluated<'a> {
        let ready = self.precomputed.and_then(|(statement, values)| values.of(statement, expression));
        ready.map_or_else(|| self.evaluate(expression), Ok)
    }

    pub fn evaluate(&self, expression: &'a Expression) -> Evaluated<'a> {
        self.evaluate_steps(&expression.first, &expression.steps, &expression.invariants.0)
    }

    fn evaluate_steps(&self, first: &'a Term, steps: &'a [Step], invariants: &[Invariant]) -> Evaluated<'a> {
        let (mut value, mut steps) = match (first, steps, invariants) {
            (.., [shorter @ .., longest]) => {
                let (start, rest) = steps.split_at(longest.step_count);
                (self.invariant(*longest, || self.evaluate_steps(first, start, shorter))?, rest)
            }
            (Term::Item, [step, rest @ ..], _) if step.operator == Operator::Index => {
                (self.item_member(&self.operand(step, 0)?)?, rest)
            }
            (first, steps, _) => (self.term(first)?, steps),
        };
        let mut is_in_chain = false;
        while let [step, rest @ ..] = steps {
            let is_or = step.operator == Operator::Or;
            if is_or
                && !is_in_chain
                && let Some((places, count)) = self.choose_branches(steps)?
            {
                // The others are false, which changes nothing unless the value so far is no boolean.
                value = value::from_truth(value::truth(&value));
                for place in places {
                    value = self.apply(value, &steps[*place as usize])?;
                }
                (steps, is_in_chain) = (&steps[count..], true);
                continue;
            }
            self.charge_for(&value)?;
            (value, steps, is_in_chain) = (self.apply(value, step)?, rest, is_or);
        }
        self.charge_for(&value)?;
        Ok(value)
    }

    /// Its loop keeps the value, if the budget has room for that.
    fn invariant(&self, invariant: Invariant, evaluate: impl FnOnce() -> Evaluated<'a>) -> Evaluated<'a> {
        let Some(kept) = self.kept(invariant) else { return evaluate() };
        if let Some(value) = kept.get() {
            return Ok(value.as_deref().map(Cow::Borrowed));
        }
        let value = evaluate()?;
        if self.budget.try_keep(value.as_deref().map_or(0, str::len)) {
            kept.get_or_init(|| value.as_deref().map(Box::from));
        }
        Ok(value)
    }

    /// For a long chain of `OR`, whose first branches each begin by comparing the same path with a constant: the places
    /// of those whose constant is the path's value, and how many such branches there are.
    fn choose_branches(&self, chain: &'a [Step]) -> Result<Option<(&'a [u32], usize)>, QueryError> {
        let Some((first, path, _)) = chain[0].leading_equality() else { return Ok(None) };
        let constants = || {
            let equalities = chain.iter().map_while(Step::leading_equality);
            equalities
                .take_while(|other| (other.0, other.1) == (first, path))
                .map(|(.., constant)| self.constant(constant))
        };
        let Some(set) = chain[0].set.get(constants, self.budget) else { return Ok(None) };
        let Some(json) = self.evaluate_steps(first, path, &[])? else { return Ok(None) };
        Ok(Some((set.find(&json, self.budget)?, set.element_count)))
    }

    /// Charges the budget for one read of a value. An operator that does more charges the rest itself.
    fn charge_for(&self, value: &Value<'_>) -> Result<(), QueryError> {
        let bytes = value.as_deref().map_or(0, str::len);
        self.budget.work(STEPS_PER_OPERATOR + bytes)
    }

    fn operand(&self, step: &'a Step, index: usize) -> Evaluated<'a> {
        match step.operands.get(index) {
            Some(operand) => self.evaluate(operand),
            None => Ok(None),
        }
    }

    fn item_member(&self, name: &Value<'_>) -> Evaluated<'a> {
        match (self.item, value::string(name)) {
            (Some(item), Some(name)) => item.member(&name, self.budget),
            _ => Ok(None),
        }
    }

    fn term(&self, term: &'a Term) -> Evaluated<'a> {
        let json = match term {
            Term::Undefined | Term::NotANumber | Term::Name(_) | Term::Aggregate(..) => None,
            Term::Literal(json) => Some(json.as_str()),
            Term::Parameter(index) => self.constants.parameters.get(*index).map(|parameter| &parameter.json[..]),
            Term::Item => self.item.map(ItemView::json),
            Term::Variable { level, index } => self.variable(*level, *index),
            Term::ItemFunction(ItemFunction::ExpireTime, _) => return Ok(self.item.and_then(ItemView::expire_time)),
            Term::ItemFunction(ItemFunction::DocumentId, _) => {
                // It fits in a double, so that every client reads it exactly.
                let hash = xxh3_64(self.key) >> (u64::BITS - f64::MANTISSA_DIGITS);
                return Ok(value::from_number(Number::Integer(hash.into())));
            }
            Term::Random(place) => return Ok(value::from_number(Number::Float(self.random(*place)))),
            Term::Array(elements) => {
                return self.compose(Builder::array(self.budget), elements.iter().map(|element| ("", element)));
            }
            Term::Object(members) => {
                let members = members.iter().map(|(name, value)| (name.as_str(), value));
                return self.compose(Builder::object(self.budget), members);
            }
            Term::Call(function, arguments, set) => return self.call(function, arguments, set),
            Term::Match(pattern, text) => {
                let found = value::string(&self.evaluate(text)?).map(|text| pattern.is_match(&text, self.budget));
                return found.transpose().map(value::from_truth);
            }
            Term::Subquery(reduction, statement) => return self.reduce(*reduction, statement),
        };
        Ok(json.map(Cow::Borrowed))
    }

    fn call(&self, function: &function::Function, arguments: &'a [Expression], set: &LazySet) -> Evaluated<'a> {
        if let Some(found) = self.search_constants(function, arguments, set)? {
            return Ok(found);
        }
        let mut values = SmallVec::<[_; 3]>::new();
        for argument in arguments {
            let is_not_a_number = matches!(argument.first, Term::NotANumber) && argument.steps.is_empty();
            values.push(match is_not_a_number && function.name == "ToString" {
                true => Some(r#""NaN""#.into()),
                false => self.evaluate(argument)?,
            });
        }
        function.call(&values, self.constants.now_millis, self.budget)
    }

    /// The value of `ARRAY_CONTAINS` and its kin where one side is a long list of constants. `None` if it is another call.
    fn search_constants(
        &self,
        function: &function::Function,
        arguments: &'a [Expression],
        set: &LazySet,
    ) -> Result<Option<Value<'a>>, QueryError> {
        let found = match (function.name, arguments) {
            ("ARRAY_CONTAINS", [Expression { first, steps, .. }, wanted]) if steps.is_empty() => {
                let set = match first {
                    Term::Array(elements) => self.set_of(set, elements),
                    Term::Parameter(index) => self
                        .constants
                        .parameters
                        .get(*index)
                        .and_then(|list| list.set.of_array(&list.json, self.budget)),
                    _ => None,
                };
                let Some(set) = set else { return Ok(None) };
                self.evaluate(wanted)?.map(|wanted| set.contains(&wanted, self.budget)).transpose()?
            }
            (name @ ("ARRAY_CONTAINS_ANY" | "ARRAY_CONTAINS_ALL"), [array, wanted @ ..]) => {
                let Some(set) = self.set_of(set, wanted) else { return Ok(None) };
                let (array, needed) = (self.evaluate(array)?, if name == "ARRAY_CONTAINS_ALL" { set.len() } else { 1 });
                let array = array.filter(|json| json.starts_with('['));
                array.map(|array| set.shares(&array, needed, self.budget)).transpose()?
            }
            _ => return Ok(None),
        };
        Ok(Some(value::from_truth(found)))
    }

    fn set_of<'s>(&self, set: &'s LazySet, elements: &[Expression]) -> Option<&'s ValueSet> {
        set.get(|| elements.iter().map(|element| self.constant(element)), self.budget)
    }

    /// The value of a literal or a parameter, perhaps negated.
    fn constant(&self, element: &Expression) -> Value<'static> {
        let is_constant = matches!(element.first, Term::Literal(_) | Term::Parameter(_))
            && matches!(element.steps[..], [] | [Step { operator: Operator::Negative, .. }]);
        let budget = Budget::default();
        let scope = Scope::new(self.constants, &budget, &[], None);
        is_constant.then(|| Some(scope.evaluate(element).ok()??.into_owned().into()))?
    }

    /// Builds an array or object from those of its children that are defined.
    fn compose(
        &self,
        mut parent: Builder<'_>,
        children: impl Iterator<Item = (&'a str, &'a Expression)>,
    ) -> Evaluated<'a> {
        for (quoted_name, child) in children {
            if let Some(value) = self.evaluate(child)? {
                parent.push_parts(&[quoted_name, if quoted_name.is_empty() { "" } else { ":" }, &value])?;
            }
        }
        Ok(Some(parent.finish()))
    }

    /// Applies a step, evaluating only the operands that it needs.
    fn apply(&self, left: Value<'a>, step: &'a Step) -> Evaluated<'a> {
        let truth = value::truth(&left);
        match step.operator {
            Operator::And if truth == Some(false) => Ok(left),
            Operator::Or if truth == Some(true) => Ok(left),
            Operator::Coalesce if left.is_some() => Ok(left),
            Operator::Conditional => self.operand(step, usize::from(truth != Some(true))),
            Operator::Index => Ok(index(left, &self.operand(step, 0)?)),
            Operator::In => self.is_among(&left, step),
            operator => self.combine(operator, left, self.operand(step, 0)?, self.operand(step, 1)?),
        }
    }

    fn is_among(&self, value: &Value<'_>, Step { operands: candidates, set, .. }: &'a Step) -> Evaluated<'a> {
        if let Some(set) = self.set_of(set, candidates) {
            return value.as_deref().map(|value| set.contains(value, self.budget)).transpose().map(value::from_truth);
        }
        let value = View::of(value.as_deref());
        let mut found = Some(false);
        for candidate in candidates {
            let candidate = self.evaluate(candidate)?;
            let candidate = View::of(candidate.as_deref());
            found = or(found, value.equals(&candidate, self.budget)?);
            if found == Some(true) {
                break;
            }
        }
        Ok(value::from_truth(found))
    }

    fn combine(&self, operator: Operator, left: Value<'a>, right: Value<'a>, third: Value<'a>) -> Evaluated<'a> {
        let view = || View::of(left.as_deref());
        let equals = || view().equals(&View::of(right.as_deref()), self.budget);
        let is = |test: fn(Ordering) -> bool, other: &Value<'_>| view().compare(&View::of(other.as_deref())).map(test);
        let truth = match operator {
            Operator::Not => not(value::truth(&left)),
            Operator::And => and(value::truth(&left), value::truth(&right)),
            Operator::Or => or(value::truth(&left), value::truth(&right)),
            Operator::Equal => equals()?,
            Operator::NotEqual => not(equals()?),
            Operator::Less => is(Ordering::is_lt, &right),
            Operator::LessOrEqual => is(Ordering::is_le, &right),
            Operator::Greater => is(Ordering::is_gt, &right),
            Operator::GreaterOrEqual => is(Ordering::is_ge, &right),
            Operator::Between => and(is(Ordering::is_ge, &right), is(Ordering::is_le, &third)),
            Operator::Like => self.is_like(&left, &right, &third)?,
            Operator::Coalesce => return Ok(right),
            Operator::Concatenate => return function::CONCAT.call(&[left, right], 0, self.budget),
            _ => return Ok(calculate(operator, &left, &right).and_then(value::from_number)),
        };
        Ok(value::from_truth(truth))
    }

    fn is_like(&self, text: &Value<'_>, pattern: &Value<'_>, escape: &Value<'_>) -> Result<Option<bool>, QueryError> {
        let (Some(text), Some(pattern)) = (value::string(text), value::string(pattern)) else {
            return Ok(None);
        };
        let character = value::string(escape).and_then(|escape| escape.parse().ok());
        if escape.is_some() && character.is_none() {
            return Ok(None);
        }
        like::matches(&text, &pattern, character, self.budget).map(Some)
    }
}

fn index<'a>(parent: Value<'a>, index: &Value<'_>) -> Value<'a> {
    match parent? {
        Cow::Borrowed(parent) => child(parent, index).map(Cow::Borrowed),
        Cow::Owned(parent) => child(&parent, index).map(|json| json.to_owned().into()),
    }
}

fn child<'a>(parent: &'a str, index: &Value<'_>) -> Option<&'a str> {
    match View::of(index.as_deref()) {
        View::String(name) if parent.starts_with('{') => json::member(parent, &name),
        View::Number(Number::Integer(position)) if parent.starts_with('[') => {
            let mut reader = Reader::new(parent);
            reader.enter();
            reader.skip_elements(position.try_into().ok()?);
            reader.has_child().then(|| reader.value())
        }
        _ => None,
    }
}

fn calculate(operator: Operator, left: &Value<'_>, right: &Value<'_>) -> Option<Number> {
    let (left, right) = (value::number(left)?, value::number(right));
    let subtract = |from: Number, amount| from.combine(amount, i128::checked_sub, |x, y| x - y);
    let bits =
        |operation: fn(i32, i32) -> i64| Some(Number::Integer(operation(to_int32(left), to_int32(right?)).into()));
    Some(match operator {
        Operator::Positive => left,
        Operator::Negative => subtract(Number::Integer(0), left),
        Operator::Add => left.plus(right?),
        Operator::Subtract => subtract(left, right?),
        Operator::Multiply => left.combine(right?, i128::checked_mul, |x, y| x * y),
        Operator::Divide => left.divided_by(right?),
        Operator::Remainder => left.combine(right?, i128::checked_rem, |x, y| x % y),
        Operator::BitNot => Number::Integer((!to_int32(left)).into()),
        Operator::BitAnd => bits(|x, y| (x & y).into())?,
        Operator::BitXor => bits(|x, y| (x ^ y).into())?,
        Operator::BitOr => bits(|x, y| (x | y).into())?,
        Operator::ShiftLeft => bits(|x, y| x.wrapping_shl(y as u32).into())?,
        Operator::ShiftRight => bits(|x, y| x.wrapping_shr(y as u32).into())?,
        Operator::ShiftRightUnsigned => bits(|x, y| (x as u32).wrapping_shr(y as u32).into())?,
        _ => return None,
    })
}

/// The low 32 bits of the whole part, on which the bitwise operators work, as in JavaScript.
fn to_int32(number: Number) -> i32 {
    match number {
        Number::Integer(integer) => integer as i32,
        Number::Float(float) => (float % 2_f64.powi(32)) as i64 as i32,
    }
}
