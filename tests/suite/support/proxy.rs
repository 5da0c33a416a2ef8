//! A TCP relay on loopback that plays a bad network.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::process::Port;

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Open,
    Cut,
    Silent,
    Closed,
}

#[derive(Default)]
struct State {
    mode: Mode,
    target: u16,
    delay: Duration,
    accepted: usize,
    /// Connections with a lower number stay silent for good.
    abandoned: usize,
    tripwire: Option<Vec<u8>>,
    holding: bool,
    sockets: Vec<Weak<TcpStream>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Proxy {
    shared: Arc<Shared>,
    pub port: Port,
}

impl Proxy {
    pub fn to(target: &Port) -> Self {
        let proxy = Self { shared: Arc::default(), port: Port::reserve() };
        proxy.retarget(target);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, proxy.port.number)).unwrap();
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| shared.state().mode != Mode::Closed) {
                shared.relay(client);
            }
        });
        proxy
    }

    pub fn redis_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Closes every connection, and each new one at once.
    pub fn cut(&self) {
        self.change(|state| state.sever(Mode::Cut));
    }

    /// Accepts connections, but passes on no byte and no close.
    pub fn silence(&self) {
        self.change(|state| state.mode = Mode::Silent);
    }

    /// Silences the present connections for good, and lets new ones work: an address that moved.
    pub fn abandon(&self) {
        self.change(|state| (state.abandoned, state.mode) = (state.accepted, Mode::Open));
    }

    /// The next time that either side sends `text`, passes on only its first half, until `heal`.
    pub fn hold_within(&self, text: &str) {
        self.change(|state| state.tripwire = Some(text.into()));
    }

    pub fn is_holding(&self) -> bool {
        self.shared.state().holding
    }

    /// Delivers what was held back, and carries on.
    pub fn heal(&self) {
        self.change(|state| (state.mode, state.holding, state.tripwire) = (Mode::Open, false, None));
    }

    /// Adds this much in each direction, without limiting the throughput.
    pub fn delay(&self, one_way: Duration) {
        self.change(|state| state.delay = one_way);
    }

    /// Where new connections go.
    pub fn retarget(&self, target: &Port) {
        self.change(|state| state.target = target.number);
    }

    /// How many connections have come in.
    pub fn connections(&self) -> usize {
        self.shared.state().accepted
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.sever(Mode::Closed));
        // Wakes the listener, so that it ends.
        self.port.is_open();
    }
}

impl State {
    fn sever(&mut self, mode: Mode) {
        self.mode = mode;
        for socket in self.sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn relay(self: &Arc<Self>, client: TcpStream) {
        let mut state = self.state();
        let number = state.accepted;
        state.accepted += 1;
        if state.mode == Mode::Cut {
            return;
        }
        let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, state.target)) else { return };
        let (client, server) = (Arc::new(client), Arc::new(server));
        for (from, to) in [(client.clone(), server.clone()), (server, client)] {
            to.set_nodelay(true).ok();
            state.sockets.push(Arc::downgrade(&to));
            let (chunks, arrivals) = mpsc::sync_channel(256);
            thread::spawn(move || {
                let mut buffer = vec![0; 64 << 10];
                while let Ok(length @ 1..) = (&*from).read(&mut buffer)
                    && chunks.send((Instant::now(), buffer[..length].to_vec())).is_ok()
                {}
            });
            let shared = self.clone();
            thread::spawn(move || {
                arrivals.iter().try_for_each(|(at, chunk)| shared.forward(number, at, &chunk, &to)).ok();
                shared.wait_for_passage(number, false);
                to.shutdown(Shutdown::Both).ok();
            });
        }
    }

    fn forward(&self, number: usize, arrived: Instant, chunk: &[u8], mut to: &TcpStream) -> std::io::Result<()> {
        let delay = self.state().delay;
        thread::sleep(delay.saturating_sub(arrived.elapsed()));
        self.wait_for_passage(number, false);
        let mut state = self.state();
        let middle = state.tripwire.as_ref().and_then(|text| Some(memchr::memmem::find(chunk, text)? + text.len() / 2));
        let Some(middle) = middle else {
            drop(state);
            return to.write_all(chunk);
        };
        (state.tripwire, state.holding) = (None, true);
        drop(state);
        to.write_all(&chunk[..middle])?;
        self.wait_for_passage(number, true);
        to.write_all(&chunk[middle..])
    }

    fn wait_for_passage(&self, number: usize, held: bool) {
        let blocked = |state: &mut State| match state.mode {
            Mode::Open => number < state.abandoned || held && state.holding,
            Mode::Silent => true,
            Mode::Cut | Mode::Closed => false,
        };
        drop(self.changed.wait_while(self.state(), blocked));
    }
}
