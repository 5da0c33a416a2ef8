//! `pgsqueal purge`

use super::scope::{Counts, Options, Scope};
use crate::failure::Result;

/// Remove the keys that the rules own
///
/// It scans each region at delivery.purge_rate and touches no key that a rule could not have made.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).args(["table", "all"]), after_help = "Examples:
  pgsqueal purge --table users --dry-run
  pgsqueal purge --all --region eu")]
pub struct Args {
    /// Every table's keys, and the outbox's
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    scope: Options,
}

pub async fn run(args: Args) -> Result<()> {
    let scope = Scope::new(args.scope)?;
    let heading = if scope.dry_run { "Dry run: nothing was purged." } else { "Purged the keys that the rules own." };
    let purge = async |region: &_| Ok(Counts { purged: scope.purge(region, |_| true).await?, ..Counts::default() });
    scope.in_each_region(heading, serde_json::json!({}), purge).await
}
