//! A failure that lasts is logged when it starts, now and then, and when it ends.

use std::time::{Duration, Instant};

use super::incidents::{Incident, Incidents};
use super::status::rounded;
use crate::failure::Failure;

const REMIND_EVERY: Duration = Duration::from_secs(60);
/// Between reminders, so many different causes are logged.
const MAX_CAUSES: usize = 8;

#[derive(Default)]
pub struct Trouble(Option<Spell>);

struct Spell {
    failure: Failure,
    began: Instant,
    reminded: Instant,
    logged: Vec<String>,
}

/// What there is to log, once the caller has let go of its lock.
#[must_use]
pub enum News {
    Nothing,
    Began(Failure),
    Lasts(Failure, Duration),
    Ended(Duration),
}

impl Trouble {
    pub fn failure(&self) -> Option<&Failure> {
        self.0.as_ref().map(|spell| &spell.failure)
    }

    pub fn update(&mut self, failure: Option<Failure>) -> News {
        let Some(failure) = failure else {
            return self.0.take().map_or(News::Nothing, |spell| News::Ended(spell.began.elapsed()));
        };
        let now = Instant::now();
        let Some(spell) = &mut self.0 else {
            let logged = vec![failure.cause.clone()];
            self.0 = Some(Spell { failure: failure.clone(), began: now, reminded: now, logged });
            return News::Began(failure);
        };
        spell.failure = failure;
        if now - spell.reminded >= REMIND_EVERY {
            spell.reminded = now;
            spell.logged.clear();
        }
        if spell.logged.len() >= MAX_CAUSES || spell.logged.contains(&spell.failure.cause) {
            return News::Nothing;
        }
        spell.logged.push(spell.failure.cause.clone());
        News::Lasts(spell.failure.clone(), now - spell.began)
    }
}

impl News {
    /// A failure names what fails; `subject` does so for the end of it.
    pub fn tell(self, subject: &str, region: Option<&str>, incidents: &Incidents) {
        match self {
            Self::Nothing => {}
            Self::Began(failure) => {
                tracing::warn!(region, fix = failure.fix, "{}", failure.cause);
                incidents.keep(Incident::Trouble, region, failure.cause);
            }
            Self::Lasts(failure, lasted) => {
                tracing::warn!(region, fix = failure.fix, since = %rounded(lasted), "{}", failure.cause);
            }
            Self::Ended(lasted) => {
                let news = format!("{subject} works again after {}", rounded(lasted));
                tracing::info!(region, "{news}");
                incidents.keep(Incident::Recovery, region, news);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_cause_is_news_once() {
        let mut trouble = Trouble::default();
        let mut update = |cause: Option<&str>| trouble.update(cause.map(Failure::passing));
        assert!(matches!(update(None), News::Nothing));
        assert!(matches!(update(Some("reset")), News::Began(_)));
        assert!(matches!(update(Some("refused")), News::Lasts(..)));
        assert!(matches!(update(Some("reset")), News::Nothing));
        let logged = (0..100).filter(|n| matches!(update(Some(&n.to_string())), News::Lasts(..))).count();
        assert_eq!(logged, MAX_CAUSES - 2);
        assert!(matches!(update(None), News::Ended(_)));
    }
}
