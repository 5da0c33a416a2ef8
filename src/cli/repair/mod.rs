//! Commands that delete keys by hand. They need no running daemon, and do not disturb one.

mod purge;
mod replay;
mod scope;

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Replay(replay::Args),
    Purge(purge::Args),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Replay(args) => replay::run(args).await,
            Self::Purge(args) => purge::run(args).await,
        }
    }
}
