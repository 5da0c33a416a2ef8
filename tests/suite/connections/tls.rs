use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rcgen::{CertificateRevocationListParams, KeyIdMethod, RevokedCertParams, date_time_ymd};

use super::{Comparison, commit, disconnect, stalls, until_deleted};
use crate::support::certificates::{Authority, Identity, subject};
use crate::support::process::Process;
use crate::support::{App, ITEM_RULE, ITEM_TABLE, Postgres, Redis, fixture, until};

const UNTRUSTED: &str = "certificate is not trusted";

fn serve(pg: &Postgres, identity: &Identity) {
    pg.write("data/server.crt", &read(&identity.cert));
    pg.write("data/server.key", &read(&identity.key));
    pg.set("ssl", "on");
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

/// `host` is only the name that is verified.
fn address(pg: &Postgres, host: &str, rest: &str) -> String {
    format!("host={host} hostaddr=127.0.0.1 port={} dbname=postgres user=postgres {rest}", pg.port)
}

#[test]
fn each_sslmode_means_what_it_does_in_psql() {
    let (pg, [_redis], app) = fixture();
    let psql = Comparison { pg: &pg, app: &app };
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let (right, wrong, bundle) = (&ours.ca, &other.ca, app.write("bundle", read(&other.ca) + &read(&ours.ca)));
    let at = |rest: &str| address(&pg, "db.test", rest);

    for mode in ["disable", "allow", "prefer"] {
        psql.connects(&at(&format!("sslmode={mode}")));
    }
    for mode in ["require", "verify-ca", "verify-full"] {
        psql.refuses(&at(&format!("sslmode={mode} sslrootcert={right}")), "does not offer TLS");
    }

    serve(&pg, &ours.issue("ignored.test", &["db.test", "*.pool.test"]));
    pg.set("log_connections", "on");
    for (mode, encrypted) in [("disable", false), ("allow", false), ("prefer", true), ("require", true)] {
        psql.connects(&at(&format!("sslmode={mode} application_name=with_{mode}")));
        let log = pg.log();
        let sessions: Vec<_> = log.lines().filter(|line| line.contains(&format!("=with_{mode}"))).collect();
        assert!(sessions.iter().any(|line| line.contains("replication connection")), "{log}");
        assert!(sessions.iter().all(|line| line.contains("SSL enabled") == encrypted), "{sessions:#?}");
    }
    for mode in ["require", "verify-ca", "verify-full"] {
        psql.connects(&at(&format!("sslmode={mode} sslrootcert={right}")));
        psql.refuses(&at(&format!("sslmode={mode} sslrootcert={wrong}")), UNTRUSTED);
    }
    psql.refuses(&at("sslmode=verify-ca"), "no CA");
    let verified = format!("sslmode=verify-full sslrootcert={bundle}");
    psql.connects(&address(&pg, "one.pool.test", &format!("{verified} ssl_max_protocol_version=TLSv1.2")));
    for host in ["ignored.test", "two.one.pool.test", "127.0.0.1"] {
        psql.refuses(&address(&pg, host, &verified), &format!("not for \"{host}\""));
    }
    psql.connects(&address(&pg, "elsewhere.test", &format!("sslmode=verify-ca sslrootcert={bundle}")));

    // `prefer` gives up on TLS with a server that it does not trust, but not in silence.
    psql.connects(&at(&format!("sslmode=prefer sslrootcert={wrong}")));
    assert!(app.run(&["check"]).stderr.contains("not encrypted"));

    pg.hba("hostssl all all 127.0.0.1/32 trust");
    psql.connects(&at("sslmode=allow"));
    psql.refuses(&at("sslmode=disable"), "no pg_hba.conf entry");
    psql.refuses(&at(&format!("sslmode=prefer sslrootcert={wrong}")), UNTRUSTED);
    pg.hba("hostnossl all all 127.0.0.1/32 trust");
    psql.connects(&at("sslmode=prefer"));
    psql.refuses(&at("sslmode=require"), "no pg_hba.conf entry");

    // The default CA file, and the system's.
    pg.hba("hostssl all all 127.0.0.1/32 trust");
    app.write(".postgresql/root.crt", read(wrong));
    app.set_postgres(&at("sslmode=require"));
    app.run(&["check"]).fails(1, UNTRUSTED);
    app.set_postgres(&at("sslrootcert=system"));
    app.env("SSL_CERT_FILE", wrong);
    app.run(&["check"]).fails(1, UNTRUSTED);
    app.env("SSL_CERT_FILE", right);
    app.run(&["check"]).ok();
}

#[test]
fn unusual_certificates_are_judged_as_in_psql() {
    let (pg, [_redis], app) = fixture();
    let psql = Comparison { pg: &pg, app: &app };
    let (ours, impostor) = (Authority::new("ours"), Authority::new("ours"));
    let under = |ca: &str, host| address(&pg, host, &format!("sslmode=verify-full sslrootcert={ca}"));

    serve(&pg, &ours.issue("db.test", &[]));
    psql.connects(&under(&ours.ca, "db.test"));
    psql.refuses(&under(&ours.ca, "other.test"), "not for");
    psql.refuses(&under(&impostor.ca, "db.test"), UNTRUSTED);

    let mut expired = subject("db.test", &["db.test"]);
    expired.not_after = date_time_ymd(2001, 1, 1);
    serve(&pg, &ours.sign(&expired));
    psql.refuses(&under(&ours.ca, "db.test"), "certificate expired");

    let mut numbered = subject("db.test", &["db.test"]);
    numbered.serial_number = Some(7.into());
    serve(&pg, &ours.sign(&numbered));
    let revoking = |serial: u64| {
        let (this_update, next_update) = (date_time_ymd(2001, 1, 1), date_time_ymd(2999, 1, 1));
        let revoked = RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: this_update,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update,
            next_update,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let list = app.write("crl", list.signed_by(&ours.issuer).unwrap().pem().unwrap());
        format!("{} sslcrl={list}", under(&ours.ca, "db.test"))
    };
    psql.connects(&revoking(8));
    psql.refuses(&revoking(7), "Revoked");

    // The recipes of PostgreSQL's manual: a self-signed certificate, and one that it signs with no extensions.
    let file = |name| app.path(name).display().to_string();
    let openssl = |line: String| Process::run(Command::new("openssl").args(line.split(' '))).ok();
    let [root, forged, leaf] = ["root", "forged", "leaf"].map(file);
    let pair = |name| Identity { cert: format!("{name}.crt"), key: format!("{name}.key") };
    for name in [&root, &forged] {
        openssl(format!("req -new -x509 -nodes -out {name}.crt -keyout {name}.key -subj /CN=root.test"));
    }
    openssl(format!("req -new -nodes -out {leaf}.csr -keyout {leaf}.key -subj /CN=db.test"));
    openssl(format!("x509 -req -in {leaf}.csr -CA {root}.crt -CAkey {root}.key -set_serial 1 -out {leaf}.crt"));
    for (name, host) in [(&root, "root.test"), (&leaf, "db.test")] {
        serve(&pg, &pair(name));
        psql.connects(&address(&pg, host, "sslmode=require ssl_max_protocol_version=TLSv1.2"));
        psql.connects(&under(&pair(&root).cert, host));
        psql.refuses(&under(&pair(&root).cert, "other.test"), "not for");
        psql.refuses(&under(&pair(&forged).cert, host), UNTRUSTED);
    }
}

#[test]
fn the_daemon_streams_with_a_client_certificate_and_channel_binding() {
    let (pg, [redis], app) = fixture();
    let psql = Comparison { pg: &pg, app: &app };
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    pg.set("ssl_ca_file", &pg.write("ca.crt", &read(&ours.ca)));
    serve(&pg, &ours.issue("db", &["db.test"]));
    pg.sql("ALTER ROLE postgres PASSWORD 'secret'");
    let bound = address(&pg, "db.test", &format!("sslmode=verify-full sslrootcert={} password=secret", ours.ca))
        + " channel_binding=require";
    let with = |identity: &Identity| format!("{bound} sslcert={} sslkey={}", identity.cert, identity.key);

    for method in ["trust", "password"] {
        pg.hba(&format!("host all all 127.0.0.1/32 {method}"));
        psql.refuses(&bound, "does not bind");
    }
    pg.hba("host all all 127.0.0.1/32 scram-sha-256");
    psql.connects(&bound);
    psql.connects(&format!("{bound} channel_binding=disable"));
    psql.refuses(&format!("{bound} sslmode=disable"), "does not bind");

    pg.hba("hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-full");
    psql.refuses(&bound, "requires a valid client certificate");
    psql.refuses(&with(&other.issue("postgres", &[])), "UnknownCA");
    let client = ours.issue("postgres", &[]);
    fs::set_permissions(&client.key, Permissions::from_mode(0o644)).unwrap();
    psql.refuses(&with(&client), "chmod 600");
    fs::set_permissions(&client.key, Permissions::from_mode(0o600)).unwrap();
    psql.connects(&with(&client));

    let daemon = app.start();
    redis.fill("item:", 0..=20_000);
    pg.sql("INSERT INTO item SELECT n, repeat('x', 200) FROM generate_series(1, 20000) n");
    until("the keys are deleted", || redis.count("item:*") == 1);
    assert!(redis.exists("item:0"));

    // The server moves to another CA, and then the file that we trust does.
    serve(&pg, &other.issue("db", &["db.test"]));
    disconnect(&pg);
    stalls(&daemon, UNTRUSTED, &pg, &redis, 30_001);
    fs::copy(&other.ca, &ours.ca).unwrap();
    until_deleted(&redis, 30_001);
}

#[test]
fn direct_tls_reaches_a_server_that_speaks_it() {
    let (pg, redis) = (Postgres::start_18(&[]), Redis::start());
    pg.sql(ITEM_TABLE);
    serve(&pg, &Authority::new("ours").issue("db", &["db.test"]));
    pg.hba("hostssl all all 127.0.0.1/32 trust");
    let direct = address(&pg, "db.test", "sslmode=require sslnegotiation=direct");
    let app = App::new(&direct, &[redis.url()], ITEM_RULE);
    app.setup();
    let _daemon = app.start();
    commit(&pg, &redis, 1);
    until_deleted(&redis, 1);
}
