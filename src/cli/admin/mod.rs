//! Commands that prepare and remove an installation.

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {}
    }
}
