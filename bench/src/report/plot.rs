//! The lag distributions as an SVG. It has no background, and its colours suit light and dark pages.

use super::{Metric, Report, delivered, metric::Unit};
use crate::{options::System, stats};

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 320.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = 590.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 270.0;
/// The axis runs between these powers of ten, in milliseconds.
const FIRST_DECADE: i32 = -1;
const LAST_DECADE: i32 = 5;
const POINT_LIMIT: usize = 100;
const INK: &str = "#7a838d";

/// Each curve's figures, name, colour and dash pattern.
#[rustfmt::skip]
const CURVES: [(Metric, System, &str, &str, &str); 8] = [
    (Metric::Lag, System::Lapsedb, "LapseDB", "#2f81f7", "none"),
    (Metric::LagDuringWrites, System::Lapsedb, "LapseDB, 10,000 writes/s", "#2f81f7", "6 4"),
    (Metric::PostgresLag { nodes: 1, shards: 1 }, System::Lapsedb, "LapseDB, PostgreSQL, 1 node", "#a371f7", "none"),
    (Metric::PostgresLag { nodes: 3, shards: 1 }, System::Lapsedb, "LapseDB, PostgreSQL, 3 nodes", "#a371f7", "6 4"),
    (Metric::Lag, System::Nats, "NATS JetStream", "#db61a2", "none"),
    (Metric::Lag, System::Etcd, "etcd", "#c98a00", "none"),
    (Metric::Lag, System::Mongodb, "MongoDB", "#1f9e6e", "none"),
    (Metric::Lag, System::Valkey, "Valkey", "#e5534b", "none"),
];

pub fn render(report: &Report) -> Option<String> {
    let mut curves = String::new();
    let mut legend_y = TOP + 8.0;
    for (metric, system, name, colour, dashes) in CURVES {
        let Some(cell) = report.cells.get(&(metric, system)) else {
            continue;
        };
        let points: Vec<_> = stats::distribution(&cell.lags, POINT_LIMIT)
            .into_iter()
            .map(|(lag, share)| format!("{:.1},{:.1}", x(lag), y(share)))
            .collect();
        let line = if points.is_empty() { String::new() } else { format!("M{}", points.join(" ")) };
        curves += &format!(
            "<path d=\"{line}M{},{legend_y}h24\" fill=\"none\" stroke=\"{colour}\" \
             stroke-width=\"2.5\" stroke-linejoin=\"round\" stroke-dasharray=\"{dashes}\"/>\n",
            RIGHT + 20.0,
        );
        let label = match (delivered(&cell.lags), cell.lags.len()) {
            (delivered, all) if delivered < all => format!("{name} ({delivered} of {all} came)"),
            _ => name.to_owned(),
        };
        curves += &text(RIGHT + 52.0, legend_y + 4.0, "start", &label);
        legend_y += 24.0;
    }
    (!curves.is_empty()).then(|| {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" \
             font-family=\"system-ui,sans-serif\" font-size=\"13\" fill=\"{INK}\">\n\
             <title>Distribution of expiry lag</title>\n{}{curves}</svg>\n",
            axes(),
        )
    })
}

fn axes() -> String {
    let mut grid = String::new();
    let mut labels = text(LEFT, TOP - 16.0, "start", "Share of events delivered");
    let caption = "Time from deadline to subscriber (log scale)";
    labels += &text(LEFT.midpoint(RIGHT), BOTTOM + 42.0, "middle", caption);
    for decade in FIRST_DECADE..=LAST_DECADE {
        let lag = 10_f64.powi(decade);
        let (value, suffix) = Unit::Milliseconds.scale(lag);
        grid += &format!("M{:.0},{TOP}V{BOTTOM}", x(lag));
        labels += &text(x(lag), BOTTOM + 20.0, "middle", &format!("{value}{suffix}"));
    }
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        grid += &format!("M{LEFT},{:.0}H{RIGHT}", y(share));
        labels += &text(LEFT - 8.0, y(share) + 4.0, "end", &format!("{}%", share * 100.0));
    }
    format!("<path d=\"{grid}\" stroke=\"{INK}\" opacity=\".3\"/>\n{labels}")
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{content}</text>\n")
}

fn x(milliseconds: f64) -> f64 {
    let (first, last) = (f64::from(FIRST_DECADE), f64::from(LAST_DECADE));
    let decade = milliseconds.log10().clamp(first, last);
    LEFT + (RIGHT - LEFT) * (decade - first) / (last - first)
}

fn y(share: f64) -> f64 {
    BOTTOM - (BOTTOM - TOP) * share
}
