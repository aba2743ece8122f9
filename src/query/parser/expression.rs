//! The grammar of an expression, by precedence climbing.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use winnow::combinator::{separated, terminated};
use winnow::prelude::*;

use super::input::{
    Input, Parsed, accept, advance, expect, invalid, is_name, name, nested, parameter, peek, required, token,
    unexpected, unsupported,
};
use crate::model::json;
use crate::query::aggregate::Aggregate;
use crate::query::error::excerpt;
use crate::query::function::{self, Function};
use crate::query::lexer::{Kind, Token};
use crate::query::syntax::{Expression, ItemFunction, Operator, Reduction, Term};

/// From the loosest to the tightest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Lowest,
    Conditional,
    Coalesce,
    Or,
    And,
    Not,
    Comparison,
    Concatenation,
    BitOr,
    BitXor,
    BitAnd,
    Shift,
    Sum,
    Product,
    Path,
}

const INFIX: &[(&str, Operator, Precedence)] = &[
    (".", Operator::Index, Precedence::Path),
    ("[", Operator::Index, Precedence::Path),
    ("*", Operator::Multiply, Precedence::Product),
    ("/", Operator::Divide, Precedence::Product),
    ("%", Operator::Remainder, Precedence::Product),
    ("+", Operator::Add, Precedence::Sum),
    ("-", Operator::Subtract, Precedence::Sum),
    ("<<", Operator::ShiftLeft, Precedence::Shift),
    (">>", Operator::ShiftRight, Precedence::Shift),
    (">>>", Operator::ShiftRightUnsigned, Precedence::Shift),
    ("&", Operator::BitAnd, Precedence::BitAnd),
    ("^", Operator::BitXor, Precedence::BitXor),
    ("|", Operator::BitOr, Precedence::BitOr),
    ("||", Operator::Concatenate, Precedence::Concatenation),
    ("=", Operator::Equal, Precedence::Comparison),
    ("!=", Operator::NotEqual, Precedence::Comparison),
    ("<>", Operator::NotEqual, Precedence::Comparison),
    ("<", Operator::Less, Precedence::Comparison),
    ("<=", Operator::LessOrEqual, Precedence::Comparison),
    (">", Operator::Greater, Precedence::Comparison),
    (">=", Operator::GreaterOrEqual, Precedence::Comparison),
    ("IN", Operator::In, Precedence::Comparison),
    ("BETWEEN", Operator::Between, Precedence::Comparison),
    ("LIKE", Operator::Like, Precedence::Comparison),
    ("NOT", Operator::Not, Precedence::Comparison),
    ("AND", Operator::And, Precedence::And),
    ("OR", Operator::Or, Precedence::Or),
    ("??", Operator::Coalesce, Precedence::Coalesce),
    ("?", Operator::Conditional, Precedence::Conditional),
];

pub(super) fn expression(input: &mut Input<'_>) -> Parsed<Expression> {
    above(input, Precedence::Lowest)
}

/// Reads a name, a call, an array or a parameter, and the properties and indexes after it.
pub(super) fn path(input: &mut Input<'_>) -> Parsed<Expression> {
    if starts_call(input) || peek(input).is("[") || peek(input).kind == Kind::Parameter {
        return above(input, Precedence::Product);
    }
    let start = required(input, name, "a name for the item, such as c")?;
    operators(input, Term::Name(start).into(), Precedence::Product)
}

/// Reads an expression whose operators all bind more tightly than `floor`.
fn above(input: &mut Input<'_>, floor: Precedence) -> Parsed<Expression> {
    nested(input, 1, |input| operand(input, floor).and_then(|first| operators(input, first, floor)))
}

