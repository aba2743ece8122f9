//! `lapsedb import`.
//!
//! A thread opens each [`input`], cuts it into [`records`] and [`convert`]s them to items, a bounded way
//! ahead. The [`writer`] sends those to the [`target`], or to a [`dry_run`], and each outcome goes in the
//! [`report`].

mod convert;
mod dry_run;
mod dynamodb;
mod input;
mod mongodb;
mod reader;
mod records;
mod report;
mod target;
mod typed;
mod writer;

use std::path::PathBuf;

use anyhow::{Context, Result};

use self::{
    convert::Converter,
    dry_run::DryRun,
    report::Report,
    target::{Settings, Target},
    writer::Writer,
};
use super::{
    connection::Connection,
    exit::Exit,
    output::{BYTES, Output, progress},
};
use crate::proto::OperationType;

#[derive(clap::Args)]
pub struct Arguments {
    container: String,
    /// Files or folders to read, gzipped or not, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Overwrite items that exist, unless they were written after the record's `_ts`
    #[arg(long)]
    upsert: bool,
    #[command(flatten)]
    conversion: convert::Options,
    /// Write nothing, and say what would be stored, skipped and rejected, and when it would expire
    #[arg(long)]
    dry_run: bool,
    /// Keep each rejected record in this new file, with its reason, to be fixed and imported again
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// What `lapsedb container show --json` prints, for a token or an endpoint that may not ask for it
    #[arg(long, value_name = "FILE")]
    container_settings: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        let inputs = input::list(&self.files, self.conversion.is_dynamodb())?;
        let target = Target { connection: connection.patient(), container: self.container.clone() };
        // This also finds a wrong container or token before any input is used up.
        let clock = target.clock().await?;
        let settings = target.settings(self.container_settings.as_deref()).await?;
        self.check_settings(settings.as_ref())?;

        let bar = progress("Importing", BYTES, inputs.iter().map(|input| input.length).sum())?;
        let mut report = Report::new(bar.clone(), self.rejects.as_deref(), self.dry_run.then(|| clock.now()))?;
        let schema = settings.as_ref().map(|settings| settings.schema.clone());
        let entries = reader::read_ahead(inputs, Converter::new(self.conversion, schema, clock.now()), bar);
        let dry_run = settings.filter(|_| self.dry_run).map(|settings| DryRun::new(settings, clock.now()));
        let operation = if self.upsert { OperationType::Upsert } else { OperationType::Create };

        let mut writer = Writer::new(&target, dry_run.as_ref(), operation, clock, &mut report);
        let outcome = writer.all(entries).await.with_context(|| match writer.first_unfinished() {
            Some(place) => format!("the import stopped, and from {place} on items may be missing"),
            None => "the import stopped before the end of the input".to_owned(),
        });
        drop(writer);
        let verdict = report.finish(output);
        outcome.and(verdict)
    }

    /// Refuses what would go wrong in silence without the container's settings.
    fn check_settings(&self, settings: Option<&Settings>) -> Result<()> {
        let flag = match settings {
            None if self.dry_run => "--dry-run",
            None if self.conversion.is_dynamodb() => "--format dynamodb",
            None if self.upsert && self.conversion.id_from.is_some() => "--id-from with --upsert",
            _ => return Ok(()),
        };
        Err(Exit::Denied.because(format!(
            "{flag} needs the container's settings, which need the role monitor or admin; \
             pass what `lapsedb container show --json` prints with --container-settings FILE"
        )))
    }
}
