//! Outages lose nothing, and cause no needless purge.

mod chaos;
mod formats;
mod gaps;
mod instances;
mod journal;
mod replay;
mod rollback;
