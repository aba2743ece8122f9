//! The Markdown table, and the judging of targets.

use std::{collections::BTreeSet, thread};

use super::{
    Metric, Report, delivered, grouped,
    metric::{Target, Unit},
    rounded,
};
use crate::{
    options::{Options, System},
    stats::Figure,
    systems::etcd,
};

const PEERS: [System; 4] = [System::Valkey, System::Mongodb, System::Etcd, System::Nats];
/// What bounds LapseDB's reach, and a peer in only two rows. They share a column.
const OTHERS: [System; 4] = [System::Ceiling, System::DiskCeiling, System::Postgres, System::CosmosdbServer];

pub fn render(report: &Report, options: &Options) -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut text = format!(
        "Resident items: {} of {} bytes. Orders: {}. Cores: {cores}, shared by client and server. Median of: {} \
         × {} s. A ratio above 1 is in LapseDB's favour. A dash means not measured.\n\n",
        grouped(options.items),
        grouped(options.item_bytes.into()),
        grouped(options.query_items),
        options.runs,
        options.seconds,
    );
    if options.smoke {
        text += "This is a smoke run: its figures say nothing about speed.\n\n";
    }
    text += &format!(
        "| Work | LapseDB | Valkey | MongoDB | etcd ({} resident) | NATS | Ceiling, or another | Ratios | Targets |\n\
         | --- | --: | --: | --: | --: | --: | --: | --- | --- |\n",
        grouped(etcd::resident(options.items)),
    );
    let metrics: BTreeSet<_> = report.cells.keys().map(|(metric, _)| *metric).collect();
    for metric in metrics {
        text += &Line { report, metric }.render(options.items);
    }
    text
}

struct Line<'a> {
    report: &'a Report,
    metric: Metric,
}

impl Line<'_> {
    fn render(&self, items: u64) -> String {
        let mut columns = vec![self.metric.title(), lines(self.figure(System::Lapsedb))];
        columns.extend(PEERS.map(|peer| lines(self.figure(peer))));
        columns.push(lines(OTHERS.into_iter().filter_map(|system| self.figure(system))));
        let others = PEERS.into_iter().chain(OTHERS);
        columns.push(lines(others.filter_map(|system| self.comparison(system))));
        let targets = self.metric.targets(items).into_iter();
        columns.push(lines(targets.map(|target| self.judgement(target))));
        format!("| {} |\n", columns.join(" | "))
    }

    fn figure(&self, system: System) -> Option<String> {
        let cell = self.report.cells.get(&(self.metric, system))?;
        let mut text = self.metric.unit().format(self.report.median(self.metric, system)?);
        let lost = cell.lags.len() - delivered(&cell.lags);
        if lost > 0 {
            let [lost, all] = [lost, cell.lags.len()].map(|count| grouped(count as u64));
            text += &format!(" ({lost} of {all} events never came)");
        }
        if let Some(shortfall) = &cell.shortfall {
            text += &format!(" ({shortfall})");
        }
        if matches!(system, System::DiskCeiling | System::Postgres | System::CosmosdbServer) {
            text += &format!(" ({})", name(system));
        }
        Some(text)
    }

    /// How many times as good as `system` LapseDB is.
    fn ratio(&self, system: System) -> Option<Figure> {
        let ours = self.report.median(self.metric, System::Lapsedb)?;
        let theirs = self.report.median(self.metric, system)?;
        Some(match self.metric.unit() {
            Unit::PerSecond => Figure::exact(ours.value / theirs.value),
            _ => Figure { value: theirs.value / ours.value, ..theirs },
        })
    }

    fn comparison(&self, system: System) -> Option<String> {
        let ratio = self.ratio(system)?;
        let bound = if ratio.is_lower_bound { "over " } else { "" };
        let loses = PEERS.contains(&system) && ratio.value < 1.0 && !ratio.is_lower_bound;
        let loss = if loses { ": **loses**" } else { "" };
        Some(format!("{bound}{}× {}{loss}", rounded(ratio.value), name(system)))
    }

    fn judgement(&self, target: Target) -> String {
        let amount = |value| {
            let (value, suffix) = self.metric.unit().scale(value);
            format!("{}{suffix}", if value < 1.0 { rounded(value) } else { grouped(value as u64) })
        };
        let goal = match target {
            Target::AtMost(limit) => format!("at most {}", amount(limit)),
            Target::AtLeast(limit) => format!("at least {}", amount(limit)),
            Target::Times(factor, system) => format!("{factor}× {}", name(system)),
            Target::TimesBestPeer(factor) => format!("{factor}× the best peer measured"),
            Target::TimesOwn(factor, _, name) => format!("{factor}× {name}"),
        };
        let verdict = match self.is_met(target) {
            Some(true) => "met",
            Some(false) => "**missed**",
            None => "not judged",
        };
        format!("{goal}: {verdict}")
    }

    /// Nothing, if a figure is missing or a lower bound leaves the question open.
    fn is_met(&self, target: Target) -> Option<bool> {
        let ours = self.report.median(self.metric, System::Lapsedb)?;
        if self.report.cells[&(self.metric, System::Lapsedb)].shortfall.is_some() {
            return Some(false);
        }
        let reaches = |ratio: Figure, factor| match ratio.value >= factor {
            false if ratio.is_lower_bound => None,
            met => Some(met),
        };
        match target {
            Target::AtMost(limit) => Some(ours.value <= limit),
            Target::AtLeast(limit) => Some(ours.value >= limit),
            Target::Times(factor, system) => reaches(self.ratio(system)?, factor),
            Target::TimesOwn(factor, other, _) => {
                Some(ours.value >= factor * self.report.median(other, System::Lapsedb)?.value)
            }
            Target::TimesBestPeer(factor) => {
                let ratios = PEERS.into_iter().filter_map(|peer| self.ratio(peer));
                reaches(ratios.min_by(|left, right| left.value.total_cmp(&right.value))?, factor)
            }
        }
    }
}

