//! Commands that look at an installation.

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {}
    }
}
