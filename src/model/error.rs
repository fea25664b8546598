//! Errors, grouped by the caller's next move.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a message has in place of a masked value.
pub const HIDDEN: &str = "`*****`";

/// The result of anything that can fail in lakesnap.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Fix the arguments or the project files.
    Config,
    /// Fix the data: it was refused, and nothing was committed.
    Refused,
    /// Storage failed, and trying again may help.
    Storage,
    /// Another writer committed first. Commands start again by themselves a number of times.
    Conflict,
    /// The caller cancelled the command.
    Cancelled,
    /// A bug in lakesnap.
    Internal,
}

/// What failed, where, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// What to do about it.
    pub kind: ErrorKind,
    /// The cause, in one line.
    pub message: String,
    /// The first few keys, values or files at fault.
    pub details: Vec<String>,
    /// The fix.
    pub hint: Option<String>,
    /// Another rule for a CSV file's quotes might have avoided it.
    #[serde(skip)]
    pub(crate) is_about_quotes: bool,
    /// What the message or a detail quotes of a file, whichever columns that belongs to.
    #[serde(skip)]
    pub(crate) excerpt: Option<Box<str>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            details: Vec::new(),
            hint: None,
            is_about_quotes: false,
            excerpt: None,
        }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn storage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Storage, message)
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, message).hint("this is a bug in lakesnap; please report it")
    }

    pub(crate) fn hint(mut self, hint: impl fmt::Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    pub(crate) fn details(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines);
        self
    }

    pub(crate) fn quoting(mut self, excerpt: &str) -> Self {
        self.excerpt = Some(excerpt.into());
        self
    }

    /// For a file with masked columns.
    pub(crate) fn without_excerpt(mut self) -> Self {
        if let Some(excerpt) = self.excerpt.take() {
            self.message = self.message.replace(&*excerpt, HIDDEN);
            self.details.retain(|detail| !detail.contains(&*excerpt));
        }
        self
    }

    /// Says where it happened, ahead of the cause.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// Finds one of our errors that a library has wrapped, so that its kind and hint survive.
    pub(crate) fn wrapped_in(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        let mut causes = std::iter::successors(Some(error), |cause| match cause.downcast_ref::<std::io::Error>() {
            // `io::Error::source` skips the error that it holds.
            Some(io) => io.get_ref().map(|inner| inner as _),
            None => cause.source(),
        });
        causes.find_map(|cause| cause.downcast_ref::<Self>()).cloned()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.details.iter().try_for_each(|line| write!(f, "\n  {line}"))?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::wrapped_in(&error).unwrap_or_else(|| Self::internal(error))
    }
}

impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        Self::wrapped_in(&error).unwrap_or_else(|| Self::internal(error))
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