fn name(system: System) -> String {
    match system {
        System::Postgres => "pgbench".to_owned(),
        _ => system.to_string(),
    }
}

fn lines(parts: impl IntoIterator<Item = String>) -> String {
    let parts: Vec<_> = parts.into_iter().collect();
    if parts.is_empty() { "–".to_owned() } else { parts.join("<br>") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(report: &Report, metric: Metric) -> String {
        Line { report, metric }.render(1_000_000)
    }

    #[test]
    fn a_loss_and_a_miss_are_spelled_out() {
        let mut report = Report::default();
        report.record(Metric::Get, System::Lapsedb, 30_000.0);
        report.record(Metric::Get, System::Valkey, 60_000.0);
        report.record(Metric::Get, System::Etcd, 10_000.0);
        report.record(Metric::Get, System::Ceiling, 50_000.0);
        assert_eq!(
            line(&report, Metric::Get),
            "| Unary get, 64 in flight | 30,000/s | 60,000/s | – | 10,000/s | – | 50,000/s \
             | 0.50× Valkey: **loses**<br>3.00× etcd<br>0.60× ceiling \
             | 0.9× ceiling: **missed**<br>2× MongoDB: not judged<br>2× etcd: met |\n"
        );
    }

    #[test]
    fn lag_is_judged_against_the_best_peer() {
        let mut report = Report::default();
        report.record_lags(Metric::Lag, System::Lapsedb, &[Figure::exact(4.0)]);
        report.record_lags(Metric::Lag, System::Valkey, &[Figure::at_least(65_000.0)]);
        let text = line(&report, Metric::Lag);
        assert!(text.contains("over 65.0 s (1 of 1 events never came)"), "{text}");
        assert!(text.contains("over 16,250× Valkey"), "{text}");
        assert!(text.contains("best peer measured: met"), "{text}");

        report.record_lags(Metric::Lag, System::Etcd, &[Figure::exact(399.0)]);
        assert!(line(&report, Metric::Lag).contains("best peer measured: **missed**"));
    }

    #[test]
    fn lighter_work_meets_no_target() {
        let (mut report, metric) = (Report::default(), Metric::LagDuringWrites);
        report.record_lags(metric, System::Lapsedb, &[Figure::exact(1.0)]);
        report.record_shortfall(metric, System::Lapsedb, "too few writes".to_owned());
        assert!(line(&report, metric).contains("at most 2 ms: **missed**"));
    }
}
