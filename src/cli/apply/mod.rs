//! `lapsedb apply`: makes a server's containers, indexes and subscriptions match a file.
//!
//! The [`file`] is read into the API's requests to create things. A [`rehearsal`] sends them to an empty store in
//! memory, which checks them and fills in the defaults. The [`plan`] compares what came out with what the server
//! has, and lists the [`step`]s between. Settings are found in the protos, so a new one needs no code here, unless
//! changing it can lose data.

mod fields;
mod file;
mod plan;
mod rehearsal;
mod step;

use std::path::PathBuf;

use anyhow::{Context, Result};

use self::rehearsal::Wanted;
use super::{
    connection::{Connection, call},
    exit::Exit,
    index,
    output::{Output, counted, note},
};
use crate::proto::ListIndexesRequest;

#[derive(clap::Args)]
pub struct Arguments {
    /// A JSON file of containers with their indexes and subscriptions, or - for standard input
    file: PathBuf,
    /// Change nothing, and list what would change
    #[arg(long)]
    dry_run: bool,
    /// Allow the changes that expire or delete something
    #[arg(long)]
    force: bool,
    /// Also delete the containers that the file does not name; that needs --force
    #[arg(long)]
    prune: bool,
    /// Return while indexes are still being built
    #[arg(long)]
    no_wait: bool,
}

impl Arguments {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        let wanted = async { rehearsal::rehearse(file::read(&self.file)?).await };
        let wanted = wanted.await.with_context(|| format!("{:?}", self.file))?;
        let steps = plan::plan(connection, &wanted, self.prune).await?;
        if steps.is_empty() {
            output.remark("Nothing needs to change.")?;
        }
        if self.dry_run {
            return output.many(&steps);
        }
        let losses: Vec<_> = steps.iter().filter_map(|step| Some(format!("{step}: {}", step.loss.as_ref()?))).collect();
        if !losses.is_empty() && !self.force {
            losses.iter().for_each(|loss| note(loss));
            let count = counted(losses.len(), "change");
            return Err(Exit::Refused.because(format!("nothing was changed; pass --force to allow the {count} above")));
        }

        // Nothing is printed between steps, since a reader that left would end the command with success.
        let count = counted(steps.len(), "change");
        let (taken, mut failures) = step::take_all(steps, connection, self.force).await;
        let printed = output.many(&taken);
        if let Some((step, error)) = failures.pop() {
            failures.iter().for_each(|(step, error)| note(&format!("could not {step}: {error:#}")));
            return Err(error.context(format!("after {} of {count}, could not {step}", taken.len())));
        }
        if !self.no_wait {
            wait_for_indexes(connection, &wanted).await?;
        }
        printed
    }
}

async fn wait_for_indexes(connection: &Connection, wanted: &[Wanted]) -> Result<()> {
    for wanted in wanted.iter().filter(|wanted| !wanted.indexes.is_empty()) {
        let request = ListIndexesRequest { container: wanted.container.result.name.clone() };
        for index in call!(connection.admin.list_indexes(request))?.indexes {
            let place = file::place(&index.container, Some(("index", &index.name)));
            index::built(connection, index).await.context(place)?;
        }
    }
    Ok(())
}
