//! The findings about what is in a region's cache: what each rule owns, and so what a purge would remove.
//! Keys hold row values, so none is shown.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use memchr::memmem;

use super::report::{Report, counted};
use crate::config::{Config, Region};
use crate::failure::Result;
use crate::marker;
use crate::postgres::catalog::Fingerprints;
use crate::region::Primary;
use crate::rules::{Owned, Pattern};

/// Over all of a region's primaries.
const KEYS_SAMPLED: usize = 50_000;
const KEYS_TRIED_FOR_A_PREFIX: usize = 2_000;
const LONGEST_PREFIX: usize = 40;

/// One template, or one outbox prefix, under one of a region's prefixes.
pub struct Claim {
    prefix: String,
    template: String,
    pub pattern: Pattern,
    /// `None` if the template has no placeholder.
    pub made_up_key: Option<String>,
}

pub struct Sample {
    keys: Vec<SampledKey>,
    /// It is the whole cache.
    complete: bool,
}

struct SampledKey {
    key: Vec<u8>,
    /// Some rule owns it, and `never_purge` does not exempt it.
    purgeable: bool,
    /// Asked only if it is purgeable.
    never_expires: bool,
}

/// Digits, since they fit most placeholders, and too many for any integer column.
pub fn made_up_value() -> String {
    std::iter::once('9').chain(std::iter::repeat_with(|| fastrand::digit(10)).take(31)).collect()
}

/// Rules of several tables may share a template on purpose; they make one claim.
pub fn claims(config: &Config, region: &Region, fingerprints: Option<&Fingerprints>) -> Vec<Claim> {
    let mut seen = HashSet::new();
    let mut claims = Vec::new();
    for prefix in &region.prefixes {
        let mut add = |template: String, pattern: Pattern| {
            if seen.insert((prefix, template.clone())) {
                let made_up_key = pattern.filled(&made_up_value());
                claims.push(Claim { prefix: prefix.clone(), template, pattern, made_up_key });
            }
        };
        for table in &config.tables {
            for rule in table.rules.iter().filter(|rule| rule.applies_to(&region.name)) {
                let types = |column: &str| fingerprints.map_or_else(Vec::new, |known| known.types(&table.name, column));
                add(rule.text().to_owned(), Pattern::of_rule(rule, prefix, &types));
            }
        }
        for outbox in &config.outbox.prefixes {
            add(format!("{outbox}*"), Pattern::of_outbox(prefix, outbox));
        }
    }
    claims
}

pub async fn sample(primaries: &[Primary], region: &Region, claims: &[Claim]) -> Result<Sample> {
    let owned = Owned::new(claims.iter().map(|claim| claim.pattern.clone()).collect(), &region.never_purge);
    let mut sample = Sample { keys: Vec::new(), complete: true };
    for primary in primaries {
        let (keys, complete) = primary.sample(b"*", KEYS_SAMPLED / primaries.len()).await?;
        sample.complete &= complete;
        let distinct: BTreeSet<_> =
            keys.into_iter().filter(|key| !key.starts_with(marker::PREFIX.as_bytes())).collect();
        let (ours, others): (Vec<_>, Vec<_>) = distinct.into_iter().partition(|key| owned.owns(key));
        // The daemon needs no PTTL, so its user may lack it.
        let ttls = primary.ttls(&ours).await.unwrap_or_default();
        sample.keys.extend(ours.into_iter().enumerate().map(|(index, key)| SampledKey {
            key,
            purgeable: true,
            never_expires: ttls.get(index) == Some(&None),
        }));
        sample.keys.extend(others.into_iter().map(|key| SampledKey { key, purgeable: false, never_expires: false }));
    }
    sample.keys.sort_by(|one, other| one.key.cmp(&other.key));
    Ok(sample)
}

