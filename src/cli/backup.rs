//! `lapsedb backup`, and what it shares with `lapsedb restore`.

use std::{
    fs::File,
    io::{self, BufReader, IsTerminal, Read, Seek, Write},
    path::PathBuf,
    time::SystemTime,
};

use anyhow::{Context, Result};

use super::{
    connection::{Connection, call},
    draft::{Draft, unless_interrupted},
    exit::Exit,
    output::{BYTES, COUNT, Object, Output, counted, note, progress},
};
use crate::{
    model::{ItemKey, Name, quote},
    proto::BackupRequest,
    store::restore::{self, Contents},
};

const NOT_SAVED: &str = "the backup was not saved";

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to make, or - for standard output
    file: PathBuf,
    /// Save only this container
    #[arg(long, value_parser = Name::container)]
    container: Option<Name>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

impl Arguments {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        if self.file.as_os_str() != "-" {
            return summarize(output, "Saved", unless_interrupted(self.save(connection)).await?);
        }
        if io::stdout().is_terminal() {
            return Err(Exit::Invalid.because("a backup is not text; send it to a pipe or a file"));
        }
        note(&sentence("Wrote", self.stream(connection).await?));
        Ok(())
    }

    async fn save(&self, connection: &Connection) -> Result<Contents> {
        let mut draft = Draft::new(&self.file, self.force)?;
        self.receive(connection, |data| draft.write(data)).await?;
        let file = draft.read()?;
        let checked = tokio::task::spawn_blocking(move || inspect(from_the_start("Checking", &file)?, None));
        let contents = self.check_scope(checked.await?).context(NOT_SAVED)?;
        draft.finish()?;
        Ok(contents)
    }

    /// A pipe cannot be read back, so a copy is checked on the way. A reader that leaves early has no backup,
    /// so here that is a failure.
    async fn stream(&self, connection: &Connection) -> Result<Contents> {
        let (reader, mut copy) = io::pipe()?;
        let checked = tokio::task::spawn_blocking(move || inspect(BufReader::new(reader), None));
        let write = move |data: &[u8]| {
            // This fails only once the check has, which is reported below.
            let _ = copy.write_all(data);
            let mut stdout = io::stdout().lock();
            stdout
                .write_all(data)
                .and_then(|()| stdout.flush())
                .context("the backup is incomplete: standard output cannot be written")
        };
        self.receive(connection, write).await?;
        self.check_scope(checked.await?).context(NOT_SAVED)
    }

    async fn receive(&self, connection: &Connection, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let request = BackupRequest { container: self.container.as_deref().unwrap_or_default().to_owned() };
        let mut pieces = call!(connection.admin.backup(request))?;
        let bar = progress("Saving", COUNT, Some(0))?;
        while let Some(piece) = pieces.message().await.context(NOT_SAVED)? {
            write(&piece.data)?;
            bar.set_length(piece.total_record_count.unsigned_abs());
            bar.set_position(piece.record_count.unsigned_abs());
        }
        Ok(())
    }

    /// A server that does not know the field sends everything.
    fn check_scope(&self, contents: Result<Contents>) -> Result<Contents> {
        let contents = contents?;
        anyhow::ensure!(
            self.container.is_none() || contents.container_count == 1,
            "the server ignored --container; upgrade it"
        );
        Ok(contents)
    }
}

pub fn inspect(input: impl Read, only: Option<&Name>) -> Result<Contents> {
    let damaged = |container: &Name, key: &ItemKey| {
        let (id, container) = (quote(key.id()), quote(container));
        note(&format!("the item {id} in the container {container} is damaged, so the backup lacks its JSON"));
    };
    Ok(restore::inspect(input, only, SystemTime::now().into(), damaged)?)
}

pub fn from_the_start(doing: &'static str, mut file: &File) -> Result<impl Read> {
    file.rewind()?;
    Ok(BufReader::new(progress(doing, BYTES, Some(file.metadata()?.len()))?.wrap_read(file)))
}

pub fn time(contents: Contents) -> String {
    let nanos = contents.time.0.rem_euclid(1000) as i32 * 1_000_000;
    prost_types::Timestamp { seconds: contents.time.epoch_seconds(), nanos }.to_string()
}

fn sentence(verb: &str, contents: Contents) -> String {
    let Contents { container_count, item_count, event_count, due_count, damaged_count, .. } = contents;
    let mut sentence = format!(
        "{verb} {}, {} and {}, as of {}.",
        counted(container_count, "container"),
        counted(item_count, "item"),
        counted(event_count, "expiration"),
        time(contents),
    );
    if due_count > 0 {
        sentence += &format!(" Due since then: {}.", counted(due_count, "item"));
    }
    if damaged_count > 0 {
        sentence += &format!(" Damaged: {}.", counted(damaged_count, "item"));
    }
    sentence
}

pub fn summarize(output: Output, verb: &str, contents: Contents) -> Result<()> {
    let Contents { container_count, item_count, event_count, due_count, damaged_count, .. } = contents;
    let json = Object::default()
        .with("time", time(contents))
        .with("container_count", container_count)
        .with("item_count", item_count)
        .with("expiration_count", event_count)
        .with("due_count", due_count)
        .with("damaged_count", damaged_count);
    output.summary(sentence(verb, contents), json)
}
