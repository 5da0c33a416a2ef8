//! TLS to Redis, with certificates made here.

use super::*;
use crate::support::certificates::Authority;
use crate::support::process::Port;

/// A server that also listens for TLS as 127.0.0.1, and wants a client certificate there.
fn secured(authority: &Authority, settings: &str, arguments: &[&str]) -> (Redis, Port) {
    let (identity, port) = (authority.issue("redis", &["127.0.0.1"]), Port::reserve());
    let (cert, key, ca) = (identity.cert, identity.key, &authority.ca);
    let tls = format!("tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}");
    (Redis::launch(&format!("{tls}\n{settings}"), arguments), port)
}

fn tls(trusted: &Authority, signer: &Authority) -> String {
    let client = signer.issue("pgsqueal", &[]);
    format!("tls = {{ ca = '{}', cert = '{}', key = '{}' }}", trusted.ca, client.cert, client.key)
}

#[test]
fn each_topology_gets_its_deletes_over_tls_with_a_client_certificate() {
    let (authority, bus) = (Authority::new("ours"), Port::reserve());
    let (shard, shard_port) =
        secured(&authority, &format!("cluster-enabled yes\ntls-cluster yes\ncluster-port {bus}"), &[]);
    shard.call::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    let (single, port) = secured(&authority, "", &[]);
    let (watched, watched_port) = secured(&authority, "", &[]);
    let watch = format!("tls-replication yes\nsentinel monitor cache 127.0.0.1 {watched_port} 1");
    let (_sentinel, sentinel_port) = secured(&authority, &watch, &["--sentinel"]);
    let (pg, [], app) = fixture_with(ITEM_TABLE, ITEM_RULE);
    for (name, place) in [
        ("a", format!("url = 'rediss://127.0.0.1:{port}'")),
        ("b", format!("cluster = ['rediss://127.0.0.1:{shard_port}']")),
        ("c", format!("sentinel = {{ master = 'cache', nodes = ['rediss://127.0.0.1:{sentinel_port}'] }}")),
    ] {
        app.configure_region(name, &format!("{place}\n{}", tls(&authority, &authority)));
    }
    until("the cluster is up", || shard.try_call::<()>(&["SET", FOREIGN, "cached"]).is_ok());
    let regions = [single, shard, watched];
    regions.iter().for_each(|redis| redis.seed(&["item:1", "item:2", FOREIGN]));
    app.setup();
    let _daemon = app.start();

    write(&pg, 1);
    for redis in &regions {
        redis.until_gone(&["item:1"]);
        assert_eq!(redis.keys(), ["item:2", FOREIGN]);
    }
    app.run(&["purge", "--all"]).ok();
    regions.iter().for_each(|redis| assert_eq!(redis.keys(), [FOREIGN]));
}

#[test]
fn check_names_what_is_wrong_with_tls() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let (_redis, port) = secured(&ours, "", &[]);
    let (_pg, [_], app) = fixture();
    let url = format!("rediss://127.0.0.1:{port}");
    let garbage = app.write("garbage.pem", "no certificate");
    for (url, tls, cause) in [
        (url.clone(), tls(&other, &ours), "certificate is not trusted"),
        (url.clone(), String::new(), "certificate is not trusted"),
        (url.replace("127.0.0.1", "localhost"), tls(&ours, &ours), "for another host name"),
        (url.clone(), format!("tls.ca = '{}'", ours.ca), "`tls.cert`"),
        (url.clone(), tls(&ours, &other), "`tls.cert`"),
        (url.clone(), format!("tls.ca = '{garbage}'"), "not a PEM file"),
        (url.replace("rediss", "redis"), String::new(), "use rediss://"),
    ] {
        app.configure(&format!("[[region]]\nname = 'a'\nurl = '{url}'\n{tls}"));
        app.run(&["check"]).fails(1, cause);
    }
}
