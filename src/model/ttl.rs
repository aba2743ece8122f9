//! A time to live: an item's `ttl`, or a container's default.

use std::time::Duration;

use super::{Error, Reason, Result, quote};

/// -1 for "never", or 1 to 2,147,483,647 seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ttl(i32);

impl Ttl {
    pub const NEVER: Self = Self(-1);

    pub fn new(seconds: i32) -> Result<Self> {
        match seconds {
            -1 | 1.. => Ok(Self(seconds)),
            _ => Err(refusal(&seconds.to_string())),
        }
    }

    /// Reads a well-formed JSON value, which must be a number that is exactly whole.
    pub fn from_json(json: &str) -> Result<Self> {
        whole_number(json).and_then(|seconds| Self::new(seconds).ok()).ok_or_else(|| {
            if json.len() <= 32 && json.bytes().all(|byte| byte.is_ascii_graphic()) {
                refusal(json)
            } else {
                refusal(&quote(json))
            }
        })
    }

    pub fn seconds(self) -> i32 {
        self.0
    }

    /// `None` for "never".
    pub fn duration(self) -> Option<Duration> {
        self.0.try_into().ok().map(Duration::from_secs)
    }
}

fn refusal(shown: &str) -> Error {
    let message =
        format!("a TTL must be -1 (never expire) or a whole number of seconds from 1 to 2147483647, not {shown}");
    Error::new(Reason::InvalidTtl, message)
}

/// Works on the digits, because a float would take 60.00000000000000001 for 60.
fn whole_number(json: &str) -> Option<i32> {
    let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    let significant = digits.trim_end_matches('0');
    let zeros = i64::try_from(digits.len() - significant.len()).ok()?;
    let power = exponent.parse::<i64>().ok()?.checked_add(zeros - i64::try_from(fraction.len()).ok()?)?;
    significant.parse::<i32>().ok()?.checked_mul(10_i32.checked_pow(power.try_into().ok()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_every_spelling_of_a_whole_number() {
        for json in ["60", "60.0", "6e1", "6E+1", "0.6e2", "600e-1", "0.00000000000060e14"] {
            assert_eq!(Ttl::from_json(json).unwrap(), Ttl(60), "{json}");
        }
        assert_eq!(Ttl::from_json("-1.0").unwrap(), Ttl::NEVER);
        assert_eq!(Ttl::from_json("2147483647").unwrap(), Ttl(i32::MAX));
    }

    #[test]
    fn refuses_the_rest() {
        for json in [
            "0",
            "-0",
            "0e5",
            "-2",
            "-10",
            "1.5",
            "60.00000000000000001",
            "2147483648",
            "1e10",
            "1e99999999999999999999",
            "6e-1",
            "null",
            "true",
            "\"60\"",
            "[60]",
            "{}",
        ] {
            let message = Ttl::from_json(json).unwrap_err().to_string();
            assert!(message.contains("seconds from 1 to 2147483647") && message.ends_with(json));
        }
    }
}
