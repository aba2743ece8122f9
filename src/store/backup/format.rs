//! The backup file, which is the same for every backend.
//!
//! After [`MAGIC`] and the format's number come frames: a length, that many bytes of one [`Frame`]
//! in postcard, and a CRC-32 of everything in the file so far. Numbers take four bytes, big-endian.
//! The checksum runs on, so frames cannot be dropped or reordered, and a last frame marks the end.

use std::io::{self, Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{Container, Error, Event, Header, Lease, Reason, Result, Timestamp};

const MAGIC: &[u8; 15] = b"lapsedb backup\n";
const FORMAT: u32 = 1;
/// Above any frame that is written, so that a damaged length cannot ask for all memory.
const FRAME_BYTES: usize = 16 << 20;

/// A container's frame is followed by those of what it holds.
#[derive(Serialize, Deserialize)]
pub enum Frame {
    Start { time: Timestamp },
    Container(Box<Container>),
    Items(Vec<(Header, Bytes)>),
    Events(Vec<(Event, Bytes)>),
    Leases { subscription: u64, leases: Vec<Lease> },
    End,
}

#[derive(Default)]
pub struct Encoder {
    checksum: crc32fast::Hasher,
    started: bool,
}

impl Encoder {
    pub fn encode(&mut self, frame: &Frame) -> Result<Vec<u8>> {
        let payload = postcard::to_stdvec(frame).map_err(Error::damaged)?;
        let mut bytes = Vec::with_capacity(payload.len() + 32);
        if !std::mem::replace(&mut self.started, true) {
            bytes.extend(MAGIC.iter().copied().chain(FORMAT.to_be_bytes()));
        }
        bytes.extend((payload.len() as u32).to_be_bytes());
        bytes.extend(payload);
        self.checksum.update(&bytes);
        bytes.extend(self.checksum.clone().finalize().to_be_bytes());
        Ok(bytes)
    }
}

pub struct Decoder<R> {
    input: R,
    checksum: crc32fast::Hasher,
    offset: u64,
}

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> Result<Self> {
        let mut decoder = Self { input, checksum: crc32fast::Hasher::new(), offset: 0 };
        if !decoder.summed(MAGIC.len()).is_ok_and(|magic| magic == MAGIC) {
            return Err(refusal("is not a lapsedb backup"));
        }
        match number(&decoder.summed(4)?) {
            FORMAT => Ok(decoder),
            other => {
                Err(refusal(format!("has format {other}, and this program reads format {FORMAT}; upgrade lapsedb")))
            }
        }
    }

    /// The next frame, or `None` at the proper end.
    pub fn next(&mut self) -> Result<Option<Frame>> {
        let start = self.offset;
        let damaged = || refusal(format!("is damaged in the part that starts at byte {start}"));
        let length = number(&self.summed(4)?) as usize;
        if length > FRAME_BYTES {
            return Err(damaged());
        }
        let payload = self.summed(length)?;
        if number(&self.read(4)?) != self.checksum.clone().finalize() {
            return Err(damaged());
        }
        match postcard::from_bytes(&payload).map_err(|_| damaged())? {
            Frame::End if self.read(1).is_ok() => Err(refusal("goes on after its end")),
            Frame::End => Ok(None),
            frame => Ok(Some(frame)),
        }
    }

    fn summed(&mut self, length: usize) -> Result<Vec<u8>> {
        self.read(length).inspect(|bytes| self.checksum.update(bytes))
    }

    fn read(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => refusal("is cut short"),
            _ => refusal(format!("cannot be read: {error}")),
        })?;
        self.offset += length as u64;
        Ok(bytes)
    }
}

fn number(bytes: &[u8]) -> u32 {
    bytes.try_into().map_or(0, u32::from_be_bytes)
}

pub fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(Reason::InvalidBackup, format!("the backup file {why}"))
}
