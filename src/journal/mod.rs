//! The local record of batches, in SQLite. A slot cannot be rewound, so this is what `replay` and a lagging region
//! read.

mod file;
mod reader;
mod writer;

use serde::{Deserialize, Serialize};

pub use self::file::remove;
pub use self::reader::{CatalogPurge, Range, Reader};
pub use self::writer::{Group, Writer};

/// Whose history a journal holds. Positions from another origin mean nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub system_id: u64,
    pub slot: String,
}
