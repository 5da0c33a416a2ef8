//! Logs on standard error, as text or JSON.

use std::io::{IsTerminal, Write, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::failure::Failure;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Options {
    /// How logs are written
    #[arg(long, global = true, env = "PGSQUEAL_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: Format,
    /// error, warn, info or debug
    #[arg(long, global = true, env = "PGSQUEAL_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

impl Options {
    pub fn install(&self) {
        // Only our own events: the client libraries' can hold query parameters.
        let logs = tracing_subscriber::registry().with(Targets::new().with_target("pgsqueal", self.log_level));
        let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        match self.log_format {
            Format::Text => logs.with(lines.with_ansi(stderr().is_terminal())).init(),
            Format::Json => logs.with(lines.json().flatten_event(true)).init(),
        }
        // A panic in any task or thread ends the process, so the daemon never stays up half dead.
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!("internal error: {panic}");
            std::process::exit(1);
        }));
    }

    /// Prints the failure that ends a command.
    pub fn report(&self, failure: &Failure) {
        match self.log_format {
            Format::Text => drop(writeln!(stderr(), "error: {failure}")),
            Format::Json => tracing::error!(fix = failure.fix, "{}", failure.cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    use super::*;

    /// Nothing outside can make the daemon panic, so this test runs itself again to be the process.
    #[test]
    fn a_panic_in_a_task_ends_the_process() {
        const CHILD: &str = "PGSQUEAL_TEST_CHILD";
        if env::var_os(CHILD).is_some() {
            Options { log_format: Format::Text, log_level: LevelFilter::INFO }.install();
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            return drop(runtime.block_on(runtime.spawn(async { panic!("on purpose") })));
        }
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["a_panic_in_a_task", "--nocapture"]).env(CHILD, "1").output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("internal error"));
    }
}
