//! Splits the text of an SQL array, such as `[0:1][1:2]={{a,"b c"},{NULL,"NULL"}}`, into its elements.

use std::borrow::Cow;

use super::expand::{MAX_VALUE_BYTES, Obstacle};

/// Gives `visit` the elements of every dimension, with `None` for NULL.
pub fn elements(
    text: &[u8],
    delimiter: u8,
    mut visit: impl FnMut(Option<&[u8]>) -> Result<(), Obstacle>,
) -> Result<(), Obstacle> {
    let mut rest = &text[memchr::memchr(b'{', text).ok_or(Obstacle::Unreadable)?..];
    while let [first, after @ ..] = rest {
        if *first == b'"' {
            let (element, after) = quoted(after)?;
            visit(Some(&element))?;
            rest = after;
        } else if [b'{', b'}', delimiter].contains(first) {
            rest = after;
        } else {
            let element;
            (element, rest) = rest.split_at(memchr::memchr2(delimiter, b'}', rest).ok_or(Obstacle::Unreadable)?);
            visit((element != b"NULL").then_some(element))?;
        }
    }
    Ok(())
}

/// An element without its escapes, and what follows its closing quote.
fn quoted(mut rest: &[u8]) -> Result<(Cow<'_, [u8]>, &[u8]), Obstacle> {
    let mut element = Vec::new();
    loop {
        let (plain, after) = rest.split_at(memchr::memchr2(b'"', b'\\', rest).ok_or(Obstacle::Unreadable)?);
        match after {
            [b'"', after @ ..] if element.is_empty() => return Ok((plain.into(), after)),
            _ if element.len() + plain.len() > MAX_VALUE_BYTES => return Err(Obstacle::LongValue),
            [b'"', after @ ..] => {
                element.extend_from_slice(plain);
                return Ok((element.into(), after));
            }
            [_, escaped, after @ ..] => {
                element.extend_from_slice(plain);
                element.push(*escaped);
                rest = after;
            }
            _ => return Err(Obstacle::Unreadable),
        }
    }
}
