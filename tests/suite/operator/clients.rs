//! HTTP clients that are slow, greedy or broken.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::{assert_answers, until_answers};
use crate::support::*;

/// More than the daemon keeps, and fewer than a process may usually open.
const CROWD: usize = 600;

fn is_closed(mut client: &TcpStream) -> bool {
    client.set_nonblocking(true).unwrap();
    loop {
        match client.read(&mut [0; 4096]) {
            Ok(0) => return true,
            Ok(_) => {}
            Err(error) => return error.kind() != ErrorKind::WouldBlock,
        }
    }
}

#[test]
fn bad_clients_hold_little_and_stop_neither_deletes_nor_probes() {
    let (pg, [a], app) = fixture();
    let daemon = app.start();
    let send = |request: &[u8]| {
        let mut client = TcpStream::connect(("127.0.0.1", app.port.number)).unwrap();
        client.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
        // The daemon may hang up, or stop reading, before the end.
        _ = client.write_all(request);
        client
    };
    a.seed(&["item:0"]);
    let still_works = |id: u32| {
        let key = format!("item:{id}");
        a.seed(&[&key]);
        pg.sql(&format!("INSERT INTO item VALUES ({id})"));
        a.until_gone(&[&key]);
        assert_answers(&daemon, "/healthz", 200, "ok");
    };

    let huge = [b"GET / HTTP/1.1\r\nX: ".as_slice(), &[b'x'; 1 << 20]].concat();
    for request in [&huge[..], b"\x16\x03\x01\xff\0\0\r\n\r\n", b"POST /status HTTP/1.0\r\n\r\n"] {
        let client = send(request);
        until("the daemon hangs up", || is_closed(&client));
    }
    let never_reads = send(&b"GET / HTTP/1.1\r\n\r\n".repeat(100_000));
    still_works(1);

    let waiters: Vec<_> = (0..260).map(|_| send(b"GET /wait?lsn=FFFF/0&timeout=60s HTTP/1.0\r\n\r\n")).collect();
    until_answers(&daemon, "/wait?lsn=0/1", 429, "256 requests");
    until("the waiters beyond the limit are refused", || waiters.iter().filter(|it| !is_closed(it)).count() <= 256);
    let waiting = waiters.iter().filter(|client| !is_closed(client)).count();
    still_works(2);

    let mut dawdlers = Vec::new();
    for _ in 0..CROWD / 50 {
        dawdlers.extend((0..50).map(|_| send(b"GET /status HTTP/1.1\r\nHost: ")));
        // An answer shows that the daemon has taken them from its backlog.
        assert_answers(&daemon, "/healthz", 200, "ok");
        dawdlers.retain(|client| !is_closed(client));
    }
    assert!(dawdlers.len() + waiting <= 512, "{} dawdlers are still connected", dawdlers.len());
    assert_eq!(waiters.iter().filter(|client| !is_closed(client)).count(), waiting);
    until("the client that never reads is dropped", || is_closed(&never_reads));
    still_works(3);

    drop((waiters, dawdlers));
    until_answers(&daemon, "/wait?lsn=0/1", 200, "");
    assert_eq!(a.keys(), ["item:0"]);
}
