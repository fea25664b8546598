//! Settings that tests and benchmarks override. None of them changes a history.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::execution_plan::PlanKind;
use crate::model::{Error, Result};

const MOST_FILE_ROWS: usize = 1 << 21;
/// A run rewrites about one full file, which must be a small share of the table.
const FILES_PER_TABLE: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    /// Takes this plan wherever a job allows it, and a full scan elsewhere.
    pub plan: Option<PlanKind>,
    /// Runs a cluster's stages in this process.
    pub distributed: bool,
    /// Keeps changed rows between the scan and the write.
    pub row_cache: bool,
    /// Copies an extract's Parquet chunks into the table without encoding them again.
    pub chunk_copy: bool,
    /// The rows of a full data file in a small table.
    pub least_file_rows: usize,
    /// The rows of one key range for each thread, where memory is no concern.
    pub key_range_rows: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            plan: None,
            distributed: false,
            row_cache: true,
            chunk_copy: true,
            least_file_rows: 1 << 16,
            key_range_rows: 1 << 20,
        }
    }
}

impl Tuning {
    /// The rows of a full data file, in a table of this many keys.
    pub fn file_rows(&self, keys: usize) -> usize {
        (keys / FILES_PER_TABLE).min(MOST_FILE_ROWS).max(self.least_file_rows).max(1)
    }
}

impl FromStr for Tuning {
    type Err = Error;

    /// Reads JSON such as `{"plan": "full_scan", "row_cache": false}`.
    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(Error::config)
    }
}
