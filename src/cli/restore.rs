//! `lapsedb restore`.

use std::{
    fs::File,
    io::{self, BufReader, IsTerminal, Read, Seek, Write},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::{
    backup::{from_the_start, inspect, summarize, time},
    exit::Exit,
    output::{BYTES, Output, counted, progress},
    serve::Location,
};
use crate::{
    Config,
    clock::Clock,
    migrate::Purpose,
    model::Name,
    store::restore::{self, Contents, Options},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file that `lapsedb backup` made, or - for standard input
    file: PathBuf,
    /// Restore only this container, into a store that may have others
    #[arg(long, value_parser = Name::container)]
    container: Option<Name>,
    #[command(flatten)]
    location: Location,
    /// Let the items that have come due since the backup expire
    #[arg(long)]
    force: bool,
    /// Turn TTL off in what is restored, as of the backup's time, which keeps those items, unless they have an absolute deadline
    #[arg(long)]
    ttl_off: bool,
    /// Go ahead even if the clock is more than 30 days past the backup
    #[arg(long)]
    accept_clock: bool,
    /// If the backup's time is ahead of the clock, move it back, so that each item keeps the life it had left
    #[arg(long)]
    shed_lead: bool,
    /// Only check the file, and say what it holds
    #[arg(long)]
    dry_run: bool,
}

impl Arguments {
    /// It blocks.
    pub fn run(self, output: Output) -> Result<()> {
        let Self { ttl_off, accept_clock, shed_lead, .. } = self;
        let options = Options { container: self.container.as_ref(), ttl_off, accept_clock, shed_lead };
        let mut file = self.open()?;
        let can_read_again = file.metadata()?.is_file() && file.stream_position()? == 0;
        let mut contents = if can_read_again {
            inspect(from_the_start("Checking", &file)?, options.container)?
        } else if self.dry_run {
            inspect(BufReader::new(&file), options.container)?
        } else {
            let copy = tempfile::tempfile().with_context(no_room)?;
            let mut tee = Tee { input: progress("Receiving", BYTES, None)?.wrap_read(file), copy, failure: None };
            let contents = inspect(BufReader::with_capacity(1 << 16, &mut tee), options.container);
            tee.failure.map_or(Ok(()), Err).with_context(no_room)?;
            file = tee.copy;
            contents?
        };
        if self.dry_run {
            return summarize(output, "The backup is sound, and holds", contents);
        }
        // By this machine's clock, before anything is made. A database's own clock is checked once it is open.
        let clock = Clock::system();
        options.check_clock(&clock, contents.time)?;
        self.check_due(contents)?;
        let Config { backend, erase_within, postgres_connections, .. } = Config::new(self.location.clone().backend());
        let storage = backend.open(&clock, Purpose::Restore, erase_within, postgres_connections)?;
        if options.container.is_some()
            && let Some(now) = restore::time_ahead(&*storage, &clock)?
        {
            contents = restore::inspect(from_the_start("Checking", &file)?, options.container, now, |_, _| {})?;
            self.check_due(contents).with_context(|| format!("the store's time is ahead of the clock, at {now}"))?;
        }
        restore::restore(&*storage, &clock, from_the_start("Restoring", &file)?, options)?;
        let due_count = if ttl_off { contents.absolute_due_count } else { contents.due_count };
        summarize(output, "Restored", Contents { due_count, ..contents })
    }

    fn open(&self) -> Result<File> {
        if self.file.as_os_str() != "-" {
            return File::open(&self.file).with_context(|| format!("{:?} cannot be read", self.file));
        }
        if io::stdin().is_terminal() {
            return Err(Exit::Invalid.because("standard input is a terminal; pipe a backup in, or name its file"));
        }
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    fn check_due(&self, contents: Contents) -> Result<()> {
        if contents.due_count > 0 && !self.force && !self.ttl_off {
            return Err(Exit::Refused.because(format!(
                "{} would expire at once, having come due since the backup of {}; pass --force to allow that, \
                 or --ttl-off to turn TTL off, as of the backup, in what is restored",
                counted(contents.due_count, "item"),
                time(contents),
            )));
        }
        if contents.absolute_due_count > 0 && !self.force {
            return Err(Exit::Refused.because(format!(
                "{} would expire at once even with TTL off, having passed an absolute deadline since the backup of {}; \
                 pass --force too to allow that",
                counted(contents.absolute_due_count, "item"),
                time(contents),
            )));
        }
        Ok(())
    }
}

/// Keeps a copy of a pipe, since a backup is checked whole before any of it is loaded.
struct Tee<R> {
    input: R,
    copy: File,
    /// Kept here, so that it is not taken for a fault of the backup.
    failure: Option<io::Error>,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.copy.write_all(&buffer[..count]).map_err(|error| self.failure.insert(error).kind())?;
        Ok(count)
    }
}

fn no_room() -> String {
    format!("a copy of the backup cannot be kept in {:?}; set TMPDIR to a folder with room", std::env::temp_dir())
}
