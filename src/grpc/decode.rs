//! Decodes a request, unless it would take far more memory than it has bytes.
//!
//! An empty element of a repeated field takes two bytes on the wire and up to two hundred in memory.
//! So the elements are counted first, by a walk that allocates nothing.

use std::sync::LazyLock;

use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use crate::{
    model::{Error, Reason, Result},
    proto,
};

/// Five times what the largest valid bulk request has.
pub const MOST_ELEMENTS: usize = 1 << 16;
const ELEMENT_BYTES: usize = 200;
/// A shorter request is not worth the walk.
const SHORT_BYTES: usize = 2 << 10;
/// Where prost stops too.
const DEEPEST: usize = 100;

pub const HEALTH_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/health.bin"));

/// Of the API and of health.
pub static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&[proto::DESCRIPTORS, HEALTH_DESCRIPTORS].concat()[..]).expect("the build script made them")
});

/// Returns the message, and roughly how much memory it takes.
pub fn decode<M: Message + Default>(bytes: &[u8], descriptor: &MessageDescriptor) -> Result<(M, usize)> {
    let mut elements = 0;
    if bytes.len() > SHORT_BYTES && count(bytes, descriptor, 0, &mut elements).is_none() && elements > MOST_ELEMENTS {
        let message = format!("a request must have at most {MOST_ELEMENTS} repeated or nested elements");
        return Err(Error::new(Reason::RequestTooLarge, message));
    }
    let message = M::decode(bytes).map_err(|error| {
        Error::new(Reason::InvalidRequest, format!("the request is no {}: {error}", descriptor.name()))
    })?;
    Ok((message, bytes.len() + elements * ELEMENT_BYTES))
}

/// `None` if there are too many elements, or at a fault that prost will meet too, and no later.
fn count(mut bytes: &[u8], descriptor: &MessageDescriptor, depth: usize, elements: &mut usize) -> Option<()> {
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        }
        let length = decode_varint(&mut bytes).ok()?.try_into().ok()?;
        let value = bytes.split_off(..length)?;
        let Some(field) = descriptor.get_field(number) else { continue };
        let kind = field.kind();
        *elements += usize::from(field.is_list() || matches!(kind, Kind::Message(_)));
        if *elements > MOST_ELEMENTS || depth > DEEPEST {
            return None;
        }
        if let Kind::Message(inner) = kind {
            count(value, &inner, depth + 1, elements)?;
        }
    }
    Some(())
}