fn operators(input: &mut Input<'_>, mut value: Expression, floor: Precedence) -> Parsed<Expression> {
    while let Some((mut operator, precedence)) = infix(peek(input))
        && precedence > floor
    {
        let negated = accept(input, "NOT");
        if negated {
            operator = match infix(peek(input)) {
                Some((operator @ (Operator::In | Operator::Between | Operator::Like), _)) => operator,
                _ => return Err(unexpected(input, "IN, BETWEEN or LIKE").into()),
            };
        }
        value.push(operator, operands(input, operator, precedence)?);
        if negated {
            value.push(Operator::Not, Vec::new());
        }
    }
    Ok(value)
}

fn infix(token: &Token<'_>) -> Option<(Operator, Precedence)> {
    let (_, operator, precedence) = INFIX.iter().find(|(text, ..)| token.is(text))?;
    Some((*operator, *precedence))
}

/// Reads an infix operator and all that belongs to it on its right.
fn operands(input: &mut Input<'_>, operator: Operator, precedence: Precedence) -> Parsed<Vec<Expression>> {
    if advance(input)?.is(".") {
        return property(input).map(|name| vec![name]);
    }
    if operator == Operator::In {
        expect(input, "(")?;
        if peek(input).is(")") {
            return Err(unexpected(input, "a value").into());
        }
        return list(input, expression, ")");
    }
    let floor = match operator {
        Operator::Index | Operator::Conditional => Precedence::Lowest,
        _ => precedence,
    };
    let mut operands = vec![above(input, floor)?];
    match operator {
        Operator::Index => expect(input, "]")?,
        Operator::Conditional => expect(input, ":")?,
        Operator::Between => expect(input, "AND")?,
        Operator::Like if accept(input, "ESCAPE") => operands.push(escape(input)?),
        _ => {}
    }
    if matches!(operator, Operator::Conditional | Operator::Between) {
        operands.push(above(input, floor)?);
    }
    Ok(operands)
}

fn property(input: &mut Input<'_>) -> Parsed<Expression> {
    let word = advance.verify(|token: &Token<'_>| token.kind == Kind::Word);
    let name = required(input, word, "the name of a property")?;
    Ok(Term::Literal(json::quote(name.text)).into())
}

fn escape(input: &mut Input<'_>) -> Parsed<Expression> {
    let start = peek(input);
    let escape = above(input, Precedence::Comparison)?;
    let is_character = |json| json::unquote(json).is_some_and(|text| text.chars().count() == 1);
    if escape.literal().is_some_and(|json| !is_character(json)) {
        return Err(invalid(input, start, "expected one character after ESCAPE"));
    }
    Ok(escape)
}

/// Reads what an expression starts with.
fn operand(input: &mut Input<'_>, floor: Precedence) -> Parsed<Expression> {
    let (operator, floor) = if accept(input, "(") {
        if peek(input).is("SELECT") {
            return subquery(input, Reduction::Only);
        }
        let inner = expression(input)?;
        return expect(input, ")").map(|()| inner);
    } else if accept(input, "NOT") {
        let is_tighter = floor > Precedence::Not;
        let floor = if is_tighter { floor } else { Precedence::Not };
        (Operator::Not, floor)
    } else if accept(input, "-") {
        (Operator::Negative, Precedence::Product)
    } else if accept(input, "+") {
        (Operator::Positive, Precedence::Product)
    } else if accept(input, "~") {
        (Operator::BitNot, Precedence::Product)
    } else if accept(input, "EXISTS") {
        return expect(input, "(").and_then(|()| subquery(input, Reduction::Exists));
    } else if starts_call(input) {
        return call(input);
    } else {
        return term(input).map(Expression::from);
    };
    above(input, floor).map(|value| prefixed(operator, value))
}

fn prefixed(operator: Operator, mut value: Expression) -> Expression {
    // A negative number is a literal too, so that it keeps its digits and can pin a partition.
    if operator == Operator::Negative
        && let Some(json) = value.literal()
        && json.starts_with(|first: char| first.is_ascii_digit())
    {
        return Term::Literal(format!("-{json}")).into();
    }
    value.push(operator, Vec::new());
    value
}

fn term(input: &mut Input<'_>) -> Parsed<Term> {
    if accept(input, "[") {
        return list(input, expression, "]").map(Term::Array);
    }
    if accept(input, "{") {
        return list(input, member, "}").and_then(|members| object(input, members));
    }
    atom(input)
}

/// Reads a term of one token.
fn atom(input: &mut Input<'_>) -> Parsed<Term> {
    let next = peek(input);
    let term = match &next.kind {
        Kind::Literal(json) => Term::Literal(json.clone()),
        Kind::Parameter => Term::Parameter(parameter(input, next)?),
        _ if next.is("undefined") => Term::Undefined,
        _ if next.is("null") || next.is("true") || next.is("false") => Term::Literal(next.text.to_ascii_lowercase()),
        _ if next.is("udf") && input.get(3).is_some_and(|token| token.is("(")) => {
            return Err(unsupported(input, next, "a user-defined function (UDF)"));
        }
        _ if is_name(next) => return name(input).map(Term::Name),
        _ => return Err(unexpected(input, "an expression").into()),
    };
    advance(input)?;
    Ok(term)
}

fn member<'a>(input: &mut Input<'a>) -> Parsed<(&'a Token<'a>, String, Expression)> {
    let start = peek(input);
    let name = match &start.kind {
        Kind::Word => json::quote(start.text),
        Kind::Literal(json) if json.starts_with('"') => json.clone(),
        _ => return Err(unexpected(input, "the name of a property").into()),
    };
    advance(input)?;
    expect(input, ":")?;
    Ok((start, name, expression(input)?))
}

