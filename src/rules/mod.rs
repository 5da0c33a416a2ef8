//! Rows to keys.
