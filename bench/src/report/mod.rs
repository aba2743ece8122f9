//! Collects figures, and presents them as a table and a plot.

mod features;
mod isolation;
mod metric;
mod plot;
mod table;

use std::{collections::BTreeMap, time::Duration};

pub use isolation::CaseFigures;
pub use metric::Metric;

use crate::{
    options::{Options, System},
    stats::{self, Figure},
};

#[derive(Default)]
pub struct Report {
    cells: BTreeMap<(Metric, System), Cell>,
    cases: Vec<CaseFigures>,
    features: features::Features,
}

/// All that is known of one metric on one system.
#[derive(Default)]
struct Cell {
    /// One figure for each run.
    runs: Vec<Figure>,
    /// For a lag metric, every event of every run.
    lags: Vec<Figure>,
    /// Why the figure does not answer to its target, if the work was lighter than asked for.
    shortfall: Option<String>,
}

impl Report {
    /// Adds the figure of one run.
    pub fn record(&mut self, metric: Metric, system: System, value: f64) {
        let figure = Figure::exact(value);
        eprintln!("{system}: {}: {}", metric.title(), metric.unit().format(figure));
        self.cell(metric, system).runs.push(figure);
    }

    /// Adds one run's lags, in milliseconds. Its figure is their 99th percentile.
    pub fn record_lags(&mut self, metric: Metric, system: System, lags: &[Figure]) {
        let [Some(p50), Some(p99), Some(max)] = [50, 99, 100].map(|at| stats::percentile(lags, at)) else {
            return;
        };
        let format = |figure| metric.unit().format(figure);
        eprintln!(
            "{system}: {}: {} (p50 {}, max {}, {} of {} delivered)",
            metric.title(),
            format(p99),
            format(p50),
            format(max),
            delivered(lags),
            lags.len(),
        );
        let cell = self.cell(metric, system);
        cell.runs.push(p99);
        cell.lags.extend(lags);
    }

    /// Marks a metric's targets as missed, whatever its figure.
    pub fn record_shortfall(&mut self, metric: Metric, system: System, reason: String) {
        self.cell(metric, system).shortfall = Some(reason);
    }

    /// Adds one case of the isolation row.
    pub fn record_case(&mut self, figures: CaseFigures) {
        eprint!("{}: {}", System::Lapsedb, figures.line());
        self.cases.push(figures);
    }

    /// Adds the time of one feature. The features come in the same order at each size, the smaller first.
    pub fn record_feature(&mut self, title: &'static str, items: u64, time: Duration) {
        eprintln!("{}: {title}, of {} items: {time:.1?}", System::Lapsedb, grouped(items));
        self.features.add(title, items, time);
    }

    /// The results in Markdown.
    pub fn table(&self, options: &Options) -> String {
        let cases = (!self.cases.is_empty()).then(|| isolation::render(&self.cases, options));
        let others: Vec<_> = self.features.render().into_iter().chain(cases).collect();
        let main = (others.is_empty() || !self.cells.is_empty()).then(|| table::render(self, options));
        main.into_iter().chain(others).collect::<Vec<_>>().join("\n")
    }

    /// The lag distributions in SVG, if any were measured.
    pub fn plot(&self) -> Option<String> {
        plot::render(self)
    }

    fn cell(&mut self, metric: Metric, system: System) -> &mut Cell {
        self.cells.entry((metric, system)).or_default()
    }

    fn median(&self, metric: Metric, system: System) -> Option<Figure> {
        stats::median(&self.cells.get(&(metric, system))?.runs)
    }
}

fn delivered(lags: &[Figure]) -> usize {
    lags.iter().filter(|lag| !lag.is_lower_bound).count()
}

/// A whole number with commas between its thousands.
fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Three significant digits or more, and at most two decimals.
fn rounded(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => grouped(value.round() as u64),
    }
}
