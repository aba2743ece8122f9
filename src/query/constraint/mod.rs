//! What a filter says of every item that passes it: that a path has one of some values, or lies in a range.
//!
//! It reads the parts of the filter that `AND` joins, and passes over any that it does not understand. So
//! a constraint may let through more than the filter does, and never less.

mod alternatives;

use std::borrow::Cow;
use std::ops::Range;

use super::order::{self, Tag};
use super::scope::Scope;
use super::syntax::{Expression, ItemFunction, Operator, Origin, Reduction, Statement, Step, Term};
use crate::model::{PathStep, json, prefixed};

/// A filter that says more is read no further, so that planning stays quick.
const MAX_CONSTRAINTS: usize = 256;
/// How many are noted of the elements that an array must have, or of the members that an element must.
const MAX_MATCHED_PARTS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// With an array on the way, it is true of at least one element.
    Path(Vec<PathStep>),
    ExpireTime,
}

impl Subject {
    pub fn has_array(&self) -> bool {
        matches!(self, Self::Path(steps) if steps.contains(&PathStep::EachElement))
    }
}

#[derive(Clone, Debug)]
pub enum Values {
    /// JSON texts, or the empty text for undefined.
    OneOf(Vec<String>),
    Within(Encodings),
}

type Encodings = Range<Vec<u8>>;

pub type Constraint = (Subject, Values);

/// An expression, or the first steps of one.
#[derive(Clone, Copy)]
struct Part<'a> {
    first: &'a Term,
    steps: &'a [Step],
}

impl<'a> From<&'a Expression> for Part<'a> {
    fn from(expression: &'a Expression) -> Self {
        Self { first: &expression.first, steps: &expression.steps }
    }
}

pub struct Analysis<'a> {
    /// It has no item, and so evaluates only constants.
    scope: Scope<'a>,
    /// The path that each level's variable stands for.
    variables: Vec<(usize, Vec<PathStep>)>,
    /// For a variable that is the value of one expression: what holds if it is true. Its first use takes that.
    tests: Vec<(usize, Vec<Constraint>)>,
    pub constraints: Vec<Constraint>,
    /// The equalities in each branch of the longest `OR` of the filter. Every item that passes meets those of some branch.
    pub branches: Vec<Vec<Constraint>>,
    /// The same for each short `OR`, with all the constraints of each branch.
    pub disjunctions: Vec<Vec<Vec<Constraint>>>,
}

impl<'a> Analysis<'a> {
    pub fn of(statement: &Statement, scope: Scope<'a>) -> Self {
        let (variables, tests, constraints, branches, disjunctions) = Default::default();
        let mut analysis = Self { scope, variables, tests, constraints, branches, disjunctions };
        analysis.statement(statement);
        analysis
    }

    pub fn subject_of(&self, expression: &Expression) -> Option<Subject> {
        self.subject(expression.into())
    }

    fn statement(&mut self, statement: &Statement) {
        for source in &statement.sources {
            let value = match &source.origin {
                Origin::Path(path) => path,
                // An aggregate makes a row even of none, and so says nothing.
                Origin::Subquery(inner) if inner.grouping.is_some() => continue,
                Origin::Subquery(inner) => {
                    self.statement(inner);
                    &inner.projection
                }
            };
            if !source.iterates {
                let implied = self.of_branch(value.into());
                self.tests.push((source.level, implied));
            }
            if let Some(Subject::Path(mut path)) = self.subject(value.into()) {
                path.extend(source.iterates.then_some(PathStep::EachElement));
                self.variables.push((source.level, path));
            }
        }
        statement.filter.iter().for_each(|filter| self.conjunction(filter.into()));
    }

    fn conjunction(&mut self, mut part: Part<'_>) {
        while let [earlier @ .., Step { operator: Operator::And, operands, .. }] = part.steps {
            operands.iter().for_each(|operand| self.conjunction(operand.into()));
            part.steps = earlier;
        }
        match (part.first, part.steps) {
            _ if self.constraints.len() >= MAX_CONSTRAINTS => {}
            (Term::Variable { level, .. }, [])
                if let Some((_, implied)) = self.tests.iter_mut().rfind(|(each, _)| each == level) =>
            {
                self.constraints.append(implied);
            }
            (Term::Subquery(Reduction::Exists, inner), []) if inner.grouping.is_none() => {
                let counts = (self.variables.len(), self.tests.len());
                self.statement(inner);
                self.variables.truncate(counts.0);
                self.tests.truncate(counts.1);
            }
            (first @ (Term::Call(..) | Term::Subquery(..)), [Step { operator: Operator::Equal, operands, .. }])
                if operands.first().and_then(Expression::literal) == Some("true") =>
            {
                self.conjunction(Part { first, steps: &[] });
            }
            (_, [.., Step { operator: Operator::Or, .. }]) => self.alternatives(part),
            (Term::Call(function, arguments, _), []) if function.name.starts_with("ARRAY_CONTAINS") => {
                self.constraints.extend(self.search(function.name, arguments).unwrap_or_default());
            }
            _ => self.constraints.extend(self.test(part)),
        }
    }

