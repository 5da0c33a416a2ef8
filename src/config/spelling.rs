//! What a misspelled name was meant to be.

/// The valid name that is most like the typed one, if any is like it.
pub fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let distances = valid.into_iter().filter_map(|name| {
        let lower = name.to_lowercase();
        let distance = strsim::osa_distance(&typed, &lower);
        let (shorter, longer) = if typed.len() < lower.len() { (&typed, &lower) } else { (&lower, &typed) };
        let alike = 2 * distance <= longer.chars().count() || shorter.len() > 2 && longer.contains(shorter.as_str());
        alike.then_some((distance, name))
    });
    distances.min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

/// The fix for an unknown name: the nearest one, or else the choice.
pub fn advice<'a>(typed: &str, valid: impl Iterator<Item = &'a str> + Clone) -> String {
    const MOST: usize = 20;
    nearest(typed, valid.clone()).map(|name| format!("did you mean `{name}`?")).unwrap_or_else(|| {
        let more = if valid.clone().count() > MOST { ", ..." } else { "" };
        format!("use one of: {}{more}", valid.take(MOST).collect::<Vec<_>>().join(", "))
    })
}
