//! DataFusion's errors as ours.

use datafusion::error::DataFusionError;

use crate::model::Error;

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError::{Configuration, IoError, NotImplemented, Plan, ResourcesExhausted, SQL, SchemaError};
        if let Some(ours) = Self::wrapped_in(&error) {
            return ours;
        }
        match error.find_root() {
            SQL(cause, _) => Self::config(format!("the SQL does not parse: {cause}").replace("sql parser error: ", "")),
            NotImplemented(cause) => {
                // The rest is a dump of the syntax tree.
                let cause = cause.split(" {").next().unwrap_or_default();
                Self::config(format!("the SQL is not valid: this is not supported: {cause}"))
            }
            cause @ (Plan(_) | SchemaError(..) | Configuration(_)) => {
                Self::config(format!("the SQL is not valid: {}", cause.message()))
            }
            ResourcesExhausted(cause) => Self::refused("the SQL needs more memory than it may use")
                .details(cause.lines().last().map(str::to_owned))
                .hint("raise `--memory-limit`, or select fewer rows or columns"),
            IoError(cause) => Self::storage(format!("the SQL cannot use its temporary files: {cause}"))
                .hint("point `TMPDIR` at a disk with room, or raise `--memory-limit`"),
            cause => Self::refused(format!("the SQL failed: {}", cause.message())).quoting(&cause.message()),
        }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}
