//! The backup file, which is the same for every backend.
//!
//! After [`MAGIC`] and the format's number come frames: a length, that many bytes of one
//! [`FrameRecord`], and a CRC-32 of everything in the file so far. Numbers take four bytes, big-endian.
//! The checksum runs on, so frames cannot be dropped or reordered, and a last frame marks the end.

use std::io::{self, Read};

use bytes::Bytes;
use prost::{Message, Oneof};

use super::records::{EventRecord, FeedEntryRecord, HeaderRecord, LeaseRecord, ShardRecord, decode};
use crate::model::{Body, Error, Event, FeedEntry, Header, Lease, Reason, Result, Shard, Timestamp};

const MAGIC: &[u8; 15] = b"lapsedb backup\n";
const FORMAT: u32 = 2;
/// Above any frame that is written, so that a damaged length cannot ask for all memory.
const FRAME_BYTES: usize = 16 << 20;

/// A shard's frame is followed by those of what it holds. A body that was damaged is empty.
pub enum Frame {
    Start {
        time: Timestamp,
    },
    Shard(Box<Shard>),
    /// Each entry has the body that only it keeps, or an empty one.
    Feed(Vec<(FeedEntry, Body)>),
    Items(Vec<(Header, Body)>),
    Events(Vec<(Event, Body)>),
    Leases {
        subscription: u64,
        leases: Vec<Lease>,
    },
    End,
}

/// Reads the payload of a frame of one format.
pub type ReadFrame = fn(&[u8]) -> Result<Frame>;

#[derive(Message)]
struct FrameRecord {
    #[prost(oneof = "Payload", tags = "1, 2, 3, 4, 5, 6, 7")]
    payload: Option<Payload>,
}

#[derive(Oneof)]
enum Payload {
    #[prost(int64, tag = 1)]
    Start(i64),
    #[prost(message, tag = 2)]
    Shard(Box<ShardRecord>),
    #[prost(message, tag = 3)]
    Items(Contents),
    #[prost(message, tag = 4)]
    Events(Contents),
    #[prost(message, tag = 5)]
    Leases(Contents),
    #[prost(message, tag = 6)]
    End(()),
    #[prost(message, tag = 7)]
    Feed(Contents),
}

/// Headers, events or entries of the feed with one body for each, or one subscription's leases.
#[derive(Message)]
struct Contents {
    #[prost(message, repeated, tag = 1)]
    headers: Vec<HeaderRecord>,
    #[prost(message, repeated, tag = 2)]
    events: Vec<EventRecord>,
    #[prost(bytes = "bytes", repeated, tag = 3)]
    bodies: Vec<Bytes>,
    #[prost(uint64, tag = 4)]
    subscription: u64,
    #[prost(message, repeated, tag = 5)]
    leases: Vec<LeaseRecord>,
    #[prost(message, repeated, tag = 6)]
    feed: Vec<FeedEntryRecord>,
}

impl Frame {
    fn record(&self) -> FrameRecord {
        let mut contents = Contents::default();
        let payload = match self {
            Self::Start { time } => Payload::Start(time.0),
            Self::Shard(shard) => Payload::Shard(Box::new((&**shard).into())),
            Self::Feed(entries) => {
                (contents.feed, contents.bodies) =
                    entries.iter().map(|(entry, body)| (entry.into(), body.0.clone())).unzip();
                Payload::Feed(contents)
            }
            Self::Items(items) => {
                (contents.headers, contents.bodies) =
                    items.iter().map(|(header, body)| (header.into(), body.0.clone())).unzip();
                Payload::Items(contents)
            }
            Self::Events(events) => {
                (contents.events, contents.bodies) =
                    events.iter().map(|(event, body)| (event.into(), body.0.clone())).unzip();
                Payload::Events(contents)
            }
            Self::Leases { subscription, leases } => {
                (contents.subscription, contents.leases) = (*subscription, leases.iter().map(Into::into).collect());
                Payload::Leases(contents)
            }
            Self::End => Payload::End(()),
        };
        FrameRecord { payload: Some(payload) }
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        fn pair<R: Into<T>, T>(records: Vec<R>, bodies: Vec<Bytes>) -> Result<Vec<(T, Body)>> {
            if records.len() != bodies.len() {
                return Err(Error::damaged("a frame lacks bodies"));
            }
            Ok(records.into_iter().map(Into::into).zip(bodies.into_iter().map(Body)).collect())
        }
        let unknown = || {
            Error::new(
                Reason::UnsupportedFeature,
                "the backup has a kind of frame that this program lacks; upgrade lapsedb",
            )
        };
        Ok(match decode::<FrameRecord>(bytes)?.payload.ok_or_else(unknown)? {
            Payload::Start(time) => Self::Start { time: Timestamp(time) },
            Payload::Shard(shard) => Self::Shard(Box::new((*shard).try_into()?)),
            Payload::Feed(Contents { feed, bodies, .. }) => {
                Self::Feed(pair(feed.into_iter().map(FeedEntry::try_from).collect::<Result<Vec<_>>>()?, bodies)?)
            }
            Payload::Items(Contents { headers, bodies, .. }) => Self::Items(pair(headers, bodies)?),
            Payload::Events(Contents { events, bodies, .. }) => Self::Events(pair(events, bodies)?),
            Payload::Leases(Contents { subscription, leases, .. }) => {
                Self::Leases { subscription, leases: leases.into_iter().map(Into::into).collect() }
            }
            Payload::End(()) => Self::End,
        })
    }
}

