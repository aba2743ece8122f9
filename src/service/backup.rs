//! Streams a backup from a task of its own, which can end it while the client reads nothing.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{audit, call::Call};
use crate::{
    access::Role,
    model::{Error, Result},
    store::Backup,
};

/// A backup holds a slot and keeps old files on disk, so one that its client leaves unread is ended.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct BackupPiece {
    pub data: Vec<u8>,
    pub record_count: u64,
    pub total_record_count: u64,
}

impl Call {
    /// Of one container, or with none, of the whole store.
    pub async fn backup(self, container: Option<String>) -> Result<impl Stream<Item = Result<BackupPiece>>> {
        self.caller.require(Role::Backup)?;
        let container = match container {
            Some(container) => Some(self.caller.container(&container)?),
            None => self.caller.require_unscoped().map(|()| None)?,
        };
        let backup = self.store.backup(container.clone()).await?;
        audit::backup_started(&self.caller, container.as_deref());
        let (sender, receiver) = mpsc::channel(1);
        let task = tokio::spawn(async move { self.until_ended(self.send_pieces(backup, sender)).await });
        let end =
            stream::once(task).filter_map(async |end| end.unwrap_or_else(|error| Err(Error::internal(error))).err());
        Ok(ReceiverStream::new(receiver).map(Ok).chain(end.map(Err)))
    }

    async fn send_pieces(&self, mut backup: Backup, sender: mpsc::Sender<BackupPiece>) -> Result<()> {
        loop {
            let slot = tokio::select! {
                biased;
                slot = sender.reserve() => slot,
                () = self.store.clock().sleep(LONGEST_PAUSE) => return Err(Error::overloaded("the backup was not read for a minute")),
            };
            // The client has left.
            let Ok(slot) = slot else { return Ok(()) };
            let Some((data, rest)) = self.store.continue_backup(backup).await? else { return Ok(()) };
            slot.send(BackupPiece {
                data,
                record_count: rest.record_count,
                total_record_count: rest.total_record_count,
            });
            backup = rest;
        }
    }
}
