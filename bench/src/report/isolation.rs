//! The table of the isolation row, which has one line for each case.

use super::{grouped, metric::Unit};
use crate::{options::Options, stats::Figure};

const MEMORY_TARGET_MEGABYTES: f64 = 1000.0;
const P99_TARGET_MILLISECONDS: f64 = 50.0;

/// A figure is absent if the server died, or did nothing that could be timed.
pub struct CaseFigures {
    pub title: &'static str,
    pub peak_megabytes: Option<f64>,
    pub write: Option<Figure>,
    pub lag: Option<Figure>,
    /// Of well-behaved calls.
    pub failures: u64,
    /// Why the case did not run to its end.
    pub error: Option<String>,
}

pub fn render(cases: &[CaseFigures], options: &Options) -> String {
    let smoke = if options.smoke { " This is a smoke run: the cases are far smaller than their titles." } else { "" };
    let head = format!(
        "One client against the others, each on a new node. The targets are under {} MB, under \
         {P99_TARGET_MILLISECONDS} ms for another container, and no failed call. A miss is in bold.{smoke}\n\n\
         | Greedy client | Peak memory | Write p99 | Expiry lag p99 | Failed calls | Targets |\n\
         | --- | --: | --: | --: | --: | --- |\n",
        grouped(MEMORY_TARGET_MEGABYTES as u64),
    );
    cases.iter().fold(head, |text, case| text + &case.line())
}

impl CaseFigures {
    pub(super) fn line(&self) -> String {
        let judge = |figure: Option<Figure>, unit: Unit, target| match figure {
            Some(figure) => (unit.format(figure), figure.value < target && !figure.is_lower_bound),
            None => ("–".to_owned(), false),
        };
        let cells = [
            judge(self.peak_megabytes.map(Figure::exact), Unit::Megabytes, MEMORY_TARGET_MEGABYTES),
            judge(self.write, Unit::Milliseconds, P99_TARGET_MILLISECONDS),
            judge(self.lag, Unit::Milliseconds, P99_TARGET_MILLISECONDS),
            (grouped(self.failures), self.failures == 0),
        ];
        let verdict = match &self.error {
            Some(error) => format!("**stopped**: {}", error.replace(['|', '\n'], " ")),
            None if cells.iter().all(|(_, is_met)| *is_met) => "met".to_owned(),
            None => "**missed**".to_owned(),
        };
        let cells = cells.map(|(text, is_met)| if is_met { text } else { format!("**{text}**") });
        format!("| {} | {} | {verdict} |\n", self.title, cells.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sound() -> CaseFigures {
        let (write, lag) = (Some(Figure::exact(4.0)), Some(Figure::exact(49.0)));
        CaseFigures { title: "Case", peak_megabytes: Some(200.0), write, lag, failures: 0, error: None }
    }

    #[test]
    fn a_case_meets_its_targets_only_if_every_figure_does() {
        assert_eq!(sound().line(), "| Case | 200 MB | 4.00 ms | 49.0 ms | 0 | met |\n");
        for (case, shown) in [
            (CaseFigures { peak_megabytes: Some(1000.0), ..sound() }, "**1,000 MB**"),
            (CaseFigures { write: None, ..sound() }, "**–**"),
            (CaseFigures { lag: Some(Figure::at_least(1.0)), ..sound() }, "**over 1.00 ms**"),
            (CaseFigures { failures: 1, ..sound() }, "**1**"),
            (CaseFigures { error: Some("it hung".to_owned()), ..sound() }, "**stopped**: it hung"),
        ] {
            assert!(case.line().contains(shown) && !case.line().contains("met"), "{}", case.line());
        }
    }
}
