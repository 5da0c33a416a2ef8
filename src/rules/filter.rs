//! What `|lower`, `|md5` and the others do to a value.

use std::ops::Range;

use md5::Md5;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// All but the unreserved characters of RFC 3986.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Debug, PartialEq)]
pub enum Filter {
    Lower,
    Upper,
    Trim,
    Md5,
    Sha1,
    Sha256,
    Urlencode,
    /// Stands in for NULL.
    Default(String),
}

impl Filter {
    pub const NAMES: &[&str] = &["lower", "upper", "trim", "md5", "sha1", "sha256", "urlencode", "default"];

    /// A filter that takes no text.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "lower" => Self::Lower,
            "upper" => Self::Upper,
            "trim" => Self::Trim,
            "md5" => Self::Md5,
            "sha1" => Self::Sha1,
            "sha256" => Self::Sha256,
            "urlencode" => Self::Urlencode,
            _ => return None,
        })
    }

    pub fn hides_its_input(&self) -> bool {
        matches!(self, Self::Md5 | Self::Sha1 | Self::Sha256 | Self::Default(_))
    }

    /// Filters the value at that place in `bytes`, in place or by appending, and says where the result is.
    pub fn apply(&self, bytes: &mut Vec<u8>, value: Option<Range<usize>>) -> Option<Range<usize>> {
        let end = bytes.len();
        let Some(value) = value else {
            let Self::Default(text) = self else { return None };
            bytes.extend_from_slice(text.as_bytes());
            return Some(end..bytes.len());
        };
        let input = &mut bytes[value.clone()];
        match self {
            Self::Default(_) => return Some(value),
            Self::Lower | Self::Upper => match (unicode(input), self) {
                (Some(text), Self::Lower) => {
                    let lower = text.to_lowercase();
                    bytes.extend_from_slice(lower.as_bytes());
                }
                (Some(text), _) => {
                    let upper = text.to_uppercase();
                    bytes.extend_from_slice(upper.as_bytes());
                }
                (None, Self::Lower) => {
                    input.make_ascii_lowercase();
                    return Some(value);
                }
                (None, _) => {
                    input.make_ascii_uppercase();
                    return Some(value);
                }
            },
            Self::Trim => {
                let (from_start, kept) = match str::from_utf8(input) {
                    Ok(text) => (text.trim_start().len(), text.trim().len()),
                    Err(_) => (input.trim_ascii_start().len(), input.trim_ascii().len()),
                };
                let start = value.end - from_start;
                return Some(start..start + kept);
            }
            Self::Md5 => append_hash::<Md5>(bytes, value),
            Self::Sha1 => append_hash::<Sha1>(bytes, value),
            Self::Sha256 => append_hash::<Sha256>(bytes, value),
            Self::Urlencode => {
                for at in value {
                    let byte = [bytes[at]];
                    percent_encode(&byte, RESERVED).for_each(|encoded| bytes.extend_from_slice(encoded.as_bytes()));
                }
            }
        }
        Some(end..bytes.len())
    }
}

/// The text, if it needs Unicode's case rules. Bytes that are no UTF-8 come from SQL_ASCII and get ASCII's.
fn unicode(bytes: &[u8]) -> Option<&str> {
    if bytes.is_ascii() { None } else { str::from_utf8(bytes).ok() }
}

fn append_hash<H: Digest>(bytes: &mut Vec<u8>, value: Range<usize>) {
    let hash = H::digest(&bytes[value]);
    let end = bytes.len();
    bytes.resize(end + 2 * hash.len(), 0);
    hex::encode_to_slice(hash, &mut bytes[end..]).expect("two digits for each byte");
}
