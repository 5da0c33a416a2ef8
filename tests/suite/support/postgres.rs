//! A PostgreSQL server of the test's own. The superuser and the database are `postgres`, with no password.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, thread};

use nix::unistd::{Uid, User};
use postgres::{Client, NoTls, SimpleQueryMessage};

use super::process::{Folder, Port, Process, Signal};
use super::waiting::until;

const SETTINGS: &[&str] = &[
    "listen_addresses = '127.0.0.1'",
    "wal_level = logical",
    "fsync = off",
    "full_page_writes = off",
    "wal_init_zero = off",
    "autovacuum = off",
    "shared_buffers = 16MB",
    "max_connections = 50",
    "timezone = UTC",
    "wal_retrieve_retry_interval = 100ms",
];

/// PostgreSQL refuses to run as root.
static STAND_IN: LazyLock<Option<User>> =
    LazyLock::new(|| Uid::effective().is_root().then(|| User::from_name("nobody").unwrap().unwrap()));

#[derive(Clone, Copy)]
pub enum Stop {
    Smart,
    Fast,
    /// As in a crash: the next start goes through recovery.
    Immediate,
}

pub struct Postgres {
    process: Mutex<Option<Process>>,
    /// Saves a new backend for each statement.
    idle: Mutex<Option<Client>>,
    bin: PathBuf,
    /// Holds `data` and the Unix socket.
    pub folder: Folder,
    pub port: Port,
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `settings` are lines of postgresql.conf.
    pub fn start_with(settings: &[&str]) -> Self {
        Self::from_template(default_bin(), "UTF8", settings)
    }

    pub fn start_encoded(encoding: &str) -> Self {
        Self::from_template(default_bin(), encoding, &[])
    }

    /// For what needs 17 or later, whichever version the other tests run on.
    pub fn start_18(settings: &[&str]) -> Self {
        let bin = env::var_os("PG18_BIN").expect("PG18_BIN must name PostgreSQL 18's bin folder; scripts/test sets it");
        Self::from_template(bin.into(), "UTF8", settings)
    }

    /// A streaming replica, whose `application_name` is `standby`.
    pub fn standby(&self, settings: &[&str]) -> Self {
        let standby = Self::empty(self.bin.clone());
        let mut backup = unprivileged(self.bin.join("pg_basebackup"));
        backup.args(["--checkpoint=fast", "--no-sync", "--no-manifest", "--dbname", &self.url(), "--pgdata"]);
        Process::run(backup.arg(standby.data())).ok();
        standby.write("data/standby.signal", "");
        standby.configure(&[&format!("primary_conninfo = '{}?application_name=standby'", self.url())]);
        standby.configure(settings);
        standby.start_again();
        standby
    }

    pub fn url(&self) -> String {
        self.url_at(&self.port)
    }

