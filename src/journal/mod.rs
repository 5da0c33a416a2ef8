//! The local record of batches, in SQLite. A slot cannot be rewound, so this is what `replay` and a lagging region
//! read.

mod file;
mod reader;
mod writer;

pub use self::file::remove;
pub use self::reader::{CatalogPurge, Range, Reader};
pub use self::writer::{Group, Origin, Writer};