    fn of_branch(&mut self, part: Part<'_>) -> Vec<Constraint> {
        // An `OR` inside a branch says nothing of the items that pass by another.
        let (start, branches, count) =
            (self.constraints.len(), std::mem::take(&mut self.branches), self.disjunctions.len());
        self.conjunction(part);
        self.branches = branches;
        self.disjunctions.truncate(count);
        self.constraints.split_off(start)
    }

    fn test(&self, part: Part<'_>) -> Option<Constraint> {
        let (left, last) = match (part.steps.split_last(), part.first) {
            (Some((last, steps)), first) if last.operator != Operator::Index => (Part { first, steps }, last),
            (None, Term::Call(function, arguments, _)) => return self.call(function.name, arguments),
            _ => return Some((self.subject(part)?, Values::OneOf(vec!["true".to_owned()]))),
        };
        let is_false = || last.operands.first().and_then(Expression::literal) == Some("false");
        let is_negation = last.operator == Operator::Not || (last.operator == Operator::Equal && is_false());
        if is_negation {
            return self.negation(left);
        }
        let operands = || last.operands.iter().map(|operand| self.constant(operand.into())).collect::<Option<Vec<_>>>();
        let (subject, operands, is_mirrored) = match (self.subject(left), &last.operands[..]) {
            (Some(subject), _) => (subject, operands()?, false),
            (None, [right]) if last.operator != Operator::Like => {
                (self.subject(right.into())?, vec![self.constant(left)?], true)
            }
            _ => return None,
        };
        let values = match (last.operator, &operands[..]) {
            (Operator::Equal | Operator::In, _) => Values::OneOf(operands),
            (Operator::Between, [low, high]) => Values::Within(self.equal_to(low)?.0.start..self.equal_to(high)?.0.end),
            (Operator::Like, [pattern]) => {
                self.starting_with(json::unquote(pattern)?.split(['%', '_', '[']).next()?)?
            }
            (operator, [bound]) => {
                let (equal, of_type) = self.equal_to(bound)?;
                let (is_below, includes) = match operator {
                    Operator::Less => (!is_mirrored, false),
                    Operator::LessOrEqual => (!is_mirrored, true),
                    Operator::Greater => (is_mirrored, false),
                    Operator::GreaterOrEqual => (is_mirrored, true),
                    _ => return None,
                };
                let edge = if is_below == includes { equal.end } else { equal.start };
                Values::Within(if is_below { of_type.start..edge } else { edge..of_type.end })
            }
            _ => return None,
        };
        Some((subject, values))
    }

    /// What holds if an expression is false.
    fn negation(&self, part: Part<'_>) -> Option<Constraint> {
        match (part.first, part.steps) {
            (Term::Call(function, arguments, _), []) if function.name == "IS_DEFINED" => {
                // An index has no entry for an element that lacks a property, if another has it.
                let subject = self.subject(arguments.first()?.into());
                let subject = subject.filter(|subject| matches!(subject, Subject::Path(_)) && !subject.has_array())?;
                Some((subject, Values::OneOf(vec![String::new()])))
            }
            _ => Some((self.subject(part)?, Values::OneOf(vec!["false".to_owned()]))),
        }
    }

    fn call(&self, name: &str, arguments: &[Expression]) -> Option<Constraint> {
        let constant = |place: usize| self.constant(arguments.get(place)?.into());
        let is_exact = || arguments.len() == 2 || constant(2).as_deref() == Some("false");
        match (name, self.subject(arguments.first()?.into())) {
            ("IS_DEFINED" | "IS_NUMBER", Some(Subject::ExpireTime)) => {
                Some((Subject::ExpireTime, Values::Within(self.equal_to("0")?.1)))
            }
            ("IS_NULL", Some(subject)) => Some((subject, Values::OneOf(vec!["null".to_owned()]))),
            ("StringEquals", Some(subject)) if is_exact() => Some((subject, Values::OneOf(vec![constant(1)?]))),
            ("STARTSWITH", Some(subject)) if is_exact() => {
                Some((subject, self.starting_with(&json::unquote(&constant(1)?)?)?))
            }
            _ => None,
        }
    }

