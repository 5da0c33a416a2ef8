//! `${VAR}` and `${VAR:-fallback}`. Any other `$` is plain text, as passwords need, and `$${` gives `${`.

use crate::failure::{Failure, Result};

pub fn expand(mut text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String> {
    let malformed = || Failure::usage("`${` starts no variable").fix("write ${NAME}, or $${ for a literal ${");
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded += before;
        text = after;
        if before.ends_with('$') {
            expanded.push('{');
            continue;
        }
        let inside;
        (inside, text) = after.split_once('}').ok_or_else(malformed)?;
        let (name, fallback) = inside.split_once(":-").map_or((inside, None), |(name, text)| (name, Some(text)));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') || inside.contains("${") {
            return Err(malformed());
        }
        let value = lookup(name).filter(|value| !value.is_empty() || fallback.is_none());
        expanded += value.as_deref().or(fallback).ok_or_else(|| {
            Failure::usage(format!("the environment variable {name} is not set"))
                .fix(format!("set it, or give a fallback: ${{{name}:-text}}"))
        })?;
    }
    Ok(expanded + text)
}
