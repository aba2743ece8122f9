//! Finds the loop invariants: the parts of expressions that are the same for every value of a join or a subquery.
//!
//! In `JOIN l IN o.lines WHERE o.status = "paid"`, finding the status reads all of `o`, with its lines. Doing that for
//! each line would take quadratic time. So the loop over the lines keeps the value from the first time that it is needed.

use super::syntax::{Expression, Invariant, Origin, Statement, Term};

/// The most that one loop keeps. It makes room for them each time that it begins.
const MAX_INVARIANTS: usize = 64;

/// A bit for each level.
pub type Levels = u128;

/// The variables around an expression, the outermost first.
#[derive(Default)]
pub struct Variables(Vec<Variable>);

struct Variable {
    level: usize,
    /// `None` if it takes only one value, and so is no loop.
    invariant_count: Option<usize>,
}

impl Variables {
    pub fn mark_statement(&mut self, statement: &mut Statement) {
        let Statement { projection, sources, filter, group_by, grouping, order_by, .. } = statement;
        let outer_count = self.0.len();
        for source in sources.iter_mut() {
            match &mut source.origin {
                Origin::Path(path) => self.mark(path),
                Origin::Subquery(inner) => self.mark_statement(inner),
            }
            let is_loop = source.iterates || matches!(source.origin, Origin::Subquery(_));
            self.0.push(Variable { level: source.level, invariant_count: is_loop.then_some(0) });
        }
        let slots = grouping.iter_mut().flat_map(|grouping| &mut grouping.slots).map(|slot| &mut slot.argument);
        filter.iter_mut().chain(group_by).chain(slots).for_each(|expression| self.mark(expression));

        // What a statement selects from its groups is evaluated after its loops have ended.
        let mut own = Vec::new();
        if let Some(grouping) = grouping {
            own = self.0.split_off(outer_count);
            self.0.push(Variable { level: grouping.level, invariant_count: None });
        }
        self.mark(projection);
        order_by.iter_mut().for_each(|key| self.mark(&mut key.expression));
        own.extend(self.0.drain(outer_count..));
        for (source, variable) in sources.iter_mut().zip(own) {
            source.invariant_count = variable.invariant_count.unwrap_or(0);
        }
    }

    pub fn mark(&mut self, expression: &mut Expression) {
        // For the first term, and then for each step: the outermost loop that has no effect on the value so far.
        let mut loops = vec![None; 1 + expression.steps.len()];
        if self.loop_after(0).is_some() {
            let mut read = levels_of_term(&mut expression.first);
            loops[0] = self.loop_after(read);
            for (step, place) in expression.steps.iter_mut().zip(&mut loops[1..]) {
                read = step.operands.iter_mut().map(levels).fold(read, |all, each| all | each);
                *place = self.loop_after(read);
            }
        }
        self.inside(loops[0], |variables| match &mut expression.first {
            Term::Subquery(_, statement) => variables.mark_statement(statement),
            first => first.children_mut().into_iter().for_each(|child| variables.mark(child)),
        });
        let mut is_costly = !expression.first.children_mut().is_empty();
        for (step_count, place) in loops.iter().enumerate() {
            if let Some(step) = step_count.checked_sub(1).map(|index| &mut expression.steps[index]) {
                is_costly |= !step.operands.is_empty();
                self.inside(*place, |variables| step.operands.iter_mut().for_each(|operand| variables.mark(operand)));
            }
            if let Some(index) = place.filter(|_| is_costly && loops.get(step_count + 1) != Some(place))
                && let Variable { level, invariant_count: Some(count) } = &mut self.0[index]
                && *count < MAX_INVARIANTS
            {
                expression.invariants.0.push(Invariant { step_count, level: *level, index: *count });
                *count += 1;
            }
        }
    }

    /// The place of the first loop that lies inside all the variables that are `read`.
    fn loop_after(&self, read: Levels) -> Option<usize> {
        let start = self.0.iter().rposition(|variable| read >> variable.level & 1 == 1).map_or(0, |last| last + 1);
        (start..self.0.len()).find(|place| self.0[*place].invariant_count.is_some())
    }

    /// Marks the parts of an invariant of the loop at `place`, which only the loops around that one repeat.
    fn inside(&mut self, place: Option<usize>, mark: impl FnOnce(&mut Self)) {
        let inner = self.0.split_off(place.unwrap_or(self.0.len()));
        mark(self);
        self.0.extend(inner);
    }
}

/// The variables that it reads. It changes nothing.
fn levels(expression: &mut Expression) -> Levels {
    let operands = expression.steps.iter_mut().flat_map(|step| &mut step.operands);
    operands.map(levels).fold(levels_of_term(&mut expression.first), |all, each| all | each)
}

fn levels_of_term(term: &mut Term) -> Levels {
    match term {
        Term::Variable { level, .. } => 1 << *level,
        // It differs for each row.
        Term::Random(_) => Levels::MAX,
        other => other.children_mut().into_iter().map(levels).fold(0, |all, each| all | each),
    }
}
