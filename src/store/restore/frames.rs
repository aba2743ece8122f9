//! The frames of a backup, or those of one of its containers.

use std::io::Read;

use crate::{
    migrate,
    model::{Error, Name, Reason, Result, Timestamp, quote},
    storage::backup::{Decoder, Frame, refusal},
};

pub struct Frames<'a, R> {
    decoder: Decoder<R>,
    only: Option<&'a Name>,
    /// Whether the last shard was of a container that is not wanted.
    is_skipping: bool,
    has_found: bool,
}

/// Also returns the time of the backup.
pub fn open<R: Read>(input: R, only: Option<&Name>) -> Result<(Frames<'_, R>, Timestamp)> {
    let mut decoder = Decoder::new(input, migrate::backup_frames)?;
    match decoder.next()? {
        Some(Frame::Start { time }) => Ok((Frames { decoder, only, is_skipping: false, has_found: false }, time)),
        _ => Err(out_of_order()),
    }
}

impl<R: Read> Frames<'_, R> {
    /// The frames that it skips are checked all the same.
    pub fn next(&mut self) -> Result<Option<Frame>> {
        while let Some(frame) = self.decoder.next()? {
            if let Frame::Shard(shard) = &frame {
                self.is_skipping = self.only.is_some_and(|only| *only != shard.name().container);
                self.has_found |= !self.is_skipping;
            }
            if !self.is_skipping {
                return Ok(Some(frame));
            }
        }
        match self.only.filter(|_| !self.has_found) {
            Some(name) => {
                Err(Error::new(Reason::ContainerNotFound, format!("the backup has no container {}", quote(name))))
            }
            None => Ok(None),
        }
    }
}

pub fn out_of_order() -> Error {
    refusal("has its parts out of order")
}