/// Makes an object from members, each with its first token, its quoted name and its value.
pub(super) fn object(input: &Input<'_>, members: Vec<(&Token<'_>, String, Expression)>) -> Parsed<Term> {
    let mut names = HashSet::new();
    if let Some((start, name, _)) = members.iter().find(|(_, name, _)| !names.insert(name)) {
        let problem = format!("the name {} is used twice; rename one", excerpt(name));
        return Err(invalid(input, start, &problem));
    }
    let members = members.into_iter().map(|(_, name, value)| (name, value));
    Ok(Term::Object(members.collect()))
}

/// Reads a subquery and its closing bracket.
fn subquery(input: &mut Input<'_>, reduction: Reduction) -> Parsed<Expression> {
    Ok(Term::Subquery(reduction, (input.state.subquery)(input)?).into())
}

/// `ALL` is true unless the subquery has a row for which its filter is false.
fn all(input: &mut Input<'_>) -> Parsed<Expression> {
    let mut statement = (input.state.subquery)(input)?;
    let filter = statement.filter.take().unwrap_or_else(|| Term::Literal("true".to_owned()).into());
    statement.filter = Some(prefixed(Operator::Not, filter));
    Ok(prefixed(Operator::Not, Term::Subquery(Reduction::Exists, statement).into()))
}

fn starts_call(input: &Input<'_>) -> bool {
    is_name(peek(input)) && input.get(1).is_some_and(|next| next.is("("))
}

fn call(input: &mut Input<'_>) -> Parsed<Expression> {
    let name = advance(input)?;
    expect(input, "(")?;
    match name.text.to_ascii_uppercase().as_str() {
        "ARRAY" => subquery(input, Reduction::Array),
        "FIRST" => subquery(input, Reduction::First),
        "LAST" => subquery(input, Reduction::Last),
        "ALL" => all(input),
        "EXPIRE_TIME" => item_call(input, ItemFunction::ExpireTime),
        "DOCUMENTID" => item_call(input, ItemFunction::DocumentId),
        "RAND" => arguments(input, name, 0..=0).map(|_| Term::Random(name.offset).into()),
        "IIF" => arguments(input, name, 3..=3).map(|mut operands| {
            let mut condition = operands.remove(0);
            condition.push(Operator::Conditional, operands);
            condition
        }),
        _ if let Some(aggregate) = Aggregate::named(name.text) => {
            aggregate_call(input, name, aggregate).map(Into::into)
        }
        _ if let Some(function) = Function::named(name.text) => {
            let arguments = arguments(input, name, function.arity.clone())?;
            function_call(input, name, function, arguments).map(Into::into)
        }
        _ => Err(unsupported(input, name, &format!("the function {}", excerpt(name.text)))),
    }
}

