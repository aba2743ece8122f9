//! What an `OR` says of every item that passes it, and what each of its branches says.

use super::{Analysis, Constraint, Encodings, Part, Subject, Values, one_of, within};
use crate::query::syntax::{Operator, Step};

/// An `OR` whose branches have more values is read no further. No plan lists so many.
const MAX_ALTERNATIVE_VALUES: usize = 64 << 10;
/// How many `OR`s are noted for a union of indexes, and how many branches each may have.
const MAX_DISJUNCTIONS: usize = 4;
const MAX_UNITED_BRANCHES: usize = 16;

impl Analysis<'_> {
    /// A subject that has one of some values in every branch of an `OR` has one of them all. So a list of
    /// keys, such as `(c.id = 'a' AND c.user = 1) OR (c.id = 'b' AND c.user = 2)`, names its partitions.
    pub(super) fn alternatives(&mut self, part: Part<'_>) {
        let mut parts = Vec::new();
        self.list_branches(part, &mut parts);
        parts.reverse();
        let (first, others) = match &parts[..] {
            [] => return,
            [only] => return self.conjunction(*only),
            [first, others @ ..] => (self.of_branch(*first), others),
        };
        let mut united = (others.len() < MAX_UNITED_BRANCHES).then(|| vec![first.clone()]);
        let mut common = equalities(first);
        let (mut branches, mut value_count) = (vec![as_constraints(common.clone())], 0);
        for other in others {
            let found = self.of_branch(*other);
            united.iter_mut().for_each(|united| united.push(found.clone()));
            let mut found = equalities(found);
            value_count += found.iter().map(|(_, values)| values.len()).sum::<usize>();
            // With only one subject, the constraint says all that the branches do.
            if common.len() > 1 {
                branches.push(as_constraints(found.clone()));
            }
            common.retain_mut(|(subject, values)| {
                let place = found.iter().position(|(other, _)| other == subject);
                place.map(|place| values.extend(found.swap_remove(place).1)).is_some()
            });
            if (common.is_empty() && united.is_none()) || value_count > MAX_ALTERNATIVE_VALUES {
                return;
            }
        }
        if common.len() > 1 && branches.len() > self.branches.len() {
            self.branches = branches;
        }
        self.constraints.extend(as_constraints(common));
        self.constraints.extend(united.as_deref().map(|united| self.hulls(united)).unwrap_or_default());
        self.disjunctions.extend(united.filter(|_| self.disjunctions.len() < MAX_DISJUNCTIONS));
    }

    /// For each subject that some branch bounds: one range that covers it in all of them. So a query that pages by
    /// `c.at > @at OR (c.at = @at AND c.id > @id)` starts at its place in an index.
    fn hulls(&self, branches: &[Vec<Constraint>]) -> Vec<Constraint> {
        let join = |one: Encodings, other: Encodings| one.start.min(other.start)..one.end.max(other.end);
        let of_branch = |branch: &[Constraint], subject: &Subject| match (within(branch, subject), subject) {
            (None, Subject::Path(path)) => {
                let points = one_of(branch, path)?.iter().map(|json| Some(self.equal_to(json)?.0));
                points.reduce(|one, other| Some(join(one?, other?)))?
            }
            (range, _) => range,
        };
        let mut hulls: Vec<Constraint> = Vec::new();
        let bounded = branches.iter().flatten().filter(|(_, values)| matches!(values, Values::Within(_)));
        for (subject, _) in bounded.take(MAX_UNITED_BRANCHES) {
            if hulls.iter().all(|(known, _)| known != subject) {
                let ranges = branches.iter().map(|branch| of_branch(branch, subject));
                let hull = ranges.reduce(|one, other| Some(join(one?, other?))).flatten();
                hulls.extend(hull.map(|hull| (subject.clone(), Values::Within(hull))));
            }
        }
        hulls
    }

    /// From the last to the first. It leaves out those that no item can pass by, as the first of `@status = null OR c.status = @status` may be.
    fn list_branches<'p>(&self, mut part: Part<'p>, branches: &mut Vec<Part<'p>>) {
        while let [earlier @ .., Step { operator: Operator::Or, operands, .. }] = part.steps {
            operands.iter().for_each(|operand| self.list_branches(operand.into(), branches));
            part.steps = earlier;
        }
        let is_never_true = self.evaluated(part).is_some_and(|value| value.as_deref() != Some("true"));
        branches.extend((!is_never_true).then_some(part));
    }
}

fn equalities(constraints: Vec<Constraint>) -> Vec<(Subject, Vec<String>)> {
    let equality = |(subject, values)| if let Values::OneOf(values) = values { Some((subject, values)) } else { None };
    constraints.into_iter().filter_map(equality).collect()
}

fn as_constraints(equalities: Vec<(Subject, Vec<String>)>) -> Vec<Constraint> {
    equalities.into_iter().map(|(subject, values)| (subject, Values::OneOf(values))).collect()
}
