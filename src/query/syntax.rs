//! The parsed form of a query.
//!
//! An expression is a term followed by steps, each of which applies an operator to the value so
//! far. `c.a * 2 + 1 > 9` is the item and four steps. Paths and chains of any length are thus flat,
//! and only true nesting, which the parser limits, makes anything recurse.

use std::borrow::Cow;
use std::sync::Arc;

use super::aggregate::Aggregate;
use super::function::{Function, Pattern};
use super::set::LazySet;
use crate::model::json;

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub distinct: bool,
    /// Makes a row. A list of columns is an object literal, and `*` is the name of the one source.
    pub projection: Expression,
    /// From `FROM` and each `JOIN`. Every combination of their values is a row, so with none there is one.
    pub sources: Vec<Source>,
    /// Whether its `FROM` names the container.
    pub scans: bool,
    pub filter: Option<Expression>,
    pub group_by: Vec<Expression>,
    /// `None` if it neither groups nor aggregates.
    pub grouping: Option<Grouping>,
    pub order_by: Vec<SortKey>,
    pub offset: u64,
    /// From `TOP` or `LIMIT`.
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    /// Empty if it has none, and once names are resolved.
    pub alias: Name,
    pub level: usize,
    pub origin: Origin,
    /// `x IN ...`, which takes the elements of an array rather than the array.
    pub iterates: bool,
    /// How many [`Invariant`]s its loop keeps.
    pub invariant_count: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Path(Expression),
    Subquery(Box<Statement>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Name {
    pub text: String,
    /// In bytes, from the start of the query.
    pub offset: usize,
}

/// What each group accumulates.
#[derive(Clone, Debug, PartialEq)]
pub struct Grouping {
    pub level: usize,
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub aggregate: Aggregate,
    pub argument: Expression,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SortKey {
    pub expression: Expression,
    pub descending: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expression {
    pub first: Term,
    pub steps: Vec<Step>,
    pub invariants: Invariants,
}

/// The shortest first.
#[derive(Clone, Debug, Default)]
pub struct Invariants(pub Vec<Invariant>);

/// They only save work, so they do not tell two expressions apart.
impl PartialEq for Invariants {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// The start of an expression, whose value is the same for every value of a source.
#[derive(Clone, Copy, Debug)]
pub struct Invariant {
    pub step_count: usize,
    /// That of the source.
    pub level: usize,
    /// Its place among the source's invariants.
    pub index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Undefined,
    /// The JSON text of a scalar.
    Literal(String),
    Parameter(usize),
    /// JSON cannot hold it, so it is undefined for all but `ToString`.
    NotANumber,
    /// Becomes `Item` or `Variable` before anything is evaluated.
    Name(Name),
    Item,
    /// The value of a source, or a slot of the current group.
    Variable {
        level: usize,
        index: usize,
    },
    /// It has its argument until that is known to be the item.
    ItemFunction(ItemFunction, Option<Name>),
    /// `RAND()`, and where it stands in the text.
    Random(usize),
    Array(Vec<Expression>),
    /// Quoted names, and their values.
    Object(Vec<(String, Expression)>),
    /// The set is of the constants among which it searches, if it is one of the functions that do.
    Call(&'static Function, Vec<Expression>, LazySet),
    /// `RegexMatch` with a constant pattern, which is compiled once.
    Match(Arc<Pattern>, Box<Expression>),
    Subquery(Reduction, Box<Statement>),
    /// Becomes a `Variable` before anything is evaluated.
    Aggregate(Aggregate, Box<Expression>),
}

/// A function of the stored item, rather than of its JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemFunction {
    ExpireTime,
    DocumentId,
}

/// How the rows of a subquery become one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Only,
    Exists,
    Array,
    First,
    Last,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub operator: Operator,
    /// The operands other than the value so far: none for `NOT`, one for `+`, two for `BETWEEN`.
    pub operands: Vec<Expression>,
    /// Of the operands of `IN`, or for the first `OR` of a chain, of the constants that its branches begin by testing.
    pub set: LazySet,
}

#[derive(Clone, Debug)]
pub struct Parameter {
    /// It is compact.
    pub json: String,
    /// Of its elements, if it is an array.
    pub set: LazySet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// Both `.name` and `[index]`.
    Index,
    Not,
    Negative,
    Positive,
    Multiply,
    Divide,
    Remainder,
    Add,
    Subtract,
    BitNot,
    BitAnd,
    BitXor,
    BitOr,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    Concatenate,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    Between,
    Like,
    And,
    Or,
    Coalesce,
    Conditional,
}

impl ItemFunction {
    pub fn misuse(self) -> &'static str {
        match self {
            Self::ExpireTime => "EXPIRE_TIME takes the item itself, as in EXPIRE_TIME(c)",
            Self::DocumentId => "DocumentId takes the item itself, as in DocumentId(c)",
        }
    }
}

impl Term {
    /// The expressions directly inside it.
    pub fn children_mut(&mut self) -> Vec<&mut Expression> {
        match self {
            Self::Array(inner) | Self::Call(_, inner, _) => inner.iter_mut().collect(),
            Self::Object(members) => members.iter_mut().map(|(_, value)| value).collect(),
            Self::Match(_, inner) | Self::Aggregate(_, inner) => vec![inner],
            Self::Subquery(_, statement) => statement.expressions_mut(),
            _ => Vec::new(),
        }
    }
}

impl From<Term> for Expression {
    fn from(first: Term) -> Self {
        Self { first, steps: Vec::new(), invariants: Invariants::default() }
    }
}

impl Step {
    /// For `OR path = value`, perhaps with `AND`s after it: the start and the steps of the path, and the value.
    pub fn leading_equality(&self) -> Option<(&Term, &[Step], &Expression)> {
        let Expression { first, steps, .. } = self.operands.first().filter(|_| self.operator == Operator::Or)?;
        let is_name = |step: &&Step| {
            step.operator == Operator::Index && step.operands.iter().all(|name| name.literal().is_some())
        };
        let (path, rest) = steps.split_at(steps.iter().take_while(is_name).count());
        let (test, rest) = rest.split_first()?;
        let fits = matches!(first, Term::Item | Term::Variable { .. })
            && test.operator == Operator::Equal
            && rest.iter().all(|step| step.operator == Operator::And);
        fits.then_some((first, path, test.operands.first()?))
    }
}

impl Expression {
    pub fn push(&mut self, operator: Operator, operands: Vec<Expression>) {
        self.steps.push(Step { operator, operands, set: LazySet::default() });
    }

    /// The text of the literal, if the expression is nothing more.
    pub fn literal(&self) -> Option<&str> {
        match &self.first {
            Term::Literal(json) if self.steps.is_empty() => Some(json),
            _ => None,
        }
    }

    /// True of a literal, the item and its id.
    pub fn is_always_defined(&self) -> bool {
        let is_id = self.steps.len() == 1 && self.first_name().is_some_and(|name| name == "id");
        self.literal().is_some() || (self.first == Term::Item && (self.steps.is_empty() || is_id))
    }

    /// Whether this is `prefix`, perhaps with further steps.
    pub fn starts_with(&self, prefix: &Expression) -> bool {
        self.first == prefix.first && self.steps.starts_with(&prefix.steps)
    }

    /// Whether it may read more of the item than these properties. It changes nothing.
    pub fn reads_other_than(&mut self, properties: &[&str]) -> bool {
        (self.first == Term::Item && self.first_name().is_none_or(|name| !properties.contains(&&*name)))
            || self.children_mut().into_iter().any(|child| child.reads_other_than(properties))
    }

    /// Whether it may read the item's `_ts` or its deadline, which can change with no new revision. It changes nothing.
    pub fn reads_times(&mut self) -> bool {
        matches!(self.first, Term::ItemFunction(ItemFunction::ExpireTime, _))
            || (self.first == Term::Item && self.first_name().is_none_or(|name| name == "_ts"))
            || self.children_mut().into_iter().any(Self::reads_times)
    }

    /// The property that its first step takes, if that is known.
    fn first_name(&self) -> Option<Cow<'_, str>> {
        let step = self.steps.first().filter(|step| step.operator == Operator::Index)?;
        json::unquote(step.operands.first()?.literal()?)
    }

    /// The expressions directly inside this one.
    pub fn children_mut(&mut self) -> Vec<&mut Expression> {
        let mut children = self.first.children_mut();
        children.extend(self.steps.iter_mut().flat_map(|step| &mut step.operands));
        children
    }
}

impl Statement {
    pub fn sorts(&self) -> bool {
        self.distinct || !self.order_by.is_empty()
    }

    /// Whether one row can stand for many items.
    pub fn combines_items(&self) -> bool {
        self.distinct || self.grouping.is_some()
    }

    pub fn slices(&self) -> bool {
        self.limit.is_some()
    }

    /// Its outermost expressions, those of its sources included.
    pub fn expressions_mut(&mut self) -> Vec<&mut Expression> {
        let mut expressions = vec![&mut self.projection];
        expressions.extend(self.filter.iter_mut().chain(&mut self.group_by));
        expressions.extend(self.order_by.iter_mut().map(|key| &mut key.expression));
        let slots = self.grouping.iter_mut().flat_map(|grouping| &mut grouping.slots);
        expressions.extend(slots.map(|slot| &mut slot.argument));
        for source in &mut self.sources {
            match &mut source.origin {
                Origin::Path(path) => expressions.push(path),
                Origin::Subquery(statement) => expressions.extend(statement.expressions_mut()),
            }
        }
        expressions
    }

    /// Whether equal rows are sure to have equal sort keys.
    pub fn sorts_by_selected(&self) -> bool {
        let is_selected = |key: &Expression| {
            // A key may go on from what is selected, by steps that read nothing else.
            let is_constant = |step: &Step| {
                let mut operands = step.operands.iter();
                operands.all(|operand| operand.literal().is_some())
            };
            let last_variable = key.steps.iter().rposition(|step| !is_constant(step));
            let extends =
                |selected: &Expression| key.starts_with(selected) && last_variable < Some(selected.steps.len());
            match &self.projection.first {
                Term::Object(columns) if self.projection.steps.is_empty() => {
                    columns.iter().any(|(_, column)| extends(column))
                }
                _ => extends(&self.projection),
            }
        };
        self.order_by.iter().all(|key| is_selected(&key.expression))
    }
}