#[derive(Default)]
pub struct Encoder {
    checksum: crc32fast::Hasher,
    started: bool,
}

impl Encoder {
    pub fn encode(&mut self, frame: &Frame) -> Vec<u8> {
        let payload = frame.record().encode_to_vec();
        let mut bytes = Vec::with_capacity(payload.len() + 32);
        if !std::mem::replace(&mut self.started, true) {
            bytes.extend(MAGIC.iter().copied().chain(FORMAT.to_be_bytes()));
        }
        bytes.extend((payload.len() as u32).to_be_bytes());
        bytes.extend(payload);
        self.checksum.update(&bytes);
        bytes.extend(self.checksum.clone().finalize().to_be_bytes());
        bytes
    }
}

pub struct Decoder<R> {
    input: R,
    read_frame: ReadFrame,
    /// The checksum of the file so far, as stored and as computed. They differ after a damaged frame, and
    /// then the first is right if its payload was hit, and the second if its checksum was.
    checksums: [u32; 2],
    offset: u64,
    is_between_frames: bool,
}

impl<R: Read> Decoder<R> {
    /// `earlier` gives the reader for the frames of an earlier format.
    pub fn new(input: R, earlier: fn(u32) -> Option<ReadFrame>) -> Result<Self> {
        let mut decoder =
            Self { input, read_frame: Frame::read, checksums: [0; 2], offset: 0, is_between_frames: true };
        match decoder.read(MAGIC.len()).as_deref() {
            Ok(magic) if magic == MAGIC => {}
            Ok([0x1f, 0x8b, ..]) => return Err(refusal("is compressed with gzip; pipe it through gunzip")),
            _ => return Err(refusal("is not a lapsedb backup")),
        }
        let format = number(&decoder.read(4)?);
        if format != FORMAT {
            let newer = format!("has format {format}, and this program reads formats up to {FORMAT}; upgrade lapsedb");
            decoder.read_frame = earlier(format).ok_or_else(|| refusal(newer))?;
        }
        decoder.checksums = [continue_checksum(0, [MAGIC, &format.to_be_bytes()]); 2];
        Ok(decoder)
    }

    /// The next frame, or `None` at the proper end.
    pub fn next(&mut self) -> Result<Option<Frame>> {
        let start = self.offset;
        let damaged = || refusal(format!("is damaged in the part that starts at byte {start}"));
        self.is_between_frames = false;
        let length = self.read(4)?;
        if number(&length) as usize > FRAME_BYTES {
            return Err(damaged());
        }
        let payload = self.read(number(&length) as usize)?;
        let stored = number(&self.read(4)?);
        let [computed, other] = self.checksums.map(|checksum| move |parts| continue_checksum(checksum, parts));
        let computed = computed([&length, &payload]);
        let is_sound = computed == stored || other([&length, &payload]) == stored;
        (self.checksums, self.is_between_frames) = ([stored, if is_sound { stored } else { computed }], true);
        if !is_sound {
            return Err(damaged());
        }
        let frame = (self.read_frame)(&payload);
        match frame.map_err(|error| if error.is(Reason::DataDamaged) { damaged() } else { error })? {
            Frame::End => {
                self.is_between_frames = false;
                if self.read(1).is_ok() { Err(refusal("goes on after its end")) } else { Ok(None) }
            }
            frame => Ok(Some(frame)),
        }
    }

    /// Whether another frame may follow the one that [`Self::next`] refused.
    pub fn can_go_on(&self) -> bool {
        self.is_between_frames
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

fn continue_checksum(checksum: u32, parts: [&[u8]; 2]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    parts.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

fn number(bytes: &[u8]) -> u32 {
    bytes.try_into().map_or(0, u32::from_be_bytes)
}

pub fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(Reason::InvalidBackup, format!("the backup file {why}"))
}
