//! `pgsqueal run`

use super::ConfigPath;
use crate::config::Config;
use crate::failure::Result;

/// Run the daemon
///
/// It deletes the keys of each commit in every region until SIGTERM or SIGINT. SIGHUP reloads the configuration. A
/// second instance stands by, and takes over when the first is gone.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pgsqueal run
  pgsqueal run --config /etc/pgsqueal/config.toml --log-format json")]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

pub async fn run(args: Args) -> Result<()> {
    crate::daemon::run(Config::load(&args.config.path)?).await
}
