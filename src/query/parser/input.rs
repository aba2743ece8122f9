//! The parser's input and state, the steps that read one token, and the errors that point at one.

use std::collections::HashMap;

use winnow::combinator::opt;
use winnow::error::ParserError;
use winnow::prelude::*;
use winnow::stream::{Stateful, TokenSlice};
use winnow::token::any;

use crate::query::error::{QueryError, excerpt};
use crate::query::function::Patterns;
use crate::query::lexer::{Kind, Token};
use crate::query::syntax::{Name, Statement};

/// Words that cannot be a name, except after a dot or in an object literal.
const RESERVED: &[&str] = &[
    "AND",
    "AS",
    "ASC",
    "BETWEEN",
    "BY",
    "CASE",
    "DESC",
    "DISTINCT",
    "ESCAPE",
    "EXISTS",
    "FALSE",
    "FROM",
    "GROUP",
    "HAVING",
    "IN",
    "IS",
    "JOIN",
    "LIKE",
    "LIMIT",
    "NOT",
    "NULL",
    "OFFSET",
    "OR",
    "ORDER",
    "SELECT",
    "TOP",
    "TRUE",
    "UNDEFINED",
    "UNION",
    "VALUE",
    "WHERE",
];

/// The deepest nesting of brackets, calls and operands.
const MAX_NESTING: usize = 128;

pub type Input<'a> = Stateful<TokenSlice<'a, Token<'a>>, State<'a>>;
pub type Parsed<T> = Result<T, Failure>;

#[derive(Debug)]
pub struct State<'a> {
    pub text: &'a str,
    pub parameter_names: &'a HashMap<&'a str, usize>,
    pub parameter_values: &'a [String],
    pub depth: usize,
    pub allows_aggregates: bool,
    /// Reads a subquery and its closing bracket. The grammar of expressions cannot import it, since
    /// the grammar of statements imports that one.
    pub subquery: fn(&mut Input<'_>) -> Parsed<Box<Statement>>,
    pub patterns: &'a Patterns,
}

#[derive(Debug)]
pub enum Failure {
    Declined,
    Refused(Box<QueryError>),
}

impl From<QueryError> for Failure {
    fn from(error: QueryError) -> Self {
        Self::Refused(Box::new(error))
    }
}

impl<'a> ParserError<Input<'a>> for Failure {
    type Inner = Self;

    fn from_input(_: &Input<'a>) -> Self {
        Self::Declined
    }

    fn is_backtrack(&self) -> bool {
        matches!(self, Self::Declined)
    }

    fn into_inner(self) -> Result<Self, Self> {
        Ok(self)
    }
}

pub fn parameter(input: &Input<'_>, token: &Token<'_>) -> Parsed<usize> {
    let index = input.state.parameter_names.get(token.text).copied();
    let problem = "has no value; add it to the parameters";
    index.ok_or_else(|| QueryError::parameter(token.text, problem).into())
}

/// Parses something that is `levels` deeper. Every recursion passes through here.
pub fn nested<'a, T>(
    input: &mut Input<'a>,
    levels: usize,
    parser: impl FnOnce(&mut Input<'a>) -> Parsed<T>,
) -> Parsed<T> {
    input.state.depth += levels;
    if input.state.depth > MAX_NESTING {
        return Err(QueryError::TooComplex { limit: MAX_NESTING, unit: "levels of nesting" }.into());
    }
    let parsed = parser(input);
    input.state.depth -= levels;
    parsed
}

pub fn name(input: &mut Input<'_>) -> Parsed<Name> {
    let name = any.verify(|token: &Token<'_>| is_name(token));
    name.map(|token: &Token<'_>| Name { text: token.text.to_owned(), offset: token.offset }).parse_next(input)
}

pub fn is_name(token: &Token<'_>) -> bool {
    token.kind == Kind::Word && !RESERVED.iter().any(|word| token.is(word))
}

/// Parses one symbol or keyword.
pub fn token<'a>(text: &'static str) -> impl Parser<Input<'a>, &'a Token<'a>, Failure> {
    any.verify(move |token: &Token<'_>| token.is(text))
}

pub fn peek<'a>(input: &Input<'a>) -> &'a Token<'a> {
    static END: Token<'static> = Token { kind: Kind::End, text: "", offset: usize::MAX };
    input.peek_token().unwrap_or(&END)
}

pub fn advance<'a>(input: &mut Input<'a>) -> Parsed<&'a Token<'a>> {
    any.parse_next(input)
}

pub fn accept(input: &mut Input<'_>, text: &'static str) -> bool {
    matches!(opt(token(text)).parse_next(input), Ok(Some(_)))
}

pub fn expect(input: &mut Input<'_>, text: &'static str) -> Parsed<()> {
    required(input, token(text).void(), text)
}

/// Runs a parser that may not decline.
pub fn required<'a, T>(input: &mut Input<'a>, parser: impl Parser<Input<'a>, T, Failure>, expected: &str) -> Parsed<T> {
    let parsed = opt(parser).parse_next(input)?;
    parsed.ok_or_else(|| unexpected(input, expected).into())
}

/// Refuses the next token: by naming the feature that it starts, or else as a syntax error.
pub fn unexpected(input: &Input<'_>, expected: &str) -> QueryError {
    let (text, next) = (input.state.text, peek(input));
    let feature = match next.text.to_ascii_uppercase().as_str() {
        word @ ("LEFT" | "RIGHT" | "FULL" | "CROSS") => format!("{word} JOIN"),
        "SELECT" => "a subquery in this place".to_owned(),
        "IS" => "IS, as opposed to IS_NULL() and IS_DEFINED(),".to_owned(),
        word @ ("HAVING" | "UNION" | "CASE") => word.to_owned(),
        _ => {
            let found = match next.kind {
                Kind::End => "the end of the query".to_owned(),
                _ => excerpt(next.text),
            };
            let problem = format!("expected {expected}, found {found}");
            return QueryError::syntax(text, next.offset, problem);
        }
    };
    QueryError::unsupported(text, next.offset, feature)
}

pub fn invalid(input: &Input<'_>, at: &Token<'_>, problem: &str) -> Failure {
    QueryError::syntax(input.state.text, at.offset, problem).into()
}

pub fn unsupported(input: &Input<'_>, at: &Token<'_>, feature: &str) -> Failure {
    QueryError::unsupported(input.state.text, at.offset, feature).into()
}