fn arguments(input: &mut Input<'_>, name: &Token<'_>, arity: RangeInclusive<usize>) -> Parsed<Vec<Expression>> {
    let arguments = list(input, expression, ")")?;
    if arity.contains(&arguments.len()) {
        return Ok(arguments);
    }
    let expected = match arity.into_inner() {
        (1, 1) => "1 argument".to_owned(),
        (least, usize::MAX) => format!("{least} or more arguments"),
        (least, most) if least == most => format!("{least} arguments"),
        (least, most) if least + 1 == most => format!("{least} or {most} arguments"),
        (least, most) => format!("{least} to {most} arguments"),
    };
    Err(invalid(input, name, &format!("expected {expected} for {}", name.text)))
}

/// Compiles a constant regular expression, so that it is checked now and compiled once.
fn function_call(
    input: &Input<'_>,
    name: &Token<'_>,
    function: &'static Function,
    mut arguments: Vec<Expression>,
) -> Parsed<Term> {
    let constant = |argument: &Expression| {
        let json = match argument.first {
            Term::Parameter(index) if argument.steps.is_empty() => &input.state.parameter_values[index],
            _ => argument.literal()?,
        };
        json::unquote(json).map(String::from)
    };
    if *function == function::REGEX_MATCH
        && let Some(pattern) = constant(&arguments[1])
        && let Some(modifiers) = arguments.get(2).map_or(Some(String::new()), constant)
    {
        let compiled = input.state.patterns.compile(pattern, modifiers)?;
        let pattern = compiled.map_err(|problem| invalid(input, name, &problem))?;
        return Ok(Term::Match(pattern, Box::new(arguments.swap_remove(0))));
    }
    Ok(Term::Call(function, arguments, Default::default()))
}

fn item_call(input: &mut Input<'_>, function: ItemFunction) -> Parsed<Expression> {
    let start = peek(input);
    let item = terminated(name, token(")")).parse_next(input);
    let item = item.map_err(|_| invalid(input, start, function.misuse()))?;
    Ok(Term::ItemFunction(function, Some(item)).into())
}

fn aggregate_call(input: &mut Input<'_>, name: &Token<'_>, aggregate: Aggregate) -> Parsed<Term> {
    if !input.state.allows_aggregates {
        let problem = "an aggregate belongs in SELECT or ORDER BY, outside any other aggregate";
        return Err(invalid(input, name, problem));
    }
    if peek(input).is("DISTINCT") {
        return Err(unsupported(input, peek(input), "DISTINCT in an aggregate"));
    }
    input.state.allows_aggregates = false;
    let argument = if aggregate == Aggregate::Count && accept(input, "*") {
        Term::Literal("1".to_owned()).into()
    } else {
        expression(input)?
    };
    input.state.allows_aggregates = true;
    expect(input, ")")?;
    Ok(Term::Aggregate(aggregate, Box::new(argument)))
}

/// Reads any number of entries with commas between them, and the closing bracket.
fn list<'a, T>(input: &mut Input<'a>, entry: fn(&mut Input<'a>) -> Parsed<T>, closing: &'static str) -> Parsed<Vec<T>> {
    if accept(input, closing) {
        return Ok(Vec::new());
    }
    let entries = separated(1.., entry, token(",")).parse_next(input)?;
    required(input, token(closing), &format!("a comma or {closing}"))?;
    Ok(entries)
}
