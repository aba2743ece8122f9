//! The table of the features row: each one's time at two sizes, beside that of copying as many bytes.

use std::time::Duration;

use super::{grouped, rounded};

/// In the order of their first runs. The first is the copy.
#[derive(Default)]
pub struct Features(Vec<(&'static str, Vec<(u64, Duration)>)>);

impl Features {
    pub fn add(&mut self, title: &'static str, items: u64, time: Duration) {
        match self.0.iter_mut().find(|(known, _)| *known == title) {
            Some((_, times)) => times.push((items, time)),
            None => self.0.push((title, vec![(items, time)])),
        }
    }

    /// `None` unless the copy has run at both sizes.
    pub fn render(&self) -> Option<String> {
        let [(few, _), (many, copy)] = self.0.first()?.1[..] else { return None };
        let (few, many) = (grouped(few), grouped(many));
        let mut table = format!(
            "| Feature | {few} items | {many} items | Growth | Of the copy |\n| --- | --: | --: | --: | --: |\n"
        );
        for (title, times) in &self.0 {
            if let [(_, small), (_, large)] = times[..] {
                let [growth, ratio] = [small, copy].map(|other| rounded(large.div_duration_f64(other)));
                let [small, large] = [small, large].map(|time| rounded(time.as_secs_f64() * 1e3));
                table += &format!("| {title} | {small} ms | {large} ms | {growth}× | {ratio}× |\n");
            }
        }
        Some(table)
    }
}
