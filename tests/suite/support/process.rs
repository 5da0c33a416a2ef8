//! Child processes, folders and ports that end with the test.

use std::fs::{self, File, Permissions};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::{env, fmt, thread};

pub use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::TempDir;

use super::waiting::until;

/// Every child joins this shell's process group. Its input ends when the suite does, however that happens.
const REAPER: &str =
    r#"trap '' HUP INT; read -r _; kill -s CONT 0; kill -s INT 0; sleep 1; rm -rf "$0"; kill -s KILL 0"#;

static SUITE: LazyLock<(TempDir, Child)> = LazyLock::new(|| {
    let root = open_folder(&env::temp_dir(), "pgsqueal-");
    let mut reaper = Command::new("sh");
    reaper.args(["-c", REAPER]).arg(root.path()).process_group(0);
    (root, reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
});

/// Servers that run as another user must be able to pass through it.
fn open_folder(parent: &Path, prefix: &str) -> TempDir {
    let folder = TempDir::with_prefix_in(prefix, parent).unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o711)).unwrap();
    folder
}

/// A temporary folder, which goes with its last clone.
#[derive(Clone)]
pub struct Folder(Arc<TempDir>);

impl Folder {
    pub fn new() -> Self {
        Self(Arc::new(open_folder(SUITE.0.path(), "")))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Replaces a file in one step with one that only its owner can read, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let (file, path) = (tempfile::NamedTempFile::new_in(self.path()).unwrap(), self.path().join(name));
        fs::write(&file, contents).unwrap();
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        file.persist(&path).unwrap();
        path.display().to_string()
    }
}

/// A TCP port on loopback that is ours until this is dropped, also while nothing listens on it.
pub struct Port {
    pub number: u16,
    /// Holding the UDP port of the same number keeps other tests and other runs away.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        loop {
            // Below the range from which the kernel numbers outgoing connections.
            let number = fastrand::u16(12_000..32_000);
            if let Ok(claim) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)) {
                let port = Self { number, _claim: claim };
                if !port.is_open() {
                    return port;
                }
            }
        }
    }

    pub fn is_open(&self) -> bool {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.number)).is_ok()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

pub struct Process {
    child: Mutex<Child>,
    name: String,
    folder: Folder,
}

impl Process {
    /// Its output is appended to `NAME.out` and `NAME.err` in the folder, which is also its working folder.
    pub fn spawn(name: &str, folder: &Folder, command: &mut Command) -> Self {
        let log = |stream| File::options().create(true).append(true).open(log_path(folder, name, stream)).unwrap();
        command.current_dir(folder.path()).process_group(SUITE.1.id() as i32);
        let child = command.stdin(Stdio::null()).stdout(log("out")).stderr(log("err")).spawn();
        let program = command.get_program();
        let child = child.unwrap_or_else(|error| panic!("cannot run {program:?} ({error}); scripts/test gets it"));
        Self { child: Mutex::new(child), name: name.to_owned(), folder: folder.clone() }
    }

    /// Runs a command to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Output {
        Self::spawn("command", &Folder::new(), command).wait()
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// Does nothing once the process has ended, since its number may be another's by then.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().unwrap();
        if child.try_wait().unwrap().is_none() {
            nix::sys::signal::kill(Pid::from_raw(child.id() as i32), signal).unwrap();
        }
    }

    /// `kill -9`, and waits for it.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.child.lock().unwrap().wait().unwrap();
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().unwrap().try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&self) -> Output {
        until(&format!("{} exits", self.name), || !self.is_running());
        let status = self.child.lock().unwrap().wait().unwrap();
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Output { status, stdout: self.stdout(), stderr: self.log() }
    }

    /// Like `until`, but fails at once if the process ends.
    #[track_caller]
    pub fn until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        until(what, || {
            let running = self.is_running();
            let met = condition();
            assert!(met || running, "{} ended before {what}", self.name);
            met
        });
    }

    #[track_caller]
    pub fn until_logged(&self, text: &str) {
        self.until(&format!("it logs {text:?}"), || self.log().contains(text));
    }

    pub fn stdout(&self) -> String {
        self.read("out")
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.read("err")
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(log_path(&self.folder, &self.name, stream)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let text = self.stdout() + &self.log();
            let lines: Vec<_> = text.lines().collect();
            eprintln!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

fn log_path(folder: &Folder, name: &str, stream: &str) -> PathBuf {
    folder.path().join(format!("{name}.{stream}"))
}

#[derive(Debug)]
pub struct Output {
    /// 128 and the signal's number if it was killed.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Checks that it succeeded, and returns what it printed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{}", self.text());
        self.stdout
    }

    /// Checks the exit status and that either stream holds `cause`, and returns both streams.
    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> String {
        let text = self.text();
        assert!(
            self.status == status && text.contains(cause),
            "wanted {status} and {cause:?}, got {}:\n{text}",
            self.status
        );
        text
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}
