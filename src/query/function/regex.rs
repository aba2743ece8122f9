//! `RegexMatch`.
//!
//! Matching never backtracks, so it takes at most the text's length times the pattern's size. That
//! worst case is paid for before it starts, and so is compiling.

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use quick_cache::{Weighter, sync::Cache};
use regex_automata::meta::Regex;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind};

use super::call::{Call, Function, boolean, defined, function};
use crate::query::QueryError;
use crate::query::budget::{Allowance, Budget};

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_PATTERN_NESTING: u32 = 32;

/// The largest automaton for a constant pattern, and for one that is compiled again for each row.
const MAX_CONSTANT_BYTES: usize = 8 << 20;
const MAX_COMPUTED_BYTES: usize = 256 << 10;

/// The memory in which a pattern keeps the states that it has met.
const CACHE_BYTES: usize = 256 << 10;

const STEPS_PER_PATTERN: usize = 64 << 10;
const STEPS_PER_PATTERN_BYTE: usize = 2 << 10;
const STEPS_PER_AUTOMATON_BYTE: usize = 4;
/// Folding the case of a class looks at each of its characters, and it may hold all of Unicode.
const STEPS_PER_FOLDED_CLASS: usize = 4 << 20;
/// For each byte of the text and each position in the pattern.
const STEPS_PER_TRANSITION: usize = 4;

/// The constant patterns that were compiled lately, by source and modifiers. A query is parsed for each of its pages, and
/// a subscription's filter for each read of the log.
static RECENT: LazyLock<Cache<Source, Arc<Pattern>, ByMemory>> =
    LazyLock::new(|| Cache::with_weighter(1, RECENT_BYTES, ByMemory));
const RECENT_BYTES: u64 = 32 << 20;

type Source = (String, String);

#[derive(Clone)]
struct ByMemory;

impl Weighter<Source, Arc<Pattern>> for ByMemory {
    fn weight(&self, _: &Source, pattern: &Arc<Pattern>) -> u64 {
        pattern.bytes() as u64
    }
}

pub const REGEX_MATCH: Function = function("RegexMatch", 2..=3, |call| {
    let (text, modifiers) = (call.string(0)?, call.optional(2, Call::string)?.unwrap_or_default());
    let source = call.string(1)?;
    let pattern = call.budget.releasing(|| Pattern::new(&source, &modifiers, MAX_COMPUTED_BYTES, call.budget))?;
    boolean(defined(pattern.ok())?.is_match(&text, call.budget)?)
});

#[derive(Debug)]
pub struct Pattern {
    source: Source,
    regex: Regex,
    /// How many places in the pattern a match can be at, with its repetitions written out.
    positions: usize,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

/// The inner error says what is wrong with the pattern.
type Compiled<T> = Result<Result<T, String>, QueryError>;

/// The constant patterns of one request. Each is compiled once, and all share one budget.
#[derive(Debug, Default)]
pub struct Patterns {
    budget: Budget,
    compiled: RefCell<HashMap<Source, Compiled<Arc<Pattern>>>>,
}

impl Patterns {
    pub fn new(allowance: Allowance) -> Self {
        Self { budget: Budget::new(allowance), ..Self::default() }
    }

    pub fn compile(&self, source: String, modifiers: String) -> Compiled<Arc<Pattern>> {
        self.compiled.borrow_mut().entry((source, modifiers)).or_insert_with_key(|key| self.compile_anew(key)).clone()
    }

    fn compile_anew(&self, key @ (source, modifiers): &Source) -> Compiled<Arc<Pattern>> {
        if let Some(pattern) = RECENT.get(key) {
            // It costs the same, so that whether a request is refused does not depend on earlier ones.
            charge_for_source(source, modifiers, &self.budget)?;
            return charge_for_automaton(&pattern.regex, &self.budget).map(|()| Ok(pattern));
        }
        let pattern = Pattern::new(source, modifiers, MAX_CONSTANT_BYTES, &self.budget)?.map(Arc::new);
        Ok(pattern.inspect(|pattern| RECENT.insert(key.clone(), pattern.clone())))
    }

