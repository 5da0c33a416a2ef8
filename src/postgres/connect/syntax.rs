//! The two spellings of an address: a URL, or `keyword=value` pairs. No message here quotes a value.

use percent_encoding::percent_decode_str;

use super::parameters::Parameters;
use crate::failure::{Failure, Result};

const ENCODE: &str = "in a URL, percent-encode these in the password: @ as %40, / as %2F, % as %25, & as %26";
const QUOTE: &str = r"put a value that holds a space in single quotes, with \' for a quote and \\ for a backslash";

pub fn parse(text: &str) -> Result<Parameters> {
    let text = text.trim();
    let mut parameters = Parameters::default();
    if text.contains('\0') {
        return Err(Failure::usage("the PostgreSQL address holds a zero byte"));
    }
    if let Some(rest) = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
        read_url(rest, &mut parameters)?;
    } else if text.is_empty() {
        // Everything comes from the environment.
    } else if text.chars().all(is_word) {
        parameters.set("dbname", text)?;
    } else if text.split_once('=').is_some_and(|(first, _)| first.trim_end().chars().all(is_word)) {
        read_keywords(text, &mut parameters)?;
    } else {
        return Err(Failure::usage("this is not a PostgreSQL address")
            .fix("write postgres://user@host:5432/database, or host=... user=... dbname=..."));
    }
    Ok(parameters)
}

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_' || letter == '-'
}

fn read_url(url: &str, parameters: &mut Parameters) -> Result<()> {
    let credentials = url.split_once('@').filter(|(credentials, _)| !credentials.contains('/'));
    let (credentials, rest) = credentials.unwrap_or(("", url));
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    if place.contains('@') {
        // Part of the password would pass for a host or a database, and be logged as one.
        return Err(Failure::usage("the PostgreSQL URL has an @ after its host begins").fix(ENCODE));
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, dbname) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(host_and_port).collect::<Result<_>>()?;
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", dbname),
    ];
    for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        parameters.set(name, &decode(value)?)?;
    }

    let mut after_password = false;
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let bare = || Failure::usage("a parameter of the PostgreSQL URL has no =").fix(ENCODE);
        let (name, value) = pair.split_once('=').ok_or_else(bare)?;
        let (name, value) = (decode(name)?, decode(value)?);
        match (name.as_str(), value.as_str()) {
            // JDBC's spelling, which libpq reads too.
            ("ssl", "true") => parameters.set("sslmode", "require")?,
            _ => set(parameters, &name, &value, (after_password || query.contains('@')).then_some(ENCODE))?,
        }
        after_password = name == "password";
    }
    Ok(())
}

fn host_and_port(text: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return Ok(text.split_once(':').unwrap_or((text, "")));
    };
    let malformed = || Failure::usage("an IPv6 host in the PostgreSQL URL is malformed").fix("write it as [::1]:5432");
    match bracketed.split_once(']').ok_or_else(malformed)? {
        (host, "") => Ok((host, "")),
        (host, rest) => Ok((host, rest.strip_prefix(':').ok_or_else(malformed)?)),
    }
}

fn decode(text: &str) -> Result<String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if text.split('%').skip(1).all(is_escape) && !decoded.contains('\0') => Ok(decoded.into_owned()),
        _ => Err(Failure::usage("the PostgreSQL URL has a % that starts no valid escape").fix(ENCODE)),
    }
}

fn read_keywords(mut text: &str, parameters: &mut Parameters) -> Result<()> {
    let mut after_password = false;
    while !text.is_empty() {
        let bare = || Failure::usage("a word of the PostgreSQL address has no = after it").fix(QUOTE);
        let (name, rest) = text.split_once('=').ok_or_else(bare)?;
        let name = name.trim_end();
        if name.contains(char::is_whitespace) {
            return Err(bare());
        }
        let rest = rest.trim_start();
        let (value, next) = read_value(rest)?;
        set(parameters, name, &value, after_password.then_some(QUOTE))?;
        after_password = name == "password" && !rest.starts_with('\'');
        text = next.trim_start();
    }
    Ok(())
}

/// One value and the text after it.
fn read_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut letters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match letters.next() {
            Some('\\') => value.extend(letters.next()),
            Some('\'') if quoted => break,
            Some(letter) if quoted || !letter.is_ascii_whitespace() => value.push(letter),
            None if quoted => return Err(Failure::usage("a quote in the PostgreSQL address is not closed").fix(QUOTE)),
            _ => break,
        }
    }
    Ok((value, letters.as_str()))
}

/// `secret_mend` is given where an unknown name could be the tail of a badly escaped password.
fn set(parameters: &mut Parameters, name: &str, value: &str, secret_mend: Option<&str>) -> Result<()> {
    match secret_mend {
        Some(mend) if !Parameters::knows(name) => {
            Err(Failure::usage("the PostgreSQL address has an unknown parameter, which may be part of the password")
                .fix(mend))
        }
        _ => parameters.set(name, value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_and_keywords_say_the_same() {
        for (url, keywords) in [
            ("postgres://", ""),
            ("postgresql://ann@db:6000/app", "user=ann host = db port=6000 dbname='app'"),
            ("postgres://[::1]:1,b/", "host=::1,b port=1,"),
            ("postgres://%2Frun%2Fpg/app?ssl=true", "host=/run/pg dbname=app sslmode=require"),
            ("postgres://a/?host=/run/pg&user=ann@shop", "host=/run/pg user=ann@shop"),
            ("postgres://:%40:%2F#%25'%20é?\\@", r"password='@:/#%\' é?\\'"),
        ] {
            assert!(parse(url).unwrap() == parse(keywords).unwrap(), "{url}");
        }
        assert_eq!(parse("app").unwrap().get("dbname"), Some("app"));
    }

    #[test]
    fn a_badly_escaped_password_is_refused_and_not_shown() {
        for text in [
            "postgres://ann:hunter@hunter@db/app",
            "postgres://ann:12/hunter@db/app",
            "postgres://ann:12/x?hunter=1@db/app",
            "postgres://ann:hunter%zz@db/app",
            "postgres://db/app?password=x&hunter=2",
            "postgres://db/app?password=x&hunter",
            "mysql://ann:hunter@db/app?a=b",
            "password=x hunter=2",
            "password=x hunter host=db",
            "password='hunter",
        ] {
            let failure = parse(text).err().expect(text).to_string();
            assert!(!failure.contains("hunter"), "{failure}");
        }
    }
}
