//! `pgsqueal check`: tries what the daemon needs, lists every finding, and changes nothing.

mod cache;
mod postgres;
mod region;
mod report;

use futures_util::future::join_all;

use self::report::Report;
pub(super) use self::report::counted;
use crate::cli::{ConfigPath, print};
use crate::config::Config;
use crate::failure::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config.path)?;
    let (mut report, database) = postgres::check(&config).await;
    let regions = config.regions.iter().map(|region| region::check(&config, region, &database));
    join_all(regions).await.into_iter().for_each(|findings: Report| report.append(findings));
    if args.json { print(report.json()) } else { print(&report) }?;
    report.verdict()
}
