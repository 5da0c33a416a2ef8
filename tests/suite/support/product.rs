//! The built binary, in a folder with its config.toml and journal.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use toml::{Table, Value};

use super::process::{Folder, Output, Port, Process, Signal};
use super::waiting::DEADLINE;

pub struct App {
    /// Its working folder and its home.
    pub folder: Folder,
    /// Where it serves HTTP.
    pub port: Port,
    variables: Mutex<Vec<(String, String)>>,
    runs: AtomicUsize,
}

impl App {
    /// The regions are named `a`, `b` and so on. `toml` is the rest of the configuration, as for `configure`.
    pub fn new(postgres: &str, regions: &[impl AsRef<str>], toml: &str) -> Self {
        let app = Self::blank();
        let mut text = format!("[postgres]\nurl = {}\n[http]\nlisten = '127.0.0.1:{}'\n", quote(postgres), app.port);
        for (url, name) in regions.iter().zip('a'..) {
            text += &format!("[[region]]\nname = '{name}'\nurl = {}\n", quote(url.as_ref()));
        }
        app.write("config.toml", text);
        app.configure(toml);
        app
    }

    /// With no configuration yet.
    pub fn blank() -> Self {
        Self { folder: Folder::new(), port: Port::reserve(), variables: Mutex::default(), runs: AtomicUsize::new(0) }
    }

    /// Another instance of the same configuration, with its own journal and port.
    pub fn twin(&self) -> Self {
        let twin = Self::blank();
        twin.write("config.toml", self.config());
        twin.configure(&format!("http.listen = '127.0.0.1:{}'", twin.port));
        twin.variables.lock().unwrap().clone_from(&self.variables.lock().unwrap());
        twin
    }

    /// Merges TOML into the configuration: `postgres.slot = 'x'`. A `[[table]]` or `[[region]]` replaces all others.
    pub fn configure(&self, toml: &str) {
        self.edit(|config| merge(config, toml.parse().unwrap()));
    }

    /// Merges TOML into a region, which is added if it is new. `cluster` or `sentinel` takes the place of `url`.
    pub fn configure_region(&self, name: &str, toml: &str) {
        self.edit(|config| {
            let regions = config.entry("region").or_insert(Value::Array(Vec::new())).as_array_mut().unwrap();
            let index = regions.iter().position(|region| region["name"].as_str() == Some(name)).unwrap_or_else(|| {
                regions.push(Table::from_iter([("name".to_owned(), name.into())]).into());
                regions.len() - 1
            });
            let (region, more) = (regions[index].as_table_mut().unwrap(), toml.parse::<Table>().unwrap());
            if more.contains_key("cluster") || more.contains_key("sentinel") {
                region.remove("url");
            }
            merge(region, more);
        });
    }

    pub fn set_postgres(&self, address: &str) {
        self.configure(&format!("postgres.url = {}", quote(address)));
    }

    pub fn edit(&self, change: impl FnOnce(&mut Table)) {
        let mut config = self.config().parse().unwrap();
        change(&mut config);
        self.write("config.toml", config.to_string());
    }

    pub fn config(&self) -> String {
        fs::read_to_string(self.path("config.toml")).unwrap()
    }

    /// Writes a private file in its folder, and returns the path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        self.folder.write(name, contents)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Sets a variable for every later command. The caller's own do not reach the binary.
    pub fn env(&self, name: &str, value: &str) {
        self.variables.lock().unwrap().push((name.to_owned(), value.to_owned()));
    }

    /// `program` in the binary's environment, for a wrapper or a comparison.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        let kept = ["PATH", "LD_LIBRARY_PATH", "LLVM_PROFILE_FILE"].map(|name| Some((name, env::var_os(name)?)));
        command.env_clear().envs(kept.into_iter().flatten()).env("HOME", self.folder.path());
        command.envs(self.variables.lock().unwrap().clone());
        command
    }

    /// Starts a command and does not wait for it.
    pub fn spawn(&self, arguments: &[&str]) -> Running {
        self.spawn_command(self.command(env!("CARGO_BIN_EXE_pgsqueal")).args(arguments))
    }

    /// For a wrapper around the binary, made with `command`.
    pub fn spawn_command(&self, command: &mut Command) -> Running {
        let name = format!("pgsqueal-{}", self.runs.fetch_add(1, Ordering::Relaxed));
        Running { process: Process::spawn(&name, &self.folder, command), port: self.port.number }
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Output {
        self.spawn(arguments).wait()
    }

    #[track_caller]
    pub fn setup(&self) {
        self.run(&["setup"]).ok();
    }

    /// Starts the daemon, and waits until it streams or stands by.
    #[track_caller]
    pub fn start(&self) -> Running {
        let daemon = self.spawn(&["run"]);
        daemon.until_ready();
        daemon
    }
}

/// A command that is running. It is killed when dropped.
pub struct Running {
    process: Process,
    port: u16,
}

impl Running {
    /// The status and the body; status 0 if nothing answers.
    pub fn get(&self, path: &str) -> (u16, String) {
        let request = ureq::get(format!("http://127.0.0.1:{}{path}", self.port)).config();
        match request.proxy(None).http_status_as_error(false).timeout_global(Some(DEADLINE)).build().call() {
            Ok(mut response) => (response.status().as_u16(), response.body_mut().read_to_string().unwrap_or_default()),
            Err(error) => (0, error.to_string()),
        }
    }

    /// The sum of the series whose line starts with `series`, such as `x_total{region="a"`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let (status, page) = self.get("/metrics");
        assert_eq!(status, 200, "{page}");
        let lines = page.lines().filter(|line| line.starts_with(series));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn until_ready(&self) {
        self.until("the daemon is ready", || self.get("/readyz").0 == 200);
    }

    #[track_caller]
    pub fn until_fresh(&self) {
        self.until_answers("/fresh", 200, "fresh");
    }

    /// Waits for this status, with `text` in the body.
    #[track_caller]
    pub fn until_answers(&self, path: &str, status: u16, text: &str) {
        self.until(&format!("{path} answers {status} with {text:?}"), || {
            let answer = self.get(path);
            answer.0 == status && answer.1.contains(text)
        });
    }

    /// SIGTERM, and checks that it exits with 0.
    #[track_caller]
    pub fn stop(&self) {
        self.signal(Signal::SIGTERM);
        self.wait().ok();
    }
}

impl Deref for Running {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// As a TOML string.
pub fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn merge(into: &mut Table, more: Table) {
    for (key, value) in more {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(more)) => merge(inner, more),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}
