//! `pgsqueal replay`

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::json;

use super::scope::{Counts, Options, Scope};
use crate::batch::{Entry, Timestamp};
use crate::config::{Config, Region};
use crate::failure::{Failure, Result};
use crate::journal::{Range, Reader};
use crate::lsn::Lsn;
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::server::{self, Facts};
use crate::postgres::slot::Slot;
use crate::region::{Keys, Link};

/// How long a running daemon gets to bring its journal up to the present.
const CATCH_UP: Duration = Duration::from_secs(2);
const ENTRIES_IN_FLIGHT: usize = 4;

/// Delete again what was committed after a position or a time
///
/// It reads this host's journal, and fails if that does not cover the whole range.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("start").required(true).args(["from_lsn", "since"]), after_help = "Examples:
  pgsqueal replay --since 10m --region eu
  pgsqueal replay --from-lsn 16/B374D848 --to-lsn 16/B4000000 --table users --dry-run
  pgsqueal replay --since 2days --purge-gap")]
pub struct Args {
    /// Start at this WAL position
    #[arg(long, value_name = "LSN")]
    from_lsn: Option<Lsn>,
    /// Start this long ago, such as 90s, 10m or 2h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// End at this WAL position [default: the end of the journal]
    #[arg(long, value_name = "LSN")]
    to_lsn: Option<Lsn>,
    /// Purge instead of failing if the journal does not cover the range
    #[arg(long)]
    purge_gap: bool,
    #[command(flatten)]
    scope: Options,
}

/// What the database says. Without it, only a range with a given end can be replayed.
struct Primary {
    facts: Facts,
    /// `run` delivers the commits from here on to each chosen region. `None` without a working slot.
    held_from: Option<Lsn>,
    is_streaming: bool,
}

/// The commits from `from` to `to`, ends included, which the journal covers.
#[derive(Clone, Copy)]
struct Span {
    from: Lsn,
    to: Lsn,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { from_lsn, since, to_lsn, purge_gap, scope } = args;
    if from_lsn.zip(to_lsn).is_some_and(|(from, to)| to < from) {
        return Err(Failure::usage("--to-lsn lies before --from-lsn").fix("swap them"));
    }
    let since = since.map(|age| Timestamp::now().minus(age));
    let scope = Scope::new(scope)?;
    let primary = match ask_primary(&scope).await {
        Ok(primary) => Some(primary),
        Err(failure) if to_lsn.is_some() => {
            tracing::warn!("going by the journal alone: {}", failure.cause);
            None
        }
        Err(failure) if failure.fix.is_some() => return Err(failure),
        Err(failure) => return Err(failure.fix("give --to-lsn, to replay from the journal alone")),
    };
    if let Some((asked, Primary { facts, .. })) = from_lsn.max(to_lsn).zip(primary.as_ref())
        && asked > facts.inserted
    {
        return Err(Failure::refused(format!("{asked} lies in the future: the database is at {}", facts.inserted))
            .fix("check the position, and that postgres.url is the database that it came from"));
    }
    let (journal, span) = match find_span(&scope.config, primary.as_ref(), from_lsn, since, to_lsn).await {
        Ok(found) => found,
        Err(gap) if purge_gap => {
            let purge =
                async |region: &_| Ok(Counts { purged: scope.purge(region, |_| true).await?, ..Counts::default() });
            return scope
                .in_each_region(&format!("Purging, since {}.", gap.cause), json!({ "gap": gap.cause }), purge)
                .await;
        }
        Err(gap) => return Err(gap),
    };
    let verb = if scope.dry_run { "Dry run over" } else { "Replayed" };
    let rest = match to_lsn {
        Some(_) => "",
        None => ", where the journal ends. The slot holds later commits for `pgsqueal run`",
    };
    let heading = format!("{verb} {} to {}{rest}.", span.from, span.to);
    let work = async |region: &_| replay(&scope, &journal, span, region).await;
    scope.in_each_region(&heading, json!({ "from_lsn": span.from, "to_lsn": span.to }), work).await
}

async fn ask_primary(scope: &Scope) -> Result<Primary> {
    let config = &scope.config;
    let sql = config.postgres.address.primary().await?;
    let checkpoint = Checkpoint::require(&sql, &config.postgres.slot).await?;
    let slot = Slot::read(&sql, &config.postgres.slot).await?.filter(|slot| !slot.invalidated);
    let facts = Facts::read(&sql).await?;
    server::flush_up_to(&sql, facts.inserted).await?;
    // A lane passes over what it has swept, although the slot may still hold it for another.
    let swept = scope.regions().filter_map(|region| checkpoint.swept.get(&region.name).copied());
    let held_from = slot.as_ref().and_then(|slot| slot.confirmed).map(|confirmed| swept.fold(confirmed, Lsn::max));
    Ok(Primary { facts, held_from, is_streaming: slot.is_some_and(|slot| slot.active_pid.is_some()) })
}

