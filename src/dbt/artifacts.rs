//! The files under `target/`, in dbt's schemas, so that its tools and `--state` can read them.

use std::path::Path;

use chrono::{DateTime, SecondsFormat};
use serde_json::{Value as Json, json};

use super::runner::Finished;
use crate::model::{Error, Micros, Result};
use crate::project::{DBT_VERSION, INVOCATION_ID, Project};

/// ISO 8601 with microseconds, ending in `Z` or in `+00:00`.
pub fn stamp(time: Micros, use_z: bool) -> String {
    DateTime::from_timestamp_micros(time).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Micros, use_z)
}

/// A whole artifact, such as `run-results/v6`, of a command that ran between two times.
pub fn document(schema: &str, results: Vec<Json>, started: Micros, ended: Micros) -> Json {
    let metadata = json!({
        "dbt_schema_version": format!("https://schemas.getdbt.com/dbt/{schema}.json"),
        "dbt_version": DBT_VERSION,
        "generated_at": stamp(ended, true),
        "invocation_id": *INVOCATION_ID,
        "invocation_started_at": stamp(started, true),
        "env": {"lakesnap_version": env!("CARGO_PKG_VERSION")},
    });
    json!({"metadata": metadata, "results": results, "elapsed_time": (ended - started) as f64 / 1e6})
}

/// The fields that the results of both artifacts have, followed by `more`.
pub fn result<T>(finished: &Finished<T>, more: Json) -> Json {
    let started_at = stamp(finished.started, true);
    let completed_at = stamp(finished.ended, true);
    let mut result = json!({
        "unique_id": finished.node.id,
        "status": finished.outcome.verdict,
        "timing": [{"name": "execute", "started_at": started_at, "completed_at": completed_at}],
        "thread_id": format!("Thread-{}", finished.thread),
        "execution_time": finished.seconds(),
        "adapter_response": {},
    });
    more.as_object().into_iter().flatten().for_each(|(key, value)| result[key] = value.clone());
    result
}

/// One entry of `run_results.json`.
pub fn run_result<T>(project: &Project, finished: &Finished<T>) -> Json {
    let outcome = &finished.outcome;
    let sql = project.sql(finished.node);
    let response = outcome.rows_affected.map(|rows| json!({"_message": outcome.message, "rows_affected": rows}));
    let table = project.table_of(&finished.node.name).ok().flatten();
    let more = json!({
        "adapter_response": response.unwrap_or_else(|| json!({})),
        "message": outcome.message,
        "failures": outcome.failures,
        "compiled": sql.is_some(),
        "compiled_code": sql,
        "relation_name": table.map(|table| table.to_string()),
        "batch_results": null,
    });
    result(finished, more)
}

/// Replaces a file in one step, so that a reader or another run never meets half of it.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let temporary = folder.join(format!(".{}", uuid::Uuid::new_v4()));
    let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&temporary, text));
    written.and_then(|()| std::fs::rename(&temporary, path)).map_err(|error| {
        _ = std::fs::remove_file(&temporary);
        Error::storage(format!("cannot write {}: {error}", path.display()))
    })
}
