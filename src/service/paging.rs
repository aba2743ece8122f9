//! Page sizes and page tokens.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::model::{Error, Reason, Result, limits};

pub struct PageRequest {
    /// Zero stands for the default.
    pub size: i32,
    /// Empty for the first page.
    pub token: String,
}

impl PageRequest {
    pub fn size(&self) -> Result<usize> {
        size("page_size", self.size)
    }
}

pub fn size(field: &str, requested: i32) -> Result<usize> {
    match usize::try_from(requested) {
        Ok(0) => Ok(limits::DEFAULT_PAGE_SIZE),
        Ok(size) => Ok(size.min(limits::PAGE_SIZE)),
        Err(_) => Err(Error::new(Reason::InvalidPageSize, format!("{field} must not be negative"))),
    }
}

/// The listing that a token belongs to. A token holds a position, and a checksum over that and the
/// listing, so one that is cut, mistyped or sent with another request is refused. It grants nothing,
/// so it needs no secret, and works on any node.
pub struct Listing(crc32fast::Hasher);

impl Listing {
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_be_bytes());
            hasher.update(part);
        }
        Self(hasher)
    }

    /// Empty if there is no next page.
    pub fn token(&self, position: Option<&[u8]>) -> String {
        position
            .map(|position| BASE64_URL_SAFE_NO_PAD.encode([position, &self.checksum(position)].concat()))
            .unwrap_or_default()
    }

    pub fn position(&self, token: &str) -> Result<Option<Vec<u8>>> {
        if token.is_empty() {
            return Ok(None);
        }
        match BASE64_URL_SAFE_NO_PAD.decode(token).unwrap_or_default().split_last_chunk() {
            Some((position, checksum)) if *checksum == self.checksum(position) => Ok(Some(position.to_vec())),
            _ => Err(Error::new(
                Reason::InvalidPageToken,
                "page_token must be the next_page_token of a reply to the same request, unchanged",
            )),
        }
    }

    fn checksum(&self, position: &[u8]) -> [u8; 4] {
        let mut hasher = self.0.clone();
        hasher.update(position);
        hasher.finalize().to_be_bytes()
    }
}
