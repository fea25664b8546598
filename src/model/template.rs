//! A template whose SQL depends on the data or on the time, and so is rendered for each extract.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::{Micros, Result};

/// What a template can ask while it is rendered.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Question {
    /// The rows of a query.
    Rows(String),
    /// The columns of a query.
    Columns(String),
    /// Whether the relation of this name has a table yet.
    Exists(String),
    Now,
}

#[derive(Clone)]
pub enum Answer {
    Rows(RecordBatch),
    /// Each column's name, and the warehouse's name for its type.
    Columns(Vec<(String, String)>),
    Exists(bool),
    Now(Micros),
}

pub type Answerer<'a> = &'a mut dyn FnMut(&Question) -> Result<Answer>;

#[derive(Clone)]
pub struct Template(pub Arc<dyn Fn(Answerer) -> Result<String> + Send + Sync>);

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Template")
    }
}
