//! Splits a query text into tokens, dropping white space and comments.

use winnow::ascii::{digit0, digit1, hex_digit1};
use winnow::combinator::{alt, delimited, opt, preceded, repeat};
use winnow::error::EmptyError;
use winnow::prelude::*;
use winnow::token::{any, none_of, one_of, take, take_till, take_until, take_while};

use super::QueryError;
use crate::model::json;

type Lexed<T> = Result<T, EmptyError>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// In bytes, from the start of the query.
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a name.
    Word,
    Parameter,
    /// A number or a string, as JSON text.
    Literal(String),
    Symbol,
    End,
}

impl Token<'_> {
    /// Whether this is the given symbol or, in any case, the given keyword.
    #[inline]
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }
}

/// The tokens of a text, of which the last is [`Kind::End`].
pub fn tokenize(text: &str) -> Result<Vec<Token<'_>>, QueryError> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        while let Ok(Some(_)) = opt(blank).parse_next(&mut rest) {}
        let offset = text.len() - rest.len();
        let (kind, text) = kind
            .with_taken()
            .parse_next(&mut rest)
            .map_err(|_| QueryError::syntax(text, offset, diagnose(&text[offset..])))?;
        let is_last = kind == Kind::End;
        tokens.push(Token { kind, text, offset });
        if is_last {
            return Ok(tokens);
        }
    }
}

pub fn is_parameter_name(name: &str) -> bool {
    parameter.parse(name).is_ok()
}

/// Says why no token starts here.
fn diagnose(rest: &str) -> String {
    match rest.chars().next().unwrap_or_default() {
        '"' | '\'' => "expected a string with valid escapes and a closing quote".into(),
        '/' => "expected */ to close this comment".into(),
        '@' => "expected the name of a parameter after @".into(),
        '0'..='9' | '.' => "expected a number such as 12, 1.5e3 or 0xFF".into(),
        other => format!("expected a name, a value or an operator, found {other:?}"),
    }
}

fn blank<'a>(input: &mut &'a str) -> Lexed<&'a str> {
    alt((
        take_while(1.., char::is_whitespace),
        preceded("--", take_till(0.., ['\n', '\r'])),
        delimited("/*", take_until(0.., "*/"), "*/"),
    ))
    .parse_next(input)
}

fn kind(input: &mut &str) -> Lexed<Kind> {
    let mut ahead = input.chars();
    match (ahead.next(), ahead.next()) {
        (None, _) => Ok(Kind::End),
        (Some('/'), Some('*')) => Err(EmptyError),
        (Some('"' | '\''), _) => string(input).map(Kind::Literal),
        (Some('0'..='9'), _) | (Some('.'), Some('0'..='9')) => number(input).map(Kind::Literal),
        _ => alt((
            parameter.value(Kind::Parameter),
            take_while(1.., is_word_character).value(Kind::Word),
            symbol.value(Kind::Symbol),
        ))
        .parse_next(input),
    }
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn parameter<'a>(input: &mut &'a str) -> Lexed<&'a str> {
    preceded('@', take_while(1.., is_word_character)).parse_next(input)
}

fn symbol<'a>(input: &mut &'a str) -> Lexed<&'a str> {
    let long = alt(("<=", ">=", "!=", "<>", "??", "||", "<<", ">>>", ">>"));
    let short = one_of(|character| "()[]{},.:;?*/%+-=<>&|^~".contains(character));
    alt((long, short.take())).parse_next(input)
}

fn number(input: &mut &str) -> Lexed<String> {
    let hexadecimal = preceded(alt(("0x", "0X")), hex_digit1)
        .verify_map(|digits| u64::from_str_radix(digits, 16).ok())
        .map(|integer| integer.to_string());
    let fraction = opt(('.', digit1));
    let exponent = opt((one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1));
    let decimal =
        (digit0, (fraction, exponent).take()).map(|(whole, rest): (&str, &str)| match whole.trim_start_matches('0') {
            "" => format!("0{rest}"),
            whole => format!("{whole}{rest}"),
        });
    let json = alt((hexadecimal, decimal)).parse_next(input)?;
    if input.starts_with(is_word_character) {
        return Err(EmptyError);
    }
    Ok(json)
}

fn string(input: &mut &str) -> Lexed<String> {
    let quote: char = any::<_, EmptyError>.parse_next(input)?;
    let character = alt((none_of([quote, '\\']), preceded('\\', escape)));
    let (content, _): (String, char) = (repeat(0.., character), quote).parse_next(input)?;
    Ok(json::quote(&content))
}

fn escape(input: &mut &str) -> Lexed<char> {
    match any::<_, EmptyError>.parse_next(input)? {
        'b' => Ok('\u{8}'),
        'f' => Ok('\u{c}'),
        'n' => Ok('\n'),
        'r' => Ok('\r'),
        't' => Ok('\t'),
        'u' => {
            let mut units = vec![code_unit(input)?];
            if (0xD800..0xDC00).contains(&units[0]) {
                units.push(preceded("\\u", code_unit).parse_next(input)?);
            }
            let decoded = char::decode_utf16(units).next();
            decoded.and_then(Result::ok).ok_or(EmptyError)
        }
        same @ ('"' | '\'' | '\\' | '/') => Ok(same),
        _ => Err(EmptyError),
    }
}

fn code_unit(input: &mut &str) -> Lexed<u16> {
    take(4_usize)
        .verify(|digits: &str| !digits.starts_with('+'))
        .verify_map(|digits| u16::from_str_radix(digits, 16).ok())
        .parse_next(input)
}
