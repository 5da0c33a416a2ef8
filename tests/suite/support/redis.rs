//! A Redis server of the test's own: `REDIS_SERVER`, or else `redis-server`.

use std::ops::RangeInclusive;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use redis::{Connection, FromRedisValue, RedisResult};

use super::process::{Folder, Port, Process, Signal};
use super::waiting::{DEADLINE, until};

pub struct Redis {
    process: Mutex<Option<Process>>,
    arguments: Vec<String>,
    pub folder: Folder,
    pub port: Port,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With more arguments for `redis-server`. The test's own connections use the `--requirepass` among them.
    pub fn start_with(arguments: &[&str]) -> Self {
        Self::launch("save ''\nrepl-diskless-sync-delay 0\n", arguments)
    }

    /// With these lines in its configuration file. Sentinel needs one, and `--sentinel`.
    pub fn launch(configuration: &str, arguments: &[&str]) -> Self {
        let (folder, port) = (Folder::new(), Port::reserve());
        folder.write("redis.conf", format!("bind 127.0.0.1\nport {port}\n{configuration}\n"));
        let arguments = arguments.iter().map(ToString::to_string).collect();
        let server = Self { process: Mutex::new(None), arguments, folder, port };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> Connection {
        self.try_connect().unwrap()
    }

    /// `redis.call::<()>(&["CONFIG", "SET", "maxmemory", "1"])`
    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, words: &[&str]) -> T {
        match self.try_call(words) {
            Ok(reply) => reply,
            Err(error) => panic!("{words:?}: {error}"),
        }
    }

    pub fn try_call<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.try_connect()?)
    }

    #[track_caller]
    pub fn set(&self, key: &str, value: &str) {
        self.call(&["SET", key, value])
    }

    /// Caches something under each of these keys.
    #[track_caller]
    pub fn seed(&self, keys: &[&str]) {
        keys.iter().for_each(|key| self.set(key, "cached"));
    }

    /// Caches something under the prefix followed by each number.
    #[track_caller]
    pub fn fill(&self, prefix: &str, numbers: RangeInclusive<u64>) {
        let script = "for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do redis.call('SET', ARGV[1] .. n, 'cached') end";
        self.call(&["EVAL", script, "0", prefix, &numbers.start().to_string(), &numbers.end().to_string()])
    }

    #[track_caller]
    pub fn exists(&self, key: &str) -> bool {
        self.call(&["EXISTS", key])
    }

    #[track_caller]
    pub fn count(&self, pattern: &str) -> u64 {
        self.call(&["EVAL", "return #redis.call('KEYS', ARGV[1])", "0", pattern])
    }

    /// Every key but the markers, sorted.
    #[track_caller]
    pub fn keys(&self) -> Vec<String> {
        let keys = self.call::<Vec<Vec<u8>>>(&["KEYS", "*"]);
        let mut keys: Vec<_> = keys.iter().map(|key| String::from_utf8_lossy(key).into_owned()).collect();
        keys.retain(|key| !key.starts_with(pgsqueal::marker::PREFIX));
        keys.sort();
        keys
    }

    #[track_caller]
    pub fn until_gone(&self, keys: &[&str]) {
        until(&format!("{keys:?} are deleted"), || keys.iter().all(|key| !self.exists(key)));
    }

    /// Stops the process and leaves its sockets open.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn kill(&self) {
        self.process.lock().unwrap().take();
    }

    /// Takes the snapshot that `restart` goes back to.
    pub fn save(&self) {
        self.call(&["SAVE"])
    }

    /// Kills it if it runs, and starts it from its last snapshot, if any.
    pub fn restart(&self) {
        self.kill();
        let mut server = Command::new(env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
        server.arg(self.folder.path().join("redis.conf")).args(&self.arguments);
        let process = Process::spawn("redis", &self.folder, &mut server);
        process.until("Redis answers", || match self.try_call::<()>(&["PING"]) {
            Ok(()) => true,
            Err(error) => error.code().is_some_and(|code| code != "LOADING"),
        });
        *self.process.lock().unwrap() = Some(process);
    }

    pub fn restart_empty(&self) {
        self.kill();
        fs::remove_file(self.folder.path().join("dump.rdb")).ok();
        self.restart();
    }

    fn signal(&self, signal: Signal) {
        self.process.lock().unwrap().as_ref().expect("Redis is running").signal(signal);
    }

    fn try_connect(&self) -> RedisResult<Connection> {
        let mut connection = redis::Client::open(self.url())?.get_connection_with_timeout(DEADLINE)?;
        connection.set_read_timeout(Some(DEADLINE))?;
        if let Some(password) = self.arguments.iter().skip_while(|word| *word != "--requirepass").nth(1) {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        Ok(connection)
    }
}
