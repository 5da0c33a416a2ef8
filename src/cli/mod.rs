//! The command line.

mod admin;
mod inspect;
mod logging;
mod repair;
mod run;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::failure::{Failure, Kind, Result};

/// Deletes cache keys in Redis as PostgreSQL commits the rows behind them
#[derive(Parser)]
#[command(
    version,
    after_help = "To start:
  pgsqueal init --postgres postgres://db/app --redis redis://cache
  pgsqueal check
  pgsqueal setup
  pgsqueal run"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Admin(admin::Command),
    Run(run::Args),
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Repair(repair::Command),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  pgsqueal completions bash > /etc/bash_completion.d/pgsqueal")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// The option that every command shares.
#[derive(clap::Args)]
struct ConfigPath {
    /// The configuration file
    #[arg(long = "config", short = 'c', env = "PGSQUEAL_CONFIG", default_value = "config.toml", value_name = "PATH")]
    path: PathBuf,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.logging.install();
    match execute(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            cli.logging.report(&failure);
            ExitCode::from(if failure.kind == Kind::Usage { 2 } else { 1 })
        }
    }
}

fn execute(command: Command) -> Result<()> {
    // One thread carries the whole delete path, so a commit needs no wake-up across threads.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::refused(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Admin(command) => command.run().await,
            Command::Inspect(command) => command.run().await,
            Command::Run(args) => run::run(args).await,
            Command::Repair(command) => command.run().await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "pgsqueal", &mut script);
                print(String::from_utf8_lossy(&script).trim_end())
            }
        }
    });
    // A name lookup or a disk that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Writes a line of a command's result. A reader that has gone, such as `head`, ends the command quietly.
fn print(line: impl std::fmt::Display) -> Result<()> {
    use std::io::{ErrorKind, Write};
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(1),
        written => written.map_err(|error| Failure::refused(format!("cannot write the result: {error}"))),
    }
}