    /// For `ARRAY_CONTAINS` and its kin.
    fn search(&self, name: &str, arguments: &[Expression]) -> Option<Vec<Constraint>> {
        let constant = |place: usize| self.constant(arguments.get(place)?.into());
        let is_exact = arguments.len() == 2 || constant(2).as_deref() == Some("false");
        let Some(Subject::Path(mut path)) = self.subject(arguments.first()?.into()) else {
            let (subject, list) =
                (self.subject(arguments.get(1)?.into())?, constant(0).filter(|list| list.starts_with('['))?);
            let values = Vec::from_iter(json::children(&list).map(|element| element.value.to_owned()));
            // Only an object can match in part.
            let is_list = name == "ARRAY_CONTAINS" && (is_exact || values.iter().all(|json| !json.starts_with('{')));
            return is_list.then(|| vec![(subject, Values::OneOf(values))]);
        };
        path.push(PathStep::EachElement);
        let at = |names: &[PathStep], values| (Subject::Path([&path[..], names].concat()), Values::OneOf(values));
        Some(match name {
            "ARRAY_CONTAINS_ANY" if arguments.len() > 1 => {
                vec![at(&[], (1..arguments.len()).map(constant).collect::<Option<_>>()?)]
            }
            "ARRAY_CONTAINS_ALL" => {
                (1..=MAX_MATCHED_PARTS).filter_map(constant).map(|element| at(&[], vec![element])).collect()
            }
            "ARRAY_CONTAINS" => match constant(1)? {
                part if part.starts_with('{') && !is_exact => {
                    let member = |name: Cow<str>| {
                        Some(at(&[PathStep::Name(name.to_string())], vec![json::member(&part, &name)?.to_owned()]))
                    };
                    json::children(&part).take(MAX_MATCHED_PARTS).filter_map(|child| member(child.name())).collect()
                }
                element => vec![at(&[], vec![element])],
            },
            _ => return None,
        })
    }

    fn subject(&self, Part { first, steps }: Part<'_>) -> Option<Subject> {
        let mut path = match first {
            Term::ItemFunction(ItemFunction::ExpireTime, _) if steps.is_empty() => return Some(Subject::ExpireTime),
            Term::Item => Vec::new(),
            Term::Variable { level, index: 0 } => self.variables.iter().rfind(|(each, _)| each == level)?.1.clone(),
            _ => return None,
        };
        for step in steps {
            let name = step.operands.first().filter(|_| step.operator == Operator::Index)?;
            path.push(PathStep::Name(json::unquote(&self.constant(name.into())?)?.into_owned()));
        }
        Some(Subject::Path(path))
    }

    /// Its JSON text, if it is defined and the same for every item.
    fn constant(&self, part: Part<'_>) -> Option<String> {
        self.evaluated(part)?
    }

    /// Its value, which may be undefined, if that is known to be the same for every item.
    fn evaluated(&self, part: Part<'_>) -> Option<Option<String>> {
        let expression =
            is_constant(part).then(|| Expression { steps: part.steps.to_vec(), ..part.first.clone().into() })?;
        Some(self.scope.evaluate(&expression).ok()?.map(Cow::into_owned))
    }

    /// The encodings that are equal to a scalar, and those that it can be compared with.
    fn equal_to(&self, json: &str) -> Option<(Encodings, Encodings)> {
        let encoded = order::encode(defined(json), self.scope.budget).ok()?;
        let of_type = match *encoded.first()? {
            tag if tag == Tag::False as u8 || tag == Tag::True as u8 => Tag::False as u8..Tag::Number as u8,
            tag if tag < Tag::Array as u8 => tag..tag + 1,
            _ => return None,
        };
        Some((prefixed(encoded), vec![of_type.start]..vec![of_type.end]))
    }

    fn starting_with(&self, prefix: &str) -> Option<Values> {
        let mut encoded = order::encode(Some(&json::quote(prefix)), self.scope.budget).ok()?;
        encoded.pop();
        Some(Values::Within(prefixed(encoded)))
    }
}

/// The JSON of a value in [`Values::OneOf`], or `None` for undefined.
pub fn defined(value: &str) -> Option<&str> {
    Some(value).filter(|json| !json.is_empty())
}

/// The fewest values that any constraint lists for a path.
pub fn one_of<'a>(constraints: impl IntoIterator<Item = &'a Constraint>, path: &[PathStep]) -> Option<&'a [String]> {
    let lists = constraints.into_iter().filter_map(|constraint| match constraint {
        (Subject::Path(steps), Values::OneOf(list)) if steps == path => Some(&list[..]),
        _ => None,
    });
    lists.min_by_key(|list| list.len())
}

/// What the ranges on a subject have in common. Different elements of an array may lie in each, so there it is the first.
pub fn within<'a>(constraints: impl IntoIterator<Item = &'a Constraint>, subject: &Subject) -> Option<Encodings> {
    let ranges = constraints.into_iter().filter_map(|constraint| match constraint {
        (each, Values::Within(range)) if each == subject => Some(range.clone()),
        _ => None,
    });
    ranges
        .take(if subject.has_array() { 1 } else { usize::MAX })
        .reduce(|one, other| one.start.max(other.start)..one.end.min(other.end))
}

fn is_constant(Part { first, steps }: Part<'_>) -> bool {
    let all = |expressions: &[Expression]| expressions.iter().all(|expression| is_constant(expression.into()));
    let is_first_constant = match first {
        Term::Literal(_) | Term::Parameter(_) => true,
        Term::Array(inner) | Term::Call(_, inner, _) => all(inner),
        Term::Object(members) => members.iter().all(|(_, value)| is_constant(value.into())),
        _ => false,
    };
    is_first_constant && steps.iter().all(|step| all(&step.operands))
}