pub fn judge(claims: &[Claim], sample: Option<&Sample>, report: &mut Report) {
    match sample {
        Some(sample) if sample.keys.is_empty() => {
            report.ok("owned", "the cache is empty, so no rule can be tried on it")
        }
        Some(sample) => claims.iter().for_each(|claim| claim.weigh(sample, report)),
        None => {}
    }
    overlaps(claims, sample, report);
}

/// A purge for one rule also removes those keys of another that it could have made itself.
fn overlaps(claims: &[Claim], sample: Option<&Sample>, report: &mut Report) {
    for (index, one) in claims.iter().enumerate() {
        for other in &claims[index + 1..] {
            let (head, other_head) = (one.pattern.head(), other.pattern.head());
            if !head.starts_with(other_head) && !other_head.starts_with(head) {
                continue;
            }
            let sampled = sample.into_iter().flat_map(|sample| one.keys_in(sample)).map(|found| found.key.clone());
            let example = |claim: &Claim| claim.pattern.filled("1").map_or(claim.pattern.head().to_vec(), Vec::from);
            if [example(one), example(other)]
                .into_iter()
                .chain(sampled)
                .any(|key| one.pattern.owns(&key) && other.pattern.owns(&key))
            {
                report.warn(
                    "overlap",
                    format!("{one} and {other} overlap: a purge for one also removes keys of the other"),
                    "nothing, if the extra misses are acceptable; otherwise give each kind of key its own text",
                );
            }
        }
    }
}

impl Claim {
    fn keys_in<'a>(&'a self, sample: &'a Sample) -> impl Iterator<Item = &'a SampledKey> {
        let head = self.pattern.head();
        let from = sample.keys.partition_point(|found| *found.key < *head);
        let with_head = sample.keys[from..].iter().take_while(move |found| found.key.starts_with(head));
        with_head.filter(|found| self.pattern.owns(&found.key))
    }

    fn weigh(&self, sample: &Sample, report: &mut Report) {
        let whole = format!("{}{}", counted(sample.keys.len(), "key"), if sample.complete { "" } else { " sampled" });
        let (mut owned, mut exempt, mut immortal) = (0, 0, 0);
        for found in self.keys_in(sample) {
            owned += 1;
            exempt += usize::from(!found.purgeable);
            immortal += usize::from(found.never_expires);
        }
        if owned == 0 {
            let fix = match self.likely_prefix(sample) {
                Some(prefix) => format!("some keys match after a prefix; give the region prefix = {prefix:?}"),
                None => "compare it with the keys that the application writes, and with the region's prefix".to_owned(),
            };
            return report.warn("no_match", format!("{self} matches no key, of {whole}"), fix);
        }
        let exempt = if exempt > 0 { format!("; never_purge exempts {exempt}") } else { String::new() };
        report.ok("owned", format!("{self} owns {owned} of {whole}{exempt}"));
        if immortal > 0 {
            report.warn(
                "no_ttl",
                format!("{self} owns {} with no TTL, which a purge would remove", counted(immortal, "key")),
                "give cached values a TTL; if these keys are not a cache, list them under the region's never_purge",
            );
        }
    }

    /// What stands in front of keys that would otherwise match.
    fn likely_prefix(&self, sample: &Sample) -> Option<String> {
        let head = self.pattern.head().get(self.prefix.len()..).filter(|head| !head.is_empty())?;
        let finder = memmem::Finder::new(head);
        let unclaimed = sample.keys.iter().step_by(sample.keys.len().div_ceil(KEYS_TRIED_FOR_A_PREFIX));
        unclaimed.filter(|found| !found.purgeable).find_map(|found| {
            let (prefix, rest) = found.key.split_at(finder.find(&found.key).filter(|at| *at <= LONGEST_PREFIX)?);
            let matches = self.pattern.owns(&[self.prefix.as_bytes(), rest].concat());
            str::from_utf8(prefix).ok().filter(|_| matches).map(str::to_owned)
        })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}{}\"", self.prefix, self.template)
    }
}
