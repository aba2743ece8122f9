//! The keys with which Cosmos DB's clients sign their requests.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::model::{Error, Reason};

/// Microsoft publishes it for the Cosmos DB emulator, so it is no secret.
pub const PUBLISHED_KEY: &str =
    "C2y6yDjf5/R+ob0N8A7Cgv30VRDJIWEHLM+4QDU5DE2nQ9nDuVTqobD4b8mGGyPMbIZnqyMsEcaGQy67XIw/Jw==";
const SHORTEST_KEY_BYTES: usize = 32;

/// A key that is ready to check signatures.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    /// A new one, in base64 and as long as Cosmos DB's.
    pub fn generate() -> String {
        BASE64_STANDARD.encode(rand::random::<[u8; 64]>())
    }

    /// `None` unless it is base64 of at least 32 bytes.
    pub fn parse(text: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(text).ok().filter(|bytes| bytes.len() >= SHORTEST_KEY_BYTES)?;
        Hmac::new_from_slice(&bytes).ok().map(Self)
    }

    /// Its time does not depend on how much of the signature is right.
    pub fn has_signed(&self, text: &[u8], signature: &[u8]) -> bool {
        self.0.clone().chain_update(text).verify_slice(signature).is_ok()
    }
}

pub fn wrong_signature() -> Error {
    Error::new(Reason::TokenInvalid, "the signature is not that of any key that this server accepts")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_its_text_alone() {
        let (key, text) =
            (Key::parse(PUBLISHED_KEY).unwrap(), "get\ncolls\ndbs/db/colls/c\nfri, 01 jan 2027 00:00:00 gmt\n\n");
        let signature = BASE64_STANDARD.decode("eA1Eqb4dZOuasYtw79aYCvfafEqDNV5h0Ggx+aTjAc8=").unwrap();
        assert!(key.has_signed(text.as_bytes(), &signature));
        assert!(!key.has_signed(text.replace("get", "put").as_bytes(), &signature));
        assert!(!key.has_signed(text.as_bytes(), &signature[..16]));
    }
}