    /// The address by way of a proxy.
    pub fn url_at(&self, port: &Port) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/postgres")
    }

    /// `user` may be followed by a colon and a password.
    pub fn url_as(&self, user: &str) -> String {
        format!("postgres://{user}@127.0.0.1:{}/postgres", self.port)
    }

    pub fn connect(&self) -> Client {
        self.connect_to("postgres").unwrap()
    }

    pub fn connect_to(&self, database: &str) -> Result<Client, postgres::Error> {
        Client::configure()
            .host_path(self.folder.path())
            .port(self.port.number)
            .user("postgres")
            .dbname(database)
            .connect(NoTls)
    }

    /// Runs statements as one transaction, in a session with default settings.
    #[track_caller]
    pub fn sql(&self, sql: &str) {
        self.column(sql);
    }

    /// The first value as text: `t` for true, and empty for NULL or no row.
    #[track_caller]
    pub fn one(&self, sql: &str) -> String {
        self.column(sql).into_iter().next().unwrap_or_default()
    }

    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        match self.try_sql(sql) {
            Ok(column) => column,
            Err(error) => panic!("{sql}: {error:?}"),
        }
    }

    /// The first column, or the error.
    pub fn try_sql(&self, sql: &str) -> Result<Vec<String>, postgres::Error> {
        let idle = self.idle.lock().unwrap().take();
        let reset = idle.and_then(|mut client| client.batch_execute("DISCARD ALL").is_ok().then_some(client));
        let mut client = reset.map_or_else(|| self.connect_to("postgres"), Ok)?;
        let messages = client.simple_query(sql)?;
        *self.idle.lock().unwrap() = Some(client);
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok().flatten().unwrap_or_default().to_owned()),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(first).collect())
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        self.one("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
    }

    /// `ALTER SYSTEM` and a reload.
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.reload();
    }

    /// Replaces the rules for TCP. The test's own connections use the Unix socket.
    pub fn hba(&self, lines: &str) {
        self.write("data/pg_hba.conf", &format!("local all postgres trust\n{lines}\n"));
        self.reload();
    }

    pub fn reload(&self) {
        let before = self.one("SELECT pg_conf_load_time()");
        self.sql("SELECT pg_reload_conf()");
        until("PostgreSQL has reloaded", || self.one("SELECT pg_conf_load_time()") != before);
    }

    /// Writes a file that only the server can read, and returns its path.
    pub fn write(&self, name: &str, contents: &str) -> String {
        let path = self.folder.write(name, contents);
        hand_over(path.as_ref());
        path
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("postgres.err")).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn stop(&self, mode: Stop) {
        self.idle.lock().unwrap().take();
        let process = self.process.lock().unwrap().take().expect("PostgreSQL is running");
        process.signal(match mode {
            Stop::Smart => Signal::SIGTERM,
            Stop::Fast => Signal::SIGINT,
            Stop::Immediate => Signal::SIGQUIT,
        });
        process.wait();
    }

    pub fn start_again(&self) {
        let mut server = unprivileged(self.bin.join("postgres"));
        server.arg("-D").arg(self.data()).arg("-k").arg(self.folder.path()).args(["-p", &self.port.to_string()]);
        let process = Process::spawn("postgres", &self.folder, &mut server);
        // The last line of this file is the server's state. Reading it costs no backend.
        process.until("PostgreSQL accepts connections", || {
            fs::read_to_string(self.data().join("postmaster.pid")).is_ok_and(|file| file.trim_end().ends_with("ready"))
        });
        *self.process.lock().unwrap() = Some(process);
    }

    pub fn restart(&self) {
        self.stop(Stop::Fast);
        self.start_again();
    }

    /// Stops without a checkpoint, and recovers.
    pub fn crash(&self) {
        self.stop(Stop::Immediate);
        self.start_again();
    }

    pub fn promote(&self) {
        self.sql("SELECT pg_promote(wait => false)");
        until("the standby is promoted", || self.one("SELECT pg_is_in_recovery()") == "f");
    }

    /// A copy of the data folder, slots included, like a disk snapshot. The server must be stopped.
    pub fn copy_data(&self) -> Folder {
        let copy = Folder::new();
        copy_tree(&self.data(), &copy.path().join("data"));
        copy
    }

    /// The server must be stopped.
    pub fn restore_data(&self, copy: &Folder) {
        fs::remove_dir_all(self.data()).unwrap();
        copy_tree(&copy.path().join("data"), &self.data());
    }

    /// The path of one of this version's programs, such as psql.
    pub fn program(&self, name: &str) -> PathBuf {
        self.bin.join(name)
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn configure(&self, settings: &[&str]) {
        let mut file = File::options().append(true).open(self.data().join("postgresql.conf")).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    fn empty(bin: PathBuf) -> Self {
        let folder = Folder::new();
        hand_over(folder.path());
        Self { process: Mutex::new(None), idle: Mutex::new(None), bin, folder, port: Port::reserve() }
    }

    fn from_template(bin: PathBuf, encoding: &str, settings: &[&str]) -> Self {
        let server = Self::empty(bin);
        copy_tree(&template(&server.bin, encoding), &server.data());
        // Copies share the template's system identifier, as restored backups do.
        server.configure(&[SETTINGS, settings].concat());
        server.start_again();
        server
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike SIGKILL, this gives the shared memory back.
        if let Some(process) = self.process.get_mut().ok().and_then(Option::take) {
            process.signal(Signal::SIGQUIT);
            (0..1000)
                .take_while(|_| process.is_running())
                .for_each(|_| thread::sleep(std::time::Duration::from_millis(5)));
        }
    }
}

/// A command that does not run as root, and has none of the caller's `PG*` variables.
pub fn unprivileged(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    let kept = ["PATH", "LD_LIBRARY_PATH"].map(|name| Some((name, env::var_os(name)?)));
    command.env_clear().envs(kept.into_iter().flatten()).env("LC_ALL", "C");
    if let Some(user) = &*STAND_IN {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

fn hand_over(path: &Path) {
    if let Some(user) = &*STAND_IN {
        chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).unwrap();
    }
}

/// `PG_BIN`, or else the system's newest.
fn default_bin() -> PathBuf {
    let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = installed.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
    let bin = env::var_os("PG_BIN").map(PathBuf::from).or(newest);
    bin.expect("PG_BIN must name PostgreSQL's bin folder; scripts/test sets it")
}

/// `initdb` costs ten times as much as a copy, so its result is kept between runs.
fn template(bin: &Path, encoding: &str) -> PathBuf {
    let mut build = DefaultHasher::new();
    let program = fs::metadata(bin.join("initdb")).unwrap_or_else(|error| panic!("no initdb in {bin:?}: {error}"));
    (bin, program.modified().unwrap()).hash(&mut build);
    let template = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("postgres-{:x}-{encoding}", build.finish()));
    let lock = File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !template.exists() {
        let fresh = Postgres::empty(bin.to_owned());
        let mut initdb = unprivileged(bin.join("initdb"));
        initdb.args(["--no-sync", "--auth=trust", "--username=postgres", "--locale=C", "--encoding", encoding]);
        Process::run(initdb.arg(fresh.data())).ok();
        let partial = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        copy_tree(&fresh.data(), &partial.path().join("data"));
        fs::rename(partial.path().join("data"), &template).unwrap();
    }
    template
}

fn copy_tree(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir(to).unwrap();
        fs::set_permissions(to, Permissions::from_mode(0o700)).unwrap();
        for entry in fs::read_dir(from).unwrap().flatten() {
            copy_tree(&entry.path(), &to.join(entry.file_name()));
        }
    } else {
        fs::copy(from, to).unwrap();
    }
    hand_over(to);
}
