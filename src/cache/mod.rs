//! The readers' library.