async fn find_span(
    config: &Config,
    primary: Option<&Primary>,
    from: Option<Lsn>,
    since: Option<Timestamp>,
    to: Option<Lsn>,
) -> Result<(Reader, Span)> {
    let folder = &config.journal.path;
    let uncovered = |cause: String| {
        Failure::refused(cause).fix("replay on the host that has the range, or add --purge-gap to purge instead")
    };
    let journal = Reader::open_for(folder, &config.postgres.slot, primary.map(|primary| primary.facts.system_id))
        .map_err(|failure| if failure.fix.is_some() { failure } else { uncovered(failure.cause) })?;
    let journal = journal.ok_or_else(|| uncovered(format!("there is no journal in {}", folder.display())))?;
    let present = primary.filter(|primary| primary.is_streaming).map(|primary| primary.facts.inserted);
    let (wanted, began) = (present.map(|present| to.unwrap_or(present)), Instant::now());
    while journal.ranges()?.last().map(|range| range.end) < wanted && began.elapsed() < CATCH_UP {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    let ranges = journal.ranges()?;
    let starts_in =
        |range: &&Range| from.map_or(since >= Some(range.since), |from| (range.start..=range.end).contains(&from));
    // With no end given, the slot must hold all that comes after the journal.
    let held_from = primary.and_then(|primary| primary.held_from).unwrap_or(Lsn::MAX);
    let ends_in =
        |range: &&Range| to.map_or(Some(*range) == ranges.last() && held_from <= range.end, |to| to <= range.end);
    let Some(range) = ranges.iter().rfind(starts_in).filter(ends_in) else {
        let start = from.map_or_else(|| clock(since.unwrap_or_default()), |from| from.to_string());
        let end = to.map_or_else(|| "now".to_owned(), |to| to.to_string());
        let covered: Vec<_> =
            ranges.iter().map(|range| format!("{} ({}) to {}", range.start, clock(range.since), range.end)).collect();
        let covered = if covered.is_empty() { "nothing".to_owned() } else { covered.join(", and ") };
        return Err(uncovered(format!("the journal does not cover {start} to {end}; it covers {covered}")));
    };
    let from = match since {
        None => from.unwrap_or_default(),
        Some(time) => {
            let noticed = journal.catalog_purges()?.into_iter().find(|purge| purge.noticed.time >= time);
            let first = journal.first_commit_since(time)?.into_iter().chain(noticed.map(|purge| purge.noticed.lsn));
            first.fold(range.end, Lsn::min).max(range.start)
        }
    };
    let to = to.unwrap_or(range.end);
    Ok((journal, Span { from, to }))
}

fn clock(time: Timestamp) -> String {
    humantime::format_rfc3339_seconds(SystemTime::from(time)).to_string()
}

async fn replay(scope: &Scope, journal: &Reader, span: Span, region: &Region) -> Result<Counts> {
    let link = if scope.dry_run { None } else { Some(Link::connect(&region.address).await?) };
    let (positions, bar) = (span.from..=span.to, scope.bar(region, "replaying", span.to.since(span.from)));
    let mut rules = HashSet::new();
    let keys = journal.entries(span.from, span.to)?.map(|entry| {
        let Entry { batch, .. } = entry?;
        let mut keys = Keys::default();
        for key in batch.keys().filter(|key| positions.contains(&key.commit.lsn)) {
            if key.source.applies_to(&region.name) && scope.has_table(&key.source.table) {
                region.prefixes.iter().for_each(|prefix| keys.push(prefix.as_bytes(), key.bytes));
            }
        }
        let purges = batch.purges().iter().filter(|purge| positions.contains(&purge.commit.lsn));
        rules.extend(purges.map(|purge| (purge.table.clone(), purge.rule.clone())));
        bar.set_position(batch.horizon().since(span.from));
        Ok(keys)
    });
    let delete = async |keys: Result<Keys>| {
        let keys = keys?;
        let sent = keys.len() as u64;
        let removed = match &link {
            Some(link) if sent > 0 => link.delete(keys).await?,
            _ => 0,
        };
        Ok::<_, Failure>((sent, removed))
    };
    let deletes = stream::iter(keys).map(delete).buffer_unordered(ENTRIES_IN_FLIGHT);
    let (sent, removed) =
        deletes.try_fold((0, 0), async |sums, (sent, removed)| Ok((sums.0 + sent, sums.1 + removed))).await?;
    drop(bar);

    let mut tables = journal.catalog_purges()?;
    tables.retain(|purge| positions.contains(&purge.noticed.lsn));
    let purged = scope.purge(region, |target| {
        rules.contains(&(target.table.clone(), target.rule.clone()))
            || tables.iter().any(|purge| purge.table == target.table)
    });
    Ok(Counts { sent, removed, purged: purged.await? })
}
