//! The grammar of a statement, over the tokens of the lexer.
//!
//! One token always decides what comes next. So a parser either declines at its first token
//! ([`Failure::Declined`]) or is committed, and then an error is final and points at its cause.

mod expression;
mod input;

use std::collections::HashMap;

use winnow::combinator::{opt, preceded, separated, terminated};
use winnow::prelude::*;
use winnow::stream::{Stateful, TokenSlice};

use super::budget::Allowance;
use super::function::Patterns;
use super::lexer::{self, Kind};
use super::limits::MAX_TEXT_BYTES;
use super::syntax::{Expression, Name, Operator, Origin, Parameter, SortKey, Source, Statement, Term};
use super::{QueryError, bind};
use crate::model::json::{self, Number};
use expression::{expression, object, path};
use input::{
    Failure, Input, Parsed, State, accept, advance, expect, invalid, name, nested, parameter, peek, required, token,
    unexpected, unsupported,
};

/// How many levels of nesting a subquery counts for, beside its expressions.
const SUBQUERY_LEVELS: usize = 3;

/// The most expressions in `ORDER BY`, and in `GROUP BY`.
const MAX_KEYS: usize = 32;

/// A query or condition whose names are resolved.
pub struct Checked<T> {
    pub syntax: T,
    /// By [`Term::Parameter`].
    pub parameters: Vec<Parameter>,
    /// For `RAND()`. It also tells apart two runs of one query.
    pub random_seed: u64,
}

pub fn query(
    text: &str,
    parameters: &[(String, String)],
    allowance: Allowance,
) -> Result<Checked<Statement>, QueryError> {
    parse(text, parameters, &Patterns::new(allowance), |input| {
        let mut statement = statement(input)?;
        accept(input, ";");
        end(input, "an operator, a later clause or the end")?;
        bind::query(input.state.text, &mut statement)?;
        Ok(statement)
    })
}

pub fn condition(
    text: &str,
    parameters: &[(String, String)],
    patterns: &Patterns,
) -> Result<Checked<Expression>, QueryError> {
    parse(text, parameters, patterns, |input| {
        let mut item_name = "c".to_owned();
        if accept(input, "FROM") {
            let container = required(input, name, "a name for the item, such as c")?;
            item_name = alias(input)?.unwrap_or(container).text;
            expect(input, "WHERE")?;
        }
        let mut condition = expression(input)?;
        end(input, "an operator or the end")?;
        bind::condition(input.state.text, &item_name, &mut condition)?;
        Ok(condition)
    })
}

fn parse<T>(
    text: &str,
    parameters: &[(String, String)],
    patterns: &Patterns,
    whole: fn(&mut Input<'_>) -> Parsed<T>,
) -> Result<Checked<T>, QueryError> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(QueryError::TextTooLong);
    }
    let mut names = HashMap::new();
    let mut values = Vec::new();
    for (name, value) in parameters {
        let refuse = |problem: &str| QueryError::parameter(name, problem);
        if !lexer::is_parameter_name(name) {
            return Err(refuse("needs a name of @ and then letters, digits or _"));
        }
        if names.insert(name.as_str(), values.len()).is_some() {
            return Err(refuse("is given twice; give it once"));
        }
        let value = json::compact(value);
        values.push(value.map_err(|error| refuse(&format!("needs another value: {error}")))?);
    }
    let tokens = lexer::tokenize(text)?;
    let mut input = Stateful {
        input: TokenSlice::new(&tokens),
        state: State {
            text,
            parameter_names: &names,
            parameter_values: &values,
            depth: 0,
            allows_aggregates: false,
            subquery,
            patterns,
        },
    };
    let syntax = whole(&mut input).map_err(|failure| match failure {
        Failure::Refused(error) => *error,
        Failure::Declined => unexpected(&input, "something else"),
    })?;
    let parameters = values.into_iter().map(|json| Parameter { json, set: Default::default() }).collect();
    Ok(Checked { syntax, parameters, random_seed: rand::random() })
}

fn end(input: &Input<'_>, expected: &str) -> Parsed<()> {
    if peek(input).kind == Kind::End { Ok(()) } else { Err(unexpected(input, expected).into()) }
}

fn subquery(input: &mut Input<'_>) -> Parsed<Box<Statement>> {
    let allows_aggregates = input.state.allows_aggregates;
    let statement = nested(input, SUBQUERY_LEVELS, statement)?;
    input.state.allows_aggregates = allows_aggregates;
    required(input, token(")"), "an operator, a later clause or )")?;
    Ok(Box::new(statement))
}

fn statement(input: &mut Input<'_>) -> Parsed<Statement> {
    expect(input, "SELECT")?;
    let mut distinct = accept(input, "DISTINCT");
    let top = opt(preceded(token("TOP"), count)).parse_next(input)?;
    distinct = distinct || accept(input, "DISTINCT");
    let selection = peek(input);
    input.state.allows_aggregates = true;
    let projection = if accept(input, "*") { None } else { Some(projection(input)?) };

    input.state.allows_aggregates = false;
    let sources = sources(input)?;
    let projection = match (projection, sources.as_slice()) {
        (Some(projection), _) => projection,
        (None, [only]) => Term::Name(only.alias.clone()).into(),
        (None, []) => return Err(invalid(input, selection, "SELECT * needs FROM")),
        (None, _) => return Err(invalid(input, selection, "SELECT * cannot go with JOIN; name what to select")),
    };
    let filter = opt(preceded(token("WHERE"), expression)).parse_next(input)?;
    let group_by = keys(input, "GROUP", expression)?;
    input.state.allows_aggregates = true;
    let order_by = keys(input, "ORDER", sort_key)?;

    let (mut offset, mut limit) = (0, top);
    let clause = peek(input);
    if accept(input, "OFFSET") {
        if top.is_some() {
            return Err(invalid(input, clause, "use either TOP or OFFSET LIMIT"));
        }
        offset = count(input)?;
        expect(input, "LIMIT")?;
        limit = Some(count(input)?);
    } else if clause.is("LIMIT") {
        return Err(unexpected(input, "OFFSET before LIMIT").into());
    }
    Ok(Statement {
        distinct,
        projection,
        sources,
        scans: false,
        filter,
        group_by,
        grouping: None,
        order_by,
        offset,
        limit,
    })
}

