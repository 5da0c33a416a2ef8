//! Finding the password. Files are read at each use, so a rotated secret needs no restart.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use secrecy::SecretString;

use super::settings::{Host, Settings};
use crate::failure::{Failure, Result};

pub struct Password {
    pub secret: SecretString,
    /// Where to mend it.
    pub source: String,
}

impl Password {
    pub fn find(password_file: Option<&Path>, settings: &Settings, host: &Host) -> Result<Self> {
        if let Some(path) = password_file {
            let secret = read(path)?.trim_end_matches(['\r', '\n']).into();
            return Ok(Self { secret, source: path.display().to_string() });
        }
        if let Some(secret) = settings.password.clone() {
            return Ok(Self { secret, source: "the address, its service file or PGPASSWORD".to_owned() });
        }
        if let Some(path) = &settings.passfile {
            let text = read(path)?;
            if fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
                return Err(Failure::passing(format!("{} is not used, since others can read it", path.display()))
                    .fix(format!("chmod 600 {}", path.display())));
            }
            let wanted = [host.name_in_passfile(), &host.port.to_string(), &settings.dbname, &settings.user];
            if let Some(secret) = text.lines().find_map(|line| password_in(line, wanted)) {
                return Ok(Self { secret: secret.into(), source: path.display().to_string() });
            }
        }
        Err(Failure::passing(format!("the server asks for the password of {:?}, and none is given", settings.user))
            .fix("set password_file or PGPASSWORD, or add a line to ~/.pgpass"))
    }
}

fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)
        .map_err(|error| Failure::passing(format!("cannot read the password in {}: {error}", path.display())))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The password on a `.pgpass` line, if its host, port, database and user match.
fn password_in(mut line: &str, wanted: [&str; 4]) -> Option<String> {
    if line.starts_with('#') {
        return None;
    }
    for wanted in wanted {
        let wildcard = line.starts_with("*:");
        let (field, rest) = first_field(line);
        line = rest.filter(|_| wildcard || field == wanted)?;
    }
    Some(first_field(line).0)
}

/// The text up to an unescaped colon, and what follows that colon.
fn first_field(line: &str) -> (String, Option<&str>) {
    let mut letters = line.chars();
    let mut field = String::new();
    loop {
        match letters.next() {
            Some(':') => return (field, Some(letters.as_str())),
            Some('\\') => field.push(letters.next().unwrap_or('\\')),
            Some(letter) => field.push(letter),
            None => return (field, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pgpass_lines_match_as_in_libpq() {
        let password = |line| password_in(line, ["::1", "5432", "app", "ann"]);
        assert_eq!(password(r"\:\:1:5432:app:ann:a\:b\\c:comment").as_deref(), Some(r"a:b\c"));
        assert_eq!(password("*:*:*:*:*").as_deref(), Some("*"));
        for other in [r"\*:*:*:*:x", "*:5433:*:*:x", "*:*:*:anna:x", "*:*:*:ann", "#*:*:*:*:x", ""] {
            assert_eq!(password(other), None, "{other}");
        }
    }
}
