//! `lapsedb check`.

use std::{path::PathBuf, time::SystemTime};

use anyhow::Result;
use indicatif::ProgressBar;

use super::{
    exit::Exit,
    output::{COUNT, Object, Output, counted, partition_key, progress},
};
use crate::{
    check::{self, Finding, Report, Summary},
    model::quote,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A data directory that no server is using, or a backup
    path: PathBuf,
    /// Write all that can be read to this new data directory
    #[arg(long, value_name = "DIR")]
    salvage: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self, output: Output) -> Result<()> {
        let mut printer = Printer { output, bar: progress("Checking", COUNT, None)?, printed: Ok(()) };
        let summary = check::check(&self.path, self.salvage.as_deref(), SystemTime::now().into(), &mut printer)?;
        drop(printer.bar);
        let Summary { container_count, item_count, event_count, finding_count } = summary;
        let verb = match (&self.salvage, finding_count) {
            (Some(_), _) => "Salvaged",
            (None, 0) => "It is sound, and holds",
            (None, _) => "--salvage would keep",
        };
        let (containers, items) = (counted(container_count, "container"), counted(item_count, "item"));
        let sentence = format!("{verb} {containers}, {items} and {}.", counted(event_count, "expiration"));
        let json = Object::default()
            .with("container_count", container_count)
            .with("item_count", item_count)
            .with("expiration_count", event_count)
            .with("finding_count", finding_count);
        // A closed pipe must not turn a damaged store's exit code into success.
        let printed = printer.printed.and_then(|()| output.summary(sentence, json));
        match finding_count {
            0 => printed,
            _ => Err(Exit::RecordsRejected.because(format!("{:?} has {}", self.path, counted(finding_count, "fault")))),
        }
    }
}

struct Printer {
    output: Output,
    bar: ProgressBar,
    printed: Result<()>,
}

impl Report for Printer {
    fn found(&mut self, Finding { container, item, message }: Finding) {
        let (mut subject, mut json) = (String::new(), Object::default().with("fault", &message));
        if let Some(container) = container {
            subject += &format!("container {}: ", quote(&container));
            json = json.with("container", &*container);
        }
        if let Some(item) = item {
            let partition = partition_key(Some(&item.partition_key().into()));
            subject += &format!("item {} in partition {partition}: ", quote(item.id()));
            json = json.with("id", item.id()).with_json("partition_key", &partition);
        }
        if self.printed.is_ok() {
            self.printed = self.bar.suspend(|| self.output.summary(subject + &message, json));
        }
    }

    fn advance(&mut self) {
        self.bar.inc(1);
    }
}