    /// The most memory that they take.
    pub fn bytes(&self) -> usize {
        self.compiled.borrow().values().flatten().flatten().map(|pattern| pattern.bytes()).sum()
    }
}

impl Pattern {
    fn new(source: &str, modifiers: &str, max_bytes: usize, budget: &Budget) -> Compiled<Self> {
        if source.len() > MAX_PATTERN_BYTES {
            return Err(QueryError::TooComplex { limit: MAX_PATTERN_BYTES, unit: "bytes in a regular expression" });
        }
        if modifiers.contains(|modifier| !"imsx".contains(modifier)) {
            return Ok(Err("the modifiers of a regular expression are i, m, s and x".to_owned()));
        }
        charge_for_source(source, modifiers, budget)?;

        let mut parser = ParserBuilder::new();
        parser.nest_limit(MAX_PATTERN_NESTING).case_insensitive(modifiers.contains('i'));
        parser.multi_line(modifiers.contains('m')).dot_matches_new_line(modifiers.contains('s'));
        let syntax = match parser.ignore_whitespace(modifiers.contains('x')).build().parse(source) {
            Ok(syntax) => syntax,
            Err(error) => return Ok(Err(format!("the regular expression is not valid: {}", cause(&error)))),
        };
        let limits = Regex::config().nfa_size_limit(Some(max_bytes)).hybrid_cache_capacity(CACHE_BYTES);
        let regex = Regex::builder().configure(limits).build_from_hir(&syntax);
        let Ok(regex) = regex else {
            // It has done the work of the largest, and the request's other conditions are still to be read.
            let _ = budget.work(max_bytes * STEPS_PER_AUTOMATON_BYTE);
            return Err(QueryError::TooComplex { limit: max_bytes, unit: "bytes in a compiled regular expression" });
        };
        charge_for_automaton(&regex, budget)?;
        Ok(Ok(Self { source: (source.to_owned(), modifiers.to_owned()), regex, positions: positions(&syntax) }))
    }

    fn bytes(&self) -> usize {
        self.regex.memory_usage() + CACHE_BYTES
    }

    pub fn is_match(&self, text: &str, budget: &Budget) -> Result<bool, QueryError> {
        budget.work((text.len() + 1).saturating_mul(self.positions).saturating_mul(STEPS_PER_TRANSITION))?;
        Ok(self.regex.is_match(text))
    }
}

fn charge_for_source(source: &str, modifiers: &str, budget: &Budget) -> Result<(), QueryError> {
    let may_fold = modifiers.contains('i') || source.contains("(?");
    let classes = ["[", r"\p", r"\P"].map(|start| source.matches(start).count()).iter().sum::<usize>();
    let folding = if may_fold && has_wide_class(source) { classes * STEPS_PER_FOLDED_CLASS } else { 0 };
    budget.work(STEPS_PER_PATTERN + source.len() * STEPS_PER_PATTERN_BYTE + folding).map_err(blame_patterns)?;
    budget.build(CACHE_BYTES).map_err(blame_patterns)
}

fn charge_for_automaton(regex: &Regex, budget: &Budget) -> Result<(), QueryError> {
    budget.work(regex.memory_usage() * STEPS_PER_AUTOMATON_BYTE).map_err(blame_patterns)?;
    budget.build(regex.memory_usage()).map_err(blame_patterns)
}

fn blame_patterns(error: QueryError) -> QueryError {
    match error {
        QueryError::TooComplex { limit, .. } => {
            QueryError::TooComplex { limit, unit: "steps or bytes for compiling regular expressions" }
        }
        other => other,
    }
}

/// Whether a class in the pattern may reach beyond ASCII before it is negated.
fn has_wide_class(source: &str) -> bool {
    let is_wide_escape = |pair: &[u8]| pair[0] == b'\\' && b"dDpPsSuUwWx".contains(&pair[1]);
    let is_negated_inside = source.contains(":^") || source.split(']').any(|part| part.matches('[').count() > 1);
    !source.is_ascii() || is_negated_inside || source.as_bytes().windows(2).any(is_wide_escape)
}

/// The cause alone, since the whole error repeats the pattern.
fn cause(error: &regex_syntax::Error) -> String {
    match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        _ => "it cannot be read".to_owned(),
    }
}

fn positions(syntax: &Hir) -> usize {
    match syntax.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Repetition(repetition) => {
            positions(&repetition.sub).saturating_mul(repetition.max.unwrap_or(repetition.min).max(1) as usize)
        }
        kind => kind.subs().iter().map(positions).fold(1, usize::saturating_add),
    }
}