fn projection(input: &mut Input<'_>) -> Parsed<Expression> {
    if accept(input, "VALUE") {
        return expression(input);
    }
    let mut unnamed = 0;
    let column = |input: &mut _| {
        let start = peek(input);
        let value = expression(input)?;
        let name =
            alias(input)?.map(|alias| alias.text).or_else(|| implied_name(&value)).map(|name| json::quote(&name));
        let name = name.unwrap_or_else(|| {
            unnamed += 1;
            format!("\"${unnamed}\"")
        });
        Ok((start, name, value))
    };
    let columns = separated(1.., column, token(",")).parse_next(input)?;
    object(input, columns).map(Expression::from)
}

/// The last name in a path.
fn implied_name(value: &Expression) -> Option<String> {
    match (&value.first, value.steps.last()) {
        (Term::Name(name), None) => Some(name.text.clone()),
        (_, Some(step)) if step.operator == Operator::Index => {
            json::unquote(step.operands.first()?.literal()?).map(String::from)
        }
        _ => None,
    }
}

/// Reads an optional `FROM`, and its joins.
fn sources(input: &mut Input<'_>) -> Parsed<Vec<Source>> {
    if !accept(input, "FROM") {
        return Ok(Vec::new());
    }
    let mut sources = vec![source(input)?];
    while opt((opt(token("INNER")), token("JOIN"))).parse_next(input)?.is_some() {
        sources.push(source(input)?);
    }
    Ok(sources)
}

fn source(input: &mut Input<'_>) -> Parsed<Source> {
    let offset = peek(input).offset;
    let element = opt(terminated(name, token("IN"))).parse_next(input)?;
    let origin = if accept(input, "(") { Origin::Subquery(subquery(input)?) } else { Origin::Path(path(input)?) };
    let iterates = element.is_some();
    let alias = if iterates { element } else { alias(input)? };
    let alias = alias.unwrap_or_else(|| match &origin {
        Origin::Path(path) => Name { text: implied_name(path).unwrap_or_default(), offset },
        Origin::Subquery(_) => Name::default(),
    });
    Ok(Source { alias, level: 0, origin, iterates, invariant_count: 0 })
}

fn alias(input: &mut Input<'_>) -> Parsed<Option<Name>> {
    if accept(input, "AS") {
        return required(input, name, "a name that is not a keyword").map(Some);
    }
    let starts_join = ["INNER", "LEFT", "RIGHT", "FULL", "CROSS"].iter().any(|word| peek(input).is(word))
        && input.get(1).is_some_and(|next| next.is("JOIN") || next.is("OUTER"));
    if starts_join { Ok(None) } else { opt(name).parse_next(input) }
}

/// Reads an optional `GROUP BY` or `ORDER BY`.
fn keys<'a, T>(input: &mut Input<'a>, keyword: &'static str, key: fn(&mut Input<'a>) -> Parsed<T>) -> Parsed<Vec<T>> {
    if !accept(input, keyword) {
        return Ok(Vec::new());
    }
    expect(input, "BY")?;
    let keys: Vec<T> = separated(1.., key, token(",")).parse_next(input)?;
    if keys.len() > MAX_KEYS {
        let (limit, unit) = (MAX_KEYS, "expressions in ORDER BY or GROUP BY");
        return Err(QueryError::TooComplex { limit, unit }.into());
    }
    Ok(keys)
}

fn sort_key(input: &mut Input<'_>) -> Parsed<SortKey> {
    if peek(input).is("RANK") && input.get(1).is_some_and(|next| next.kind == Kind::Word) {
        return Err(unsupported(input, peek(input), "ORDER BY RANK"));
    }
    Ok(SortKey { expression: expression(input)?, descending: !accept(input, "ASC") && accept(input, "DESC") })
}

/// Reads the number after `TOP`, `OFFSET` or `LIMIT`.
fn count(input: &mut Input<'_>) -> Parsed<u64> {
    let whole = |json| match Number::parse(json)? {
        Number::Integer(integer) => u64::try_from(integer).ok(),
        Number::Float(_) => None,
    };
    let next = peek(input);
    let count = match &next.kind {
        Kind::Parameter => {
            let value = &input.state.parameter_values[parameter(input, next)?];
            let problem = "counts rows, so it must be a whole number from 0";
            whole(value).ok_or_else(|| QueryError::parameter(next.text, problem))?
        }
        Kind::Literal(json) if let Some(count) = whole(json) => count,
        _ => return Err(unexpected(input, "a whole number from 0").into()),
    };
    advance(input)?;
    Ok(count)
}
